"""Tiny models, the engines that serve them, and the answers of an engine started cold."""

import os
from contextlib import contextmanager

import torch
import transformers

import weightsync as ws
from weightsync.rollout.vllm import Follower

# vLLM reads these when it starts a process. Two cores cannot be shared out among its workers.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
os.environ.update(ENVIRONMENT | {name: os.environ[name] for name in ENVIRONMENT if name in os.environ})

SMALL = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.1,
    "kv_cache_memory_bytes": 64 << 20,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "skip_tokenizer_init": True,
}
FOLLOWING = {"load_format": "dummy", "weight_transfer_config": {"backend": "weightsync"}}
# Longer than a block of the prefix cache.
PROMPT = [3 + i * i % 89 for i in range(150)]

_COMMON = {
    "hidden_size": 128,
    "initializer_range": 0.1,
    "intermediate_size": 256,
    "max_position_embeddings": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "tie_word_embeddings": False,
    "vocab_size": 101,
}
CONFIGS = {
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 128,
        "n_group": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "topk_group": 1,
        "topk_method": "noaux_tc",
    },
    "llama": {"num_key_value_heads": 1, "attention_bias": True},
    "mamba2": {"chunk_size": 32, "head_dim": 32, "n_groups": 1, "num_heads": 8, "state_size": 16},
    "qwen3_moe": {
        "head_dim": 32,
        "moe_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 2,
    },
}


def make_model(kind, seed, **settings):
    """Random in every element, with norms and biases too."""
    config = transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS.get(kind, {}) | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return perturb(model, seed, 0.05)


def perturb(model, seed, scale):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += scale * torch.randn(tensor.shape, generator=generator)
    return model


class Checkpoints:
    """Two versions of a model, with the cold answer to each. `folder` holds the last."""

    def __init__(self, model, folder, **arguments):
        self.model, self.folder, self.states, self.answers = model, folder, [], []
        for seed in (1, 2):
            self.save(perturb(model, seed, 0.01))
            self.states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
            self.answers.append(cold(folder, **arguments))
        assert self.answers[0] != self.answers[1]

    def save(self, model):
        model.save_pretrained(self.folder)

    def train(self, index):
        """Gives the trainer's model that version."""
        self.model.load_state_dict(self.states[index])

    def check(self, store, **arguments):
        """From dummy weights to each version in turn, serving the one before until the swap."""
        with running(self.folder, **arguments) as llm, ws.Sender(self.model, store=store) as sender:
            before = ask(llm)
            with Follower(llm, store=store) as follower:
                for index, answer in enumerate(self.answers):
                    self.train(index)
                    report = sender.sync()
                    assert ask(llm, is_cached=False) == before != answer
                    assert follower.swap() == report.version
                    assert (before := ask(llm)) == answer
        return report


def start(folder, **arguments):
    """An `LLM` with dummy weights, ready for a `Follower`."""
    from vllm import LLM

    return LLM(str(folder), **SMALL | FOLLOWING | arguments)


@contextmanager
def running(folder, **arguments):
    llm = start(folder, **arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def cold(folder, **arguments):
    """The answer of an engine that reads the checkpoint in `folder`, and knows nothing of weightsync."""
    with running(folder, load_format="auto", weight_transfer_config=None, **arguments) as llm:
        return ask(llm)


def sampling(**settings):
    from vllm import SamplingParams

    return SamplingParams(**{"temperature": 0, "max_tokens": 4, "logprobs": 5, "ignore_eos": True} | settings)


def scores(output):
    """For each new token, the log-probabilities of the likeliest."""
    return [sorted([token, each.logprob] for token, each in step.items()) for step in output.outputs[0].logprobs]


def ask(llm, is_cached=True):
    """Rounding differs between a prompt that is computed whole and one whose start was cached."""
    if not is_cached:
        assert llm.reset_prefix_cache()
    return scores(llm.generate({"prompt_token_ids": PROMPT}, sampling(), use_tqdm=False)[0])
