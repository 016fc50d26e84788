"""Real transformers models."""

import inspect
import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

from tests import kv
from tests.faults.players import PATIENCE_S, eventually
from tests.transports import require
from tests.veth import Host
from tests.vllm.download import smollm2
from weightsync.bench import hosts
from weightsync.rollout.kv import Decoder, Prefiller, Refused, hf

PROMPTS = [
    "The capital of France is",
    "A prefiller computes the keys and values of a prompt, and a decoder then writes the answer token by token. "
    "Keeping them apart is useful because",
]
NEW_TOKENS = 12


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def tiny(**sizes):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**{"vocab_size": kv.VOCAB, "num_hidden_layers": 3, **shape, **sizes})
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, tokens, count, past=None):
    tokens = torch.tensor([tokens])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    options["cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"] = past
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0].tolist()


def prefill_side(folder, path, requests):
    model, store = load(folder), dist.FileStore(path)
    options = {"version": 1, "vocab_size": model.config.vocab_size, "timeout": PATIENCE_S}
    with Prefiller(hf.cache_for(model, pages=8), store=store, **options) as prefiller:
        for _ in range(requests):
            hf.prefill(model, prefiller, job := kv.take(prefiller), chunk_tokens=20)
            job.future.result(PATIENCE_S)
        eventually(lambda: store.check(["done"]), "the decoder")
    return os.getpid()


def assert_two_processes_equal_one(workers, folder, prompts, path):
    prefilling = workers[0].submit(prefill_side, folder, path, len(prompts), timeout_s=4 * PATIENCE_S)
    model, store = load(folder), dist.FileStore(path)
    cache = hf.cache_for(model, pages=8)
    with Decoder(cache, vocab_size=model.config.vocab_size, store=store, timeout=3 * PATIENCE_S) as decoder:
        requests = [decoder.ask(tokens, version=1) for tokens in prompts]
        firsts = [int(request.wait(timeout=PATIENCE_S).logits.argmax()) for request in requests]
    store.set("done", "")
    assert prefilling.result() != os.getpid()
    expected = [generate(model, tokens, NEW_TOKENS) for tokens in prompts]
    for tokens, request, first, alone in zip(prompts, requests, firsts, expected, strict=True):
        past = hf.past_of(cache, request.pages, len(tokens))
        assert generate(model, [*tokens, first], NEW_TOKENS - 1, past) == alone
        assert past.get_seq_length() == len(alone) - 1
    return expected


def test_a_tiny_llama_gives_the_same_tokens_in_two_processes(workers, tmp_path):
    tiny(initializer_range=0.5).save_pretrained(tmp_path)
    prompts = [kv.prompt(length, length).tolist() for length in (1, 16, 45)]
    assert_two_processes_equal_one(workers, tmp_path, prompts, str(tmp_path / "store"))


@pytest.mark.slow
def test_smollm2_gives_the_same_tokens_in_two_processes(workers, tmp_path):
    try:
        folder = smollm2()
    except OSError:
        reason = "SmolLM2 is missing; fetch it with `python -m tests.vllm.download`"
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = assert_two_processes_equal_one(workers, folder, tokenizer(PROMPTS).input_ids, str(tmp_path / "store"))
    assert tokenizer.decode(answers[0]).startswith("The capital of France is Paris")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    ],
    ids=["dynamic", "longrope"],
)
def test_a_rope_that_depends_on_the_length_gives_the_keys_of_the_whole_prompt(local, rope):
    options = {"max_position_embeddings": 32, "rope_parameters": {"rope_theta": 1e4, "factor": 4.0, **rope}}
    model, tokens = tiny(initializer_range=0.5, **options), kv.prompt(45)
    prefiller, decoder = local.prefiller(hf.cache_for(model, pages=3)), local.decoder(hf.cache_for(model, pages=3))
    request = decoder.ask(tokens, version=1)
    hf.prefill(model, prefiller, kv.take(prefiller), chunk_tokens=20)
    with torch.no_grad():
        alone = model(torch.from_numpy(tokens)[None]).logits[0, -1]
    torch.testing.assert_close(request.wait(timeout=PATIENCE_S).logits, alone, atol=1e-4, rtol=1e-4)


