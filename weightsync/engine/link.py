"""Links: connections to one region each, and the operations on them."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from weightsync._native import copies as records
from weightsync._native import engine as native
from weightsync.engine import gpus
from weightsync.engine.counter import Share, checked
from weightsync.engine.descriptor import Descriptor
from weightsync.engine.memory import Source, Span, span_of
from weightsync.engine.rails import Rails
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.core import Core
    from weightsync.engine.device.cargo import Cargo
    from weightsync.engine.device.pump import Feed

COPY = records.COPY
"""The numpy dtype of a strided copy, for `Link.prepare`. Start from `np.zeros(count, COPY)`.

`src` and `dst` are the first byte on each side. The first `ndim` entries (1 to 8) of `shape`, `src_strides` and
`dst_strides` describe the box, outermost first and in bytes. Leave the other fields at zero.
"""
MAX_MESSAGE_BYTES = native.MAX_MESSAGE_BYTES
"""The most that `Link.send` takes: 128 KiB."""

_MEMORY_VIEW = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


class Pages:
    """Places in a buffer or a region: page `i` starts at byte `offset + indices[i] * stride`."""

    indices: NDArray[np.int64]
    """The pages' numbers, in any order."""
    stride: int
    """The bytes from the start of one page to that of the next."""
    offset: int
    """The byte at which page 0 starts."""

    def __init__(self, indices: ArrayLike, stride: int, offset: int = 0) -> None:
        given = np.asarray(indices)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(f"page indices must be a list of integers, not {given.dtype} of shape {given.shape}")
        if given.dtype == np.uint64 and (given >> np.uint64(63)).any():
            raise ValueError(f"page index {given.max()} is beyond any memory")
        self.indices, self.stride, self.offset = np.ascontiguousarray(given, np.int64), stride, offset


class Link:
    """A connection to one region.

    Each operation's future finishes when the NIC has let go of its source. Only the receiver's count proves that it
    arrived. Messages keep their order, but writes may overtake each other.

    A source on a GPU is read after the work that is on the caller's current stream. The call does not wait for that.
    Made by `Engine.connect`.
    """

    target: Descriptor
    """The region that it writes."""
    transport: str
    """The one that it uses: "shm", "verbs", "efa" or "tcp"."""
    broken: Future[None]
    """Fails with the cause when the link's last rail breaks, or it is closed. To go on, connect again."""

    def __init__(self, core: "Core", target: Descriptor, transport: str) -> None:
        self.target = target
        self.transport = transport
        self._core = core
        self._rails = Rails(core, target, transport)
        self._feeds: dict[gpus.Device, Feed] = {}
        self.broken = self._rails.broken

    @property
    def steps(self) -> int:
        """A number that grows while the link makes progress. It tells a slow link from a stalled one."""
        return self._rails.steps + sum(feed.steps for feed in list(self._feeds.values()))

    def send(self, message: bytes) -> Future[None]:
        """Sends up to `MAX_MESSAGE_BYTES` to the `on_message` of the engine that owns the region."""
        with self._core.lock:
            return self._rails.send(bytes(message))

    def write(self, source: Source, offset: int = 0, *, imm: int | Share | None = None) -> Future[None]:
        """Writes `source` at `offset` of the region. When all has landed, `imm`, if given, counts once there."""
        # The usual case takes one native call, since Python's share would be a quarter of a 64 KiB write.
        if (rail := self._rails.only) and (imm is None or (type(imm) is int and 0 <= imm <= 0xFFFF_FFFF)):
            try:
                with self._core.lock:
                    return rail.write_buffer(self._rails.name, source, offset, imm)  # type: ignore[arg-type]
            except TypeError:  # A tensor is no buffer.
                pass
        return self._batch_of(source, offset).submit(imm=imm)

    def write_pages(
        self, source: Source, page_bytes: int, pages: Pages, places: Pages, *, imm: int | Share | None = None
    ) -> Future[None]:
        """Writes `page_bytes` from each of the `pages` of `source` to the matching `places`. `imm` counts once."""
        if not (isinstance(pages, Pages) and isinstance(places, Pages)):
            raise TypeError("pages and places must each be a Pages(indices, stride, offset)")
        try:
            payload = native.Payload.of_pages(source, page_bytes, pages, places, self.target.nbytes)  # type: ignore[arg-type]
        except TypeError:
            return self._batch_of_pages(span_of(source), page_bytes, pages, places).submit(imm=imm)
        return self._submit(payload, imm)

    def prepare(
        self,
        copies: records.Copies,
        *,
        owner: object = None,
        device: "gpus.DeviceLike | None" = None,
        ordered: bool = True,
    ) -> "Batch":
        """Checks an array of strided copies, of the dtype `COPY`, once. They can then be replayed any number of times.

        A copy's `src` is an address in this process, which `owner` or the caller keeps alive. Its `dst` is an offset in
        the region. If the sources are on a GPU, `device` names it. With `ordered=False` they are then read at once, and
        not after the current stream of whoever submits the batch.
        """
        if copies.dtype != records.COPY:
            raise TypeError(f"copies must have the dtype COPY, not {copies.dtype}")
        copies = copies[records.nbytes(copies) != 0]
        payload = native.Payload.of_copies(copies.tobytes(), self.target.nbytes)
        if not (gpu := gpus.named_or_host(device)):
            return Batch(self, payload, owner)
        from weightsync.engine.device.program import load_kernels

        load_kernels(gpu, copies)
        return Batch(self, _cargo(gpu, copies, owner, ordered=ordered))

    def cancel(self, imm: int | None = None) -> Future[None]:
        """Stops the unfinished writes that carry `imm`, or all of them. The link stays usable.

        The future finishes when the peer has confirmed that no more of their bytes can land. A write that was stopped
        fails, and is not counted. One that was all but over may still succeed, and has then been counted. A link
        that has lost a rail can confirm nothing any more, so the future fails.
        """
        imm = imm if imm is None else checked(imm)
        with self._core.lock:
            ending = [future for feed in self._feeds.values() for future in feed.cancel(imm)]
            confirmed = self._rails.cancel(imm)
        return join([confirmed, *ending]) if ending else confirmed

    def close(self) -> None:
        """Fails the operations that have not finished. Bytes that have left may still land: see `cancel`."""
        with self._core.lock:
            self._rails.close()
            for feed in self._feeds.values():
                feed.close(self._closed())
            self._core.open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, payload: "native.Payload | Cargo", imm: int | Share | None, owner: object = None) -> Future[None]:
        if imm is not None and not isinstance(imm, Share):
            checked(imm)
        if not isinstance(payload, native.Payload):
            return self._submit_cargo(payload, imm)
        with self._core.lock:
            return self._rails.write(payload, imm, owner)

    # ---- Tensors, and memory on a GPU ----

    def _batch_of(self, source: Source, offset: int) -> "Batch":
        try:
            return Batch(self, native.Payload.of_buffer(source, offset, self.target.nbytes))  # type: ignore[arg-type]
        except TypeError:
            span = span_of(source)
        payload = native.Payload.of_buffer(_stand_in(span), offset, self.target.nbytes)
        if not span.device:
            return Batch(self, payload, span.owner)
        copies = records.contiguous(np.array([span.pointer]), np.array([offset]), np.array([span.nbytes]))
        return Batch(self, _cargo(span.device, copies[: bool(span.nbytes)], span.owner))

    def _batch_of_pages(self, span: Span, page_bytes: int, pages: Pages, places: Pages) -> "Batch":
        payload = native.Payload.of_pages(_stand_in(span), page_bytes, pages, places, self.target.nbytes)
        if not span.device:
            return Batch(self, payload, span.owner)
        sources, offsets = (each.offset + each.indices * each.stride for each in (pages, places))
        copies = records.contiguous(span.pointer + sources, offsets, np.full(len(offsets), page_bytes))
        return Batch(self, _cargo(span.device, copies, span.owner))

    def _submit_cargo(self, cargo: "Cargo", imm: int | Share | None) -> Future[None]:
        after = gpus.Mark(cargo.device) if cargo.ordered else None
        with self._core.lock:
            if self not in self._core.open:
                raise self._closed()
            if cargo.device not in self._feeds:
                self._feeds[cargo.device] = self._core.pump(cargo.device).feed(self._rails, self.transport, self.target)
            return self._feeds[cargo.device].submit(cargo, imm, after)

    def _closed(self) -> TransportError:
        return TransportError(f"{self._rails.name}: it was closed here")


