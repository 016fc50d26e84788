"""A vLLM engine of one rank in this process, as the RL job and the benchmark run it. Importing this costs nothing."""

import os
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

from weightsync.errors import UsageError

FOLLOWING: dict[str, Any] = {"weight_transfer_config": {"backend": "weightsync"}}
MAX_TOKENS = 128
"""Of a prompt and its reply."""

_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Or every engine on a machine takes the same cores.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
}
_ANSWER_PROMPTS, _ANSWER_TOKENS, _ANSWER_CHOICES = 4, 4, 5


def require(user: str, otherwise: str = "") -> None:
    spec = find_spec("vllm")
    if not (spec and spec.origin):  # Any folder called vllm has a spec.
        raise UsageError(
            f"{user} needs vLLM, which is not installed; `pip install vllm` (it is tested with 0.35.0, and without a "
            f"GPU it takes vLLM's CPU build){otherwise}"
        )


def device() -> str:
    """The kind of device that this vLLM was built for, and has found. The first call imports vLLM."""
    os.environ.update(_ENVIRONMENT | dict(os.environ) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from vllm.platforms import current_platform

    return str(current_platform.device_type)


def start(folder: Path, *, max_tokens: int = MAX_TOKENS, **arguments: Any) -> Any:
    """An `LLM` that takes and gives token ids. It leaves room on its device for a second one."""
    on_cpu = device() == "cpu"
    from vllm import LLM

    return LLM(
        str(folder),
        async_scheduling=False,  # So that no step is under way between two calls of `step`.
        enforce_eager=True,
        generation_config="vllm",
        gpu_memory_utilization=0.1 if on_cpu else 0.35,
        kv_cache_memory_bytes=256 << 20 if on_cpu else None,
        max_model_len=max_tokens,
        max_num_batched_tokens=4 * MAX_TOKENS,
        max_num_seqs=MAX_TOKENS,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        **arguments,
    )


def answers(llm: Any) -> list[dict[int, float]]:
    """The likeliest tokens and their log-probabilities, at each step of greedy replies to fixed prompts.

    Engines that serve the same weights on the same hardware give the same, to the last bit.
    """
    from vllm import SamplingParams

    config, random = llm.llm_engine.model_config, Random(0)
    vocabulary, length = config.get_vocab_size(), min(16, config.max_model_len - _ANSWER_TOKENS)
    choices = min(_ANSWER_CHOICES, vocabulary)
    greedy = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, logprobs=choices, ignore_eos=True)
    prompts = [{"prompt_token_ids": random.choices(range(vocabulary), k=length)} for _ in range(_ANSWER_PROMPTS)]
    return [
        {token: each.logprob for token, each in step.items()}
        for output in llm.generate(prompts, greedy, use_tqdm=False)
        for step in output.outputs[0].logprobs
    ]
