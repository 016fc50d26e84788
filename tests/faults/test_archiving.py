"""A trainer that archives is killed, its disk fills, or its S3 server dies or refuses it."""

import logging
import os
import subprocess
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch

import weightsync as ws
from tests import stored
from tests.channels import PATIENCE_S, Channel, eventually, train, trained
from tests.faults.roles import TRAINER_DTYPES, Part, Trainer
from tests.faults.stage import Stage
from weightsync.archive.objects import PART_BYTES, Objects
from weightsync.archive.retention import Inventory
from weightsync.trainers.archiving.uploader import Uploader

ROOT = Path(__file__).parents[2]
ROWS = 4096  # Each of two ranks then has a file of several parts.
LARGE = {"w": (3 * PART_BYTES // 4,)}


def halfway(action):
    """An `Uploader._pace` that calls `action` once, when a part of a file has been handed to the store."""
    pace, sent = Uploader._pace, [0]

    def paced(uploader, order, nbytes):
        sent[0] += nbytes
        if sent[0] - nbytes <= 1.2 * PART_BYTES < sent[0]:
            action()
        pace(uploader, order, nbytes)

    return paced


class Doomed(Trainer):
    def sync_and_stall(self, step):
        """Returns once the upload is stuck in the middle."""
        is_stuck = threading.Event()
        Uploader._pace = halfway(lambda: is_stuck.set() or threading.Event().wait())
        self.sync(step)
        assert is_stuck.wait(PATIENCE_S)


def model_at(step):
    whole = Part(0, 1, ROWS, 0, TRAINER_DTYPES)
    whole.fill(step)
    return {shard.name: shard.tensor for shard in whole.shards}


def versions(url):
    return Inventory.of(Objects(url)).versions


@pytest.mark.slow
def test_killed_uploaders_leave_earlier_versions_whole_and_their_successors_tidy_up(archive_url, tmp_path):
    def trainers(stage):
        stage.start_store()  # A new one, so that only the archive remembers any version.
        group, environment = stage.group("trainer", 2), {k: v for k, v in os.environ.items() if k.startswith("AWS_")}
        for player in group:
            player.run(_enter, environment)
        return stage.cast(group, Doomed)

    options = {"archive": ws.Archive(archive_url, full_every=1, grace=0), "min_replicas": 0, "rows": ROWS}
    with Stage(**options) as stage:
        doomed = trainers(stage)
        doomed.call("sync", 10)
        eventually(lambda: versions(archive_url))
        other = doomed[0].start("sync", 20)
        doomed[1].call("sync_and_stall", 20)
        assert other.result().version == 2
        eventually(lambda: any("000000000002-" in entry.key for entry in Objects(archive_url).list("data")))
        for player in reversed(doomed):
            player.crash()
    assert versions(archive_url) == [1]

    with Stage(**options) as stage:
        successors = trainers(stage)
        assert successors.call("sync", 30).version == 3
        successors.call("close")
    assert sorted(folder.version for folder in Inventory.of(Objects(archive_url)).folders) == [1, 3]
    folder = stored.copied(archive_url, tmp_path / "copy")
    for version in (1, 3):
        stored.assert_holds(folder, version, model_at(10 * version))


def _enter(environment):
    os.environ.update(environment)


@pytest.mark.slow
def test_syncs_go_on_while_the_s3_server_is_dead_and_the_newest_follows_it_back(s3, tmp_path, monkeypatch, caplog):
    source, is_dead = trained(1, LARGE), threading.Event()
    with Channel() as channel:
        monkeypatch.setattr("weightsync.trainers.archiving.archiver._MAX_PATIENCE_S", 3.0)
        receiver, sender = channel.receiver(trained(0, LARGE)), channel.sender(source, archive=s3.url)
        sender.sync()
        eventually(lambda: versions(s3.url))
        eventually(lambda: not sender._archiver._role.is_busy)
        caplog.clear()
        monkeypatch.setattr(Uploader, "_pace", halfway(lambda: s3.kill() or is_dead.set()))
        for seed in (2, 3, 4):
            train(source, seed)
            assert receiver.swap(sender.sync().version) == seed
            eventually(lambda: is_dead.is_set() and "will be tried again" in caplog.text)
        s3.start()
        sender.close()
    folder = stored.copied(s3.url, tmp_path)
    assert stored.versions(folder)[-1] == 4 and 2 not in stored.versions(folder)
    for version in stored.versions(folder):
        stored.assert_holds(folder, version, trained(version, LARGE))
    assert caplog.text.count("will be tried again") == 1 and "is back" in caplog.text
    assert not any(s3.environment[name] in caplog.text for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))


def test_no_credential_reaches_a_log_an_error_or_the_archive(s3, tmp_path, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    secrets = [s3.environment["AWS_ACCESS_KEY_ID"], s3.environment["AWS_SECRET_ACCESS_KEY"], "hunter2"]
    seen, make = [], partial(ws.Sender, {"w": torch.ones(3)}, min_replicas=0, store=torch.distributed.HashStore())

    def fails(call, cause):
        with pytest.raises(ws.ArchiveError, match=cause) as caught:
            call()
        seen.extend(traceback.format_exception(caught.value))

    sender = make(archive=s3.url, timeout=2)
    sender.sync()
    eventually(lambda: versions(s3.url))
    seen += [path.read_bytes().decode("latin-1") for path in stored.copied(s3.url, tmp_path).glob("*/**/*.*")]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secrets[-1])
    sender._archiver._keeper.objects._remote = None  # As when a key is withdrawn in the middle of a run.
    sender.sync()
    fails(sender.close, "version 2 is not in the archive.*access was refused")
    fails(partial(make, archive=s3.url), "access was refused")
    for url in (f"s3://me:{secrets[-1]}@weights/run", f"{s3.url}?X-Amz-Signature={secrets[-1]}"):
        fails(partial(make, archive=url), "takes no password")
        seen.append(repr(ws.Archive(url)))
    assert "access was refused" in caplog.text
    everything = "".join([*seen, caplog.text, *capfd.readouterr()])
    assert not [secret for secret in secrets if secret in everything]


@pytest.mark.slow
def test_a_full_disk_leaves_earlier_versions_whole(tmp_path):
    mounted = ["unshare", "--mount", "--map-root-user", "sh", "-ec", 'mount -t tmpfs -o size=56m small "$0"; "$@"']
    if subprocess.run([*mounted, tmp_path, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)("needs `unshare --mount`")
    program = f"import sys, {__name__} as test; test.fill_the_disk(test.Path(sys.argv[1]))"
    subprocess.run([*mounted, tmp_path, sys.executable, "-c", program, tmp_path], check=True, cwd=ROOT)


def fill_the_disk(disk):
    """It has room for two versions."""
    archive, ballast, source, warnings = disk / "archive", disk / "ballast", trained(1, LARGE), []
    logging.getLogger("weightsync").addHandler(handler := logging.Handler())
    handler.emit = lambda record: warnings.append(record.getMessage())
    sender = ws.Sender(source, archive=ws.Archive(archive, keep=1, full_every=1, grace=0), min_replicas=0)
    sender.sync()
    eventually(lambda: stored.versions(archive))
    ballast.write_bytes(bytes(2 * PART_BYTES))
    for seed in (2, 3):
        train(source, seed)
        assert sender.sync().version == seed
        eventually(lambda: warnings)
    assert stored.versions(archive) == [1] and "No space left on device" in warnings[0], warnings
    stored.assert_holds(archive, 1, trained(1, LARGE))

    ballast.unlink()
    sender.close()
    assert stored.versions(archive) == [3] and len(list(archive.glob("data/*"))) == 1
    stored.assert_holds(archive, 3, trained(3, LARGE))
