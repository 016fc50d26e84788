"""A station is what runs one rank's part of the protocol: every Sender and Receiver has one.

The protocol's machines do no I/O. The station gives them the time and their messages, and sends what they say. They
run on whichever thread brings an input: the caller's, the engine's, a worker's, or the station's own clock.
"""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import ParamSpec, TypeVar

from weightsync.channel import arguments
from weightsync.channel.directory import Directory, Member
from weightsync.channel.file_limit import LINKS_PER_CONTACT, WaryNode, require_links
from weightsync.channel.rendezvous import Listing, Rendezvous
from weightsync.channel.store import StoreDown, StoreLike, open_store
from weightsync.channel.worker import Worker
from weightsync.engine import Engine, Link
from weightsync.engine.engine import nics_of
from weightsync.engine.gpus import Device
from weightsync.errors import TransportError, WeightSyncError
from weightsync.manifest import Manifest
from weightsync.protocol.messages import Peer, decode, encode

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

MAX_TICK_S = 0.25
UPKEEP_S = 1.0
# How long `close` waits for its last messages, and for the store.
FAREWELL_S = 2.0
MAX_UNSENT_MESSAGES = 1024
PREFIX_BYTES = 5


class Station:
    """Machines are touched only inside `with station:`, which sets the clock before and steps the node after."""

    def __init__(
        self,
        channel: str,
        store: StoreLike,
        transport: str | Sequence[str],
        timeout_s: float,
        replica: str | None,
        gpu: Device | None = None,
    ) -> None:
        if not isinstance(channel, str) or not channel:
            raise ValueError(f"channel must be a name, not {channel!r}")
        timeout_s = arguments.silence_s(timeout_s)
        self._owner = "Sender" if replica is None else "Receiver"
        self.directory = Directory(open_store(store, timeout_s), channel)
        self.lock = threading.RLock()
        self.closed = False
        self._listeners: dict[bytes, Callable[[bytes], None]] = {}
        self._changed = threading.Condition(self.lock)
        self._polls: list[Callable[[], object]] = []
        self._lines: dict[int, _Line] = {}
        self._deferred: deque[Callable[[], None]] = deque()
        self._stopping = threading.Event()
        self._observed_at = time.monotonic()
        self._upkeep: Callable[[], None] | None = None
        self._is_urgent: Callable[[], bool] = bool

        self.store_worker = Worker("store")
        """Makes every call to `directory`."""
        self._rendezvous = Rendezvous(self.directory, self.store_worker, replica, timeout_s)
        try:
            host = os.environ.get("WEIGHTSYNC_HOST") or self._rendezvous.until(self.directory.store.local_host)
            self.engine = Engine(transport, host=host, device=gpu, on_message=self._on_message)
        except BaseException:
            self.store_worker.stop(0)
            raise
        self.node = WaryNode(self.engine, timeout_s, lambda peer, envelope: self._send(peer, encode(envelope)))
        self._ticker = threading.Thread(target=self._tick, name="weightsync-clock", daemon=True)
        self._ticker.start()

    def meet(
        self,
        manifest: Manifest,
        rank: int,
        world_size: int,
        terms: str,
        *,
        can_relay: bool = False,
        follows: bool = True,
        keeps_base: bool = True,
    ) -> Listing:
        """Waits for the group's other ranks, and puts it on the roster. All must give the same `terms`."""
        rails = nics_of(self.engine)
        gbps = {
            name: {nic.name: nic.gbit_per_s for nic in rails if nic.transport == name}
            for name in self.engine.transports
        }
        me = Member(
            mailbox=self.engine.mailbox,
            manifest=manifest.digest,
            terms=terms,
            gbps=gbps,
            can_relay=can_relay,
            follows=follows,
            keeps_base=keeps_base,
        )

        def check(siblings: Sequence[Peer]) -> None:
            for peer in siblings:
                self.engine.transport_to(peer)
            # A lead also talks to at least one lead of the other side.
            require_links(self.engine, LINKS_PER_CONTACT * (len(siblings) + (rank == 0)))

        return self._rendezvous.meet(me, manifest, rank, world_size, check)

    def keep_up(self, upkeep: Callable[[], None], is_urgent: Callable[[], bool] = bool) -> None:
        """Calls `upkeep` on the store's thread now, then every second, or at every tick while it is urgent."""
        self._upkeep, self._is_urgent = upkeep, is_urgent

    def ask_store(self, call: Callable[[], T], timeout_s: float | None = None) -> T:
        """Makes a call on the store's thread, and waits for it: by default for the station's timeout."""
        try:
            return self.store_worker.submit(call).result(self.node.timeout_s if timeout_s is None else timeout_s)
        except TimeoutError:
            raise StoreDown("the store does not answer") from None

    def listen(self, prefix: bytes, listener: Callable[[bytes], None]) -> None:
        """Takes the messages that start so, which are not the protocol's. The listener is called without the lock."""
        assert len(prefix) == PREFIX_BYTES
        self._listeners[prefix] = listener

    # ---- Inputs ----

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            self.read_clock()
        except BaseException:  # Ctrl-C. A lock that stayed taken would stop `close`.
            self.lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._step()
        finally:
            self.lock.release()

    def read_clock(self) -> None:
        """Time in which this process did not run is not counted, since it could have heard nobody."""
        now = time.monotonic()
        self.node.now += min(now - self._observed_at, max(2 * MAX_TICK_S, self.node.timeout_s / 4))
        self._observed_at = now

    def as_input(self, call: Callable[P, None]) -> Callable[P, None]:
        def locked(*args: P.args, **kwargs: P.kwargs) -> None:
            with self:
                if not self.closed:
                    call(*args, **kwargs)

        return locked

    @property
    def is_waiting(self) -> bool:
        """Whether any thread is in `until`."""
        return bool(self._polls)

    def until(self, poll: Callable[[], T | None], timeout_s: float | None = None) -> T:
        """With the lock, steps the node and sleeps until `poll` gives something. It steps again when `timeout_s` is up.

        Any thread that steps the node calls `poll` too, so as not to wake this one for nothing. It must not raise.
        """
        deadline = float("inf") if timeout_s is None else self.node.now + timeout_s
        self._step()
        try:
            self._polls.append(poll)
            while (result := poll()) is None:
                if self.closed:
                    raise WeightSyncError(f"this {self._owner} was closed while the call was waiting")
                left_s = deadline - self.node.now
                if not self._sleep(left_s if 0 < left_s < MAX_TICK_S else MAX_TICK_S):
                    self.read_clock()
                    self._step()
        finally:
            self._polls = [each for each in self._polls if each is not poll]
        return result

    def _sleep(self, seconds: float) -> bool:
        try:
            return self._changed.wait(seconds)
        except BaseException:
            # Ctrl-C can strike `wait` when it has released the lock, but has not yet arranged to take it back.
            if not self.lock._is_owned():  # type: ignore[attr-defined]
                self.lock.acquire()
            raise

    def _step(self) -> None:
        while not self.closed:
            self.node.step()
            if not self._deferred:
                break
            self._deferred.popleft()()
        for poll in self._polls:
            if poll() is not None:
                self._changed.notify_all()

    def _on_message(self, data: bytes) -> None:
        if listener := self._listeners.get(data[:PREFIX_BYTES]):
            listener(data)
            return
        try:
            envelope = decode(data)
        except WeightSyncError as error:
            logger.warning("ignored: %s", error)
            return
        with self:
            if self.node.machines:
                self.node.receive(envelope)

    def _tick(self) -> None:
        pause_s, upkeep_at, running = 0.0, 0.0, None
        while not self._stopping.wait(pause_s):
            with self:
                self.node.forget_strangers()
                for key in self._lines.keys() - self.node.contacts.keys():
                    self._lines.pop(key).link.close()
                pause_s = min(MAX_TICK_S, self.node.beat_s / 2)
                is_due = self.node.now >= upkeep_at or self._is_urgent()
                if self._upkeep and is_due and (not running or running.done()):
                    upkeep_at, running = self.node.now + UPKEEP_S, self.store_worker.submit(self._upkeep)

    # ---- Outputs ----

    def send(self, peer: Peer, data: bytes) -> None:
        """For a `listen` at a peer that the protocol talks to as well. The message may be lost."""
        with self.lock:
            if not self.closed:
                self._send(peer, data)

    def _send(self, peer: Peer, data: bytes) -> None:
        now, line = self.node.now, self._lines.get(peer.key)
        # TCP backs off for minutes after a partition, which a new connection does not.
        if line and line.is_stuck(now - self.node.timeout_s / 2):
            self._lines.pop(peer.key).link.close()
            line = None
        try:
            line = line or self._connect(peer)
            line.unsent.append((now, line.link.send(data)))
        except TransportError as error:
            logger.debug("cannot reach a peer: %s", error)

    def _connect(self, peer: Peer) -> "_Line":
        line = self._lines[peer.key] = _Line(self.engine.connect(peer))

        def broken() -> None:
            if self._lines.get(peer.key) is line:
                self._lines.pop(peer.key).link.close()
                self.node.lose(peer.key)

        self.when_done(line.link.broken, lambda _: broken())
        return line

    def when_done(self, future: Future[T], call: Callable[[Future[T]], None]) -> None:
        """Inside `with station:`, makes a later input of `call`, even if the future is done already."""
        caller, returned = threading.get_ident(), False
        # A future keeps its callbacks. A cycle through one would hold baselines until the garbage collector runs.
        pending = [call]

        def done(finished: Future[T]) -> None:
            due = pending.pop()
            if threading.get_ident() == caller and not returned:
                self._deferred.append(lambda: due(finished))
            else:
                self.as_input(due)(finished)

        future.add_done_callback(done)
        returned = True

    def check_open(self) -> None:
        if self.closed:
            raise WeightSyncError(f"this {self._owner} has been closed; make a new one")

    def close(self, farewell: Callable[[], object] | None = None) -> None:
        """Lets the last messages out, makes a last call on the store's thread, and stops."""
        with self.lock:
            if self.closed:
                return
            self.closed = True
            self._changed.notify_all()
            lines = [line for key, line in self._lines.items() if self._is_listening(key)]
            unsent = [future for line in lines for _, future in line.unsent]
        self._stopping.set()
        self._ticker.join()
        if farewell:
            self.store_worker.submit(farewell)
        self.store_worker.stop(FAREWELL_S)
        wait(unsent, FAREWELL_S)
        self.engine.close()

    def _is_listening(self, key: int) -> bool:
        return not self.node.is_silent(key) and self.node.contacts[key].lost_at is None


class _Line:
    """A link to a peer's mailbox, and the messages that have not left yet."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.unsent: deque[tuple[float, Future[None]]] = deque()

    def is_stuck(self, since: float) -> bool:
        while self.unsent and self.unsent[0][1].done():
            self.unsent.popleft()
        return len(self.unsent) >= MAX_UNSENT_MESSAGES or bool(self.unsent and self.unsent[0][0] < since)


def close_when_dropped(owner: object, close: Callable[[], None]) -> None:
    """Calls `close` once `owner` is garbage, or at exit. A forked child leaves its parent's threads alone."""
    pid = os.getpid()

    def finalise() -> None:
        if os.getpid() != pid:
            return
        if threading.main_thread().is_alive():  # The collector may have interrupted a thread that `close` joins.
            threading.Thread(target=close, name="weightsync-close", daemon=True).start()
        else:
            close()

    weakref.finalize(owner, finalise)
