"""Models small enough to sync for real, with sizes that no mesh divides evenly."""

from weightsync.dryrun.skeleton import Skeleton
from weightsync.models import model_config

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "num_hidden_layers": 3,
    "vocab_size": 101,
}
DENSE = {"model_type": "llama", "attention_bias": True, "tie_word_embeddings": True, **_SIZES}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, **_SIZES}


def skeleton(settings):
    return Skeleton.of(model_config(settings))
