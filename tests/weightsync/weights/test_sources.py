import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.weightsync.weights.reference import assert_holds, assert_views, mlp, snapshot
from weightsync import PlanError, Shard, shards


def test_a_module_gives_parameters_and_persistent_buffers():
    model = nn.Linear(4, 4, bias=False)
    model.register_buffer("running", torch.arange(4.0))
    model.register_buffer("table", torch.arange(8.0), persistent=False)
    model.register_buffer("unset", None)
    assert_holds(shards(model), {"weight": model.weight, "running": model.running})
    assert_views(shards(model), model)


def test_tied_weights_and_shared_modules_are_under_every_name():
    embedding, head = nn.Embedding(16, 4), nn.Linear(4, 16, bias=False)
    head.weight = embedding.weight
    found = shards(nn.Sequential(embedding, head, head))
    assert [shard.name for shard in found] == ["0.weight", "1.weight", "2.weight"]
    assert {shard.tensor.data_ptr() for shard in found} == {embedding.weight.data_ptr()}


@pytest.mark.parametrize("give", [lambda model: model, nn.Module.state_dict], ids=["module", "mapping"])
def test_wrappers_leave_no_trace_in_names(give):
    model = mlp()
    expected = snapshot(model)
    model[0] = torch.compile(model[0], backend="eager")
    model[1] = checkpoint_wrapper(torch.compile(model[1], backend="eager"))
    assert_holds(shards(give(nn.DataParallel(torch.compile(model, backend="eager")))), expected)


@pytest.mark.parametrize("give", [lambda model: model, nn.Module.state_dict], ids=["module", "mapping"])
def test_names_that_only_resemble_a_wrappers_are_kept(give):
    model = nn.ModuleDict({"module": nn.Linear(1, 1), "my_orig_mod": nn.Linear(1, 1), "base_model": nn.Linear(1, 1)})
    assert_holds(shards(give(model)), snapshot(model))


def test_two_tensors_with_one_name_are_refused():
    weight = torch.zeros(2, 2)
    assert [shard.name for shard in shards({"a.w": weight, "a._orig_mod.w": weight.detach()})] == ["a.w"]
    for other in (weight.clone(), weight.T):
        with pytest.raises(PlanError, match=r"a\.w: both 'a\.w' and 'a\._orig_mod\.w'"):
            shards({"a.w": weight, "a._orig_mod.w": other})


def test_shards_pass_through():
    given = [Shard("w", torch.zeros(2), [4], [0]), Shard("w", torch.zeros(2), [4], [2])]
    assert shards(iter(given)) == given


def test_every_bad_tensor_is_reported():
    with pytest.raises(PlanError) as caught:
        shards({"a": None, "b": torch.zeros(1), "c": torch.eye(2).to_sparse()})
    assert [fault.partition(":")[0] for fault in caught.value.faults] == ["a", "c"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "got a NoneType"),
        (torch.zeros(2), "got a Tensor"),
        (list(nn.Linear(1, 1).parameters()), "got a Parameter"),
        (list(nn.Linear(1, 1).named_parameters()), r"dict\(\)"),
        ({0: torch.zeros(1)}, "key 0"),
        ({"_fsdp_wrapped_module._flat_param": torch.zeros(1)}, "FSDP2"),
    ],
)
def test_what_is_not_weights_is_refused(weights, message):
    with pytest.raises(PlanError, match=message):
        shards(weights)


def test_a_plain_module_needs_no_other_library():
    program = (
        "import sys, torch, weightsync; weightsync.shards(torch.nn.Linear(1, 1));"
        "print(sorted({'transformers', 'peft', 'torch.distributed.tensor'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip() == "[]"
