"""Any routing gives the oracle's bits, on every transport."""

import random
import time
from functools import partial

import pytest
import torch

from tests.channels import assert_same_bits
from tests.rollout.moe.rig import FP8, ROUTINGS, Round, exchanges, results
from tests.transports import WIRINGS, on_each
from weightsync.engine import Link

transport = on_each("shm", "tcp", *WIRINGS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_every_kind_of_routing_on_every_transport(transport, dtype):
    with exchanges(3, transport=transport, dtype=dtype) as ranks:
        assert ranks[1].transports == {0: transport, 2: transport}
        for seed, routing in enumerate(ROUTINGS * 2):
            Round(3, seed, routing, dtype).play_all(ranks, halves=seed >= len(ROUTINGS))


def test_writes_that_are_long_enough_to_be_cut_and_striped(transport):
    sizes = {"hidden_size": 7168, "max_tokens": 90, "private_tokens": 20, "top_k": 2}
    with exchanges(2, transport=transport, **sizes) as ranks:
        for seed, routing in enumerate(["full", "one expert"]):
            Round(2, seed, routing, **sizes).play_all(ranks, halves=seed)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape(seed):
    rng = random.Random(seed)
    world_size, dtype = rng.choice([1, 2, 4, 5]), rng.choice([torch.bfloat16, FP8])
    sizes = {
        "num_experts": (num_experts := world_size * rng.choice([1, 2, 7])),
        "top_k": rng.randint(1, min(num_experts, 9)),
        "hidden_size": rng.choice([1, 31, 64, 129, 256]),
        "max_tokens": rng.choice([1, 2, 17]),
        "private_tokens": rng.choice([0, 1, 5, 128]),
    }
    with exchanges(world_size, dtype=dtype, transport="shm", **sizes) as ranks:
        for turn, routing in enumerate(ROUTINGS):
            Round(world_size, 100 * seed + turn, routing, dtype, **sizes).play_all(ranks, halves=rng.random() < 0.5)


def run_ahead(transport, world_size, rounds):
    """Nothing but the exchange itself holds a rank back, and each dawdles at moments of its own."""
    sizes = {"hidden_size": 32, "max_tokens": 6, "private_tokens": 2, "num_experts": 6, "top_k": 2}
    drawn = [Round(world_size, seed, **sizes) for seed in range(61)]

    def play(exchange):
        rng = random.Random(exchange._rank)
        for turn in range(rounds):
            pause = lambda: rng.random() < 0.01 and time.sleep(0.003)  # noqa: E731
            drawn[turn % len(drawn)].play(exchange, halves=rng.random() < 0.5, pause=pause)
        exchange.close()  # While the others may still be in the last round.

    with exchanges(world_size, transport=transport, **sizes) as ranks:
        results(partial(play, exchange) for exchange in ranks)


def test_ranks_that_run_ahead_of_each_other(transport):
    run_ahead(transport, 3, 100)


@pytest.mark.slow
def test_thousands_of_rounds_on_the_same_buffers(transport):
    run_ahead(transport, 3, 2000)


def test_results_are_always_in_the_same_memory_and_may_be_given_back_as_they_are():
    def play(exchange, batch):
        tokens, addresses = batch.tokens, set()
        for _ in range(3):
            got = exchange.dispatch(tokens, batch.experts)
            tokens = exchange.combine(got.tokens.neg_(), torch.tensor([0.5, 1, 0.5]).expand(20, 3))
            addresses.add((got.tokens.data_ptr(), tokens.data_ptr()))
        assert len(addresses) == 1
        exchange.close()
        assert_same_bits(tokens, batch.tokens * -8)

    with exchanges(2) as ranks:
        results(partial(play, *each) for each in zip(ranks, Round(2, 0, "full").batches, strict=True))


def test_tensors_may_be_strided_need_gradients_and_come_from_inference_mode():
    def strided(tensor):
        return tensor.T.contiguous().T.requires_grad_() if tensor.is_floating_point() else tensor.int().T.contiguous().T

    with torch.inference_mode(), exchanges(2) as ranks:
        Round(2, 0, "full").play_all(ranks, put=strided)
        results(partial(torch.inference_mode()(Round(2, 1, "full").play), exchange) for exchange in ranks)


def test_a_tensor_that_was_sent_may_be_given_other_data():
    values, near = torch.randn(10, 160).bfloat16(), torch.zeros(10, 3, dtype=torch.int64)
    with exchanges(1) as (alone,):
        alone.dispatch_send(tokens := values.clone(), near)
        tokens.data = torch.zeros(10, 1, dtype=torch.bfloat16)
        assert_same_bits(alone.dispatch_recv().tokens, values.repeat_interleave(3, 0))


def test_first_tokens_leave_before_the_peers_counts_have_come_and_the_rest_in_one_run(monkeypatch):
    writes, write_pages = [], Link.write_pages

    def recording(link, source, page_bytes, pages, places, *, imm):
        assert places.stride == page_bytes
        writes.append((link, pages.indices.tolist(), places.indices.tolist()))
        return write_pages(link, source, page_bytes, pages, places, imm=imm)

    monkeypatch.setattr(Link, "write_pages", recording)
    tokens, far = torch.randn(10, 160).bfloat16(), torch.tensor([[6, 7, 8]]).expand(10, 3)
    with exchanges(2) as (early, late):
        early.dispatch_send(tokens, far)
        [(link, *first)] = writes
        assert first == [[0, 1, 2, 3], [0, 1, 2, 3]]

        # The rest comes while `early` is in no call. Each token travels once, though it has three experts there.
        assert_same_bits(late.dispatch(tokens[:0], far[:0]).tokens, tokens.repeat(3, 1))
        assert writes[1:] == [(link, [*range(4, 10)], [*range(4, 10)])]

        late.combine_send(tokens.repeat(3, 1))
        assert [places for _, _, places in writes[2:]] == [[*range(30)]]
        early.combine_send(early.dispatch_recv().tokens)
        assert_same_bits(early.combine_recv(torch.tensor([1, 0.5, 0.5]).expand(10, 3)), tokens * 2)
