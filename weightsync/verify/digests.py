"""Digests of boxes, wherever they lie. Those on a GPU are brought to the host, so all have one definition."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from weightsync._native.copies import Copies
from weightsync._native.kernels import Digester
from weightsync.engine.gpus import Device


class Readings:
    """Copies whose sources are to be digested, at one sync after another."""

    def __init__(self, copies: Copies, places: Mapping[Device | None, NDArray[np.intp]]) -> None:
        """`places` has the rows whose sources are on each GPU, and under None on the host."""
        self.count = len(copies)
        self.on_host = [(rows, copies[rows]) for device, rows in places.items() if not device]
        self.on_devices = []
        for device, rows in places.items():
            if device and len(rows):
                from weightsync.engine.device.reading import Reading

                self.on_devices.append((rows, Reading(device, copies[rows])))


class Reader:
    """Feeds a digester, until another thread stops it."""

    def __init__(self, digester: Digester) -> None:
        self._native = digester
        self._lock, self._is_stopped = threading.Lock(), False

    def run(self, readings: Readings) -> NDArray[np.uint64]:
        digests = np.empty(readings.count, np.uint64)
        for rows, copies in readings.on_host:
            digests[rows] = self._native.run(copies)
        for rows, reading in readings.on_devices:
            digests[rows] = np.concatenate([self._native.run(group) for group in reading.groups(self._permit)])
        return digests

    def stop(self) -> None:
        """Once it returns, no source is read any more, and every `run` that has work raises InterruptedError."""
        self._is_stopped = True
        self._native.stop()
        with self._lock:
            pass

    @contextmanager
    def _permit(self) -> Iterator[None]:
        with self._lock:
            if self._is_stopped:
                raise InterruptedError("the digest was stopped")
            yield
