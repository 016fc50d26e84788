"""Which tensors of a PEFT model need to travel only once. Their digests show if one has been written after all."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Self

from torch import Tensor, nn

from weightsync.shard import Shard, with_scales
from weightsync.weights import modules
from weightsync.weights.dtensor import local_tensor


class Frozen:
    """The frozen ones among a module's tensors, which it knows by their positions and does not keep alive."""

    def __init__(self, names: Iterable[str] = (), positions: Iterable[int] = ()) -> None:
        self.names = frozenset(names)
        self._positions = list(positions)

    @classmethod
    def of(cls, root: nn.Module, tensors: list[Tensor], shards: list[Shard]) -> Self:
        """`tensors` are those of `root`'s slots, and `shards` what they are listed as."""
        tuners: modules.Tuners = []
        tree = list(modules.walk(root, tuners=tuners))
        if not tuners:
            return cls()
        # PEFT merges and unmerges through `.data`, and the round trip changes bits. So what it wraps is never frozen.
        wrapped = tuple(prefix + getattr(layer, "parameter_name", "") for prefix, layer in tuners)
        parameters = {prefix + key for prefix, module in tree for key in module._parameters}
        changing = {
            _storage(tensor)
            for name, tensor in zip(modules.slots(tree), tensors, strict=True)
            if name not in parameters or name.startswith(wrapped) or tensor.requires_grad
        }
        still = set(map(_storage, tensors)) - changing
        moving = {shard.name for shard in shards if any(_storage(s.tensor) not in still for s in with_scales([shard]))}
        positions = (position for position, tensor in enumerate(tensors) if _storage(tensor) in still)
        return cls({shard.name for shard in shards} - moving, positions)

    def is_trained(self, tensors: list[Tensor]) -> bool:
        """Whether any has come to require a gradient, so that `names` is out of date."""
        return any(map(attrgetter("requires_grad"), map(tensors.__getitem__, self._positions)))


def _storage(tensor: Tensor) -> int:
    return int(local_tensor(tensor).untyped_storage()._cdata)
