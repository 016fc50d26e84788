def memfd(name: str) -> int:
    """An empty file in memory, which can be sealed, and is closed on exec."""

def forbid_shrinking(fd: int) -> None: ...
def prefer_huge_pages(fd: int, nbytes: int) -> None:
    """Fills an empty memfd with zeroed huge pages, as far as the kernel has them. That takes Linux 6.1."""

class Mapping:
    """A writable, populated mapping of a file. It is a buffer, and is unmapped with its last reference."""

    def __init__(self, fd: int, nbytes: int) -> None: ...
    def __buffer__(self, flags: int) -> memoryview: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def pointer(self) -> int: ...
    @property
    def exchanges(self) -> int:
        """How many calls of its `exchange` have taken effect."""
    def discard(self) -> None:
        """Frees the file's pages, so that all its mappings read zeros. It takes no descriptor or address space."""
    def exchange(self, other: Mapping) -> None:
        """Each keeps its address and gets the other's pages. Needs Linux 5.13."""
