"""KV-cache transfer on verbs."""

import pytest
import torch

from tests import kv
from tests.rdma.rig import PATIENCE_S, eventually
from tests.rollout.kv import test_faults as faults
from tests.rollout.kv import test_ranks as ranks
from tests.rollout.kv import test_transfer as transfer
from weightsync import SyncTimeout, TransportError

test_many_chunked_requests_land = transfer.test_many_chunked_requests_land_in_their_pages_and_nowhere_else
test_large_pages_land = transfer.test_large_pages_land
test_each_layer_leaves_before_the_next_is_computed = transfer.test_each_layer_leaves_before_the_next_is_computed
test_no_byte_lands_after_a_cancellation = transfer.test_no_byte_lands_once_a_cancelled_requests_pages_are_free


@pytest.fixture
def site(nics, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_NICS", ",".join(nics))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    with kv.served_site("verbs") as site:
        yield site
    torch.set_num_threads(threads)


def test_tp_sizes_may_differ(site):
    ranks.test_each_rank_gets_its_heads_and_the_logits(site, prefill_tp=1, decode_tp=2, heads=4)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_lost_prefiller_leaks_no_page_and_writes_none_that_is_free(child, site, fault):
    def main(pipe):
        remote = faults.RemotePrefiller("verbs", site.options["store"])
        while True:
            pipe.send(getattr(remote, pipe.recv())())

    peer, decoder = child(main), site.decoder(kv.make_cache(**faults.SHAPE))
    request = decoder.ask(faults.TOKENS, version=1)
    peer.pipe.send("send_one_layer")
    peer.receive()
    eventually(lambda: kv.has_layer(decoder.cache, request.pages, faults.TOKENS, 0))
    getattr(peer, fault)()
    if fault == "freeze":
        peer.pipe.send("send_the_rest")
        decoder._timeout_s = 1.0  # Only now, since a guest that is alive can take longer.
    assert isinstance(request.future.exception(PATIENCE_S), SyncTimeout if fault == "freeze" else TransportError)
    request.release()
    assert kv.is_all_free(decoder)
    if fault == "freeze":
        kv.clear(decoder.cache)
        peer.thaw()
        peer.receive()
        assert not kv.written_elements(decoder.cache)
