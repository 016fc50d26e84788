"""Routes and kernels for a mixture of experts.

A *row* is one token for one of its experts. A token travels once to each rank that has any of its experts, and becomes
rows there. Where an index is negative, as `~i`, it means row `i` of this rank's own tensor, which never travels.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_TOP_K: int

_Rows: TypeAlias = tuple[int, int]
"""The address of contiguous rows, which is trusted, and how many they are."""

class BadNote(ValueError):
    """What a peer sent cannot be right. The message names it."""

class Routes:
    """One rank's arithmetic of a round: `plan`, `tally` and `place`, in that order. Its arrays are allocated once.

    A *note* is int32 words: the round, the sender's number of tokens, its tokens for each rank, and its rows for each
    expert, which make the header; then the `top_k` experts of each token that it sends to the note's reader.
    """

    header_words: int
    note_words: int
    """At most."""
    inbox_rows: int
    """The tokens that can land here."""

    def __init__(
        self, rank: int, ranks: int, experts: int, top_k: int, max_tokens: int, private_tokens: int
    ) -> None: ...
    def private_at(self, source: int, target: int) -> int:
        """The first of the slots in the inbox of `target` that only `source` writes."""

    def plan(self, chosen: NDArray[np.int64], round: int) -> None:
        """From each token's experts, sets the next three, by rank. Raises ValueError for an expert out of range."""
    notes: NDArray[np.int32]
    sent: NDArray[np.int64]
    """The tokens that go there."""
    num_sent: list[int]

    def tally(self, notes: NDArray[np.int32]) -> None:
        """Checks the header of each peer's note, and sets the next five, by rank. Raises BadNote."""
    num_landing: list[int]
    """The tokens that come from there."""
    num_rows: list[int]
    """The rows that its experts get from all."""
    rest_at: list[int]
    """Where in its inbox our tokens go that overflow the private slots."""
    return_at: list[int]
    """Where the outputs for its tokens go, among those that return to it."""
    starts: list[int]
    """Where its part of `sources` and `places` starts. One more entry ends the last."""

    def place(self, notes: NDArray[np.int32]) -> None:
        """Checks the rest of each note against its header, and sets the next four. Raises BadNote."""
    counts: NDArray[np.int64]
    """The rows of each local expert."""
    sources: NDArray[np.int64]
    """For each row, in the order of rank, token and choice: its token in the inbox."""
    places: NDArray[np.int64]
    """And its place among the rows that are grouped by expert. Outputs return in this order."""
    returns: NDArray[np.int64]
    """For each of our tokens and its choices: where the output will be."""

def spread(
    landed: _Rows, own: _Rows, row_bytes: int, sources: NDArray[np.int64], places: NDArray[np.int64], out: _Rows
) -> None:
    """Copies each source to its place in `out`. Like the next, it checks every index first, and releases the GIL."""

def weighted_sum(
    landed: _Rows, own: _Rows, row_bytes: int, sources: NDArray[np.int64], weights: NDArray[np.float32], out: _Rows
) -> None:
    """Sums each token's bf16 sources by weight, from zero and in order, with products and sums rounded to fp32."""

def instruction_sets() -> tuple[str, ...]:
    """Those of "avx512", "avx2" and "portable" that this CPU has, best first."""

def use_instruction_set(name: str) -> None:
    """Make this module use one of those instead of the best."""
