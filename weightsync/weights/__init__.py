"""From what the user holds (a module, a mapping or shards) to shards.

`sources` is the main path. It finds the tensors (`modules`, `names`), places them in their whole tensors (`dtensor`,
`boxes`), and joins FP8 values with their `scales`. `hf`, `megatron` and `peft` each know one library's models, the
first two by `tracing` its code. `watch` follows the tensors from sync to sync.
"""

from weightsync.weights.peft.adapter import adapter_shards
from weightsync.weights.sources import Weights, shards
from weightsync.weights.watch import Watch

__all__ = ["Watch", "Weights", "adapter_shards", "shards"]
