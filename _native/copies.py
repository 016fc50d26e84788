"""The copy: the one record that the planner writes, the kernels run and the transfer engine replays."""

import numpy as np
from numpy.typing import NDArray

MAX_DIMS = 8

# A dtype's code is its position here and in `ws_dtype` (src/kernels/kernels.h). Codes travel in manifests: only append.
_ITEMSIZES = {
    "uint8": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "bool": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    # The kernels copy the rest, but cast neither to nor from them.
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "complex64": 8,
    "complex128": 16,
    "float8_e4m3fnuz": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "float4_e2m1fn_x2": 1,
}
DTYPES = tuple(_ITEMSIZES)
ITEMSIZES = np.array(list(_ITEMSIZES.values()), np.int64)


def _castable() -> NDArray[np.bool_]:
    code = np.arange(len(DTYPES))
    source, target = code[:, None], code[None, :]
    integer, floating = code <= DTYPES.index("int64"), (code >= DTYPES.index("float16"))
    real = code <= DTYPES.index("float8_e5m2")
    casts = real[source] & real[target] & (floating[target] | (integer[target] & ~floating[source]))
    return np.asarray((source == target) | casts)


# CASTABLE[source, target], as `torch.can_cast` has it: floats never become integers, and nothing becomes bool.
CASTABLE = _castable()

# One strided box, cast from `src_dtype` to `dst_dtype`. Only the first `ndim` (1 or more) entries of `shape` and the
# strides count, outermost first. Addresses and strides are in bytes. Mirrors `ws_copy` (src/kernels/kernels.h).
COPY = np.dtype(
    [
        ("src", np.int64),
        ("dst", np.int64),
        ("ndim", np.int32),
        ("src_dtype", np.int16),
        ("dst_dtype", np.int16),
        ("shape", np.int64, MAX_DIMS),
        ("src_strides", np.int64, MAX_DIMS),
        ("dst_strides", np.int64, MAX_DIMS),
    ]
)
Copies = NDArray[np.void]


def contiguous(src: NDArray[np.int64], dst: NDArray[np.int64], nbytes: NDArray[np.int64]) -> Copies:
    """Plain byte copies, one for each entry of the arguments."""
    copies = np.zeros(len(nbytes), COPY)
    copies["src"], copies["dst"], copies["ndim"] = src, dst, 1
    copies["shape"][:, 0] = nbytes
    copies["src_strides"][:, 0] = copies["dst_strides"][:, 0] = 1
    return copies


def nbytes(copies: Copies) -> NDArray[np.int64]:
    """The bytes that each copy stores."""
    used = np.arange(MAX_DIMS) < copies["ndim"][:, None]
    return np.asarray(np.prod(copies["shape"], axis=1, where=used) * ITEMSIZES[copies["dst_dtype"]])
