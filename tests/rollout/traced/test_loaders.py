"""What a loader only copies goes straight to its place. All else goes through the loader."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod

import pytest
import torch
from torch import nn

import weightsync as ws
from tests.channels import MODES, Ranks, assert_same_bits, deliver, split, together, train, trained
from tests.channels import channel as channel
from tests.rollout.traced.engines import Engine, assert_same_state, copy_by_name, follow, meta, traced
from weightsync.rollout.traced.catalog import Spec
from weightsync.rollout.traced.probes import probe
from weightsync.weights import boxes

SHAPES = {"a.weight": (4, 6), "b.weight": (4, 6)}
FP8 = torch.float8_e4m3fn


def only_a(load):
    """An engine that loads `a.weight` with `load(parameter, tensor)`, and copies `b.weight`."""

    def dispatch(engine, name, tensor):
        return load(engine.a.weight, tensor) if name == "a.weight" else copy_by_name(engine, name, tensor)

    return partial(Engine, SHAPES, dispatch)


def in_a_thread(load):
    def run(*args):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(load, *args).result()

    return run


def decay(param, tensor):
    """As Mamba2 loads `A_log`."""
    param.data.copy_(tensor)
    param.data.copy_(-torch.exp(param))


def assign(param, tensor):
    param.data = tensor


def overwrite(param, tensor):
    param.copy_(tensor)
    param[1:3].copy_(tensor[:2])


def through_a_buffer(param, tensor):
    param.copy_(torch.empty(4, 6).copy_(tensor))


def behind_torchs_back(param, tensor):
    param.copy_(tensor)
    thread = threading.Thread(target=lambda: param.view(torch.uint8)[3, 5].bitwise_xor_(1))
    thread.start()
    thread.join()


COPIES = {
    "plain": lambda param, tensor: param.copy_(tensor),
    "assigned": lambda param, tensor: param.data.__setitem__(slice(None), tensor.data.to(param.device, param.dtype)),
    "cast": lambda param, tensor: param.copy_(tensor.double().contiguous().clone()),
    "transposed": lambda param, tensor: param.view(6, 4).copy_(tensor.t()),
    "flat": lambda param, tensor: param.view(-1).copy_(tensor.flatten()),
    "halves swapped": lambda param, tensor: param.copy_(torch.cat(tensor.chunk(2)[::-1])),
    "heads interleaved": lambda param, tensor: param.copy_(tensor.view(2, 2, 6).transpose(0, 1).reshape(4, 6)),
    "padded": lambda param, tensor: (param[:3].copy_(tensor[1:]), param[3:].fill_(0)),
    "threaded": in_a_thread(lambda param, tensor: param.copy_(tensor.narrow(0, 0, 4))),
}
COMPUTATIONS = {
    "scaled": lambda param, tensor: param.copy_(tensor * 2),
    "scaled in place": lambda param, tensor: param.copy_(tensor.mul_(2)),
    "rounded": lambda param, tensor: param.copy_(tensor.bfloat16()),
    "broadcast": lambda param, tensor: param.copy_(tensor[0]),
    "item": lambda param, tensor: param.fill_(tensor[0, 0].item()),
    "numpy": lambda param, tensor: param.copy_(torch.from_numpy(tensor.numpy() + 1)),
    "masked": lambda param, tensor: param.fill_(tensor[tensor > 0].sum()),
    "changed afterwards": decay,
    "changed in a thread": in_a_thread(decay),
    "one bit changed unseen": behind_torchs_back,
    "cleared first": lambda param, tensor: param.zero_().copy_(tensor),
    "assigned": assign,
    "overwritten": overwrite,
    "buffered": through_a_buffer,
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_go_straight_to_their_place(channel, kind):
    assert follow(channel, only_a(COPIES[kind]), SHAPES, replica="a").whole == {}


@pytest.mark.parametrize("kind", COMPUTATIONS)
def test_only_the_tensor_that_is_not_merely_copied_goes_through_the_loader(channel, kind):
    assert list(follow(channel, only_a(COMPUTATIONS[kind]), SHAPES).whole) == ["a.weight"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.uint8, torch.int64])
def test_one_changed_bit_is_found_in_any_dtype(channel, dtype):
    make = partial(only_a(behind_torchs_back), dtype=dtype)
    assert list(follow(channel, make, SHAPES, dtype).whole) == ["a.weight"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, FP8, torch.uint8, torch.int8, torch.bool])
def test_the_probes_differ_in_every_element_and_from_an_unwritten_one(dtype):
    first, second, again = (probe("w", Spec((4096,), dtype), side, torch.device("cpu")) for side in (0, 1, 0))
    assert_same_bits(first, again)
    assert (first.double() != second.double()).all()
    assert len(first.double().unique()) >= (2 if dtype is torch.bool else 120)
    assert not (torch.cat([first, second]).view(torch.uint8).view(8192, -1) == 0xFF).all(1).any()


@pytest.mark.parametrize("mode", MODES)
def test_each_rank_receives_only_its_own_boxes(channel, mode):
    shapes = {"q": (8, 6), "kv": (2, 6), "o": (6, 8), "A_log": (4,), "experts.0": (3, 3), "experts.1": (3, 3)}

    def load(rank, engine, name, tensor):
        if name in ("q", "kv"):
            (engine.qkv[:4] if name == "q" else engine.qkv[4:]).copy_(tensor.chunk(2)[rank] if name == "q" else tensor)
        elif name == "o":
            engine.o.copy_(tensor[:, 4 * rank : 4 * rank + 4].T)
        elif name == "A_log":
            decay(engine.A, tensor.chunk(2)[rank])
        elif name == f"experts.{rank}":
            engine.experts[0].copy_(tensor)

    def make(rank):
        return Engine({"qkv": (6, 6), "o": (4, 6), "A": (2,), "experts": (1, 3, 3)}, partial(load, rank))

    models, source = [make(0), make(1)], split(trained(0, shapes), 3)
    options = {"replica": "a", "world_size": 2, "mode": mode}
    opening = together(partial(traced, channel, models[rank], meta(shapes), rank=rank, **options) for rank in (0, 1))
    replica, trainers = Ranks(each.result() for each in opening), channel.trainers(source)
    for version in (1, 2):
        train(source, version)
        reports = deliver(trainers, replica)
        assert sum(report.nbytes for report in reports) == 2 * 4 * (24 + 12 + 24 + 4 + 9)
        for rank, model in enumerate(models):
            cold = make(rank)
            cold.load_weights(trained(version, shapes).items())
            assert_same_state(model, cold)
            assert model.given == ["A_log"] * version


@pytest.mark.parametrize("kind", ["halves swapped", "changed afterwards"])
def test_a_model_made_in_inference_mode_is_traced_alike(channel, kind):
    make = torch.inference_mode()(only_a((COPIES | COMPUTATIONS)[kind]))
    assert bool(follow(channel, make, SHAPES).whole) == (kind in COMPUTATIONS)


def test_a_loader_that_insists_on_a_complete_checkpoint_gets_one(channel):
    class Strict(Engine):
        def load_weights(self, weights):
            weights = dict(weights)
            self.a.weight.copy_(weights["a.weight"] + 1)
            self.b.weight.copy_(weights["b.weight"])

    assert list(follow(channel, partial(Strict, SHAPES), SHAPES).whole) == list(SHAPES)


def test_a_copy_that_the_loader_derives_is_derived_again(channel):
    class Absorbing(Engine):
        def load_weights(self, weights):
            weights = dict(weights)
            super().load_weights(weights.items())
            if "a.weight" in weights:
                self.absorbed, self.largest = self.a.weight.T.contiguous(), float(self.a.weight.max())

    receiver = follow(channel, partial(Absorbing, SHAPES), SHAPES)
    assert list(receiver.whole) == ["a.weight"]


def test_tied_weights_are_written_once(channel):
    def make():
        model = Engine(SHAPES)
        model.b.weight = model.a.weight
        return model

    model, source = make(), trained(1, {"a.weight": (4, 6)})
    receiver = traced(channel, model, meta(SHAPES))
    assert deliver(channel.sender(source), receiver).nbytes == 4 * 24
    assert_same_bits(model.b.weight, source["a.weight"])


@pytest.mark.parametrize("seed", range(40))
def test_any_view_is_located_in_its_tensor(seed):
    rng = random.Random(seed)
    shape = tuple(rng.choice([1, 2, 4, 6]) for _ in range(rng.randrange(4)))
    whole = torch.arange(prod(shape)).view(shape)
    view = whole.view(2, -1) if prod(shape) > 1 and rng.random() < 0.5 else whole
    for dim, size in enumerate(view.shape):
        start = rng.randrange(size)
        view = view.narrow(dim, start, rng.randint(1, size - start))
    view = view.permute(rng.sample(range(view.ndim), view.ndim))
    located = boxes.locate(view, shape, view.clone())
    assert sum(box.view.numel() for box in located.boxes) == view.numel()
    for part, offset in located.boxes:
        assert torch.equal(
            part, whole[tuple(slice(at, at + size) for at, size in zip(offset, part.shape, strict=True))]
        )


# ---- Refusals ----


def test_a_checkpoint_that_the_loader_refuses_leaves_the_model_as_it_was(channel):
    model = Engine(SHAPES)
    with pytest.raises(ws.PlanError, match=r"load_weights raised .* c\.weight"):
        traced(channel, model, meta(SHAPES | {"c.weight": (2,)}))
    assert_same_state(model, Engine(SHAPES))
    assert model.given == []


def test_a_loader_that_cannot_be_repeated_is_refused(channel):
    def load(engine, name, tensor):
        engine.total.add_(tensor.sum())
        copy_by_name(engine, name, tensor)

    model = Engine(SHAPES, load)
    model.total = torch.zeros(())
    with pytest.raises(ws.PlanError, match=r"total: .*after_load"):
        traced(channel, model, meta(SHAPES))
    assert model.total == 0


def test_weights_that_have_moved_are_reported(channel):
    model = Engine(SHAPES)
    receiver, sender = traced(channel, model, meta(SHAPES)), channel.sender(trained(1, SHAPES))
    model.a.weight.data = model.a.weight.data.clone()
    with pytest.raises(ws.PlanError, match=r"a\.weight: it has been given other memory"):
        receiver.swap(sender.sync().version)


def test_what_is_no_engine_is_refused(channel):
    with pytest.raises(TypeError, match="load_weights"):
        traced(channel, nn.Linear(2, 2), meta(SHAPES))
    with pytest.raises(ws.PlanError, match="to_empty"):
        traced(channel, Engine(SHAPES).to("meta"), meta(SHAPES))
