"""The predicted time, in cases that can be worked out by hand."""

import numpy as np
import pytest

from weightsync.dryrun import deltas, timing
from weightsync.dryrun.links import Flows, simulate
from weightsync.dryrun.timing import HANDSHAKE_SECONDS, TURN_BYTES, Cargo, Sync
from weightsync.plan import Traffic

GB = 10**9  # At 8 Gbit/s, a second.


def cargo(nbytes, changed=None, replica=None):
    """Of bfloat16, from float32."""
    nbytes = np.array(nbytes, np.int64)
    traffic = Traffic(nbytes, np.minimum(nbytes, 1), nbytes // 2, 2 * nbytes)
    return Cargo.of(traffic, replica or range(nbytes.shape[1]), changed)


def seconds(*chains, gbps=8):
    return Sync(chains, np.zeros(len(chains[0][0].nbytes), np.int64)).seconds(gbps) - HANDSHAKE_SECONDS


@pytest.mark.parametrize(
    ("gigabytes", "expected"),
    [
        ([[1]], 1),
        ([[1], [2], [3]], 6),
        ([[1, 2, 3]], 6),
        ([[3, 1], [1, 3]], 4),
        ([[0, 0], [0, 2]], 2),
        # No link has more than 6. But until the others end at 4, rank 0 gets a quarter of each receiver's.
        ([[3, 3], [1, 1], [1, 1], [1, 1]], 8),
    ],
)
def test_routes_share_their_links_equally(gigabytes, expected):
    assert seconds((cargo(np.array(gigabytes) * GB), 1)) == pytest.approx(expected, rel=0.005)


def test_a_chain_costs_one_copy_and_a_piece_for_each_hop():
    one = cargo([[GB // 4]])
    assert seconds(*[(one, 1)] * 8) == pytest.approx(8 / 4, rel=0.005)
    assert (1 + 7 / 64) / 4 <= seconds((one, 8)) <= (1 + 7 / 64 + 8 / 256) / 4


def test_senders_that_all_start_at_one_receiver_leave_the_others_idle(monkeypatch):
    short = cargo(np.full((8, 8), TURN_BYTES))
    bound = 8 * TURN_BYTES / GB
    assert seconds((short, 1)) == pytest.approx(bound, rel=0.02)
    monkeypatch.setattr(timing, "write_order", lambda has_route: list(map(np.flatnonzero, has_route)))
    assert seconds((short, 1)) > 1.8 * bound


def test_on_a_slow_link_a_delta_takes_as_long_as_its_bytes():
    delta = cargo([[100 * GB]], changed=0.01)
    assert delta.nbytes.item() == pytest.approx(50 * GB * 0.01 * 11 / 8)
    wire = delta.nbytes.item() / GB
    assert seconds((delta, 1), gbps=0.8) == pytest.approx(10 * wire, rel=0.005)
    assert seconds((delta, 1), (delta, 1), gbps=0.8) == pytest.approx(20 * wire, rel=0.005)


def test_on_a_fast_link_it_takes_as_long_as_the_busiest_thread():
    one, many = cargo([[100 * GB]], changed=0.01), cargo([[10 * GB]] * 10, changed=0.01)
    scan, sending = one.delta.scan_seconds.item(), one.delta.note_seconds(*deltas.SEND_SECONDS).item()
    assert scan > 300 * GB / deltas.MEMORY_BYTES_PER_SECOND + 2 * 100 * GB / deltas.BATCH_BYTES * deltas.TRIP_SECONDS
    assert seconds((one, 1), gbps=8000) == pytest.approx(scan + sending)
    assert seconds((one, 1), (one, 1), gbps=8000) == pytest.approx(scan + 2 * sending)
    applying, hearing = many.delta.apply_seconds.item(), many.delta.note_seconds(*deltas.HEAR_SECONDS).sum()
    assert seconds((many, 1), gbps=8000) == pytest.approx(max(applying, hearing))
    assert seconds((many, 2), gbps=8000) == pytest.approx(max(applying, hearing + sending), rel=0.005)


def test_what_goes_dense_is_scanned_but_not_applied():
    nbytes = np.array([[GB]])
    work = Cargo.of(Traffic(nbytes, nbytes // GB, 2 * nbytes, nbytes), "a", 1).delta  # Of 4 bits each.
    assert (work.nbytes.item(), work.apply_seconds.item()) == (GB, 0)
    assert work.scan_seconds.item() > 0


def test_rollout_ranks_that_are_alike_share_a_scan():
    [alone], [three] = (cargo([[GB] * len(ranks)], 0.01, ranks).delta.scan_seconds for ranks in ("a", "aab"))
    assert three == pytest.approx(2 * alone)


def test_the_batches_are_those_of_a_live_job():
    from weightsync.deltas.device import scanner
    from weightsync.rollout import streams

    assert (deltas.BATCH_BYTES, deltas.NOTES_AT_ONCE) == (scanner.BATCH_BYTES, streams.NOTES_AT_ONCE)


def test_no_simulation_beats_the_busiest_link_or_takes_twice_as_long():
    rng = np.random.default_rng(0)
    for _ in range(30):
        needs = rng.exponential(size=(6, 5)) ** 3 * (rng.random((6, 5)) < 0.6)
        senders, receivers = np.nonzero(needs)
        each = needs[senders, receivers]
        ends = simulate(Flows(senders, 6 + receivers, each, 0 * each, np.full(len(each), -1), each), 11)
        bound = max(needs.sum(axis=0).max(), needs.sum(axis=1).max())
        assert bound * (1 - 1e-6) <= ends.max() <= 2 * bound
