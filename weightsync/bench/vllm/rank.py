"""A trainer's process. It holds a checkpoint's tensors in its own memory, and sends all of them when told."""

import os
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import weightsync as ws
from weightsync.bench import hosts

TIMEOUT_S = 600.0


class Trainer:
    def __init__(self, namespace: str | None, threads: int) -> None:
        if namespace:
            hosts.enter(namespace)
        del os.environ["WEIGHTSYNC_HOST"]  # It finds its address on its way to the store.
        torch.set_num_threads(threads)
        self._sender: ws.Sender | None = None

    def open(self, folder: Path, device: str, store: str, channel: str) -> None:
        self.close()
        weights: dict[str, torch.Tensor] = {}
        for path in sorted(folder.glob("*.safetensors")):
            weights |= {name: tensor.to(device, copy=True) for name, tensor in load_file(path).items()}
        self._sender = ws.Sender(weights, channel, store=store, delta=False, timeout=TIMEOUT_S)

    def sync(self) -> tuple[float, int, str]:
        """When it began, the bytes sent, and what carried them."""
        assert self._sender
        start_s = time.monotonic()
        report = self._sender.sync()
        return start_s, report.nbytes, ", ".join(report.transports.values())

    def close(self) -> None:
        if self._sender:
            self._sender.close()
