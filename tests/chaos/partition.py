"""A Ray cluster of two nodes, whose link is cut in the middle of a sync. Run it under `unshare --net`.

The trainer and one replica are on the near node, and a replica in each mode is on the far one.
"""

import argparse
import itertools
import logging
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.chaos.network import FAR, NEAR, cut, far_host
from tests.faults.players import PATIENCE_S, eventually
from tests.faults.roles import Rollout, Trainer
from tests.ray_cluster import RAY, stop_tree
from weightsync import WeightSyncError
from weightsync.channel.store import open_store

TIMEOUT_S = 4.0
HEAD = f"{NEAR}:6379"
FAR_MODES = ("copy", "flip", "inplace")


@contextmanager
def ray_cluster():
    with ExitStack() as stack:
        on_far = stack.enter_context(far_host())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])),
            PYTHONUNBUFFERED="1",
            RAY_AUTH_MODE="disabled",
            RAY_TMPDIR=folder,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
            RAY_health_check_failure_threshold="1000",  # Ray must not end the far node for being cut off.
            RAY_worker_niceness="0",
        )
        _start_node(stack, folder, [], NEAR, "--head", "--port=6379", "--include-dashboard=false")
        _start_node(stack, folder, on_far, FAR, f"--address={HEAD}")
        import ray

        ray.init(HEAD, namespace="partition", _node_ip_address=NEAR, logging_level=logging.ERROR, log_to_driver=False)
        stack.callback(ray.shutdown)
        yield ray


def _start_node(stack, folder, prefix, address, *options):
    log = Path(folder, f"{address}.log")
    command = [*prefix, *RAY, "start", "--block", f"--node-ip-address={address}", "--num-cpus=0", *options]
    command.append(f"--object-store-memory={80 << 20}")
    with log.open("w") as output:
        node = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    stack.callback(stop_tree, node)
    eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, f"Ray on {address}")
    assert node.poll() is None, f"Ray did not start:\n{log.read_text()}"


class Cluster:
    def __init__(self, ray):
        self._ray = ray
        self._steps = itertools.count(1)
        open_store(None, 2 * PATIENCE_S).get("")  # Starting its actor can take longer than the ranks' timeout.
        self._near = self._actor(Rollout, NEAR, replica="near")
        self._far = {mode: self._actor(Rollout, FAR, replica=mode, mode=mode) for mode in FAR_MODES}
        self._trainer = self._actor(Trainer, NEAR)
        self._get([rollout.serve.remote() for rollout in (self._near, *self._far.values())])

    def sync_with_all(self):
        """Syncs until one version has reached every replica, and all serve it."""

        def attempt():
            inplace = self._await_version_in_place()
            synced = self._get(self._trainer.sync.remote(next(self._steps)))
            with suppress(WeightSyncError):
                self._get(inplace)
            return not synced.failed and synced

        synced = eventually(attempt, "a sync to reach every replica")
        for rollout in self._near, *self._far.values():
            assert self._get(rollout.swap.remote(synced.version)) == (synced.version, synced.step)
        transports = self._get(self._trainer.report.remote()).transports
        assert transports == {"near": "shm", **dict.fromkeys(FAR_MODES, "tcp")}, transports
        return synced

    def cut_mid_sync(self, before):
        # Nobody can call the far actors during the cut, so they wait for the version that is about to break off.
        swaps = {mode: self._far[mode].swap.remote(before.version + 1, 2 * TIMEOUT_S) for mode in FAR_MODES}
        self._get(self._trainer.sync_halfway.remote(next(self._steps)))
        with cut():
            for syncing in self._trainer.finish_sync.remote(), self._trainer.sync.remote(next(self._steps)):
                synced = self._get(syncing)
                assert (synced.delivered, tuple(synced.failed)) == (("near",), FAR_MODES), synced
            assert self._get(self._near.swap.remote(synced.version)) == (synced.version, synced.step)
        for mode, swap in swaps.items():
            # If the link is back before the swap gives up, the near replica lends its version. Never the broken one.
            try:
                self._get(swap)
                expected = synced
            except WeightSyncError:
                expected = before
            assert self._get(self._far[mode].serve.remote()) == (expected.version, expected.step), mode

    def _await_version_in_place(self):
        rollout = self._far["inplace"]
        return rollout.swap.remote(self._get(rollout.serve.remote()).version + 1, TIMEOUT_S)

    def _actor(self, role, node, **options):
        actor = self._ray.remote(num_cpus=0, resources={f"node:{node}": 0.01})(role)
        return actor.remote(timeout=TIMEOUT_S, **options)

    def _get(self, references):
        return self._ray.get(references, timeout=2 * PATIENCE_S)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.partition", description=__doc__)
    parser.add_argument("--cuts", type=int, default=5)
    num_cuts = parser.parse_args().cuts
    with ray_cluster() as ray:
        cluster = Cluster(ray)
        synced = cluster.sync_with_all()
        for number in range(1, num_cuts + 1):
            cluster.cut_mid_sync(synced)
            synced = cluster.sync_with_all()
            print(f"{number:4} cut the link mid-sync; all replicas came back at version {synced.version}", flush=True)


if __name__ == "__main__":
    main()
