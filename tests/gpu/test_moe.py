"""Dispatch and combine with tensors on a GPU. In emulation the engine's kernels are lazy, but torch's own are not."""

from functools import partial

import pytest
import torch

from tests.channels import BRIEF_S, PATIENCE_S, assert_same_bits, in_background
from tests.gpu.rigs import Real
from tests.rollout.moe.rig import FP8, ROUTINGS, Round, exchanges, results
from tests.transports import on_each

transport = on_each("shm", "tcp", "efa-shuffled")
SIZES = {"max_tokens": 4, "private_tokens": 2, "top_k": 2, "num_experts": 6}  # Triton's interpreter is slow.


def device_of(gpu):
    return "cuda" if isinstance(gpu, Real) else gpu.device


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_a_gpu_gives_the_oracles_bits(gpu, transport, dtype):
    with exchanges(2, device=device_of(gpu), transport=transport, dtype=dtype, **SIZES) as ranks:
        for seed, routing in enumerate(["full", "one expert"]):
            Round(2, seed, routing, dtype, **SIZES).play_all(ranks, halves=seed, put=gpu.put, get=gpu.get)


def test_every_kind_of_routing(gpu):
    with exchanges(3, device=device_of(gpu), transport="shm", **SIZES) as ranks:
        for seed, routing in enumerate(ROUTINGS):
            Round(3, seed, routing, **SIZES).play_all(ranks, halves=seed % 2, put=gpu.put, get=gpu.get)


@pytest.mark.parametrize("private_tokens", [0, 2, 4])
def test_tokens_leave_only_after_the_work_that_makes_them(gpu, private_tokens):
    values, far = torch.randn(4, 160).bfloat16(), torch.tensor([[3, 4]]).expand(4, 2)
    source, tokens = gpu.put(values), gpu.put(torch.zeros_like(values))
    with exchanges(2, device=device_of(gpu), transport="shm", **SIZES | {"private_tokens": private_tokens}) as ranks:
        gpu.assign(tokens, source)
        ranks[0].dispatch_send(tokens, far)
        assert_same_bits(gpu.get(ranks[1].dispatch(tokens[:0], far[:0]).tokens), values.repeat(2, 1))


def test_peers_are_not_let_in_again_while_a_pass_may_still_read(emulated):
    none, nowhere = emulated.put(torch.zeros(0, 160, dtype=torch.bfloat16)), torch.zeros(0, 2, dtype=torch.int64)
    with exchanges(2, device=emulated.device, transport="shm", **SIZES) as ranks:
        for exchange in ranks:
            exchange.dispatch_send(none, nowhere)
        with emulated.held():
            results(exchange.dispatch_recv for exchange in ranks)
            sending = [in_background(exchange.combine_send, none) for exchange in ranks]
            with pytest.raises(TimeoutError):
                sending[0].result(BRIEF_S)
        for call in sending:
            call.result(PATIENCE_S)


@pytest.mark.gpu
def test_many_rounds_at_a_real_models_size():
    gpu, sizes = Real(), {"num_experts": 256, "top_k": 8, "hidden_size": 7168, "max_tokens": 128, "private_tokens": 32}
    drawn = [Round(2, seed, routing, **sizes) for seed, routing in enumerate(ROUTINGS)]

    def play(exchange):
        for turn, each in enumerate(drawn * 5):
            each.play(exchange, halves=turn % 3, put=gpu.put, get=gpu.get)

    with exchanges(2, device="cuda", **sizes) as ranks:
        results(partial(play, exchange) for exchange in ranks)
