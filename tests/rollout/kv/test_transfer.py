"""Pages arrive exactly, on every wiring of every transport. tests/rdma/test_kv.py runs these on verbs."""

import numpy as np
import pytest

from tests import kv
from tests.faults.players import PATIENCE_S, eventually
from tests.transports import WIRINGS, on_each
from weightsync.rollout.kv import Cancelled, Chunk

transport = on_each("shm", "tcp", *WIRINGS)


@pytest.mark.parametrize(("ours", "theirs"), [("shared", "shared"), ("pth", "pht")])
def test_many_chunked_requests_land_in_their_pages_and_nowhere_else(site, ours, theirs):
    prefiller, decoder = site.prefiller(kv.make_cache(ours)), site.decoder(kv.make_cache(theirs, page_tokens=6))
    for seed, end in enumerate([prefiller, decoder]):  # Scatters the pages.
        for reservation in np.random.default_rng(seed).permutation([end.cache.reserve(1) for _ in range(64)]):
            reservation.release()
    prompts = [kv.prompt(length, seed) for seed, length in enumerate([1, 4, 5, 12, 13, 24, 37, 50])]
    requests = [decoder.ask(tokens, version=1) for tokens in prompts]
    kv.serve(prefiller, len(prompts), chunk=13)
    for request, tokens in zip(requests, prompts, strict=True):
        assert kv.assert_landed(decoder, request, tokens).versions == range(1, 2)
        request.release()
    assert kv.written_elements(decoder.cache) == sum(map(len, prompts)) * kv.LAYERS * 2 * kv.HEADS * kv.DIM
    kv.assert_all_free(prefiller, decoder)


def test_large_pages_land(site):
    shape = {"pages": 8, "page_tokens": 16, "dim": 512}  # 128 KiB each, so they are one-sided and striped.
    kv.round_trip(site.decoder(kv.make_cache(**shape)), site.prefiller(kv.make_cache(**shape)), length=100)


def test_each_layer_leaves_before_the_next_is_computed(site):
    prefiller, decoder, tokens = site.prefiller(), site.decoder(), kv.prompt(10)
    request, job = decoder.ask(tokens, version=1), kv.take(prefiller)
    pages = kv.reserve(prefiller, job).pages
    with prefiller.step([Chunk(job, pages)]):
        for layer in range(kv.LAYERS):
            kv.compute(prefiller.cache, job, pages, layer)
            assert not kv.has_layer(decoder.cache, request.pages, tokens, layer)
            prefiller.layer_done(layer)
            eventually(lambda layer=layer: kv.has_layer(decoder.cache, request.pages, tokens, layer), "the layer")
    assert not request.future.done()
    prefiller.finish(job, kv.logits_of(tokens))
    kv.assert_landed(decoder, request, tokens)
    job.future.result(PATIENCE_S)


@pytest.mark.parametrize("memory", ["shared", "pht"])
def test_layers_may_be_reported_together(site, memory):
    prefiller, decoder, tokens = site.prefiller(kv.make_cache(memory)), site.decoder(), kv.prompt(10)
    request, job = decoder.ask(tokens, version=1), kv.take(prefiller)
    with prefiller.step([Chunk(job, pages := kv.reserve(prefiller, job).pages)]):
        for layer in range(kv.LAYERS):
            kv.compute(prefiller.cache, job, pages, layer)
        prefiller.layer_done(1)
        eventually(lambda: all(kv.has_layer(decoder.cache, request.pages, tokens, n) for n in (0, 1)), "two layers")
        assert not kv.has_layer(decoder.cache, request.pages, tokens, 2)
    prefiller.finish(job, kv.logits_of(tokens))
    kv.assert_landed(decoder, request, tokens)


def test_no_byte_lands_once_a_cancelled_requests_pages_are_free(site):
    shape = {"pages": 16, "page_tokens": 16, "dim": 256}
    prefiller, decoder = site.prefiller(kv.make_cache(**shape)), site.decoder(kv.make_cache(**shape))
    kv.round_trip(decoder, prefiller)
    for layers_sent in range(kv.LAYERS + 1):
        request, job = decoder.ask(kv.prompt(256), version=1), kv.take(prefiller)
        with kv.reserve(prefiller, job) as reservation, prefiller.step([Chunk(job, pages := reservation.pages)]):
            for layer in range(kv.LAYERS):
                kv.compute(prefiller.cache, job, pages, layer)
            for layer in range(layers_sent):
                prefiller.layer_done(layer)
            request.release()
            kv.assert_all_free(decoder)
            kv.clear(decoder.cache)
        prefiller.finish(job)
        assert isinstance(request.future.exception(0), Cancelled)
        assert isinstance(job.future.exception(PATIENCE_S), Cancelled)
        kv.assert_all_free(prefiller)
        kv.round_trip(decoder, prefiller, length=1)  # On the same link, so behind any write that was left.
        assert kv.written_elements(decoder.cache) == kv.LAYERS * 2 * kv.HEADS * 256
