"""What a process leaves behind when it is killed, and what its forked children can break."""

import atexit
import gc
import os
import time
from pathlib import Path

import psutil
from torch.utils.data import DataLoader

from tests.faults import players
from tests.faults.players import PATIENCE_S
from tests.faults.roles import Rollout, Trainer
from tests.faults.stage import SHORT_TIMEOUT_S, serves


def test_killed_processes_leave_no_file(stage, tripwire, tmp_path):
    replicas, trainers = [stage.group(mode, 1) for mode in ("flip", "copy", "inplace")], stage.group("trainer", 1)
    everyone = [group[0] for group in (*replicas, trainers)]
    for player in everyone:
        player.run(_live_in, tmp_path)
    inherited = {path for player in everyone for path in _files_in_use(player)}
    for group, mode in zip(replicas, ("flip", "copy", "inplace"), strict=True):
        stage.cast(group, Rollout, replica=mode, mode=mode)
    replicas[-1].start("swap", 1)
    stage.sync_halfway(stage.cast(trainers, Trainer))

    in_use = {path for player in everyone for path in _files_in_use(player)} - inherited
    for player in everyone:
        player.crash()
    assert any("memfd:weightsync" in path for path in in_use)
    assert [path for path in in_use if Path(path).exists()] == []
    assert list(tmp_path.iterdir()) == []


def test_data_loader_workers_on_both_sides_break_nothing(stage):
    replica, trainers = stage.replica("only", mode="flip"), stage.trainers()
    for _ in range(2):
        synced = stage.sync(trainers)
        assert [player.run(_load_data) for player in (*replica, *trainers)] == [6, 6]
        assert serves(replica, synced)


def test_a_forked_child_that_exits_normally_leaves_its_parents_channel_open(stage):
    replica, trainers = stage.replica("only"), stage.trainers()
    stage.sync(trainers)
    assert [player.run(_fork_and_exit) for player in (*replica, *trainers)] == [0, 0]
    assert serves(replica, stage.sync(trainers))


def test_a_dead_replica_is_named_though_its_child_holds_its_sockets(stage):
    healthy, victim = stage.replica("healthy"), stage.replica("victim")
    trainers = stage.trainers(timeout=SHORT_TIMEOUT_S)
    stage.sync(trainers)
    child = psutil.Process(victim[0].run(_fork_and_linger))
    try:
        victim[0].crash()
        synced = stage.sync(trainers)
    finally:
        child.kill()
    assert list(synced.failed) == ["victim"]
    assert serves(healthy, synced)


def _live_in(folder):
    os.chdir(folder)
    os.environ.update(HOME=str(folder), TMPDIR=str(folder), XDG_RUNTIME_DIR=str(folder))


def _files_in_use(player):
    """The paths of its writable files, of its shared mappings and of its sockets."""
    process = player.process
    mappings = (line.split(maxsplit=5) for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines())
    return {
        *(file.path for file in process.open_files() if file.mode != "r"),
        *(fields[5] for fields in mappings if fields[1].endswith("s")),
        *(each.laddr for each in process.net_connections("unix") if each.laddr),
    }


def _load_data():
    loader = DataLoader(range(4), num_workers=2, multiprocessing_context="fork", collate_fn=sum)
    return sum(loader)


def _fork_and_exit():
    if not (pid := os.fork()):
        players._role = None
        gc.collect()
        atexit._run_exitfuncs()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _fork_and_linger():
    if not (pid := os.fork()):
        time.sleep(PATIENCE_S)
        os._exit(0)
    return pid
