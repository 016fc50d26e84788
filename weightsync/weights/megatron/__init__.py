"""Read Megatron-Core's GPT models as views of a Hugging Face checkpoint. Tested with megatron-core 0.16.1.

`models` finds them among other modules, `pieces` places their tensors in Megatron's own checkpoint, and `roles` turns
that into Hugging Face's.
"""

from weightsync.weights.megatron.models import check_gathered, is_model, join, separate
from weightsync.weights.megatron.roles import to_checkpoint

__all__ = ["check_gathered", "is_model", "join", "separate", "to_checkpoint"]
