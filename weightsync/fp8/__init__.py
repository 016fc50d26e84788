"""Block FP8: how a tensor is cut into blocks, each of which has one scale."""

from collections.abc import Sequence
from operator import index
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from weightsync._native.copies import DTYPES
from weightsync.errors import PlanError

DTYPE, SCALE_DTYPE = DTYPES.index("float8_e4m3fn"), DTYPES.index("float32")
SOURCE_DTYPES = [DTYPES.index(name) for name in ("float16", "bfloat16", "float32")]
BLOCK = (128, 128)
# As in checkpoints: `weight` has its scales in `weight_scale_inv`.
SCALE_SUFFIX = "_scale_inv"
# Other formats have them in `weight_scale`. Those are never made, but must not be parted from their weight either.
SCALE_SUFFIXES = (SCALE_SUFFIX, "_scale")

_BITS = 20
MAX_BLOCK = 2**_BITS - 1


class Format(NamedTuple):
    """A block's extents in the last two dimensions, and whether scales are powers of two."""

    rows: int
    columns: int
    pow2: bool

    @classmethod
    def of(cls, block: Sequence[int], pow2: bool) -> Self:
        try:
            rows, columns = map(index, block)
        except (TypeError, ValueError):
            rows = columns = 0
        if not (0 < rows <= MAX_BLOCK and 0 < columns <= MAX_BLOCK):
            raise PlanError(f"an FP8 block cannot be {block!r}; give its rows and its columns, from 1 to {MAX_BLOCK}")
        return cls(rows, columns, bool(pow2))

    @classmethod
    def decode(cls, code: int) -> Self:
        return cls.of((code & MAX_BLOCK, code >> _BITS & MAX_BLOCK), bool(code >> 2 * _BITS))

    @property
    def code(self) -> int:
        """How a manifest has it. It is never 0."""
        return self.rows | self.columns << _BITS | self.pow2 << 2 * _BITS

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} blocks" + (" with pow2" if self.pow2 else "")

    def blocks(self, extents: Sequence[int]) -> tuple[int, ...]:
        """How many blocks cover those extents."""
        *outer, rows, columns = extents
        return *outer, -(-rows // self.rows), -(-columns // self.columns)

    def check_cut(self, name: str, shape: Sequence[int], offset: Sequence[int], size: Sequence[int]) -> None:
        """Raises unless the box is made of whole blocks. Those at the tensor's end may be partial."""
        for dim, block, unit in ((-2, self.rows, "rows"), (-1, self.columns, "columns")):
            start, stop, extent = offset[dim], offset[dim] + size[dim], shape[dim]
            if start < stop and (start % block or (stop % block and stop != extent)):
                ways = [n for n in range(1, 129) if n == 1 or extent % (n * block) == 0]
                even = ", ".join(f"{n} ({extent // n} {unit})" for n in ways[:8])
                raise PlanError(
                    f"{name}: {unit} {start}:{stop} of {extent} split an FP8 block of {block} {unit}; "
                    f"cut at multiples of {block}, as these numbers of equal parts do: {even}"
                )


def decode_all(codes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The rows, the columns and the `pow2` of each."""
    return codes & MAX_BLOCK, codes >> _BITS & MAX_BLOCK, codes >> 2 * _BITS


def are_codes(codes: NDArray[np.int64]) -> NDArray[np.bool_]:
    rows, columns, pow2 = decode_all(codes)
    return np.asarray((rows > 0) & (columns > 0) & (pow2 >> 1 == 0))


def can_serve(held: NDArray[np.int64], wanted: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Powers of two will do for any scale."""
    return np.asarray((held == wanted) | (held == wanted | 1 << 2 * _BITS))
