"""Engines of two workers. Each case starts three, of two processes each."""

import pytest

import weightsync as ws
from tests.vllm.engines import Checkpoints, ask, make_model, running
from weightsync.rollout.vllm import Follower

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TP = {"tensor_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True, "worker_extension_cls": "tests.vllm.cpu_ep.Extension"}


def test_llama_with_replicated_kv_heads_and_a_padded_vocabulary(tmp_path, store):
    model = make_model("llama", 0)
    report = Checkpoints(model, tmp_path, **TP).check(store, **TP)
    on_both = ("k_proj", "v_proj", "norm", "o_proj.bias")
    needed = (each.nbytes * (1 + any(part in name for part in on_both)) for name, each in model.named_parameters())
    assert report.nbytes == sum(needed)


@pytest.mark.parametrize("arguments", [TP, EP], ids=["tp", "ep"])
def test_qwen3_moe(arguments, tmp_path, store):
    Checkpoints(make_model("qwen3_moe", 0), tmp_path, **arguments).check(store, **arguments)


def test_pipeline_stages_in_place_after_a_refusal(llama, store):
    """Stages round as one worker does. vLLM's executor must stay in step after an error."""
    with running(llama.folder, pipeline_parallel_size=2) as llm, ws.Sender(llama.model, store=store) as sender:
        with pytest.raises(RuntimeError, match="mode must be"):
            llm.init_weight_transfer_engine({"init_info": {"replica": "x", "mode": "flip"}})
        with Follower(llm, store=store, mode="inplace") as follower:
            for index, answer in enumerate(llama.answers):
                llama.train(index)
                with follower.waking():
                    sender.sync()
                assert ask(llm) == answer
