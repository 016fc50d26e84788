"""One rank's end of dispatch and combine.

A round has four halves. In each round, every rank sends every peer its counts and its outputs, even if it has none.

    dispatch_send   writes the counts, and the first tokens into its private slots; the rest once all counts are here
    dispatch_recv   waits for counts and tokens, and groups them by expert
    combine_send    writes the experts' outputs back
    combine_recv    waits for outputs, and sums them

Those two signals are also all the flow control, so one set of buffers and of immediates serves every round:

- A peer writes our notes and inboxes in round n + 1 only after its `combine_recv` of round n, which took our outputs.
  We sent those after `dispatch_recv` had read all of round n.
- It writes our returned outputs in round n + 1 only after its `dispatch_recv`, which took our counts of round n + 1.
  We sent those after `combine_recv` had summed round n.
- On a GPU, reading ends later than the call. So each send half first waits for the kernels of the last receive half.
- An immediate names its sender and its signal. By the first two points, none of round n + 1 is sent before we have
  consumed those of round n, and we consume exactly as many as were sent, since the checked counts tell how many.
- Each receive half waits until our own writes have let go of their sources.

No point relies on the order in which writes land. A call whose arguments are refused has sent nothing, and may be made
again. Any other failure ends the exchange, since the ranks may be out of step.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from weightsync._native.moe import BadNote, Routes
from weightsync.channel import arguments
from weightsync.channel.store import StoreLike, open_store
from weightsync.engine import Pages, SharedMemory
from weightsync.errors import TransportError, WeightSyncError
from weightsync.rollout.moe.buffers import Indices, allocate, row_bytes
from weightsync.rollout.moe.meeting import Card, Meeting
from weightsync.rollout.moe.peers import Peers, Signal
from weightsync.rollout.moe.settings import Settings

_HALVES = ("dispatch_send", "dispatch_recv", "combine_send", "combine_recv")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False, slots=True)
class Dispatched:
    """What this rank's experts must compute. The next round overwrites `tokens` and `scales`.

    Made by `ExpertExchange.dispatch` and `dispatch_recv`.
    """

    tokens: Tensor
    """A row for each token and local expert that it chose: by expert, then by rank, then in the tokens' order."""
    counts: Tensor
    """The rows of each local expert, as int64 on the CPU."""
    scales: Tensor | None
    """For FP8: those of each row."""