def _stand_in(span: Span) -> memoryview:
    """A buffer at that address. If that is on a GPU, it is good only for having a write's range checked."""
    view: memoryview = _MEMORY_VIEW(span.pointer or 1, span.nbytes, _READ_ONLY)
    return view


def _cargo(device: gpus.Device, copies: records.Copies, owner: object, *, ordered: bool = True) -> "Cargo":
    from weightsync.engine.device.cargo import Cargo

    return Cargo(device, copies, owner, ordered=ordered)


class Batch:
    """A checked list of writes to one region. Made by `Link.prepare`."""

    nbytes: int
    """What one replay stores in the region."""

    def __init__(self, link: Link, payload: "native.Payload | Cargo", owner: object = None) -> None:
        self._link = link
        self.nbytes = payload.nbytes
        self._payload, self._owner = payload, owner

    def submit(self, *, imm: int | Share | None = None) -> Future[None]:
        """Replays the writes. When all have landed, `imm`, if given, counts once at the region's owner."""
        return self._link._submit(self._payload, imm, self._owner)


def scatter(writes: Iterable[tuple[Link, Source, int]], *, imm: int | None = None) -> Future[None]:
    """Does each of `writes`, a (link, source, offset), with `imm`. If one is out of range, none is posted."""
    batches = [link._batch_of(source, at) for link, source, at in writes]
    if imm is not None:
        checked(imm)
    return join([_outcome(batch, imm) for batch in batches])


def barrier(links: Iterable[Link], imm: int) -> Future[None]:
    """Sends an immediate alone on each link. It does not wait for earlier writes, which have their own counts."""
    return scatter([(link, b"", 0) for link in links], imm=imm)


def join(futures: Sequence[Future[None]]) -> Future[None]:
    """Finishes when all have, with the error of the first in the list that failed."""
    joined, lock, left = Future[None](), threading.Lock(), len(futures) + 1
    joined.set_running_or_notify_cancel()
    held = list(futures)  # Only until the end, since futures keep their callbacks, and so all that those refer to.

    def count(_: object) -> None:
        nonlocal left
        with lock:
            left -= 1
            if left:
                return
        error = next(filter(None, map(Future.exception, held)), None)
        held.clear()
        if error:
            joined.set_exception(error)
        else:
            joined.set_result(None)

    for future in futures:
        future.add_done_callback(count)
    count(None)
    return joined


def _outcome(batch: Batch, imm: int | None) -> Future[None]:
    """A closed link must not keep the other peers from their writes."""
    try:
        return batch.submit(imm=imm)
    except TransportError as error:
        failed = Future[None]()
        failed.set_exception(error)
        return failed
