"""Where a cache's bytes lie, and which ranks exchange which heads. No I/O."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

MAX_RANKS = 64
MAX_LAYERS = 1024

_Size = Annotated[int, Field(gt=0, lt=1 << 31)]
_Bytes = Annotated[int, Field(ge=0, lt=1 << 62)]


def heads_of(heads: int, rank: int, tp: int) -> range:
    """The KV heads of one rank. With more ranks than heads, neighbours hold copies of the same one."""
    if not (0 <= rank < tp <= MAX_RANKS and heads > 0):
        raise ValueError(f"rank {rank} of {tp} cannot hold some of {heads} heads; world_size is at most {MAX_RANKS}")
    first = rank * heads // tp
    return range(first, max((rank + 1) * heads // tp, first + 1))


def pairs(heads: int, prefill_tp: int, decode_tp: int) -> dict[tuple[int, int], range]:
    """The heads that each (prefiller rank, decoder rank) moves. Both sides derive the same.

    Each head of a decoder rank comes once. A prefiller rank whose copy nobody needs gets a pair without heads, so that
    it too hears of each request.
    """
    held = [heads_of(heads, rank, prefill_tp) for rank in range(prefill_tp)]
    found: dict[tuple[int, int], range] = {}
    for target in range(decode_tp):
        wanted = heads_of(heads, target, decode_tp)
        for own in dict.fromkeys(held):
            if common := range(max(own.start, wanted.start), min(own.stop, wanted.stop)):
                found[held.index(own) + target % held.count(own), target] = common
    for source in sorted(set(range(prefill_tp)) - {source for source, _ in found}):
        found[source, source % decode_tp] = range(0)
    return found


class Geometry(BaseModel):
    """One rank's cache. A layer has *parts*: K and V, or one latent. A *row* is one head of one token."""

    model_config = ConfigDict(frozen=True)

    dtype: Annotated[str, Field(max_length=64)]
    heads: _Size
    """Of the whole model."""
    rank: int
    tp: int
    pages: _Size
    page_tokens: _Size
    row_bytes: _Size
    strides: tuple[_Bytes, _Bytes, _Bytes]
    """From a page, a token and a head to the next."""
    offsets: tuple[Annotated[tuple[_Bytes, ...], Field(min_length=1, max_length=2)], ...] = Field(
        min_length=1, max_length=MAX_LAYERS
    )
    """Of each layer's parts, in the region."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        reach = self.row_bytes
        for stride, extent in sorted(zip(self.strides, self._extents, strict=True)):
            if extent > 1 and stride < reach:
                raise ValueError(f"with strides of {self.strides} bytes, the cache's rows overlap")
            reach += (extent - 1) * stride
        if len({len(layer) for layer in self.offsets}) > 1:
            raise ValueError("either every layer has K and V, or every layer has one latent")
        return self

    @property
    def own_heads(self) -> range:
        return heads_of(self.heads, self.rank, self.tp)

    @property
    def part_bytes(self) -> int:
        """From a part's first byte to its last."""
        return self.row_bytes + sum((n - 1) * stride for n, stride in zip(self._extents, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return max(map(max, self.offsets)) + self.part_bytes

    @property
    def model(self) -> str:
        """Equal for caches that can exchange pages."""
        kind = "K and V" if len(self.offsets[0]) == 2 else "a latent"
        return (
            f"{len(self.offsets)} layers of {kind}, with {self.heads} heads of {self.row_bytes} bytes in {self.dtype}"
        )

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    @property
    def _extents(self) -> tuple[int, int, int]:
        return self.pages, self.page_tokens, len(self.own_heads)
