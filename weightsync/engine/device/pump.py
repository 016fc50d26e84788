"""The pump: the thread that moves a GPU's writes along, chunk by chunk.

A write waits here, and not on the GPU, for the caller's stream. So it holds no slot meanwhile, it can be cancelled, and
the engine's stream never waits behind a user's kernel. It then takes the first of these ways that is open:

    mapped    kernels store into the peer's `DeviceMemory`, and the immediate follows the last
    pinned    NICs read the source where it lies
    staged    kernels pack into a ring, on the GPU if the NICs can read it there, and otherwise on the host
"""

import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from weightsync._native import engine as native
from weightsync.engine.counter import Share, split
from weightsync.engine.descriptor import Descriptor
from weightsync.engine.device import ring as rings
from weightsync.engine.device.cargo import Cargo, Plan
from weightsync.engine.device.ring import Ring, Slot
from weightsync.engine.gpus import GPU_DIRECT_TRANSPORTS, Device, Mark, logger, nap_s
from weightsync.engine.logs import warn_once
from weightsync.engine.memory import DeviceMapping
from weightsync.engine.rails import NOTHING, Rails
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.core import Core
    from weightsync.engine.region import Pinned

MAPPED_CHUNKS_AHEAD = 2


@dataclass(eq=False)
class _Write:
    cargo: Cargo
    imm: int | Share | None
    after: Mark | None
    ticket: int
    ended: Future[None]
    plan: Plan | None = None
    ring: Ring | None = None
    shares: list[Share] | None = None
    pins: list["Pinned"] = field(default_factory=list)
    launched: int = 0
    pending: int = 1
    """Its place in the queue, and its chunks that are with the GPU or the link."""
    is_shipped: bool = False
    """The link has been given all of it."""
    error: BaseException | None = None


class _Chunk(NamedTuple):
    feed: "Feed"
    write: _Write
    number: int
    slot: Slot | None
    packed: Mark


class Feed:
    """One link's writes from one GPU. They start in order. Its methods are called with the engine's lock held."""

    def __init__(self, pump: "Pump", rails: Rails, transport: str, target: Descriptor) -> None:
        self.steps = self.held = 0
        self.rails, self.transport, self.region_bytes = rails, transport, target.nbytes
        self.queue: deque[_Write] = deque()
        self.mapping: DeviceMapping | None = None
        self.is_probed = transport != "shm"
        self.probe: Future[None] | None = None
        self.last_launch: Mark | None = None
        self._pump, self._dispatcher = pump, pump.core.dispatcher
        self._writes: set[_Write] = set()
        self._cause: BaseException | None = None
        self.rails.broken.add_done_callback(self._on_broken)

    @property
    def is_over(self) -> bool:
        return self._cause is not None

    def submit(self, cargo: Cargo, imm: int | Share | None, after: Mark | None) -> Future[None]:
        write = _Write(cargo, imm, after, *self._dispatcher.issue(self.rails.name))
        future = Future[None]()
        future.set_running_or_notify_cancel()
        # By way of a ticket, so that callbacks run on the dispatcher's thread.
        write.ended.add_done_callback(partial(_conclude, future, [write]))
        self._writes.add(write)
        self.queue.append(write)
        if self._cause:
            self.fail(write, self._cause)
        else:
            self._pump.take_on(self)
        return future

    def cancel(self, imm: int | None) -> list[Future[None]]:
        """Gives futures that finish when no kernel of those writes runs any more."""
        chosen = [each for each in self._writes if imm in (None, getattr(each.imm, "imm", each.imm))]
        for write in chosen:
            if not write.is_shipped:
                self.fail(write, TransportError("the write was cancelled"))
        return [write.ended for write in chosen]

    def close(self, cause: BaseException) -> None:
        """Afterwards no kernel reads a source or stores in the region."""
        self._cause = self._cause or cause
        for write in list(self._writes):
            if not write.is_shipped:
                self.fail(write, self._cause)
            self._give_pins_back(write)
        if self.last_launch:
            self.last_launch.outlast()
        self.mapping = self.last_launch = None

    def fail(self, write: _Write, error: BaseException) -> None:
        write.error = write.error or error
        self.dequeue(write)

    def dequeue(self, write: _Write) -> None:
        if write in self.queue:
            self.queue.remove(write)
            self.count_down(write)

    def count_down(self, write: _Write) -> None:
        write.pending -= 1
        if not write.pending:
            self._writes.remove(write)
            self._give_pins_back(write)
            self._dispatcher.hub.finish(write.ticket, 0)

    def _give_pins_back(self, write: _Write) -> None:
        while write.pins:
            write.pins.pop().give_back()

    def _on_broken(self, broken: Future[None]) -> None:
        with self._pump.core.lock:
            self.close(broken.exception() or TransportError(self.rails.name))


