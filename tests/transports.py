"""Runs a test once on each transport. A missing one is skipped, or fails if WEIGHTSYNC_TEST_STRICT is set.

By default those are the ones that need no hardware. WEIGHTSYNC_TEST_TRANSPORTS names others, such as "verbs,efa".
"""

import functools
import os
import socket
import struct

import pytest

from weightsync import TransportError
from weightsync.engine import Engine

# Transports as they can be wired on any machine, with the environment that does it. Subprocesses inherit that.
WIRINGS = {
    "tcp-rails": ("tcp", {"WEIGHTSYNC_NICS": "127.0.0.1,127.0.0.2,127.0.0.3"}),
    "efa-shuffled": ("efa", {"WEIGHTSYNC_TEST_EFA_SEED": "1"}),
    "efa-shuffled-rails": ("efa", {"WEIGHTSYNC_TEST_EFA_SEED": "2", "WEIGHTSYNC_NICS": "127.0.0.1,127.0.0.2"}),
}


@functools.cache
def _why_missing(name, wiring):
    try:
        Engine(name).close()
    except TransportError as error:
        return str(error)
    return None


def require(name, wiring=None):
    if reason := _why_missing(name, wiring):
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)
    return name


def listening_at(descriptor):
    """The IPv4 host and the port behind a region's first door, on tcp or verbs."""
    port, host = struct.unpack_from("!2xH4s", bytes.fromhex(descriptor._doors[0].address))
    return socket.inet_ntoa(host), port


def rails_of(link):
    """How many it is using."""
    return 0 if link.broken.done() else len(link._rails.ready)


def on_each(*wirings):
    """A `transport` fixture."""

    @pytest.fixture(params=os.environ.get("WEIGHTSYNC_TEST_TRANSPORTS", ",".join(wirings)).split(","))
    def transport(request, monkeypatch):
        name, environment = WIRINGS.get(request.param, (request.param, {}))
        for variable, value in environment.items():
            monkeypatch.setenv(variable, value)
        return require(name, request.param)

    return transport


transport = on_each("shm", "tcp")
