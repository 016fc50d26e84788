"""A transformers Qwen3-MoE block whose experts are shared among processes, before and after a weight sync."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import linear, silu

import weightsync as ws
from tests.channels import PATIENCE_S, Channel
from weightsync.rollout.moe import ExpertExchange

EXPERTS, TOP_K, HIDDEN, WIDTH = 16, 4, 64, 32
BLOCK = "model.layers.0.mlp"
MANUAL = Path(__file__).parents[3] / "docs/moe.md"

_kept = {}  # By a worker, between its calls.


def model():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": WIDTH}
    config = Qwen3MoeConfig(
        vocab_size=8, hidden_size=HIDDEN, num_hidden_layers=1, num_attention_heads=4, norm_topk_prob=True, **sizes
    )
    return Qwen3MoeForCausalLM(config).bfloat16().requires_grad_(False)


def redraw(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / 8)


def join(rank, world_size, path, transport):
    """The rank has memory for its own experts only, and gets their values from the trainer."""
    options = {"rank": rank, "world_size": world_size, "store": dist.FileStore(path), "transport": transport}
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN, "max_tokens": 40, "private_tokens": 8}
    exchange = ExpertExchange(**options, **sizes, timeout=PATIENCE_S)
    shapes = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    weights = {
        f"{BLOCK}.experts.{expert}.{name}.weight": torch.zeros(shape, dtype=torch.bfloat16)
        for expert in exchange.local_experts
        for name, shape in shapes.items()
    }
    receiver = ws.Receiver(weights, "policy", replica="ep", **options, timeout=PATIENCE_S)
    _kept.update(exchange=exchange, weights=weights, receiver=receiver)


def forward(version, tokens, experts, router_weights):
    exchange = _kept["exchange"]
    assert _kept["receiver"].swap(version) == version
    got = exchange.dispatch(tokens, experts)
    outputs = []
    for expert, group in zip(exchange.local_experts, got.tokens.split(got.counts.tolist()), strict=True):
        gate, up, down = (_kept["weights"][f"{BLOCK}.experts.{expert}.{n}_proj.weight"] for n in ("gate", "up", "down"))
        outputs.append(linear(silu(linear(group, gate)) * linear(group, up), down))
    return exchange.combine(torch.cat(outputs), router_weights).clone()


def leave():
    _kept["exchange"].close()
    _kept["receiver"].close()
    _kept.clear()


@pytest.mark.parametrize(("world_size", "transport"), [(2, "shm"), (2, "tcp"), (4, "shm")])
def test_the_output_is_the_single_process_blocks_at_each_version(workers, tmp_path, world_size, transport):
    def on_all(call, arguments):
        return [each.result() for each in [workers[rank].submit(call, *own) for rank, own in enumerate(arguments)]]

    path, trainer, earlier = str(tmp_path / "store"), model(), torch.zeros(())
    block, lengths = trainer.get_submodule(BLOCK), [40, 7, 0, 23][:world_size]
    tokens = torch.randn(sum(lengths), HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    redraw(block.gate, 0)
    on_all(join, [(rank, world_size, path, transport) for rank in range(world_size)])
    with Channel(store=dist.FileStore(path)) as channel:
        sender = channel.sender(trainer)
        for version in 1, 2:
            redraw(block.experts, version)
            assert sender.sync().version == version
            _, weights, experts = block.gate(tokens)
            parts = zip(*(each.split(lengths) for each in (tokens, experts, weights)), strict=True)
            got = torch.cat(on_all(forward, [(version, *part) for part in parts])).float()

            # The block rounds each product and each partial sum to bf16, where the exchange rounds once.
            expected = block(tokens[None])[0].float()
            step = expected.abs().amax(1, keepdim=True) / 128
            assert ((got - expected).abs() <= 2 * step).all()
            assert ((got - earlier).abs() > 20 * step).any(1).all()
            earlier = got
        on_all(leave, [()] * world_size)


def run_example():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {"store": dist.distributed_c10d._get_default_store()}
    exec(example, names)
    scaled = names["tokens"].float()[:, None] * (names["experts"][..., None] + 1)
    return names["combined"], (scaled.bfloat16().float() * names["weights"][..., None]).sum(1).bfloat16()


def test_the_manuals_example_runs(workers):
    for combined, expected in workers.run(run_example, 2):
        torch.testing.assert_close(combined, expected)