def test_a_vocab_size_that_is_not_the_models_fails_the_request_at_once(local):
    cache = hf.cache_for(model := tiny(vocab_size=kv.VOCAB + 24), pages=1)
    prefiller, request = local.prefiller(cache), local.decoder(hf.cache_for(model, pages=1)).ask([1], version=1)
    with pytest.raises(ValueError, match="logits must have the shape"):
        hf.prefill(model, prefiller, kv.take(prefiller))
    assert isinstance(request.future.exception(PATIENCE_S), Refused)
    kv.assert_all_free(prefiller)


def test_a_model_with_a_layer_that_caches_nothing_sends_no_stale_pages(local):
    cache = hf.cache_for(model := tiny(), pages=1)
    prefiller, request = local.prefiller(cache), local.decoder(hf.cache_for(model, pages=1)).ask([1], version=1)
    del model.model.layers[-1]
    with pytest.raises(ValueError, match="layer 2 of this model"):
        hf.prefill(model, prefiller, kv.take(prefiller))
    assert isinstance(request.future.exception(PATIENCE_S), Refused)
    kv.assert_all_free(prefiller)


@pytest.mark.parametrize("kind", ["Mamba", "Jamba", "FalconH1", "Qwen3Next"])
def test_a_model_with_recurrent_state_gets_no_cache(kind):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            getattr(transformers, f"{kind}Config")(num_hidden_layers=1)
        )
    with pytest.raises(ValueError, match="layer 0 of this model keeps other state"):
        hf.cache_for(model, pages=1)


def test_a_job_that_cannot_be_prefilled_takes_no_page(local):
    cache = hf.cache_for(model := tiny(), pages=1)
    prefiller, request = local.prefiller(cache), local.decoder(hf.cache_for(model, pages=1)).ask([1], version=1)
    with pytest.raises(ValueError, match="chunk_tokens must be positive"):
        hf.prefill(model, prefiller, job := kv.take(prefiller), chunk_tokens=0)
    cache.reserve(1)
    hf.prefill(model, prefiller, job)
    with pytest.raises(Refused, match="0 of 1 are free"):
        request.wait(timeout=PATIENCE_S)


def test_on_a_slow_link_the_first_token_comes_sooner_than_with_prefill_and_then_transfer(monkeypatch):
    """A layer takes 0.1 s on the link, and as long to compute: it sleeps, as if on a GPU, so load changes little."""
    require("tcp")
    Host(0).close()
    layers, tokens = 8, kv.prompt(128)
    model, landed = tiny(num_hidden_layers=layers, num_key_value_heads=4, head_dim=128), []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: time.sleep(0.1))
    model.model.layers[-1].self_attn.register_forward_pre_hook(
        lambda *_: landed.append(sum(bool(keys.any()) for keys, _ in decoder.cache.layers))
    )

    def first_token_s():
        for keys, _ in decoder.cache.layers:
            keys.zero_()
        start_s = time.monotonic()
        with far.call(decoder.ask, tokens, version=1) as request:
            near.call(hf.prefill, model, prefiller, kv.take(prefiller))
            return int(request.wait(timeout=PATIENCE_S).logits.argmax()), time.monotonic() - start_s

    def only_the_last(layer_done, layer):
        if layer == layers - 1:
            layer_done(layer)

    with hosts.star(2, mbps=42) as (_, (near, far)), kv.Site("tcp") as site:
        monkeypatch.setenv("WEIGHTSYNC_HOST", hosts.address(near))
        prefiller = near.call(site.prefiller, hf.cache_for(model, pages=8))
        monkeypatch.setenv("WEIGHTSYNC_HOST", hosts.address(far))
        decoder = far.call(site.decoder, hf.cache_for(model, pages=8))
        for _ in range(4):  # The first try also connects, and a busy machine can spoil any.
            token, overlapped_s = first_token_s()
            with monkeypatch.context() as patch:
                patch.setattr(prefiller, "layer_done", partial(only_the_last, prefiller.layer_done))
                same_token, serial_s = first_token_s()
            assert token == same_token and landed[-1] == 0
            if landed[-2] >= layers // 2 and overlapped_s < 0.8 * serial_s:
                break
        else:
            pytest.fail(f"{overlapped_s:.2f} s against {serial_s:.2f} s; layers that had landed: {landed}")
        print(f"first token after {overlapped_s:.2f} s with overlap, and after {serial_s:.2f} s without")
