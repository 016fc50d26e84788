"""KV-cache transfer from and to a GPU."""

import time

import pytest
import torch

from tests import kv
from tests.faults.players import PATIENCE_S, eventually
from tests.transports import on_each
from weightsync.rollout.kv import Cancelled, Chunk
from weightsync.rollout.kv.cache import paged_memory

transport = on_each("shm", "tcp", "efa-shuffled-rails")

TOKENS = kv.prompt(6)


@pytest.fixture
def site(gpu, transport):
    with kv.Site(transport) as site:
        yield site


def host_twin(cache):
    geometry = paged_memory(cache).geometry
    return kv.make_cache("pth", pages=4, rank=geometry.rank, world_size=geometry.tp)


def computed(gpu, cache, job, pages):
    """What each part of each layer is to become, on the GPU."""
    model = host_twin(cache)
    for layer in range(kv.LAYERS):
        kv.compute(model, job, pages, layer)
    return [[gpu.put(part) for part in layer] for layer in model.layers]


def enqueue(gpu, prefiller, results, layer):
    for part, result in zip(prefiller.cache.layers[layer], results[layer], strict=True):
        gpu.assign(part, result)
    prefiller.layer_done(layer)


def on_host(gpu, cache):
    """A copy that does not wait for the current stream."""
    copy = host_twin(cache)
    for ours, theirs in zip(copy.layers, cache.layers, strict=True):
        for part, source in zip(ours, theirs, strict=True):
            part.copy_(gpu.peek(source))
    return copy


@pytest.mark.parametrize(("ours", "theirs", "tp"), [("shared", "shared", 1), ("pth", "pht", 2), ("shared", "host", 1)])
def test_a_layer_leaves_when_the_stream_has_computed_it(gpu, site, ours, theirs, tp):
    prefiller = site.prefiller(kv.make_cache(ours, pages=4, gpu=gpu), name="p")
    where = {"memory": "shared"} if theirs == "host" else {"memory": theirs, "gpu": gpu}
    decoders = [site.decoder(kv.make_cache(**where, pages=4, rank=rank, world_size=tp)) for rank in range(tp)]
    requests = {decoder: decoder.ask(TOKENS, version=1, prefiller="p", id="r") for decoder in decoders}
    reservation = kv.reserve(prefiller, job := kv.take(prefiller))
    pages = reservation.pages[::-1]
    results, logits = computed(gpu, prefiller.cache, job, pages), gpu.put(kv.logits_of(TOKENS))

    def has_landed(layer):
        return all(kv.has_layer(on_host(gpu, d.cache), r.pages, TOKENS, layer) for d, r in requests.items())

    with prefiller.step([Chunk(job, pages)]):
        enqueue(gpu, prefiller, results, 0)
        gpu.finish()
        eventually(lambda: has_landed(0), "the first layer")  # Loading a kernel can wait for a stream that is held.
        enqueue(gpu, prefiller, results, 1)
        gpu.finish()
        with gpu.held():
            enqueue(gpu, prefiller, results, 2)
            eventually(lambda: has_landed(1), "the second layer, while the stream is busy with the third")
            assert not has_landed(2)
    prefiller.finish(job, logits)
    reservation.release()
    gpu.finish()
    for request in requests.values():
        assert torch.equal(request.wait(timeout=PATIENCE_S).logits, kv.logits_of(TOKENS))
    assert all(map(has_landed, range(kv.LAYERS)))
    written = sum(kv.written_elements(on_host(gpu, decoder.cache)) for decoder in decoders)
    assert written == len(TOKENS) * kv.LAYERS * 2 * kv.HEADS * kv.DIM
    kv.assert_all_free(prefiller)


def test_layers_that_the_stream_computes_after_a_cancellation_stay_here(gpu, site):
    prefiller, decoder = (make(kv.make_cache(pages=4, gpu=gpu)) for make in (site.prefiller, site.decoder))
    request, job = decoder.ask(TOKENS, version=1), kv.take(prefiller)
    reservation = kv.reserve(prefiller, job)
    results = computed(gpu, prefiller.cache, job, pages := reservation.pages)
    with gpu.held():
        with prefiller.step([Chunk(job, pages)]):
            for layer in range(kv.LAYERS):
                enqueue(gpu, prefiller, results, layer)
        reservation.release()
        request.release()
        kv.assert_all_free(decoder)
        time.sleep(0.02)
        assert prefiller.cache.free_pages == 2  # The stream has yet to write the others.
    gpu.finish()
    kv.assert_all_free(prefiller)
    assert isinstance(job.error, Cancelled)
    assert not kv.written_elements(on_host(gpu, decoder.cache))
