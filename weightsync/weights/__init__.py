"""From what the user holds (a module, a mapping or shards) to shards."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from torch import Tensor, nn

from weightsync.shard import Shard

Weights: TypeAlias = nn.Module | Mapping[str, Tensor] | Iterable[Shard]


def shards(weights: Weights) -> list[Shard]:
    """What a Sender or Receiver would see of `weights`: views, never copies."""
    if isinstance(weights, nn.Module):
        weights = weights.state_dict()
    if isinstance(weights, Mapping):
        return [Shard(name, tensor) for name, tensor in weights.items()]
    return list(weights)


class Watch:
    """Follows weights whose tensors may be reallocated, offloaded or replaced."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights if isinstance(weights, nn.Module | Mapping) else list(weights)
        self._seen: list[object] | None = None

    def shards(self) -> list[Shard]:
        self._seen = self._fingerprint()
        return shards(self._weights)

    def tensors(self) -> list[Tensor]:
        return [shard.tensor for shard in shards(self._weights)]

    def changed(self) -> bool:
        return self._fingerprint() != self._seen

    def _fingerprint(self) -> list[object]:
        return [(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) for tensor in self.tensors()]
