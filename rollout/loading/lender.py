"""A peer's side of a load: it writes its part of a version into another replica, and takes no lock of its own."""

import threading
import time
from collections.abc import Callable, Container, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial

from weightsync.channel.file_limit import require_links
from weightsync.channel.station import FAREWELL_S, Station
from weightsync.engine import Link
from weightsync.engine.counter import split
from weightsync.engine.link import join
from weightsync.errors import TransportError, WeightSyncError
from weightsync.manifest import Manifest
from weightsync.plan import Brief
from weightsync.protocol.messages import clip, immediate
from weightsync.rollout.loading.lendable import Lendable, Lendables
from weightsync.rollout.loading.messages import Answer, Inbox, Question, Report, WriteRequest, send
from weightsync.rollout.modes import locate

# Each request has a thread. Any more go unanswered, and their senders turn to other peers.
MAX_REQUESTS = 64
REPORT_S = 0.1


class Lender:
    def __init__(self, station: Station, own: Manifest, lendables: Lendables) -> None:
        self.wholes: Callable[[], Container[int]] = tuple
        """On rank 0: the versions that all ranks hold."""
        self._station, self._own, self._lendables = station, own, lendables
        self._slots = threading.Semaphore(MAX_REQUESTS)
        self.inbox = Inbox(station, self._on_request)

    def _on_request(self, request: Question | WriteRequest, brief: bytes) -> None:
        if self._slots.acquire(blocking=False):
            threading.Thread(target=self._serve, args=(request, brief), name="weightsync-lender", daemon=True).start()

    def _serve(self, request: Question | WriteRequest, brief: bytes) -> None:
        engine = self._station.engine
        try:
            with suppress(TransportError), engine.connect(request.reply_to) as line:
                reply = self._answer(request) if isinstance(request, Question) else self._lend(request, brief, line)
                if wait([send(line, reply)], FAREWELL_S).done:
                    wait([_flush(line)], FAREWELL_S)
        finally:
            self._slots.release()

    def _answer(self, question: Question) -> Answer:
        wholes = self.wholes()
        labels = tuple(label for label in self._lendables.labels if label.version in wholes)
        return Answer(ticket=question.ticket, lead=self._station.engine.mailbox.key, labels=labels)

    def _lend(self, request: WriteRequest, brief: bytes, line: Link) -> Report:
        report = partial(Report, ticket=request.ticket, rank=request.rank)
        try:
            with ExitStack() as stack:
                self._write(request, brief, stack, lambda moved: send(line, report(moved=moved)))
        except (WeightSyncError, ValueError) as error:
            return report(refusal=clip(str(error), 1000))
        return report(is_done=True)

    def _write(self, request: WriteRequest, encoded: bytes, stack: ExitStack, tell: Callable[[int], object]) -> None:
        """The data carries half of the count. The other half follows if the memory has stayed as it was."""
        engine, lendable = self._station.engine, self._lendables.find(request.label)
        brief = Brief.decode(encoded, self._own, request.rank, request.world_size)
        part, pieces = brief.part, brief.part.pieces
        if brief.duty.recipe or (pieces.dtypes != self._own.dtypes[pieces.held]).any():
            raise TransportError("it lends its weights only as they are")
        if len(part.likes) != len(request.targets):
            raise TransportError(f"it has a plan for {len(part.likes)} ranks, and {len(request.targets)} regions")
        manifest, memory = lendable.view(self._own)
        routes = part.routes(manifest)
        require_links(engine, len(routes))
        links, batches = [], []
        for rank, route in routes.items():
            links.append(link := stack.enter_context(engine.connect(request.targets[rank])))
            copies, device = locate(route, memory)
            batches.append(link.prepare(copies, owner=memory, device=device, ordered=False))
        shares = [split(immediate(request.label.version), 2) for _ in links]
        see_through = partial(self._see_through, links, tell)
        see_through([batch.submit(imm=first) for batch, (first, _) in zip(batches, shares, strict=True)], lendable)
        see_through([link.write(b"", imm=second) for link, (_, second) in zip(links, shares, strict=True)])
        with suppress(TransportError):  # A replica that has all of it may leave at once.
            see_through([_flush(link) for link in links])

    def _see_through(
        self,
        links: Sequence[Link],
        tell: Callable[[int], object],
        futures: Sequence[Future[None]],
        lendable: Lendable | None = None,
    ) -> None:
        ended, moved, moved_at = join(futures), -1, time.monotonic()
        while not wait([ended, lendable.void] if lendable else [ended], REPORT_S, FIRST_COMPLETED).done:
            if (steps := sum(link.steps for link in links)) != moved:
                moved, moved_at = steps, time.monotonic()
                tell(moved)
            elif time.monotonic() - moved_at >= self._station.node.timeout_s:
                raise TransportError(f"no byte has moved for {self._station.node.timeout_s:g} s")
        if lendable:
            lendable.check()
        if error := ended.exception():  # Raised itself, it would be in a cycle with the frames that hold the memory.
            raise TransportError(str(error))


def _flush(link: Link) -> Future[None]:
    """Closing a link may lose bytes that have left. With nothing unfinished, this only has the peer confirm them."""
    return link.cancel()
