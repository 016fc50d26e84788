"""Ways to spread a model over a process group of four."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def parallelised(model, layout, columns, rows):
    """`columns` and `rows` name the modules that TP cuts each way."""
    plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    match layout:
        case "ddp":
            return nn.parallel.DistributedDataParallel(model)
        case "fsdp":
            return fully_shard(model, mesh=mesh_of(fsdp=4))
        case "hsdp":
            return fully_shard(model, mesh=mesh_of(dp=2, fsdp=2))
        case "tp":
            return parallelize_module(model, mesh_of(tp=4), plan)
        case "fsdp over tp":
            mesh = mesh_of(fsdp=2, tp=2)
            return fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["fsdp"])
    raise ValueError(layout)


def together(by_rank):
    return [shard for found in by_rank for shard in found]
