"""Fused tensors, tensors that nothing delivers, and what an engine derives from its weights."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

import weightsync as ws
from tests.channels import MODES, assert_blank, assert_same_bits, deliver, split, train, trained
from tests.channels import channel as channel
from tests.rollout.loading.rig import Uploader
from tests.rollout.traced.engines import Engine, assert_same_state, follow, meta, traced

# ---- Partners ----

HALVES = {"q_a": (6, 8), "other": (3,), "kv_a": (4, 8)}


def fusing(compute):
    def load(engine, name, tensor):
        if name == "other":
            engine.other.copy_(tensor)
            return
        engine.pending[name] = tensor.clone()
        if len(engine.pending) == 2:
            engine.fused.copy_(compute(torch.cat([engine.pending.pop("q_a"), engine.pending.pop("kv_a")])))

    return partial(Engine, {"fused": (10, 8), "other": (3,)}, load)


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(("compute", "whole"), [(torch.clone, set()), (torch.neg, {"q_a", "kv_a"})])
def test_partners_are_fused_in_either_order(channel, order, compute, whole):
    receiver = follow(channel, fusing(compute), {name: HALVES[name] for name in order(HALVES)})
    assert receiver.whole.keys() == whole


@pytest.mark.parametrize("senders", [1, 2, 3])
def test_a_fused_tensor_has_the_same_bits_however_the_trainers_group_its_halves(channel, senders):
    model, source = fusing(torch.neg)(), trained(0, HALVES)
    receiver = traced(channel, model, meta(HALVES))
    trainers = channel.trainers([dict(list(source.items())[rank::senders]) for rank in range(senders)])
    for version in (1, 2):
        train(source, version)
        deliver(trainers, receiver)
        assert_same_bits(model.fused, -torch.cat([source["q_a"], source["kv_a"]]))


def test_half_of_a_fused_tensor_is_never_committed(channel):
    model, half = fusing(torch.neg)(), {"q_a": (6, 8), "other": (3,)}
    with pytest.raises(ws.PlanError, match="fused: load_weights writes nothing"):
        traced(channel, model, meta(half))
    with pytest.raises(ws.PlanError, match="freeze all or none"):
        traced(channel, model, meta(HALVES), frozen="kv_a")
    receiver = traced(channel, model, meta(HALVES))
    with pytest.raises(ws.PlanError, match="kv_a: no trainer"):
        channel.sender(trained(1, half)).sync()
    assert receiver.version == 0
    assert_blank(model.state_dict())
    assert not model.pending


def test_a_parameter_that_is_filled_in_part_must_be_declared_padded(channel):
    make = partial(Engine, {"fused": (10, 8)}, lambda engine, _, tensor: engine.fused[:6].copy_(tensor))
    with pytest.raises(ws.PlanError, match=r"fused: .* 32 of its 80 elements.*padded="):
        traced(channel, make(), meta({"q_a": (6, 8)}))
    assert follow(channel, make, {"q_a": (6, 8)}, padded="fused").whole == {}


# ---- Never delivered ----


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", ["ep", "tp"])
def test_experts_with_their_own_names_arrive_with_gate_before_up(channel, layout, transposed):
    kinds = {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}
    shapes = {f"{expert}.{kind}": shape for expert in range(4) for kind, shape in kinds.items()}
    experts, width = (2, 4) if layout == "ep" else (4, 2)  # This is rank 1 of 2.

    def load(engine, name, tensor):
        expert, kind = name.split(".")
        if (slot := int(expert) - (4 - experts)) >= 0:
            w13, w2 = (each[slot].T if transposed else each[slot] for each in (engine.w13, engine.w2))
            target = w2 if kind == "down" else w13.chunk(2)[kind == "up"]
            target.copy_(tensor.narrow(int(kind == "down"), 4 - width, width))

    sizes = {"w13": (2 * width, 8), "w2": (8, width)}
    model = Engine({name: (experts, *size[:: -1 if transposed else 1]) for name, size in sizes.items()}, load)
    receiver, source = traced(channel, model, meta(shapes), replica="a"), split(trained(0, shapes), 2)
    trainers = channel.trainers(source)
    assert receiver.whole == {}
    for version in (1, 2):
        train(source, version)
        deliver(trainers, receiver)
        gate, up, down = (
            torch.stack([each.flatten() for each in trained(version, shapes).values()]).view(4, 3, 32).unbind(1)
        )
        w13 = torch.cat([each.view(4, 4, 8)[-experts:, -width:] for each in (gate, up)], 1)
        assert_same_bits(model.w13.mT if transposed else model.w13, w13)
        assert_same_bits(model.w2.mT if transposed else model.w2, down.view(4, 8, 4)[-experts:, :, -width:])


def test_a_draft_head_is_reported_unless_frozen_and_only_loaded_buffers_are_written(channel):
    shapes = {"linear.weight": (4, 4), "linear.correction": (4,)}

    def make():
        model = Engine({"linear.weight": (4, 4), "draft.weight": (4, 4)})
        model.linear.register_buffer("correction", torch.zeros(4))
        model.linear.register_buffer("table", torch.arange(8.0), persistent=False)
        model.load = lambda engine, name, tensor: engine.state_dict()[name].copy_(tensor)
        return model

    with pytest.raises(ws.PlanError, match=r"^draft\.weight: load_weights writes nothing.*frozen=`$"):
        traced(channel, make(), meta(shapes))
    assert follow(channel, make, shapes, frozen="draft.*").whole == {}


# ---- Derived state ----

LAYERS = {"live.weight": (8, 8), "still.weight": (8, 8)}
ROTATIONS = {
    "in place": lambda layer: layer.weight.copy_(layer.weight.roll(1, 0)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.roll(1, 0)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.roll(1, 0), False)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_a_post_load_step_runs_once_on_each_written_layer_and_never_on_a_frozen_one(channel, rotation, mode):
    def started_cold(version):
        engine = Engine(LAYERS)
        engine.load_weights((trained(0, LAYERS) | trained(version, {"live.weight": (8, 8)})).items())
        for layer in engine.children():
            ROTATIONS[rotation](layer)
        return engine

    def after_load(layer):
        steps[layer] += 1
        if layer is not model:
            ROTATIONS[rotation](layer)

    model, steps, source = started_cold(0), Counter(), trained(0, LAYERS)
    receiver = traced(channel, model, meta(LAYERS), frozen="still.*", after_load=after_load, mode=mode)
    sender, address = channel.sender(source), model.live.weight.data_ptr()
    for version in (1, 2, 3):
        train(source, version)
        deliver(sender, receiver)
        receiver.swap()
        assert_same_state(model, started_cold(version))
        assert list(steps.items()) == [(model.live, version), (model, version)]
        assert model.live.weight.data_ptr() == address


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by", ["after_load", "load_weights"])
def test_views_kept_of_derived_copies_show_each_version(channel, by, mode):
    def derive(engine):
        if isinstance(engine, Engine):
            engine.w_k, engine.w_v = (half.T.contiguous() for half in engine.kv_b.weight.chunk(2))

    class Deriving(Engine):
        def load_weights(self, weights):
            super().load_weights(weights)
            derive(self)

    shapes = {"kv_b.weight": (16, 4)}
    model, source = (Engine if by == "after_load" else Deriving)(shapes), trained(0, shapes)
    derive(model)
    graph = [each[:] for each in (model.kv_b.weight, model.w_k, model.w_v)]
    receiver = traced(channel, model, meta(shapes), after_load=derive if by == "after_load" else None, mode=mode)
    sender, addresses = channel.sender(source), [view.data_ptr() for view in graph]
    for version in (1, 2, 3):
        train(source, version)
        deliver(sender, receiver)
        kv_b = source["kv_b.weight"]
        for view, expected in zip(graph, (kv_b, kv_b[:8].T, kv_b[8:].T), strict=True):
            assert_same_bits(view, expected)
        assert [each.data_ptr() for each in (model.kv_b.weight, model.w_k, model.w_v)] == addresses


def test_a_step_is_refused_on_a_layer_that_is_frozen_in_part(channel):
    shapes = {"layer.weight": (4, 4), "layer.bias": (4,)}
    with pytest.raises(ws.PlanError, match=r"layer\.weight: frozen values share a module"):
        traced(channel, Engine(shapes), meta(shapes), frozen="*.weight", after_load=print)


def test_after_a_step_has_failed_swap_raises_until_a_newer_version_is_loaded(channel):
    def after_load(layer):
        if receiver.version == 1:
            raise MemoryError

    model, source = Engine(LAYERS), trained(1, LAYERS)
    receiver, sender = traced(channel, model, meta(LAYERS), after_load=after_load), channel.sender(source)
    with pytest.raises(MemoryError):
        receiver.swap(sender.sync().version)
    with pytest.raises(ws.WeightSyncError, match=r"version 1 broke off.*swap\(2\)"):
        receiver.swap()
    assert receiver.swap(sender.sync().version) == 2
    assert_same_bits(model.live.weight, source["live.weight"])


@pytest.mark.parametrize("mode", MODES)
def test_a_small_change_is_not_patched_into_weights_that_a_step_has_rearranged(channel, mode):
    def after_load(layer):
        if layer is not model:
            ROTATIONS["in place"](layer)

    shapes = {"live.weight": (256, 256)}
    model, source = Engine(shapes), trained(1, shapes)
    receiver = traced(channel, model, meta(shapes), after_load=after_load, mode=mode)
    sender = channel.sender(source, delta=True)
    for row in range(4):
        source["live.weight"][row, 7] += 1
        deliver(sender, receiver)
        assert_same_bits(model.live.weight, source["live.weight"].roll(1, 0))


# ---- Loads ----


def test_a_pinned_engine_finishes_each_version_from_the_archive_and_lends_what_arrived(channel, tmp_path):
    Uploader(tmp_path, HALVES).store(1, 2)
    make = fusing(torch.neg)
    pinned, late = make(), make()
    receiver = traced(channel, pinned, meta(HALVES), archive=tmp_path, follow=False)
    for version in 2, 1:
        assert receiver.swap(version=version) == version
        with torch.inference_mode():
            (cold := make()).load_weights(trained(version, HALVES).items())
        assert_same_state(pinned, cold)
    assert traced(channel, late, meta(HALVES), follow=False).swap(version=1) == 1
    assert_same_state(late, cold)
