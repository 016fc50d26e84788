import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.weightsync.weights.peft.rig import lora
from tests.weightsync.weights.reference import assert_holds, mlp, saved, snapshot, tiny
from weightsync import PlanError, shards
from weightsync.weights import Watch


def test_an_unmerged_adapter_is_refused_with_the_remedy():
    with pytest.raises(PlanError, match=r"^1: .*'default' is active but not merged.*merge_adapter\(\)"):
        shards(lora(mlp(), ["1"]))


def test_a_merged_adapter_is_in_the_base_weight_once():
    base = mlp()
    expected = snapshot(base)
    model = lora(base, ["1"])
    expected["1.weight"] += 2 * (base[1].lora_B.default.weight @ base[1].lora_A.default.weight)
    base[0] = torch.compile(base[0], backend="eager")
    base[1] = checkpoint_wrapper(base[1])
    model.merge_adapter()
    assert_holds(shards(model), expected)


def test_a_trained_copy_stands_for_its_module_unless_adapters_are_disabled():
    base = mlp()
    original = snapshot(base)
    model = lora(base, ["1"], modules_to_save=["2"])
    base[2].modules_to_save.default.bias.data.fill_(-1)
    with model.disable_adapter():
        assert_holds(shards(model), original)
    model.merge_adapter()
    assert {shard.name: shard.tensor for shard in shards(model)}["2.bias"] == -1


@pytest.mark.filterwarnings("ignore:Already unmerged")
def test_every_active_adapter_must_be_merged_and_no_other():
    model = lora(mlp(), ["1"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["0"]))
    model.merge_adapter()
    assert len(shards(model)) == 6
    model.unmerge_adapter()
    model.base_model.set_adapter(["default", "other"])
    model.merge_adapter(["default"])
    with pytest.raises(PlanError, match="'other' is active"):
        shards(model)


def test_a_watch_notices_an_unmerge():
    model = lora(mlp(), ["1"])
    model.merge_adapter()
    watch = Watch(model)
    watch.shards()
    model.unmerge_adapter()
    assert watch.changed()
    with pytest.raises(PlanError, match="not merged"):
        watch.shards()
    model.merge_adapter()
    assert not watch.changed()


def test_a_state_dict_must_leave_its_adapters_out():
    base = mlp()
    expected = snapshot(base) | {"2.bias": torch.tensor([-1.0])}
    state = lora(base, ["1"], modules_to_save=["2"]).state_dict()
    base[2].modules_to_save.default.bias.data.fill_(-1)
    with pytest.raises(PlanError, match=r"lora_A.*leave out the adapter's keys"):
        shards(state)
    assert_holds(shards({key: tensor for key, tensor in state.items() if "lora_" not in key}), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapted_experts_get_their_checkpoint_names(tmp_path):
    model = lora(tiny("Qwen3MoeForCausalLM"), ["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    with pytest.raises(PlanError, match="not merged"):
        shards(model)
    model.merge_adapter()
    found = shards(model)
    assert_holds(found, saved(model.merge_and_unload(), tmp_path))


def test_a_learned_prompt_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(PlanError, match="learned prompt"):
        shards(peft.get_peft_model(tiny("LlamaForCausalLM"), config))
