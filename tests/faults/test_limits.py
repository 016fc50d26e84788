"""Too few descriptors or too little memory is an error at set-up, which says what to do."""

import gc
import re
import resource
import socket
from contextlib import contextmanager

import psutil
import pytest
import torch

from tests.faults.roles import Rollout
from tests.faults.stage import SHORT_TIMEOUT_S, serves
from weightsync import Receiver, Sender, TransportError

MIB = 1 << 20


@pytest.mark.parametrize("side", [Receiver, Sender])
def test_too_few_descriptors_give_the_need_the_limit_and_the_remedy(stage, side):
    errors = stage.player("cramped").run(_errors_by_descriptors, side, stage.options | {"timeout": SHORT_TIMEOUT_S})
    assert errors
    for limit, error in errors.items():
        assert re.search(rf"\b{limit} file descriptors.*needs.*ulimit -n", error), error


def test_a_replica_with_just_enough_descriptors_to_start_gets_its_versions(stage):
    replica, trainers = stage.group("cramped", 1), stage.trainers()
    replica[0].run(_limit_descriptors)
    while True:
        try:
            stage.cast(replica, Rollout, replica="cramped")
            break
        except TransportError:
            replica[0].run(_allow_one_more_descriptor)
    for _ in range(3):
        assert serves(replica, stage.sync(trainers))


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_too_little_memory_gives_the_need_the_limit_and_the_remedy_and_spares_the_weights(stage, mode):
    outcomes = stage.player("cramped").run(_errors_by_address_space, stage.options | {"mode": mode})
    assert outcomes
    for limit_mib, error, is_intact in outcomes:
        assert re.search(rf"cannot get 64 MiB.*limit of {limit_mib:,} MiB.*ulimit -v.*inplace", error), error
        assert is_intact


def _errors_by_descriptors(side, options):
    """Raises the limit by one until the constructor works."""
    errors = {}
    for limit in range(_first_limit(), 1024):
        try:
            with _limited(resource.RLIMIT_NOFILE, limit), side({"weight": torch.zeros(8)}, **options):
                return errors
        except TransportError as error:
            errors[limit] = str(error)
    raise AssertionError(f"it never started: {errors}")


def _errors_by_address_space(options):
    """Raises the limit by less than a mapping takes until the constructor works."""
    Receiver({"weight": torch.zeros(8)}, **options).close()  # Its threads leave their stacks and arenas for the next.
    outcomes = []
    for room_mib in range(64, 4096, 100):
        weight = torch.ones(64 * MIB, dtype=torch.uint8)
        gc.collect()
        limit_mib = psutil.Process().memory_info().vms // MIB + room_mib
        try:
            with _limited(resource.RLIMIT_AS, limit_mib * MIB), Receiver({"weight": weight}, **options):
                return outcomes
        except TransportError as error:
            outcomes.append((limit_mib, str(error), weight.min().item() == 1))
    raise AssertionError(f"it never started: {outcomes}")


def _first_limit():
    """One that leaves a single descriptor, which finding the route to the store takes."""
    with socket.socket() as lowest:
        return lowest.fileno() + 1


def _limit_descriptors():
    _set_limit(resource.RLIMIT_NOFILE, _first_limit())


def _allow_one_more_descriptor():
    _set_limit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] + 1)


def _set_limit(kind, soft):
    return resource.prlimit(0, kind, (soft, resource.getrlimit(kind)[1]))[0]


@contextmanager
def _limited(kind, soft):
    before = _set_limit(kind, soft)
    try:
        yield
    finally:
        _set_limit(kind, before)
