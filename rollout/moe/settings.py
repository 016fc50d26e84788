"""What all ranks of an exchange must agree on."""

import torch

from weightsync._native.moe import MAX_TOP_K
from weightsync.channel.arguments import integer

SCALE_BLOCK = 128
"""The values of an FP8 token that share a scale."""


class Settings:
    def __init__(
        self,
        world_size: int,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        max_tokens: int,
        private_tokens: int,
        max_rows: int | None,
        dtype: torch.dtype,
    ) -> None:
        self.world_size, self.num_experts = integer("world_size", world_size, 1), integer("num_experts", num_experts, 1)
        self.top_k, self.hidden_size = integer("top_k", top_k, 1, MAX_TOP_K), integer("hidden_size", hidden_size, 1)
        self.max_tokens, self.dtype = integer("max_tokens", max_tokens, 1), dtype
        self.private_tokens = min(integer("private_tokens", private_tokens), max_tokens)
        self.max_rows = world_size * max_tokens * top_k if max_rows is None else integer("max_rows", max_rows, 1)
        if self.num_experts % self.world_size:
            raise ValueError(f"{self.num_experts} experts cannot be shared evenly among {self.world_size} ranks")
        if self.max_tokens * self.top_k >= 1 << 31:
            raise ValueError(f"max_tokens times top_k must be below 2^31, and is {self.max_tokens * self.top_k:,}")
        if self.dtype not in (torch.bfloat16, torch.float8_e4m3fn):
            raise ValueError(f"dtype must be torch.bfloat16 or torch.float8_e4m3fn, not {self.dtype!r}")

    @property
    def planes(self) -> list[tuple[torch.dtype, int]]:
        """The dtype and width of each tensor that has a row for every token: the values, and for FP8 their scales."""
        scales = [(torch.float32, -(-self.hidden_size // SCALE_BLOCK))] * (self.dtype == torch.float8_e4m3fn)
        return [(self.dtype, self.hidden_size), *scales]

    def as_text(self) -> dict[str, str]:
        return {name: str(value) for name, value in vars(self).items()}
