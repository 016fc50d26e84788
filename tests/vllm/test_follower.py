"""An `LLM` in this process: caches, failures, frozen weights and refusals."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import weightsync as ws
from tests.vllm.engines import PROMPT, ask, running, sampling
from weightsync.channel.directory import Directory
from weightsync.rollout.vllm import Follower, internals


@pytest.fixture
def sender(moe, store):
    moe.train(0)
    with ws.Sender(moe.model, store=store) as sender:
        yield sender


@pytest.mark.parametrize("keep_cache", [False, True])
def test_the_prefix_cache_is_reset_unless_it_is_to_be_kept(keep_cache, llm, moe, sender, store):
    with Follower(llm, store=store, keep_cache=keep_cache) as follower:
        follower.swap(sender.sync().version)
        assert ask(llm) == moe.answers[0]
        moe.train(1)
        sender.sync(step=7)
        assert (follower.swap(), follower.step, llm.get_weight_version()) == (2, 7, "2")
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling(), use_tqdm=False)
        assert (output.num_cached_tokens > 0) == keep_cache
        assert ask(llm, is_cached=False) == moe.answers[1]


def test_a_pinned_engine_goes_back_and_forth_in_the_archive(llm, moe, store, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_CACHE", str(tmp_path / "cache"))
    for seed in 0, 1:
        moe.train(seed)
        with ws.Sender(moe.model, archive=tmp_path / "archive", min_replicas=0) as sender:
            sender.sync()
    with Follower(llm, store=store, archive=tmp_path / "archive", follow=False) as follower:
        for version in 2, 1, 1:
            assert (follower.swap(version=version), ask(llm)) == (version, moe.answers[version - 1])
        with pytest.raises(ws.SyncTimeout):
            follower.swap(version=3, timeout=1)
        assert (follower.swap(), ask(llm)) == (1, moe.answers[0])


def test_a_failed_reset_is_reported_and_the_old_version_keeps_serving(llm, moe, sender, store, monkeypatch):
    with Follower(llm, store=store) as follower:
        follower.swap(sender.sync().version)
        moe.train(1)
        sender.sync()
        with monkeypatch.context() as patch:
            patch.setattr(llm.llm_engine.engine_core.engine_core.scheduler, "reset_connector_cache", lambda: False)
            with pytest.raises(ws.WeightSyncError, match=r"version 2 was not loaded.*prefix cache"):
                follower.swap()
        assert (follower.version, ask(llm)) == (1, moe.answers[0])
        assert (follower.swap(), ask(llm)) == (2, moe.answers[1])


@pytest.mark.parametrize(("requests", "lengths"), [("continue", [20]), ("abort", [])])
def test_requests_that_are_under_way(requests, lengths, llm, sender, store):
    with Follower(llm, store=store, requests=requests) as follower:
        llm.enqueue({"prompt_token_ids": PROMPT}, sampling(max_tokens=20), use_tqdm=False)
        llm.llm_engine.step()
        assert follower.swap(sender.sync().version) == 1
        assert [len(each.outputs[0].token_ids) for each in llm.wait_for_completion(use_tqdm=False)] == lengths


def test_requests_that_only_the_caller_can_finish_are_not_waited_for(llm, sender, store):
    with Follower(llm, store=store, requests="finish") as follower:
        llm.enqueue({"prompt_token_ids": PROMPT}, sampling(), use_tqdm=False)
        sender.sync()
        with pytest.raises(ws.WeightSyncError, match="wait_for_completion"):
            follower.swap()
        assert len(llm.wait_for_completion(use_tqdm=False)) == 1
        assert follower.swap() == 1


def test_a_failed_load_leaves_the_engine_paused_until_a_version_loads(llm, moe, sender, store, monkeypatch):
    def fail(*_):
        raise MemoryError("no room to repack")

    with Follower(llm, store=store) as follower:
        sender.sync()
        with monkeypatch.context() as patch:
            patch.setattr(internals, "finish_reload", fail)
            with pytest.raises(ws.WeightSyncError, match="no room to repack"):
                follower.swap()
        assert llm.llm_engine.is_sleeping()
        assert llm.collective_rpc("has_incomplete_weight_update") == [True]
        with pytest.raises(ws.WeightSyncError, match="no weights to serve"):
            follower.swap()
        with pytest.raises(ws.WeightSyncError, match="half loaded"):
            llm.apply_model(lambda model: model.compute_logits(torch.zeros(1, 128)))
        sender.sync()
        assert (follower.swap(), ask(llm)) == (2, moe.answers[0])


def test_an_engine_that_is_resumed_half_loaded_fails_loudly(llm, sender, store, monkeypatch):
    monkeypatch.setattr(internals, "finish_reload", None)
    with Follower(llm, store=store) as follower:
        with pytest.raises(ws.WeightSyncError):
            follower.swap(sender.sync().version)
        llm.wake_up()
        with pytest.raises(ws.WeightSyncError, match="half loaded"):
            ask(llm)


def test_batch_sharded_sampling_is_guarded_too(llm, sender, store, monkeypatch):
    (model,) = llm.apply_model(lambda model: model)
    monkeypatch.setattr(type(model), "compute_logits_local", lambda *_: "logits", raising=False)
    with Follower(llm, store=store) as follower:
        with monkeypatch.context() as patch, pytest.raises(ws.WeightSyncError):
            patch.setattr(internals, "finish_reload", None)
            follower.swap(sender.sync().version)
        with pytest.raises(ws.WeightSyncError, match="half loaded"):
            model.compute_logits_local(None)
        follower.swap(sender.sync().version)
    assert model.compute_logits_local(None) == "logits"


def test_a_pooling_engine_that_is_resumed_half_loaded_fails_loudly(llama, tmp_path, store, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(101)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    llama.model.config.save_pretrained(tmp_path)
    with (
        running(tmp_path, runner="pooling", convert="embed", skip_tokenizer_init=False) as llm,
        Follower(llm, store=store) as follower,
        ws.Sender(llama.model, store=store) as sender,
    ):
        follower.swap(sender.sync().version)
        assert len(llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)[0].outputs.embedding) == 128
        monkeypatch.setattr(internals, "finish_reload", None)
        with pytest.raises(ws.WeightSyncError):
            follower.swap(sender.sync().version)
        llm.wake_up()
        with pytest.raises(ws.WeightSyncError, match="half loaded"):
            llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)


def test_a_replacement_ends_the_update_that_a_dead_follower_left_open(llm, moe, sender, store):
    with Follower(llm, store=store):
        llm.sleep(level=0)
        llm.start_weight_update()
        with Follower(llm, store=store) as follower:
            assert not llm.llm_engine.is_sleeping()
            assert (follower.swap(sender.sync().version), ask(llm)) == (1, moe.answers[0])


def test_follow_says_why_it_leaves_a_paused_engine_alone(llm, moe, sender, store, monkeypatch):
    warnings = []

    def resume(text, version):
        warnings.append(text % version)
        llm.wake_up()

    monkeypatch.setattr("weightsync.rollout.following.follower.logger.warning", resume)
    llm.sleep(level=0)
    with Follower(llm, store=store) as follower:
        sender.sync()
        assert (follower.follow(on_swap=lambda _: follower.close()), ask(llm)) == (1, moe.answers[0])
    assert ["paused, so version 1 waits" in each for each in warnings] == [True]


def test_an_engine_resumes_though_the_answer_to_its_load_is_lost(llm, moe, sender, store, monkeypatch):
    put = Directory.set
    with Follower(llm, store=store) as follower:
        sender.sync(step=5)
        with monkeypatch.context() as patch:
            patch.setattr(Directory, "set", lambda *given: getattr(given[2], "version", 0) or put(*given))
            assert (follower.swap(), ask(llm)) == (1, moe.answers[0])
        assert (follower.swap(), follower.step) == (1, 5)


def test_an_engine_resumes_once_it_is_known_that_a_failed_load_wrote_nothing(llm, moe, sender, store, monkeypatch):
    with Follower(llm, store=store) as follower:
        sender.sync()
        with monkeypatch.context() as patch:
            patch.setattr(llm, "start_weight_update", None)
            with pytest.raises(ws.WeightSyncError, match="vLLM failed"):
                follower.swap()
        assert llm.llm_engine.is_sleeping()
        assert (follower.swap(), ask(llm)) == (1, moe.answers[0])
        llm.sleep(level=0)
        assert (follower.swap(), llm.llm_engine.is_sleeping()) == (1, True)


def test_waits_end_as_a_receivers_do_and_never_pause(llm, moe, sender, store):
    with Follower(llm, store=store) as follower:
        assert follower.swap() == 0
        with pytest.raises(ws.SyncTimeout, match="version 1 did not arrive"):
            follower.swap(1, timeout=0.05)
        sender.sync()
        assert (follower.wait(1), follower.version, follower.pause_seconds) == (1, 0, 0)
        sender.close()
        assert follower.follow() == follower.swap() == 1
        with pytest.raises(ws.ChannelClosed):
            follower.swap(2)
        assert ask(llm) == moe.answers[0]
    with pytest.raises(ws.WeightSyncError, match="has been closed"):
        follower.swap()


def test_closing_ends_a_follow_on_another_thread(llm, sender, store):
    swapped = threading.Event()
    with ThreadPoolExecutor() as pool, Follower(llm, store=store) as follower:
        following = pool.submit(follower.follow, on_swap=lambda _: swapped.set())
        sender.sync()
        assert swapped.wait(60)
    assert following.result() == 1


def test_a_name_that_the_trainer_lacks_fails_both_sides_before_any_write(llm, moe, store):
    shards = [each for each in ws.shards(moe.model) if each.name != "model.norm.weight"]
    before = ask(llm)
    with Follower(llm, store=store) as follower, ws.Sender(shards, store=store) as sender:
        with pytest.raises(ws.PlanError, match=r"model\.norm\.weight"):
            sender.sync()
        with pytest.raises(ws.PlanError, match=r"model\.norm\.weight"):
            follower.swap(1)
    assert ask(llm, is_cached=False) == before


def test_frozen_weights_survive_reloads_of_an_engine_that_started_cold(moe, store):
    """The frozen experts are repacked, and half of a fused weight is frozen too."""
    frozen = ("model.layers.0.mlp.experts.", "model.layers.1.self_attn.k_proj.", "lm_head.")
    moe.train(1)
    shards = [each for each in ws.shards(moe.model) if not each.name.startswith(frozen)]
    with (
        running(moe.folder, load_format="auto") as llm,
        Follower(llm, store=store, frozen=[f"{each}*" for each in frozen]) as follower,
        ws.Sender(shards, store=store) as sender,
    ):
        assert ask(llm) == moe.answers[1]
        for index in (0, 1, 0, 1):
            moe.train(index)
            follower.swap(sender.sync().version)
            assert (ask(llm) == moe.answers[1]) == (index == 1)


def test_freezing_part_of_a_layer_that_vllm_repacks_is_refused(llm, store):
    with pytest.raises(ws.PlanError, match=r"vLLM reloads model\.layers\.0\.mlp\.experts.* as a whole"):
        Follower(llm, store=store, frozen="model.layers.0.mlp.experts.1.*")


def test_a_weight_that_nothing_loads_must_be_declared(llm, store):
    def add(model):
        model.model.extra = torch.nn.Parameter(torch.zeros(4))
        model.model.extra._ckpt = model.model.norm.weight._ckpt[0], ((4,), (1,), torch.float32, 0), {}, 0

    llm.apply_model(add)
    with pytest.raises(ws.PlanError, match=r"model\.extra: no tensor of the checkpoint"):
        Follower(llm, store=store)
    Follower(llm, store=store, frozen="model.extra").close()


def test_a_buffer_that_a_dummy_start_leaves_random_is_refused(llm, store, monkeypatch):
    def add(model):
        model.model.register_buffer("extra", torch.zeros(4))
        model.model.extra._ckpt = model.model.norm.weight._ckpt[0], ((4,), (1,), torch.float32, 0), {}, 0

    llm.apply_model(add)
    with pytest.raises(ws.PlanError, match=r"model\.extra: .* made this buffer random"):
        Follower(llm, store=store)
    Follower(llm, store=store, frozen="model.extra").close()
    monkeypatch.setattr(llm.llm_engine.vllm_config.load_config, "load_format", "auto")
    Follower(llm, store=store).close()


def test_one_llm_for_each_data_parallel_rank_is_refused(llm, store, monkeypatch):
    monkeypatch.setattr(llm.llm_engine.vllm_config.parallel_config, "data_parallel_size", 2)
    with pytest.raises(ws.WeightSyncError, match="each data-parallel rank"):
        Follower(llm, store=store, replica="all")


def test_expert_rebalancing_is_refused_by_name(llm, store, monkeypatch):
    """The CPU cannot start with it."""
    monkeypatch.setattr(llm.llm_engine.vllm_config.parallel_config, "enable_eplb", True)
    with pytest.raises(ws.PlanError, match="EPLB"):
        Follower(llm, store=store)


def test_an_engine_without_the_backend_is_told_how_to_start(llama, store):
    with running(llama.folder, weight_transfer_config=None) as llm, pytest.raises(ws.WeightSyncError, match="backend"):
        Follower(llm, store=store)


def test_a_draft_model_must_be_declared_frozen(llm, store, monkeypatch):
    """The CPU cannot start with one."""
    speculative = SimpleNamespace(draft_model_config="a draft's", target_model_config=llm.model_config)
    monkeypatch.setattr(llm.llm_engine.vllm_config, "speculative_config", speculative)
    with pytest.raises(ws.PlanError, match="draft model"):
        Follower(llm, store=store)
    Follower(llm, store=store, frozen="draft.*").close()
    monkeypatch.setattr(llm.model_config, "enable_sleep_mode", True)
    with pytest.raises(ws.PlanError, match="sleep-preserve-parameter-names"):
        Follower(llm, store=store, frozen="draft.*")
