"""`TracedReceiver` on real loaders: those of vLLM's model classes, with no engine around them."""

import pytest
import torch
from safetensors.torch import load_file

import weightsync as ws
from tests.channels import assert_same_bits
from tests.vllm.engines import make_model, perturb

MAMBA2 = {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16}
DEEPSEEK = {
    "first_k_dense_replace": 1,
    "kv_lora_rank": 32,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "topk_group": 1,
    "topk_method": "noaux_tc",
}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Makes the model of a folder as vLLM does before it loads."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")

    def make(folder):
        arguments = EngineArgs(str(folder), skip_tokenizer_init=True, enforce_eager=True, max_model_len=256)
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)
            return initialize_model(config)

    yield make
    distributed.cleanup_dist_env_and_memory()


@pytest.mark.parametrize(
    ("kind", "settings", "whole"),
    [
        ("llama", {"tie_word_embeddings": True}, set()),
        ("gpt2", {}, set()),
        ("qwen3_moe", {}, set()),
        ("deepseek_v3", DEEPSEEK, set()),
        ("mamba2", MAMBA2, {"A_log"}),
    ],
)
def test_the_parameters_equal_those_of_a_load_from_disk(build, tmp_path, store, kind, settings, whole):
    trainer, folder = make_model(kind, 0, **settings), tmp_path / "model"
    trainer.save_pretrained(folder)
    model = build(folder)
    with ws.TracedReceiver(model, folder, store=store) as receiver, ws.Sender(trainer, store=store) as sender:
        assert {name.rpartition(".")[2] for name in receiver.whole} == whole
        for version in (1, 2):
            perturb(trainer, version, 0.05).save_pretrained(folder)
            receiver.swap(sender.sync().version)
            cold = build(folder)
            cold.load_weights(load_file(folder / "model.safetensors").items())
            for name, parameter in cold.named_parameters():
                assert_same_bits(model.get_parameter(name).data, parameter.data, name)
