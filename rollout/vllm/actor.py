"""The job's rollout on vLLM: one replica, which takes new weights between the engine's steps."""

import copy
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from weightsync.errors import UsageError
from weightsync.rollout.actor import Generated
from weightsync.rollout.decode import Replies
from weightsync.rollout.vllm import local
from weightsync.rollout.vllm.follower import Follower

T = TypeVar("T")

Observation = tuple[T, list[dict[int, float]]]
"""What a function makes of an engine's model, and the engine's `local.answers`."""


class VllmRollout:
    """Runs as a Ray actor, and takes the same orders as `Rollout`."""

    def __init__(
        self, config: PreTrainedConfig, *, replica: str, dtype: str, device: str, threads: int, seed: int
    ) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
        self._config = copy.deepcopy(config)
        architecture: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self._config.architectures = [architecture.__name__]
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or local.MAX_TOKENS
        self._arguments: dict[str, Any] = {"dtype": dtype, "seed": seed, "max_tokens": min(positions, local.MAX_TOKENS)}
        self._replica, self._device = replica, device
        self._pauses_s: list[float] = []
        # By the trainer's step. Dropping one would end the process group that all engines in a process share.
        self._cold: dict[int | None, Any] = {}

    def start(self, *, channel: str, transport: str, silence_s: float) -> None:
        if (found := local.device()) != self._device:
            raise UsageError(
                f"device: {self._device}, but the installed vLLM runs on {found or 'no device here'}; "
                f"install its build for {self._device}, or change `device`"
            )
        # No checkpoint is read: the weights are noise until the first version arrives.
        with tempfile.TemporaryDirectory(prefix="weightsync-vllm-") as folder:
            self._config.save_pretrained(folder)
            self._llm = local.start(Path(folder), load_format="dummy", **local.FOLLOWING, **self._arguments)
        self._llm.apply_model(_clear_embeddings)
        self._follower = Follower(self._llm, channel, replica=self._replica, transport=transport, timeout=silence_s)

    def generate(
        self, prompts: Sequence[Sequence[int]], *, group_size: int, num_tokens: int, min_version: int
    ) -> Generated:
        """No token comes from weights older than `min_version`. Newer ones are taken up as they arrive."""
        from vllm import SamplingParams

        self._pauses_s = []
        self.swap(min_version)
        engine = self._llm.llm_engine
        # With no temperature or truncation, vLLM's log-probabilities are those of the distribution that it samples.
        sampling = SamplingParams(max_tokens=num_tokens, logprobs=0, ignore_eos=True, detokenize=False)
        shape = (len(prompts) * group_size, num_tokens)
        tokens, logprobs = torch.empty(shape, dtype=torch.int64), torch.empty(shape)
        versions, drawn = torch.empty_like(tokens), [0] * len(tokens)
        for row in range(len(tokens)):
            engine.add_request(str(row), {"prompt_token_ids": list(prompts[row // group_size])}, sampling)
        while engine.has_unfinished_requests():
            version = self.swap()
            for output in engine.step():
                row, reply = int(output.request_id), output.outputs[0]
                for column in range(drawn[row], len(reply.token_ids)):
                    tokens[row, column] = token = reply.token_ids[column]
                    logprobs[row, column], versions[row, column] = reply.logprobs[column][token].logprob, version
                drawn[row] = len(reply.token_ids)
        if min(drawn) < num_tokens:
            limit = self._arguments["max_tokens"]
            raise UsageError(f"vLLM cut a reply short; a prompt and its {num_tokens} tokens must fit in {limit}")
        groups = zip(*(torch.split(each, group_size) for each in (tokens, logprobs, versions)), strict=True)
        # Pickling a view would send all the groups with each.
        return Generated([Replies(*(each.clone() for each in group)) for group in groups], self._pauses_s)

    def swap(self, min_version: int | None = None) -> int:
        served, start = self._follower.version, time.perf_counter()
        version = self._follower.swap(min_version)
        if version != served:
            self._pauses_s.append(time.perf_counter() - start)
        return version

    def beside_cold(self, checkpoint: Path, function: Callable[[nn.Module], T]) -> list[Observation[T]]:
        """Of an engine that is started on `checkpoint` and knows nothing of weightsync, and then of this one."""
        if (step := self._follower.step) not in self._cold:
            self._cold[step] = local.start(checkpoint, **self._arguments)
        return [(llm.apply_model(function)[0], local.answers(llm)) for llm in (self._cold[step], self._llm)]


def _clear_embeddings(model: nn.Module) -> None:
    """vLLM pads them with rows that no version writes and no token reads. After a cold start those hold zeros."""
    for module in model.modules():
        if hasattr(module, "num_embeddings_padded"):
            module.get_parameter("weight").data.zero_()
