"""Block FP8: how a tensor is cut into blocks, each of which has one scale."""

from collections.abc import Sequence
from operator import index
from typing import NamedTuple, Self

from weightsync.errors import PlanError

BLOCK = (128, 128)
# As in checkpoints: `weight` has its scales in `weight_scale_inv`.
SCALE_SUFFIX = "_scale_inv"

_BITS = 20
MAX_BLOCK = 2**_BITS - 1
MAX_CODE = 2 ** (2 * _BITS + 1) - 1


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
        return cls(code & MAX_BLOCK, code >> _BITS & MAX_BLOCK, bool(code >> 2 * _BITS))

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
