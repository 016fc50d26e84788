"""vLLM's CPU kernel for experts ignores the expert map, so with EP even a cold engine crashes.

A worker that imports this, as its `worker_extension_cls`, maps the experts' numbers first. Loading is untouched.
"""

import inspect

from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


def _apply_local(*arguments, **keywords):
    given = inspect.signature(_apply).bind(*arguments, **keywords).arguments
    local = given["expert_map"][given["topk_ids"].long()].to(given["topk_ids"].dtype)
    _apply(**given | {"topk_ids": local.clamp(min=0), "topk_weights": given["topk_weights"] * (local >= 0)})


CPUUnquantizedExperts.apply = _apply_local


class Extension:
    pass
