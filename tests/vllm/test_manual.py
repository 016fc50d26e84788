"""The examples for `AsyncLLM` and for a server run in those engines' own tests."""

from concurrent.futures import ThreadPoolExecutor

import weightsync as ws
from tests.vllm import manual
from tests.vllm.engines import PROMPT, SMALL, sampling, scores
from weightsync.rollout.vllm import Follower


def test_the_example_for_llm(llama, store):
    llama.train(0)
    names = {"model": str(llama.folder), "arguments": SMALL, "store": store, "sampling": sampling()}
    names["batches"] = [{"prompt_token_ids": PROMPT}]
    with ThreadPoolExecutor() as pool, ws.Sender(llama.model, "policy", store=store, timeout=200) as sender:
        syncing = pool.submit(sender.sync)
        exec(manual.OFFLINE, names)
    names["llm"].llm_engine.engine_core.shutdown()
    assert len(syncing.result().delivered) == 1
    assert scores(names["outputs"][0]) == llama.answers[0]


def test_the_example_for_a_shared_device(llm, moe, store):
    indices = iter((1, 0))
    names = {"llm": llm, "store": store, "sampling": sampling(), "batches": [{"prompt_token_ids": PROMPT}] * 2}
    with ws.Sender(moe.model, "policy", store=store) as sender:
        names |= {"Follower": Follower, "sender": sender, "train": lambda: moe.train(next(indices))}
        exec(manual.COLOCATED, names)
    assert scores(names["outputs"][0]) == moe.answers[0]