class ExpertExchange:
    """Sends tokens to the ranks that hold their experts, and sums what comes back. It is a context manager.

    The constructor waits for the other ranks of `world_size`, which meet under `channel` in `store`. That and
    `transport` are as for a `Receiver`. `timeout` bounds each call, in seconds. Use it from one thread at a time.

    Each rank holds an equal range of `num_experts`. In a round it dispatches up to `max_tokens`, each to `top_k`
    experts. A token is `hidden_size` values of `dtype`, which is bfloat16 or float8_e4m3fn, on `device`. The first
    `private_tokens` go to each peer before its counts are known. `max_rows` is the most that one rank's experts may
    get in a round: by default, all that any routing can bring.
    """

    def __init__(
        self,
        channel: str = "default",
        *,
        rank: int,
        world_size: int,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int = "cpu",
        private_tokens: int = 128,
        max_rows: int | None = None,
        store: StoreLike = None,
        transport: str | Sequence[str] = "auto",
        timeout: float = 60.0,
    ) -> None:
        settings = Settings(world_size, num_experts, top_k, hidden_size, max_tokens, private_tokens, max_rows, dtype)
        rank, timeout = arguments.integer("rank", rank, 0, world_size - 1), arguments.silence_s(timeout)
        self._rank, self._settings = rank, settings
        self._buffers = allocate(settings, device)
        self._routes = Routes(rank, world_size, num_experts, top_k, max_tokens, settings.private_tokens)
        self._chosen = np.zeros((max_tokens, top_k), np.int64)
        self._ascending = np.arange(max_tokens * max(top_k, world_size))  # Any row of an area that peers write.
        self._halves = self._tokens = 0
        self._own: Sequence[Tensor] = ()
        self._forwarding: Future[None] | None = None
        notes = SharedMemory(self._routes.notes.nbytes)
        self._notes = np.ndarray(self._routes.notes.shape, np.int32, memoryview(notes.mapping))

        opened = open_store(store, timeout)
        with ExitStack() as stack:
            self._forwarder = ThreadPoolExecutor(1, "weightsync-moe", self._buffers.enter_thread)
            stack.callback(self._forwarder.shutdown, wait=False)
            self._peers = Peers(rank, transport, opened.local_host(), self._buffers.memory, timeout)
            stack.callback(self._peers.close)
            self._telling_peers = _TellingPeers(self._peers)
            engine, meeting = self._peers.engine, Meeting(opened, channel, rank)
            engine.pin(self._routes.notes.data)
            for_notes, for_rows = (engine.register(memory).descriptor for memory in (notes, self._buffers.memory))
            card = Card(world_size=world_size, settings=settings.as_text(), notes=for_notes, rows=for_rows)
            self._peers.connect(meeting.gather(card, timeout))
            meeting.leave()
            self._stack = stack.pop_all()

    @property
    def local_experts(self) -> range:
        """The experts that this rank holds."""
        count = self._settings.num_experts // self._settings.world_size
        return range(self._rank * count, (self._rank + 1) * count)

    @property
    def transports(self) -> dict[int, str]:
        """The transport that reaches each other rank."""
        return {peer: link.transport for peer, link in self._peers.rows.items()}

    def dispatch(self, tokens: Tensor, experts: Tensor, scales: Tensor | None = None) -> Dispatched:
        """`dispatch_send`, and then `dispatch_recv`."""
        self._plan(tokens, experts, scales)
        with self._telling_peers:
            self._halves += 1
            self._send_first()
        return self.dispatch_recv()

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """`combine_send`, and then `combine_recv`."""
        self._require("combine_send")
        self._check_weights(weights)
        self.combine_send(outputs)
        return self.combine_recv(weights)

    def dispatch_send(self, tokens: Tensor, experts: Tensor, scales: Tensor | None = None) -> None:
        """Starts to send `tokens`, [count, hidden_size], to their `experts`, [count, top_k]. It waits for no peer.

        FP8 tokens need `scales`: a float32 for each 128 values of a token. Leave `tokens` and `scales` unchanged until
        `dispatch_recv` has returned. Every rank takes part in every round, if need be with no tokens.
        """
        self._plan(tokens, experts, scales)
        with self._telling_peers:
            self._halves += 1
            self._send_first()
            if any(self._routes.num_sent[peer] > self._settings.private_tokens for peer in self._peers.ranks):
                self._forwarding = self._forwarder.submit(self._forward, self._buffers.mark())

    def dispatch_recv(self) -> Dispatched:
        """Waits for all ranks' tokens, and groups them by local expert."""
        self._require("dispatch_recv")
        with self._telling_peers:
            self._halves += 1
            routes, peers, deadline = self._routes, self._peers, self._peers.deadline()
            if self._forwarding:
                self._forwarding.result()  # It has a deadline of its own.
                self._forwarding = None
            else:
                self._send_rest(deadline)
            routes.place(self._notes)
            private, landing = self._settings.private_tokens, routes.num_landing
            writes = {peer: (min(landing[peer], private) > 0) + (landing[peer] > private) for peer in peers.ranks}
            peers.receive(Signal.TOKENS, {peer: count * len(self._own) for peer, count in writes.items()}, deadline)
            peers.finish_writes(deadline)
            rows = routes.num_rows[self._rank]
            self._buffers.spread(self._own, routes.sources[:rows], routes.places[:rows])
            self._own = ()
            tokens, *scales = (plane[:rows] for plane in self._buffers.grouped)
            return Dispatched(tokens, torch.from_numpy(routes.counts.copy()), scales[0] if scales else None)

    def combine_send(self, outputs: Tensor) -> None:
        """Starts to return `outputs`, a bfloat16 row for each dispatched one. It waits for no peer.

        Leave them unchanged until `combine_recv` has returned.
        """
        self._require("combine_send")
        routes, buffers = self._routes, self._buffers
        self._check("outputs", outputs, (routes.num_rows[self._rank], self._settings.hidden_size), [torch.bfloat16])
        self._own = [outputs := _as_source(outputs, [buffers.sums])]
        with self._telling_peers:
            self._halves += 1
            buffers.finish_reading()
            for peer in self._peers.ranks:
                rows = routes.places[routes.starts[peer] : routes.starts[peer + 1]]
                self._write(peer, Signal.OUTPUTS, outputs, rows, buffers.returned_offset, routes.return_at[peer])

    def combine_recv(self, weights: Tensor) -> Tensor:
        """Waits for each token's outputs, and sums them by the router's `weights`, [count, top_k].

        The result is [count, hidden_size] in bfloat16. The next `combine_recv` overwrites it.
        """
        self._require("combine_recv")
        self._check_weights(weights)
        with self._telling_peers:
            self._halves += 1
            peers, deadline = self._peers, self._peers.deadline()
            self._buffers.weights[: self._tokens].copy_(weights.detach())
            peers.receive(Signal.OUTPUTS, dict.fromkeys(peers.ranks, 1), deadline)
            peers.finish_writes(deadline)
            self._buffers.sum(self._own[0], self._routes.returns[: self._tokens])
            self._own = ()
            return self._buffers.sums[: self._tokens]

    def close(self) -> None:
        """Leaves the exchange. Peers can finish the rounds that this rank has finished, and its results stay valid."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self._peers.leave(_reason(error))
        self.close()

    def _require(self, half: str) -> None:
        if self._peers.parting is not None:
            if self._forwarding and (cause := self._forwarding.exception()):
                self._forwarding = None
                raise cause
            raise WeightSyncError(f"this exchange has ended ({self._peers.parting}); make a new one on every rank")
        if half != (due := _HALVES[self._halves % len(_HALVES)]):
            raise RuntimeError(f"{due} is due, not {half}: each round is {', '.join(_HALVES)}")

    def _plan(self, tokens: Tensor, experts: Tensor, scales: Tensor | None) -> None:
        self._require("dispatch_send")
        settings = self._settings
        self._tokens = count = tokens.shape[0] if isinstance(tokens, Tensor) and tokens.ndim else 0
        if count > settings.max_tokens:
            raise ValueError(
                f"{count:,} tokens are more than max_tokens={settings.max_tokens}; "
                "raise that on every rank, or dispatch them in several rounds"
            )
        if (scales is None) != (settings.dtype == torch.bfloat16):
            raise ValueError(f"FP8 tokens need scales, and others take none; this exchange has dtype={settings.dtype}")
        planes = [tokens] if scales is None else [tokens, scales]
        for name, plane, (dtype, width) in zip(("tokens", "scales"), planes, settings.planes, strict=False):
            self._check(name, plane, (count, width), [dtype])
        self._check("experts", experts, (count, settings.top_k), _INTEGERS, or_cpu=True)
        self._own = [_as_source(plane, self._buffers.grouped) for plane in planes]
        torch.from_numpy(chosen := self._chosen[:count]).copy_(experts)
        self._routes.plan(chosen, self._halves // len(_HALVES))

    def _send_first(self) -> None:
        settings, routes = self._settings, self._routes
        self._buffers.finish_reading()
        imm = Signal.COUNTS.of(self._rank)
        for peer in self._peers.ranks:
            note = routes.notes[peer, : routes.header_words + routes.num_sent[peer] * settings.top_k].data
            self._peers.track(peer, self._peers.notes[peer].write(note, self._rank * self._notes.strides[0], imm=imm))
        for peer in self._peers.ranks:
            first = routes.sent[peer, : min(routes.num_sent[peer], settings.private_tokens)]
            self._write_tokens(peer, first, routes.private_at(self._rank, peer))

    def _forward(self, wait_for_tokens: Callable[[], None]) -> None:
        """On the forwarder's thread, so that the rest leaves while the caller computes."""
        with self._telling_peers:
            wait_for_tokens()
            self._send_rest(self._peers.deadline())

    def _send_rest(self, deadline: float) -> None:
        settings, routes = self._settings, self._routes
        self._peers.receive(Signal.COUNTS, dict.fromkeys(self._peers.ranks, 1), deadline)
        routes.tally(self._notes)
        if (rows := max(routes.num_rows)) > settings.max_rows:
            raise ValueError(
                f"the experts of rank {routes.num_rows.index(rows)} get {rows:,} rows, which is more than "
                f"max_rows={settings.max_rows}; raise that on every rank, or leave it out"
            )
        for peer in self._peers.ranks:
            rest = routes.sent[peer, settings.private_tokens : routes.num_sent[peer]]
            self._write_tokens(peer, rest, routes.rest_at[peer])

    def _write_tokens(self, peer: int, tokens: Indices, first: int) -> None:
        if len(tokens):
            for plane, offset in zip(self._own, self._buffers.inbox_offsets, strict=True):
                self._write(peer, Signal.TOKENS, plane, tokens, offset, first)

    def _write(self, peer: int, signal: Signal, source: Tensor, rows: Indices, offset: int, first: int) -> None:
        """The engine gathers these rows into one run at the peer, from row `first` of the area at `offset` on."""
        link, imm, size = self._peers.rows[peer], signal.of(self._rank), row_bytes(source)
        if len(rows):
            places = Pages(self._ascending[first : first + len(rows)], size, offset)
            self._peers.track(peer, link.write_pages(source, size, Pages(rows, size), places, imm=imm))
        else:
            self._peers.track(peer, link.write(b"", imm=imm))

    def _check_weights(self, weights: Tensor) -> None:
        self._check("weights", weights, (self._tokens, self._settings.top_k), _FLOATS, or_cpu=True)

    def _check(
        self, name: str, tensor: Tensor, shape: tuple[int, int], dtypes: Sequence[torch.dtype], or_cpu: bool = False
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.shape != shape or tensor.dtype not in dtypes:
            raise ValueError(
                f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))}, "
                f"not {list(tensor.shape)} of {tensor.dtype}"
            )
        if tensor.device != self._buffers.device and not (or_cpu and tensor.is_cpu):
            raise ValueError(f"{name} must be on {self._buffers.device}, like the exchange, not on {tensor.device}")


class _TellingPeers(NamedTuple):
    """A block whose failure ends the exchange. A class, since `contextmanager` is slower."""

    peers: Peers

    def __enter__(self) -> None:
        return

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, BadNote):
            error = TransportError(f"{error}; do all ranks run the same version of weightsync?")
            self.peers.leave(_reason(error))
            raise error from None
        if error is not None:
            self.peers.leave(_reason(error))


def _as_source(tensor: Tensor, targets: Sequence[Tensor]) -> Tensor:
    """Contiguous memory of its own, apart from the buffers that are written while it is read."""
    tensor = tensor.detach()  # Its address and shape then stay, even if the caller gives its own tensor new data.
    start, nbytes = tensor.data_ptr(), tensor.nbytes
    if nbytes and not start:
        raise ValueError("a tensor has no memory of its own: it was freed, or it wraps others, as a DTensor does")
    if not tensor.is_contiguous() or any(-nbytes < start - each.data_ptr() < each.nbytes for each in targets):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, WeightSyncError) else f"{type(error).__name__}: {error}".removesuffix(": ")