def _conclude(future: Future[None], writes: list[_Write], ended: Future[None]) -> None:
    """Takes the write out of the list, since a future keeps its callbacks, and they would keep the source."""
    if error := writes.pop().error or ended.exception():
        future.set_exception(error)
    else:
        future.set_result(None)


class Pump:
    """One engine's, for one GPU. It plans, maps and allocates without the engine's lock, and launches with it."""

    def __init__(self, core: "Core", device: Device, ring_bytes: int) -> None:
        self.core = core
        self._device, self._slot_bytes = device, rings.slot_bytes(ring_bytes)
        self._rings: dict[tuple[str, bool], Ring | None] = {}
        self._feeds: dict[Feed, None] = {}
        """Those with a queue, the one that was served last at the end."""
        self._chunks: deque[_Chunk] = deque()
        """On the stream, in its order."""
        self._wake, self._is_stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="weightsync-gpu", daemon=True)
        self._thread.start()

    def feed(self, rails: Rails, transport: str, target: Descriptor) -> Feed:
        return Feed(self, rails, transport, target)

    def take_on(self, feed: Feed) -> None:
        self._feeds[feed] = None
        self._wake.set()

    def stop(self) -> None:
        """After the links have been closed, and without the lock."""
        self._is_stopped = True
        self._wake.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._rings.clear()
        self._chunks.clear()

    def _run(self) -> None:
        moved_at = time.monotonic()
        while not self._is_stopped:
            if self._turn() or self._wake.wait(nap_s(moved_at) if self._feeds or self._chunks else None):
                moved_at = time.monotonic()
                self._wake.clear()

    def _turn(self) -> bool:
        with self.core.lock:
            moved = self._collect()
            self._feeds = {feed: None for feed in self._feeds if feed.queue}
            heads = [(feed, feed.queue[0]) for feed in sorted(self._feeds, key=lambda feed: feed.held)]
        for feed, write in heads:
            try:
                moved |= self._serve(feed, write)
            except Exception as error:
                with self.core.lock:
                    feed.fail(write, error.with_traceback(None))
                moved = True
        return moved

    # ---- Starting chunks ----

    def _serve(self, feed: Feed, write: _Write) -> bool:
        """Starts one chunk, if it can."""
        if (write.after and not write.after.has_passed()) or not self._probe(feed):
            return False
        write.after, cargo = None, write.cargo
        if not write.plan:
            if self._ship_unpacked(feed, write):
                return True
            write.ring = None if feed.mapping else self._ring_for(feed, cargo)
            write.plan = cargo.staged(self._slot_bytes) if write.ring else cargo.mapped
            if write.ring and write.imm is not None and write.plan.chunks > 1:
                write.shares = split(write.imm, write.plan.chunks)
        slot = write.ring.take(feed.rails, feed.held) if write.ring else None
        if not slot and (write.ring or feed.held >= MAPPED_CHUNKS_AHEAD):
            return False
        with self.core.lock:
            self._launch(feed, write, slot)
        return True

    def _launch(self, feed: Feed, write: _Write, slot: Slot | None) -> None:
        assert write.plan
        stream, target, chunk = self._device.stream, slot or feed.mapping, None
        try:
            if target and not write.error:
                try:
                    write.plan.program.run(stream, write.launched, dst_base=target.pointer)
                except Exception as error:  # Some of its kernels may have started.
                    write.error = error.with_traceback(None)
                chunk = _Chunk(feed, write, write.launched, slot, Mark(self._device, stream))
        finally:
            if slot and write.ring and not chunk:
                write.ring.give_back(slot)
        if chunk:
            self._chunks.append(chunk)
            self._feeds[feed] = self._feeds.pop(feed, None)
            feed.last_launch = chunk.packed
            feed.held, write.pending, write.launched = feed.held + 1, write.pending + 1, write.launched + 1
        if write.error or write.launched == write.plan.chunks:
            feed.dequeue(write)

    def _probe(self, feed: Feed) -> bool:
        """Whether it is known if the region can be mapped. An empty write fetches its descriptor."""
        if feed.is_probed:
            return True
        with self.core.lock:
            if not feed.probe or (feed.probe.done() and feed.probe.exception()):  # Such as by `cancel`.
                feed.probe = feed.rails.write(NOTHING, None, None)
            if not feed.probe.done() or feed.probe.exception():
                return False
            fd = feed.rails.ready[0].device_fd
            fd = fd if fd < 0 else os.dup(fd)
        feed.is_probed = True
        if fd >= 0:
            self._map(feed, fd)
        return True

    def _map(self, feed: Feed, fd: int) -> None:
        try:
            mapping = DeviceMapping(self._device, self._device.map(fd, feed.region_bytes), feed.region_bytes)
        except TransportError as error:
            warn_once(
                logger,
                f"going through host memory, since GPU {self._device.pci_address} cannot map a peer's ({error}); "
                "CUDA_VISIBLE_DEVICES must show a writer the GPU that it writes",
            )
            return
        finally:
            os.close(fd)
        with self.core.lock:
            feed.mapping = None if feed.is_over else mapping

    def _ship_unpacked(self, feed: Feed, write: _Write) -> bool:
        cargo = write.cargo
        with self.core.lock:
            if write.error:
                return True
            if cargo.nbytes and self._may_read_gpu(feed, cargo):
                pins = (pin for pin in self.core.gpu_pins if feed.transport in pin.transports)
                write.pins = [pin.lend() for pin in cargo.pins_among(pins)]
            if cargo.nbytes and not write.pins:
                return False
            write.is_shipped = True
            self._ship(feed, write, cargo.unpacked(feed.region_bytes) if write.pins else NOTHING, write.imm, None)
            feed.dequeue(write)
        return True

    def _may_read_gpu(self, feed: Feed, cargo: Cargo) -> bool:
        return feed.transport in GPU_DIRECT_TRANSPORTS and feed.rails.direct and cargo.lands_in_long_runs

    def _ring_for(self, feed: Feed, cargo: Cargo) -> Ring:
        new_ring = partial(Ring, self.core, self._device, feed.transport, self._slot_bytes)
        on_device, on_host = (feed.transport, True), (feed.transport, False)
        if self._may_read_gpu(feed, cargo):
            if on_device not in self._rings:
                try:
                    self._rings[on_device] = new_ring(on_device=True)
                except TransportError as error:
                    warn_once(logger, f"going through host memory: {error}")
                    self._rings[on_device] = None
            if ring := self._rings[on_device]:
                return ring
        ring = self._rings[on_host] = self._rings.get(on_host) or new_ring(on_device=False)
        return ring

    # ---- Ending chunks, with the lock ----

    def _collect(self) -> bool:
        moved = False
        while self._chunks:
            feed, write, number, slot, packed = self._chunks[0]
            try:
                if not packed.has_passed():
                    break
            except TransportError as error:
                feed.fail(write, error.with_traceback(None))
            self._chunks.popleft()
            feed.steps, moved = feed.steps + 1, True
            self._pass_on(feed, write, number, slot)
            feed.count_down(write)
        return moved

    def _pass_on(self, feed: Feed, write: _Write, number: int, slot: Slot | None) -> None:
        assert write.plan
        write.is_shipped = not write.error and number == write.plan.chunks - 1
        if slot and write.ring and not write.error:
            copies = write.plan.unpacking[number].copy()
            copies["src"] += slot.pointer
            payload = native.Payload.of_copies(copies.tobytes(), feed.region_bytes, write.ring.on_device)
            self._ship(feed, write, payload, write.shares[number] if write.shares else write.imm, slot)
            return
        self._vacate(feed, write, slot)
        if write.is_shipped:  # Also without an immediate: only the link can tell that the region was still open.
            self._ship(feed, write, NOTHING, write.imm, None)

    def _ship(
        self, feed: Feed, write: _Write, payload: native.Payload, imm: int | Share | None, slot: Slot | None
    ) -> None:
        sent = feed.rails.write(payload, imm, slot or write.cargo)
        write.pending += 1
        sent.add_done_callback(partial(self._on_sent, [(feed, write, slot)]))

    def _on_sent(self, shipped: list[tuple[Feed, _Write, Slot | None]], sent: Future[None]) -> None:
        feed, write, slot = shipped.pop()
        with self.core.lock:
            if slot:
                self._vacate(feed, write, slot)
            if error := sent.exception():
                feed.fail(write, error)
            feed.count_down(write)
        self._wake.set()

    def _vacate(self, feed: Feed, write: _Write, slot: Slot | None) -> None:
        feed.held -= 1
        if slot and write.ring:
            write.ring.give_back(slot)
