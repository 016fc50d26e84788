import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.weightsync.weights.parallel import together
from tests.weightsync.weights.peft.rig import MODELS, llama, lora, moe, parallelised, seeded
from tests.weightsync.weights.reference import assert_holds, assert_views, mlp
from weightsync import PlanError
from weightsync.weights import adapter_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTERS = {name: MODELS[name] for name in ("embeddings", "bias", "modules_to_save", "experts")} | {
    "dora": lambda dtype: lora(llama(), ["q_proj"], use_dora=True),
    "trained biases": lambda dtype: lora(llama(attention_bias=True), ["q_proj"], bias="all"),
    "ia3": lambda dtype: peft.get_peft_model(llama(), peft.IA3Config()),
}


def saved_adapter(model, folder, adapter="default"):
    model.save_pretrained(folder, selected_adapters=[adapter], save_embedding_layers=False)
    return load_file(folder / adapter.replace("default", "") / "adapter_model.safetensors")


@pytest.mark.parametrize("build", ADAPTERS.values(), ids=ADAPTERS)
def test_the_shards_are_live_views_of_what_peft_saves(build, tmp_path):
    model = seeded(build(torch.float32))
    expected = saved_adapter(model, tmp_path)
    layers = model.get_base_model().model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    found = adapter_shards(torch.compile(model, backend="eager"))
    assert_holds(found, expected)
    assert_views(found, model)


def test_one_of_several_adapters_must_be_named(tmp_path):
    model = seeded(MODELS["two adapters"](torch.float32))
    assert_holds(adapter_shards(model, "other"), saved_adapter(model, tmp_path, "other"))
    for name in (None, "missing"):
        with pytest.raises(PlanError, match=r"name one of \['default', 'other', 'idle'\]"):
            adapter_shards(model, name)
    with pytest.raises(PlanError, match="not a PeftModel"):
        adapter_shards(mlp())


def test_a_merged_adapter_is_refused_since_writing_it_would_change_no_output():
    model = lora(mlp(), ["1"])
    model.merge_adapter()
    with pytest.raises(PlanError, match=r"'default' is merged.*unmerge_adapter"):
        adapter_shards(model)
    model.unmerge_adapter()
    assert len(adapter_shards(model)) == 2


def sharded_adapter():
    return adapter_shards(parallelised(moe(), "fsdp"))


def test_ranks_hold_the_adapter_between_them(workers, tmp_path):
    assert_holds(together(workers.run(sharded_adapter, 4)), saved_adapter(moe(), tmp_path))
