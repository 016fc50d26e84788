"""Runs a test once on each transport. A missing one is skipped, or fails if WEIGHTSYNC_TEST_STRICT is set."""

import functools
import os

import pytest

from weightsync import TransportError
from weightsync.engine import TRANSPORTS, Engine


@functools.cache
def _why_missing(name):
    try:
        Engine(name).close()
    except TransportError as error:
        return str(error)
    return None


def require(name):
    if reason := _why_missing(name):
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)
    return name


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return require(request.param)
