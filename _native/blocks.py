"""The block box: the record that the planner writes for what is quantised to block FP8, and the kernels run."""

import numpy as np
from numpy.typing import NDArray

from weightsync._native.copies import DTYPES

SOURCE_DTYPES = tuple(DTYPES.index(name) for name in ("float16", "bfloat16", "float32"))

# One 2-D box of one tensor. Mirrors `ws_block_box` (src/kernels/kernels.h).
BOX = np.dtype(
    [
        ("src", np.int64),  # The address of its first element.
        ("dst", np.int64),  # The byte offset of its values, which are row-major and dense.
        ("shape", np.int64, 2),
        ("src_strides", np.int64, 2),  # In bytes.
        ("skip", np.int64, 2),  # Where its first element lies inside its block.
        ("block", np.int64, 2),
        ("scale", np.int64),  # The index of the first block that it touches.
        ("scale_stride", np.int64),  # The entries from one row of blocks to the next.
        ("src_dtype", np.int32),
        ("pow2", np.int32),
    ]
)
BlockBoxes = NDArray[np.void]

_MAX_EXTENT = 2**31 - 1


def grids(boxes: BlockBoxes) -> NDArray[np.int64]:
    """The rows and columns of the blocks that each box touches, if it is not empty."""
    return np.asarray(-(-(boxes["skip"] + boxes["shape"]) // boxes["block"]))


def checked(boxes: BlockBoxes, num_blocks: int, nbytes: int | None) -> BlockBoxes:
    """A copy without the empty boxes. Their values must lie between the scales and `nbytes`, unless that is None."""
    if boxes.dtype != BOX:
        raise TypeError(f"expected records of dtype BOX, got {boxes.dtype}")
    boxes = boxes.reshape(-1)
    boxes = boxes[(boxes["shape"] != 0).all(axis=1)]

    def require(holds: NDArray[np.bool_], fault: str) -> None:
        if not holds.all():
            raise ValueError(f"a block box {fault}: {boxes[np.argwhere(~holds)[0, 0]]}")

    require(np.isin(boxes["src_dtype"], SOURCE_DTYPES), "is not of float16, bfloat16 or float32")
    for name in ("shape", "block"):
        require((boxes[name] > 0) & (boxes[name] <= _MAX_EXTENT), f"has a {name} outside 1 to {_MAX_EXTENT}")
    require((boxes["skip"] >= 0) & (boxes["skip"] < boxes["block"]), "starts outside its first block")
    reach = boxes["src_strides"].astype(np.float64) * boxes["shape"]
    require((reach >= 0) & (reach < 2**61), "has a negative or overflowing stride")
    rows, columns = grids(boxes).T
    require((rows == 1) | (boxes["scale_stride"] >= columns), "has rows of blocks that overlap")
    end = (rows - 1.0) * boxes["scale_stride"] + boxes["scale"] + columns
    require((boxes["scale"] >= 0) & (end <= num_blocks), f"touches blocks outside the {num_blocks} that there are")
    if nbytes is not None:
        fits = (boxes["dst"] >= 4 * num_blocks) & (boxes["dst"] <= nbytes - boxes["shape"].prod(axis=1))
        require(fits, f"has values outside bytes {4 * num_blocks} to {nbytes}")
    return np.asarray(boxes)
