"""vLLM's CPU communicator lacks two collectives, so with DP on experts even a cold engine crashes.

A worker that imports this, as its `worker_extension_cls`, has them. They block as a GPU's do. Loading is untouched.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _gather(communicator, tensor):
    tensors = [None] * communicator.world_size
    torch.distributed.all_gather_object(tensors, tensor.clone(), group=communicator.cpu_group)
    return tensors


def _all_gatherv(self, input_, dim=0, sizes=None):
    if isinstance(input_, torch.Tensor):
        return torch.cat(_gather(self, input_), dim)
    return [_all_gatherv(self, each, dim) for each in input_]


def _reduce_scatterv(self, input_, dim=-1, sizes=None):
    total = sum(_gather(self, input_))
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group].contiguous()


CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv


class Extension:
    pass
