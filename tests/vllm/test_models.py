"""After each of two syncs, an engine that started from dummy weights answers as one started cold on those weights."""

import pytest

import weightsync as ws
from tests.vllm.engines import ask, cold, make_model, perturb, running
from weightsync.rollout.vllm import Follower


def check(model, folder, store, mode="copy", **arguments):
    answers, states = [], []
    for seed in (1, 2):
        perturb(model, seed, 0.01).save_pretrained(folder)
        answers.append(cold(folder, **arguments))
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    assert answers[0] != answers[1]
    with running(folder, **arguments) as llm, ws.Sender(model, store=store) as sender:
        before = ask(llm)
        with Follower(llm, store=store, mode=mode) as follower:
            for state, answer in zip(states, answers, strict=True):
                model.load_state_dict(state)
                version = sender.sync().version
                assert ask(llm) == before != answer
                assert follower.swap() == version
                assert (before := ask(llm)) == answer


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_one_worker(kind, tmp_path, store):
    check(make_model(kind, 0), tmp_path, store)
