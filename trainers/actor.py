"""The reference trainer: one FSDP2 rank that takes GRPO steps and sends its own shards to the rollouts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import ray
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from weightsync.channel.store import serve
from weightsync.trainers import grpo, process_group
from weightsync.trainers.sender import Sender, SyncReport

T = TypeVar("T")

MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Runs as a Ray actor. Every rank gets every call, except `listen`."""

    def __init__(self, rank: int, *, dp: int, fsdp: int, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._rank = rank
        self._mesh_shape = (dp, fsdp)
        self._world_size = dp * fsdp
        self._device = torch.device(device)  # Ray shows an actor only its own GPU.

    def listen(self) -> process_group.Address:
        """On rank 0: where the ranks will meet."""
        self._store = serve(ray.util.get_node_ip_address(), 0)  # type: ignore[no-untyped-call]
        return self._store.host, self._store.port

    def start(
        self,
        address: process_group.Address,
        source: str | PreTrainedConfig,
        *,
        resume: Path | None,
        channel: str,
        transport: str,
        archive: str | None,
        learning_rate: float,
        seed: int,
        stage_timeout_s: float,
        silence_s: float,
    ) -> None:
        """`source` names a model, or is the config of one to initialise from `seed`. `resume` is a `checkpoint`."""
        process_group.join(
            address, rank=self._rank, world_size=self._world_size, device=self._device.type, timeout_s=stage_timeout_s
        )
        torch.manual_seed(seed)  # The same on every rank, since each keeps its own slice of what it builds.
        self._model = _load(source)
        mesh = init_device_mesh(self._device.type, self._mesh_shape, mesh_dim_names=("dp", "fsdp"))
        blocks = self._model._no_split_modules or ()
        for module in reversed(list(self._model.modules())):
            if type(module).__name__ in blocks or module is self._model:
                fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=learning_rate, weight_decay=0.0, fused=True)
        if resume:
            self._restore(resume)
        # A dead replica must not hold up training. The driver reads each report, and replaces whoever it lacks.
        self._sender = Sender(
            self._model, channel, transport=transport, min_replicas=0, timeout=silence_s, archive=archive
        )

    def train(self, batch: Sequence[grpo.Sample]) -> None:
        mine = batch[self._rank :: self._world_size]
        loss = grpo.loss(grpo.reply_logprobs(self._model, mine, self._device), mine)
        # FSDP averages gradients over ranks, so this makes a mean over the whole batch's tokens.
        torch.autograd.backward(loss * self._world_size / sum(len(sample.reply) for sample in batch))
        nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def sync(self, step: int) -> SyncReport:
        return self._sender.sync(step)

    def close(self) -> None:
        self._sender.close()

    def checkpoint(self, folder: Path) -> None:
        """Each rank writes its own shards of the model and the optimizer."""
        state_dict_saver.save(self._state(), checkpoint_id=folder)

    def save(self, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
        whole = get_model_state_dict(self._model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if self._rank == 0:
            for alias in self._model.all_tied_weights_keys:  # Gathering gave each name its own copy.
                del whole[alias]
            self._model.save_pretrained(folder, state_dict=whole)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)

    def inspect(self, function: Callable[[nn.Module], T]) -> T:
        return function(self._model)

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self._model, self._optimizer)
        return {"model": model, "optimizer": optimizer}

    def _restore(self, folder: Path) -> None:
        state = self._state()
        # A parameter that has never had a gradient has no optimizer state in the checkpoint.
        state_dict_loader.load(state, checkpoint_id=folder, planner=DefaultLoadPlanner(allow_partial_load=True))
        set_state_dict(
            self._model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def _load(source: str | PreTrainedConfig) -> PreTrainedModel:
    """In fp32, since an RL step is too small for bf16 to record, and with dropout off, as in the rollouts."""
    model: PreTrainedModel
    if isinstance(source, str):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(source, dtype=torch.float32)  # type: ignore[no-untyped-call]
    model.train(False)
    return model
