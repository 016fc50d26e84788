"""From addresses in a trainer rank's manifest to pointers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from weightsync._native.copies import Copies
from weightsync.engine import gpus
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.layout import Layout
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.places import Place, by_place


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the manifest's buffer really is: the segment from `addresses[i]` on lies at `pointers[i]`."""

    manifest: Manifest
    addresses: Ints
    nbytes: Ints
    """0 for a segment that is not the weights' own."""
    pointers: Ints
    places: dict[Place, Mask]
    """Which segments each place holds."""
    frozen: frozenset[str]
    """The names that are not expected to change."""

    @classmethod
    def of(cls, layout: Layout, frozen: frozenset[str]) -> Self:
        holders = [gpus.holding(segment.storage) for segment in layout.segments]
        places = {place: np.array([holder is place for holder in holders]) for place in by_place(layout.shards)}
        return cls(layout.manifest, *layout.table(), places, frozen)

    def extended(self, place: Place, addresses: Ints, pointers: Ints) -> Self:
        """With more segments, on one of its places."""
        joined = np.r_[self.addresses, addresses]
        order = np.argsort(joined)
        return replace(
            self,
            addresses=joined[order],
            nbytes=np.r_[self.nbytes, np.zeros_like(addresses)][order],
            pointers=np.r_[self.pointers, pointers][order],
            places={
                each: np.r_[holds, np.full(len(addresses), each is place)][order] for each, holds in self.places.items()
            },
        )

    def pointers_to(self, addresses: Ints) -> Ints:
        return np.asarray(addresses + (self.pointers - self.addresses)[self._segments(addresses)])

    def sort(self, addresses: Ints) -> dict[Place, NDArray[np.intp]]:
        """For each place that has some of these addresses, which."""
        segments = self._segments(addresses)
        rows = {place: np.flatnonzero(holds[segments]) for place, holds in self.places.items()}
        return {place: each for place, each in rows.items() if len(each)}

    def resolve(self, route: Copies) -> tuple[Copies, dict[Place, NDArray[np.intp]]]:
        """The route with pointers for sources, and its rows for each place that has some."""
        copies = route.copy()
        copies["src"] = self.pointers_to(route["src"])
        return copies, self.sort(route["src"])

    def is_frozen(self, addresses: Ints) -> Mask:
        """Whether each is in a segment that holds nothing but frozen weights and their scales."""
        manifest, is_trained = self.manifest, np.full(len(self.addresses), not self.frozen)
        if self.frozen:
            trained = np.array([name.removesuffix(SCALE_SUFFIX) not in self.frozen for name in manifest.names])
            is_trained[self._segments(manifest.addresses[trained & manifest.occupied])] = True
        return np.asarray(~is_trained[self._segments(addresses)])

    def _segments(self, addresses: Ints) -> NDArray[np.intp]:
        return self.addresses.searchsorted(addresses, side="right") - 1
