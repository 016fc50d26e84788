"""A trainer and an engine that take turns.

vLLM's sleep frees nothing on a CPU. Its bookkeeping is real here, `allocator` reports it as a GPU's would, and `lose`
does to the weights what level 2 does.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import weightsync as ws
from tests.vllm.engines import ask
from weightsync.rollout.vllm import Follower, internals


@pytest.fixture(autouse=True)
def allocator(llm, monkeypatch):
    from vllm.device_allocator import AllocationData

    executor = llm.llm_engine.engine_core.engine_core.model_executor

    def get():
        data = (AllocationData(None, tag, is_asleep=tag in executor.sleeping_tags) for tag in ("weights", "kv_cache"))
        return SimpleNamespace(pointer_to_data=dict(enumerate(data)))

    monkeypatch.setattr(internals, "get_mem_allocator_instance", get)


def tear(call, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ws.WeightSyncError, match="not callable"):
        patch.setattr(internals, "finish_reload", None)
        call()


def lose(llm, *, moves=False):
    def fill(model):
        for each in model.parameters():
            each.data = torch.full_like(each, torch.nan) if moves else each.data.fill_(torch.nan)

    llm.sleep(level=2)
    llm.apply_model(fill)


def is_lost(llm):
    return llm.apply_model(lambda model: all(each.isnan().all() for each in model.parameters()))[0]


def shared_bytes():
    """Spare buffers and rings are files in memory."""
    files = (each for each in Path("/proc/self/fd").iterdir() if "memfd:weightsync" in str(each.resolve()))
    return sum({each.stat().st_ino: each.stat().st_size for each in files}.values())


@pytest.mark.parametrize("moves", [False, True], ids=["same_address", "new_address"])
@pytest.mark.parametrize("mode", ["inplace", "copy"])
def test_waking_brings_all_weights_back(mode, moves, llm, moe, store):
    with Follower(llm, store=store, mode=mode) as follower, ws.Sender(moe.model, store=store) as sender:
        for index in (0, 1, 1):
            lose(llm, moves=moves)
            moe.train(index)
            with follower.waking():
                report = sender.sync()
            assert report.nbytes == sum(each.nbytes for each in moe.model.parameters())
            assert (follower.version, ask(llm)) == (report.version, moe.answers[index])


@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("mode", ["inplace", "copy"])
def test_a_delta_patches_only_the_spare_and_never_weights_that_were_repacked_or_lost(mode, sleeps, llm, moe, store):
    """Every other version differs from the checkpoint in a few elements of each tensor, so patches go both ways."""
    dense, sizes = sum(each.nbytes for each in moe.model.parameters()), []
    with Follower(llm, store=store, mode=mode) as follower, ws.Sender(moe.model, store=store, delta=True) as sender:
        for is_changed in (True, False, True, False):
            moe.train(0)
            for tensor in moe.model.state_dict().values() if is_changed else ():
                tensor.view(-1)[::101] += 0.5
            if sleeps:
                lose(llm)
            with follower.waking():
                sizes.append(sender.sync().nbytes)
            assert (ask(llm) == moe.answers[0]) != is_changed
    assert all(size >= dense if mode == "inplace" else 0 < size < dense / 2 for size in sizes[2:])


def test_joining_a_sleeper_is_refused_with_a_remedy_that_works(llm, moe, store):
    moe.train(0)
    lose(llm)
    with pytest.raises(ws.WeightSyncError, match=r'asleep.*wake_up\(\["weights"\]\)'):
        Follower(llm, store=store)
    llm.wake_up(["weights"])
    with Follower(llm, store=store) as follower, ws.Sender(moe.model, store=store) as sender, follower.waking():
        sender.sync()
    assert ask(llm) == moe.answers[0]


def test_waking_keeps_a_half_loaded_engine_paused_until_the_load(llm, moe, store, monkeypatch):
    moe.train(0)
    with Follower(llm, store=store) as follower, ws.Sender(moe.model, store=store) as sender:
        sender.sync()
        tear(follower.swap, monkeypatch)
        with follower.waking():
            assert llm.llm_engine.is_sleeping()
            sender.sync()
        assert ask(llm) == moe.answers[0]


def test_a_swap_completes_a_wake_that_failed_but_respects_a_later_sleep(llm, moe, store, monkeypatch):
    moe.train(0)
    with Follower(llm, store=store) as follower, ws.Sender(moe.model, store=store) as sender:
        lose(llm)
        sender.sync()
        tear(follower.wake, monkeypatch)
        sender.sync()
        assert (follower.swap(), llm.llm_engine.is_sleeping(), ask(llm)) == (2, False, moe.answers[0])
        sender.sync()
        tear(follower.swap, monkeypatch)
        lose(llm)
        sender.sync()
        with pytest.raises(ws.WeightSyncError, match="asleep"):
            follower.swap()
        assert is_lost(llm)
        assert (follower.wake(), ask(llm)) == (4, moe.answers[0])


@pytest.mark.parametrize("mode", ["inplace", "copy"])
def test_nothing_is_written_while_the_engine_sleeps(mode, llm, moe, store):
    moe.train(0)
    with (
        ThreadPoolExecutor() as pool,
        Follower(llm, store=store, mode=mode) as follower,
        ws.Sender(moe.model, store=store) as sender,
    ):
        lose(llm)
        syncing = pool.submit(sender.sync)
        with pytest.raises(ws.WeightSyncError, match="asleep"):
            follower.swap(1)
        assert is_lost(llm)
        assert follower.wake() == syncing.result().version
        assert ask(llm) == moe.answers[0]


def test_an_engine_stays_asleep_if_its_trainer_fails(llm, moe, store):
    moe.train(0)
    with Follower(llm, store=store, mode="inplace") as follower, ws.Sender(moe.model, store=store) as sender:
        lose(llm)
        with pytest.raises(ZeroDivisionError), follower.waking():
            sender.sync(1 // 0)
        assert llm.llm_engine.is_sleeping()
        with follower.waking():
            sender.sync()
        assert ask(llm) == moe.answers[0]


@pytest.mark.parametrize(("mode", "copies"), [("copy", 1), ("inplace", 0)])
def test_the_extra_memory_is_one_copy_or_none(mode, copies, llm, moe, store):
    nbytes = sum(each.nbytes for each in moe.model.parameters())
    before = shared_bytes()
    with (
        torch.profiler.profile(profile_memory=True) as profile,
        Follower(llm, store=store, mode=mode),
    ):
        spare = shared_bytes() - before
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert round(spare / nbytes) == copies
    assert largest < nbytes / 100
