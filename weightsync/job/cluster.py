"""Connects to the current Ray cluster, or starts a private one."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.utils import read_ray_address

from weightsync.errors import UsageError
from weightsync.job.errors import JobError

_LOCAL_ENVIRONMENT = {
    # Despite its name, this is Ray's one switch for binding every server to loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy program starves the job.
    "WEIGHTSYNC_HOST": "127.0.0.1",
}


@contextmanager
def connect() -> Iterator[str]:
    """Gives the cluster in words. Leaving ends the job's actors, and the cluster too if it was started here."""
    address = _current_address()
    if address == "local":
        os.environ.update(_LOCAL_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Or Ray leaves one in the user's home.
        ray_constants.ENABLE_RAY_CLUSTER = False  # This process read the switch when it imported Ray.
    namespace = f"weightsync-{secrets.token_hex(8)}"
    with ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        try:
            with _ctrl_c_deferred():  # A Ray that is stopped half started may crash, or leave its agents running.
                ray.init(
                    address,
                    namespace=namespace,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
        except ConnectionError as error:
            raise JobError(f"cannot connect to Ray at {address}: {error}") from None
        # Ray's own handler dumps a native stack, as for a crash. `ray job stop` is as orderly as Ctrl-C.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        if address != "local":
            cleanup.callback(_empty_namespace)
        yield "a local Ray" if address == "local" else f"the Ray cluster at {address}"


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second at once."""
    is_pending = False

    def defer(*_: object) -> None:
        nonlocal is_pending
        is_pending = True
        signal.signal(signal.SIGINT, usual)
        os.write(2, b"Stopping once Ray is up. Ctrl-C again stops at once.\n")

    usual = signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if is_pending:
        signal.raise_signal(signal.SIGINT)


def _empty_namespace() -> None:
    """The store's actor outlives its users by design, so it would stay on a shared cluster for ever."""
    with suppress(ray.exceptions.RayError):  # The cluster itself may be what failed.
        for _ in range(2):  # A rank that outlasts the store by a moment starts another.
            for name in ray.util.list_named_actors():
                with suppress(ValueError):  # It has ended since it was listed.
                    ray.kill(ray.get_actor(name))


def _current_address() -> str:
    """As `ray.init()` finds it, without the minutes that Ray spends on a cluster that is gone."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        started = read_ray_address()  # Left by `ray start`, and never removed after a crash.
        return started if started and _answers(started) else "local"
    if address not in ("auto", "local") and not _answers(address):
        raise UsageError(f"no Ray cluster answers at RAY_ADDRESS={address}; correct it, or unset it to run locally")
    if address.startswith("http"):
        raise UsageError(f"RAY_ADDRESS={address} is a dashboard; use `ray job submit -- weightsync run ...`")
    return address


def _answers(address: str) -> bool:
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        with socket.create_connection((url.hostname, url.port or 80), timeout=10):
            return True
    except (OSError, ValueError):
        return False


def require_gpus(needed: int) -> None:
    """Ray would leave an actor that lacks one pending for ever."""
    free, total = (int(resources.get("GPU", 0)) for resources in (ray.available_resources(), ray.cluster_resources()))
    if free < needed:
        raise UsageError(
            f"device: cuda needs {needed} GPUs, one for each trainer rank and each replica, and the Ray cluster has "
            f"{free} free of {total}; add GPUs, lower trainer.fsdp or rollout.replicas, or set `device: cpu`"
        )
