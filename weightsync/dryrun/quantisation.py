"""Which tensors an FP8 rollout holds quantised, and which cuts those allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from weightsync.dryrun.cuts import Cuts
from weightsync.dryrun.mesh import Mesh, working_sizes
from weightsync.dryrun.skeleton import Skeleton
from weightsync.fp8 import Format
from weightsync.weights.scales import declared_format


@dataclass(frozen=True)
class Quantisation:
    """The layers' projections, as in FP8 checkpoints. Such a checkpoint's config may set the block, and exempt some."""

    model: Skeleton
    format: Format
    tensors: dict[int, Cuts]
    """By their number in the skeleton."""

    @classmethod
    def of(cls, model: Skeleton, config: PreTrainedConfig) -> Self:
        settings = getattr(config, "quantization_config", None) or {}
        kept = settings.get("modules_to_not_convert") if settings.get("quant_method") == "fp8" else None
        tensors = {
            number: cuts
            for number, cuts in enumerate(model.tensors)
            if cuts.is_projection and should_convert_module(cuts.names[0].rpartition(".")[0], kept)
        }
        return cls(model, declared_format(settings), tensors)

    @property
    def formats(self) -> dict[str, int]:
        """The format's code, by the checkpoint's names."""
        owners = zip(self.model.whole.names, self.model.owners.tolist(), strict=True)
        return {name: self.format.code for name, owner in owners if owner in self.tensors}

    def faults(self, mesh: Mesh) -> Iterator[str]:
        """Why a replica cannot be laid out so. Only `tp` cuts through a matrix."""
        if not self.tensors:
            yield "quant=fp8 finds no linear layer or expert to quantise in this model; leave it out"
        elif split := next(self._splits(mesh.tp), None):
            valid = working_sizes(
                max(mesh.tp, *(cuts.heads or 0 for cuts in self.model.tensors)),
                lambda tp: not any(self._splits(tp)) and not any(Mesh(tp=tp).faults(self.model)),
            )
            has_experts = any(cuts.is_experts for cuts in self.tensors.values())
            yield f"tp={mesh.tp} {split}; use a tp of {valid}" + (", and ep for more ranks" if has_experts else "")

    def _splits(self, tp: int) -> Iterator[str]:
        for cuts in self.tensors.values():
            if cuts.tp_dim is not None:
                is_rows = cuts.tp_dim == cuts.tensor.ndim - 2
                block, unit = (self.format.rows, "rows") if is_rows else (self.format.columns, "columns")
                extent = cuts.tensor.size(cuts.tp_dim)
                if (each := -(-extent // min(cuts.heads or tp, tp))) % block and each < extent:
                    part = f"{each} of the {extent} {unit} of {cuts.names[0]}"
                    yield f"gives a rank {part}, which splits an FP8 block of {block}"
