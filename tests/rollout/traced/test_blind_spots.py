"""Loaders whose work does not show in a comparison of two loads of random values."""

from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch
from torch import nn

import weightsync as ws
from tests.channels import assert_same_bits, deliver, train, trained
from tests.channels import channel as channel
from tests.rollout.traced.engines import Engine, copy_by_name, meta, traced

SHAPES = {"a.weight": (4, 6), "b.weight": (4, 6)}


def syncs(channel, receiver):
    source = trained(0, SHAPES)
    sender = channel.sender(source)
    for version in (1, 2):
        train(source, version)
        deliver(sender, receiver)
        yield source


def test_what_the_loader_resets_is_reset_by_each_swap_unless_frozen(channel):
    def load(engine, name, tensor):
        copy_by_name(engine, name, tensor)
        layer = engine.get_submodule(name[0])
        layer.cache, layer.is_packed = None, False

    model, assign = Engine(SHAPES, load), nn.Module.__setattr__
    model.load_weights(trained(0, SHAPES).items())
    receiver = traced(channel, model, meta(SHAPES), frozen="b.*")
    assert receiver.whole == {}
    assert nn.Module.__setattr__ is assign
    model.a.is_packed = model.b.is_packed = True
    for _ in syncs(channel, receiver):
        assert (model.a.cache, model.a.is_packed, model.b.is_packed) == (None, False, True)
        model.a.cache, model.a.is_packed = model.a.weight * 2, True  # As a forward pass would.


def test_a_tensor_that_the_loader_drops_and_a_step_rebuilds_keeps_its_address(channel):
    def load(engine, name, tensor):
        copy_by_name(engine, name, tensor)
        engine.doubled = None

    def after_load(layer):
        if layer is model and model.doubled is None:
            model.doubled = model.a.weight * 2

    model = Engine(SHAPES, load)
    graph = model.doubled = torch.zeros(4, 6)
    for source in syncs(channel, traced(channel, model, meta(SHAPES), after_load=after_load)):
        assert_same_bits(graph, source["a.weight"] * 2)


@pytest.mark.parametrize("read", [lambda weight: weight.tolist(), lambda weight: weight.data.numpy().tolist()])
def test_numbers_that_the_loader_reads_out_of_a_parameter_are_read_again(channel, read):
    def load(engine, name, tensor):
        copy_by_name(engine, name, tensor)
        if name == "a.weight":
            engine.numbers = read(engine.a.weight)

    model = Engine(SHAPES, load)
    for source in syncs(channel, traced(channel, model, meta(SHAPES))):
        assert model.numbers == source["a.weight"].tolist()


@pytest.mark.parametrize(
    ("dtype", "through", "value"),
    [(torch.bfloat16, torch.float16, 1e-9), (torch.float64, torch.float32, 0.1), (torch.int64, torch.int32, 2**40)],
)
def test_a_cast_that_changes_only_rare_values_is_left_to_the_loader(channel, dtype, through, value):
    model = Engine({"w": (4,)}, lambda engine, _, tensor: engine.w.copy_(tensor.to(through)), dtype)
    receiver, source = traced(channel, model, meta({"w": (4,)}, dtype)), torch.full((4,), value, dtype=dtype)
    deliver(channel.sender({"w": source}), receiver)
    assert_same_bits(model.w, source.to(through).to(dtype))


CONTAINERS = {
    "ordered": lambda tensor: OrderedDict(scale=tensor),
    "default": lambda tensor: defaultdict(list, scale=tensor),
    "named": namedtuple("Scales", "scale"),
    "nested": lambda tensor: {"layer": [(tensor,)]},
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_no_random_values_are_left_in_a_container(channel, kind):
    def load(engine, name, tensor):
        (kept if name == "b.weight" else engine.a.weight).copy_(tensor)

    model, kept = Engine({"a.weight": (4, 6)}, load), torch.ones(4, 6)
    model.scales = CONTAINERS[kind](kept)
    model.loop = []
    model.loop.append(model.loop)
    receiver = traced(channel, model, meta(SHAPES))
    assert_same_bits(kept, torch.ones(4, 6))
    for source in syncs(channel, receiver):
        assert_same_bits(kept, source["b.weight"])


def test_an_attribute_that_has_moved_is_reported(channel):
    def load(engine, name, tensor):
        (engine.table if name == "b.weight" else engine.a.weight).copy_(tensor)

    model = Engine({"a.weight": (4, 6)}, load)
    model.table = torch.ones(4, 6)
    receiver = traced(channel, model, meta(SHAPES))
    model.table = model.table.clone()
    with pytest.raises(ws.PlanError, match="table: it has been given other memory"):
        next(syncs(channel, receiver))


@pytest.mark.parametrize("replaced", ["a", "ab"])
def test_tensors_that_share_memory_until_they_are_loaded_are_refused(channel, replaced):
    def load(engine, name, tensor):
        copy_by_name(engine, name, tensor)
        if name[0] in replaced:
            engine.get_submodule(name[0]).scale = tensor.amax()

    model = Engine(SHAPES, load)
    model.a.scale = model.b.scale = torch.ones(())
    with pytest.raises(ws.PlanError, match=r"scale: it shares memory with .*scale"):
        traced(channel, model, meta(SHAPES))
    assert model.a.scale == 1
