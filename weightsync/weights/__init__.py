"""From what the user holds (a module, a mapping or shards) to shards.

`sources` is the main path. It finds the tensors (`modules`, `names`, `adapters`), places them in their whole tensors
(`dtensor`, `boxes`), and gives them the names and shapes of the checkpoint (`checkpoint`, `tracing`).
`watch` follows them from sync to sync. For a sender it also merges LoRA adapters (`merging`, `lora`, `frozen`).
"""

from weightsync.weights.adapter_file import adapter_shards
from weightsync.weights.sources import Weights, shards
from weightsync.weights.watch import Watch

__all__ = ["Watch", "Weights", "adapter_shards", "shards"]
