import json
import socket
import time
from contextlib import closing

import pytest

from tests.veth import Host
from weightsync.bench.archive import run
from weightsync.bench.archive.line import FAR, Line
from weightsync.bench.archive.rank import Rollout, Trainer
from weightsync.bench.errors import BenchError
from weightsync.bench.workload import llama


@pytest.mark.slow
def test_every_target_is_measured(bench):
    report = json.loads(bench("archive --rounds=1 --size-mib=64 --json"))
    if report["skipped"]:
        pytest.skip(str(report["skipped"]))
    assert len(report["targets"]) == 8
    assert 1 < report["fetched_over_own"]["rows"] < report["fetched_over_own"]["llama"]


def test_it_prints_tables_and_says_what_it_skips(bench, monkeypatch):
    monkeypatch.setattr(run, "find_weed", lambda: None)
    out = bench("archive --rounds=1 --size-mib=1 --parts=disk,s3")
    assert "load_file and load_state_dict" in out and "Skipped loads from S3: install SeaweedFS" in out
    assert "--parts" in bench("archive --parts=tape", status=2)


def test_the_wrong_tier_and_the_wrong_weights_are_noticed(tmp_path):
    workload, url = run._over(llama(1 << 20), 1), str(tmp_path)
    trainer = Trainer(workload, 0)
    trainer.fill(1)
    trainer.store(url, 2)
    with pytest.raises(BenchError, match="wrong in the archive"):
        trainer.check_archive(url, 2)
    with closing(Rollout(workload, 0)) as rollout:
        rollout.allocate()
        rollout.open("bench", None, archive=url, follow=False)
        with pytest.raises(BenchError, match="did not come from disk"):
            rollout.load(2, "disk", 0)
        with pytest.raises(BenchError, match="tensors are wrong"):
            rollout.check(2)


def test_the_line_delays_and_counts_what_it_carries():
    with closing(Host(0)) as host:
        try:
            line = Line(host, 0.05)
        except BenchError as error:
            pytest.skip(str(error))
        with closing(line), host.call(socket.create_server, ("127.0.0.1", 0)) as server:
            start_s, payload = time.monotonic(), bytes(range(256)) * 40
            with host.call(socket.create_connection, (FAR, server.getsockname()[1]), 30) as client:
                assert time.monotonic() - start_s >= 0.05
                client.sendall(payload)
            with server.accept()[0] as accepted:
                assert accepted.recv(1 << 20, socket.MSG_WAITALL) == payload
        assert line.nbytes > len(payload)
