"""The names that weightsync takes from inside vLLM."""

import vllm

from weightsync.errors import WeightSyncError

TESTED_VERSION = "0.35.0"

try:
    from vllm.device_allocator import get_mem_allocator_instance
    from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group, get_world_group
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightTransferEngine
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, lifecycle, plan_loads
    from vllm.model_executor.model_loader.reload.direct import direct_reload_active, loadable_tensors, mark_loaded
    from vllm.model_executor.model_loader.reload.lifecycle import start_reload
    from vllm.model_executor.utils import storage_view
except ImportError as error:
    raise WeightSyncError(
        f"weightsync cannot work with vLLM {vllm.__version__} ({error}); it is tested with vLLM {TESTED_VERSION}"
    ) from error

__all__ = [
    "BaseKVCacheMethod",
    "ParamMeta",
    "UnquantizedEmbeddingMethod",
    "UnquantizedLinearMethod",
    "WeightTransferEngine",
    "check_plannable",
    "direct_reload_active",
    "finish_reload",
    "get_pcp_group",
    "get_pp_group",
    "get_tp_group",
    "get_world_group",
    "lifecycle",
    "loadable_tensors",
    "mark_loaded",
    "plan_loads",
    "start_reload",
    "storage_view",
]


def are_weights_asleep() -> bool:
    """Whether this worker's weights and buffers are unmapped. vLLM's `is_sleeping` is true of a mere pause too."""
    try:
        allocator = get_mem_allocator_instance()
    except (AssertionError, RuntimeError):  # The platform or the build has none, and so never unmaps.
        return False
    return any(each.is_asleep and each.tag == "weights" for each in list(allocator.pointer_to_data.values()))
