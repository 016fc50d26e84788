"""A trainer that knows nothing of its launcher but torch's environment variables."""

import os

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import weightsync as ws


def main():
    dist.init_process_group("gloo")
    model = nn.Linear(3, 5, bias=False)
    model.weight.data.view(-1)[:] = model.weight.new_tensor(range(15))
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    with ws.Sender(model, "policy", store=os.environ.get("STORE"), timeout=120) as sender:
        for step in (100, 200):
            model.weight.detach().add_(100)
            sender.sync(step)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
