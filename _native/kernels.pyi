"""CPU kernels: gather a strided box, cast it and store it, in one pass.

All release the GIL. Addresses are trusted: the caller keeps the memory alive, and a source never overlaps its
destination. A malformed copy, or a range outside its box, raises ValueError before any byte moves.
"""

import numpy as np
from numpy.typing import NDArray

from weightsync._native.blocks import BlockBoxes
from weightsync._native.copies import Copies

MIN_PIECE_BYTES: int

def run(copies: Copies, src_base: int = 0, dst_base: int = 0) -> None:
    """Run each copy from `src_base + src` to `dst_base + dst`, with streaming stores, and fence them."""

def digest_and_copy(pointers: NDArray[np.int64], nbytes: NDArray[np.int64], copies: Copies) -> NDArray[np.uint64]:
    """The XXH3 of each rising range, or 0 below `MIN_PIECE_BYTES`. In the same pass, it runs copies that read them."""

def run_range(copy: np.void, first: int, count: int, *, streaming: bool = True) -> None:
    """Move `count` elements of one copy, from element `first` on, in row-major order."""

def pack(copy: np.void, packed: int, first: int, count: int) -> None:
    """Store those elements, cast, one after another at the address `packed`."""

def unpack(copy: np.void, packed: int, first: int, count: int) -> None:
    """Store the elements that `pack` left at the address `packed` in the copy's destination."""

class Digester:
    """Takes digests, until another thread stops it."""

    def run(self, copies: Copies) -> NDArray[np.uint64]:
        """For each copy, a digest of what `pack` would make of it, which depends on every byte and its position."""

    def stop(self) -> None:
        """Once it returns, no source is read any more, and every `run` raises InterruptedError."""

def measure(boxes: BlockBoxes, maxima: NDArray[np.uint32]) -> None:
    """Raise each block's entry to the fp32 bits of its largest magnitude. `boxes` come from `blocks.checked`."""

def quantise(boxes: BlockBoxes, maxima: NDArray[np.uint32], memory: int) -> None:
    """Store such boxes' scales and values at the address `memory`, as `quantiser.Job.quantise` says, and fence them."""

def spans(copy: np.void) -> tuple[int, int]:
    """The bytes that a copy spans from its first element, in the source and in the destination."""

def instruction_sets() -> tuple[str, ...]:
    """Those of "avx512", "avx2" and "portable" that this CPU has, best first."""

def use_instruction_set(name: str) -> None:
    """Make this module use one of those instead of the best. The transfer engine is not affected."""
