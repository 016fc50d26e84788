import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.weightsync.weights.reference import assert_holds, assert_views, mlp, snapshot
from weightsync import BlockFP8, PlanError, Shard, shards
from weightsync.weights import Watch

MOVES = {
    "data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.clone()),
    "strides": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    "shape": lambda model: setattr(model[0].weight, "data", model[0].weight.data[:2]),
    "to": lambda model: model.to(torch.bfloat16),
    "parameter": lambda model: setattr(model[0], "weight", nn.Parameter(torch.ones(4, 4))),
    "assign": lambda model: model.load_state_dict(snapshot(model), assign=True),
    "submodule": lambda model: setattr(model, "0", nn.Linear(4, 4)),
    "wrapped": lambda model: setattr(model, "0", nn.Sequential(model[0])),
    "added": lambda model: model[0].register_buffer("running", torch.ones(2)),
    "unset": lambda model: setattr(model[0], "bias", None),
    "deleted": lambda model: delattr(model[0], "bias"),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_module_is_followed(move):
    model = mlp(hidden=4)
    watch = Watch(model)
    before = watch.shards()  # Held, so that no address is reused.
    move(model)
    assert watch.changed()
    assert watch.changed()
    assert list(map(id, watch.tensors())) == list(map(id, model.state_dict(keep_vars=True).values()))
    assert_holds(watch.shards(), snapshot(model))
    assert_views(watch.shards(), model)
    assert not watch.changed()
    assert len(before) == 6


@pytest.mark.parametrize(
    "move",
    [
        lambda state: state.update(b=state["b"].clone()),
        lambda state: state.update(b=state["b"].view(torch.int32)),
        lambda state: state.update(c=torch.ones(1)),
        lambda state: state.update(c=state.pop("b")),
        lambda state: state.pop("b"),
    ],
    ids=["replaced", "dtype", "added", "renamed", "removed"],
)
def test_a_mapping_is_followed(move):
    state = {"a": torch.zeros(2), "b": torch.ones(2)}
    watch = Watch(state)
    watch.shards()
    move(state)
    assert watch.changed()
    assert_holds(watch.shards(), state)
    assert not watch.changed()


def test_training_is_not_a_change():
    model = mlp()
    watch = Watch(model)
    assert watch.changed()
    watch.shards()
    model(torch.ones(4)).backward()
    torch.optim.AdamW(model.parameters()).step()
    assert not watch.changed()


@pytest.mark.parametrize("give", [lambda model: model, nn.Module.state_dict], ids=["module", "mapping"])
def test_freed_storage_is_refused_until_it_is_back(give):
    model = mlp()
    watch = Watch(give(model))
    watch.shards()
    storage = model[0].weight.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0)
    assert watch.changed()
    with pytest.raises(PlanError, match=r"0\.weight: its storage has been freed"):
        watch.shards()
    storage.resize_(nbytes)
    assert watch.shards()[0].tensor.data_ptr() == storage.data_ptr()
    assert not watch.changed()


@pytest.mark.parametrize("move", ["data", "to", "parameter", "submodule"])
def test_old_storages_are_not_kept_alive(move):
    model = mlp()
    watch = Watch(model)
    watch.shards()
    old = StorageWeakRef(model[0].weight.untyped_storage())
    gc.disable()
    try:
        MOVES[move](model)
        assert old.expired()
    finally:
        gc.enable()


def test_a_value_that_is_no_tensor_is_a_change_and_then_an_error():
    state = {"a": torch.zeros(2)}
    watch = Watch(state)
    watch.shards()
    state["a"] = None
    assert watch.changed()
    with pytest.raises(PlanError, match="a: got None"):
        watch.shards()


def test_a_generator_is_read_once():
    given = shards(mlp())
    watch = Watch(shard for shard in given)
    assert watch.shards() == watch.shards() == given
    assert not watch.changed()
    given[0].tensor.untyped_storage().resize_(1 << 20)
    assert watch.changed()


def test_the_storage_of_a_shards_scales_is_followed():
    scale = torch.ones(1, 1)
    watch = Watch([Shard("w", torch.zeros(2, 2, dtype=torch.float8_e4m3fn), quant=BlockFP8(scale))])
    watch.shards()
    scale.untyped_storage().resize_(1 << 20)
    assert watch.changed()
