"""The codec of patches. `src/deltas/deltas.h` states the format, and the structures that are named here.

The work is done without the GIL. Addresses are trusted, and patches are not.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from weightsync._native import copies

MAX_PATCH_BYTES: int
BLOCK_BYTES: int
MAX_TASKS: int
MAX_LIST_BYTES: int
KEYS: NDArray[np.int64]
TASK_BYTES: int
RESULT_BYTES: int
FINDING_BYTES: int

class Refused(Exception):
    """Its message says what is wrong with a patch, as a predicate."""

class Copies:
    """Checked copies, which must not change afterwards. A range of them is a piece. None means that it goes dense."""

    def __init__(self, copies: copies.Copies) -> None: ...
    def scan(self, first: int, stop: int, baselines: NDArray[np.int64] | None) -> list[bytes] | None:
        """`baselines` has an address for every copy. With none, the patches have only digests."""

    def assemble(self, first: int, stop: int, findings: int, coded: int) -> list[bytes] | None:
        """From the addresses of the piece's first `ws_finding`, and of their bytes, which is 0 with no baseline."""

def apply(stretches: NDArray[np.int64], patches: Sequence[bytes | memoryview]) -> None:
    """Each row of `stretches` is a `ws_stretch`."""

class Agenda:
    """Lists patches, and a task for each block, for a GPU to decode. After a refusal it is of no more use."""

    def __init__(self, tasks: NDArray[np.uint8], listed: NDArray[np.uint8]) -> None: ...
    @property
    def num_tasks(self) -> int: ...
    @property
    def list_bytes(self) -> int: ...
    @property
    def has_room(self) -> bool:
        """For any one patch."""
    def add(self, stretches: NDArray[np.int64], patch: bytes | memoryview) -> None: ...
    def check(self, memory: NDArray[np.uint8]) -> None:
        """It starts with a `ws_result` for each task. Refuses unless they are sound, and make each patch's digest."""

def instruction_sets() -> tuple[str, ...]:
    """Those of "avx512", "avx2" and "portable" that this CPU has, best first."""

def use_instruction_set(name: str) -> None:
    """Make this module use one of those instead of the best."""
