"""What all ranks of an exchange must agree on."""

import torch

from weightsync._native.moe import MAX_TOP_K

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
        self.world_size, self.num_experts = _checked("world_size", world_size), _checked("num_experts", num_experts)
        self.top_k, self.hidden_size = _checked("top_k", top_k), _checked("hidden_size", hidden_size)
        self.max_tokens, self.dtype = _checked("max_tokens", max_tokens), dtype
        self.private_tokens = min(_checked("private_tokens", private_tokens, least=0), max_tokens)
        self.max_rows = world_size * max_tokens * top_k if max_rows is None else _checked("max_rows", max_rows)
        if self.num_experts % self.world_size:
            raise ValueError(f"{self.num_experts} experts cannot be shared evenly among {self.world_size} ranks")
        if self.top_k > MAX_TOP_K:
            raise ValueError(f"top_k can be at most {MAX_TOP_K}, not {self.top_k}")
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


def _checked(name: str, value: int, least: int = 1) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return value
