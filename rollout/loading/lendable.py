"""The versions that a rank can lend, and what ends a loan."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from weightsync.engine import Segments
from weightsync.errors import TransportError
from weightsync.layout import Layout
from weightsync.manifest import Manifest
from weightsync.places import by_place, main_place
from weightsync.rollout.loading.messages import Label
from weightsync.rollout.modes import Memory, Mode
from weightsync.shard import with_scales
from weightsync.weights import Watch


@dataclass(eq=False)
class Lendable:
    """A version in some memory. What was read of it counts only if `check` passes afterwards."""

    label: Label
    memory: Memory | None
    """None for the weights of mode="copy", which may lie anywhere."""
    watch: Watch | None = None
    """Set once it is the weights, which their user can change."""
    edits: int | None = None
    void: Future[None] = field(default_factory=Future)
    """Finishes before weightsync writes the memory again."""

    @property
    def obstacle(self) -> str:
        if self.void.done():
            return "it has moved on from that version"
        if self.watch and (self.edits is None or self.watch.changed() or self.watch.edits() != self.edits):
            return "its weights have been changed or moved since that version was swapped in"
        return ""

    def check(self) -> None:
        if obstacle := self.obstacle:
            raise TransportError(obstacle)

    def view(self, own: Manifest) -> tuple[Manifest, Memory]:
        """Where the boxes of `own` lie. The memory keeps them alive."""
        self.check()
        if self.memory:
            return own, self.memory
        assert self.watch
        names = set(own.names)
        layout = Layout.mirrored(each for each in with_scales(self.watch.peek()) if each.name in names)
        if not layout.manifest.same_boxes(own) or len(by_place(layout.shards)) > 1:
            raise TransportError("it holds that version only in weights that are rearranged, or on several devices")
        return layout.manifest, Segments(*layout.table(), owner=layout.segments, device=main_place(layout.shards))


class Lendables:
    """The protocol orders all calls but `labels` and `find`, which may come from any thread."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._spare: Lendable | None = None
        self._weights: Lendable | None = None

    @property
    def labels(self) -> set[Label]:
        return {each.label for each in self._all() if not each.obstacle}

    def find(self, label: Label) -> Lendable:
        for lendable in self._all():
            if lendable.label == label:
                return lendable
        raise TransportError("it does not hold that version")

    def land(self, label: Label, spare: Memory) -> None:
        self._spare = Lendable(label, spare)

    def swap(self, watch: Watch | None) -> None:
        """After `lose_weights` and the swap. Without a watch, the weights will not stay as they have landed."""
        if not (spare := self._spare):
            return
        weights = Lendable(spare.label, None) if self._mode == "copy" else spare
        if watch:
            weights.edits = watch.edits()
            weights.watch, self._weights = watch, weights
        if weights is spare:
            self._spare = None
            _void(None if watch else spare)

    def lose_spare(self) -> None:
        spare, self._spare = self._spare, None
        _void(spare)
        if self._mode == "inplace":
            self.lose_weights()

    def lose_weights(self) -> None:
        weights, self._weights = self._weights, None
        _void(weights)

    def _all(self) -> list[Lendable]:
        """The spare comes first, since no user can have touched it. Written in place, it is the weights."""
        return [each for each in (self._spare if self._mode != "inplace" else None, self._weights) if each]


def _void(lendable: Lendable | None) -> None:
    if lendable:
        with suppress(InvalidStateError):  # `close` may come from any thread.
            lendable.void.set_result(None)
