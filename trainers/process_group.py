"""Forms a torch.distributed group out of actors that share nothing but rank 0's address."""

import ipaddress
import os
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore  # torch.distributed does not export it to type checkers.

Address = tuple[str, int]


def join(address: Address, *, rank: int, world_size: int, device: str, timeout_s: float) -> None:
    host, port = address
    if ipaddress.ip_address(host).is_loopback:
        # Both libraries would otherwise listen on an address that the network can reach.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    timeout = timedelta(seconds=timeout_s)
    store = TCPStore(host, port, timeout=timeout)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
