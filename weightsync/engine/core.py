"""What an engine shares with its regions, pins and links, and the order in which all that is closed."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakSet

from weightsync.engine import gpus
from weightsync.engine.dispatcher import Dispatcher
from weightsync.engine.memory import Source
from weightsync.engine.region import Pinned, Region
from weightsync.engine.transports import Transports
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.device.pump import Pump
    from weightsync.engine.link import Link


class Core:
    """`lock` guards all of it, and every use of a native object. It is re-entrant, for a signal's handler."""

    def __init__(self, host: str, on_message: Callable[[bytes], None] | None, ring_bytes: int) -> None:
        self.lock = threading.RLock()
        self.dispatcher = Dispatcher(on_message)
        self.transports = Transports(self.dispatcher.hub, host, ring_bytes)
        self.open: set[Region | Link | Pinned] = set()
        self.gpu_pins: set[Pinned] = set()
        self._pumps: dict[gpus.Device, Pump] = {}
        self._ring_bytes, self._pid = ring_bytes, os.getpid()
        _cores.add(self)
        atexit.register(self.close)

    def check_open(self) -> None:
        if not self.transports.ports:
            raise TransportError("the engine is closed")

    def pin(self, source: Source) -> Pinned:
        with self.lock:
            self.check_open()
            self.open.add(pinned := Pinned(self, source))
        return pinned

    def pump(self, device: gpus.Device) -> "Pump":
        """With the lock."""
        if device not in self._pumps:
            from weightsync.engine.device.pump import Pump

            self._pumps[device] = Pump(self, device, self._ring_bytes)
        return self._pumps[device]

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads.
        atexit.unregister(self.close)
        with self.lock:
            for each in sorted(self.open, key=lambda each: isinstance(each, Pinned)):  # Links borrow pins.
                each.close()
            self.transports.close()
        # In a signal's handler, the call that it interrupted may hold the lock, which those threads are waiting for.
        may_wait = not self.lock._is_owned()  # type: ignore[attr-defined]
        while self._pumps:
            pump = self._pumps.popitem()[1]
            if may_wait:
                pump.stop()
            else:
                threading.Thread(target=pump.stop, daemon=True).start()
        self.dispatcher.stop(wait=may_wait)


def _disown_all() -> None:
    """A forked child may close its links and regions, but not use them."""
    for core in _cores:
        core.dispatcher.hub.refusal = (
            "the engine belongs to the process that this one was forked from; make a new one here"
        )
        # Another thread that held it at the fork does not exist here.
        if not core.lock._is_owned():  # type: ignore[attr-defined]
            core.lock._at_fork_reinit()  # type: ignore[attr-defined]


_cores = WeakSet[Core]()
os.register_at_fork(after_in_child=_disown_all)
