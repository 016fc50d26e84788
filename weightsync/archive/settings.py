"""Where an archive is, and what it keeps."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

MAX_CHAIN = 1024


def check_slashes(address: str, error: type[Exception]) -> None:
    """`Path("s3://bucket")` is "s3:/bucket". Taken for a folder, it would keep the versions on this host alone."""
    if re.match(r"(s3|gs|az|file|https?):(?!//)", address, re.I):
        raise error("an archive's URL needs two slashes after its colon; give it as a str, since a Path drops one")


@dataclass(frozen=True, init=False)
class Archive:
    """Where versions are stored, and which a trainer keeps. A plain URL or path stands for one with the defaults."""

    url: str
    """An s3://, gs://, az:// or file:// URL. A folder may be given as a path. A receiver uses nothing else."""
    keep: int | None
    """How many of the newest versions stay, with those that they are deltas on. None keeps all."""
    full_every: int
    """One stored version in so many is full, and the others are deltas."""
    grace: float
    """The seconds for which a removed version's data stays, for readers that have begun."""

    def __init__(
        self, url: str | os.PathLike[str], *, keep: int | None = 8, full_every: int = 16, grace: float = 900.0
    ) -> None:
        if not isinstance(url, str | os.PathLike):
            raise TypeError(f"archive is a {type(url).__name__}; give a URL, a path or a weightsync.Archive")
        text = os.fspath(url)
        if not text:
            raise ValueError("the archive's URL is empty; give s3://, gs://, az:// or file://, or a path")
        check_slashes(text, ValueError)
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep is {keep!r}; give a number of versions from 1 up, or None to keep all")
        if type(full_every) is not int or not 1 <= full_every <= MAX_CHAIN:
            raise ValueError(f"full_every is {full_every!r}; give an integer from 1 to {MAX_CHAIN}")
        if type(grace) not in (int, float) or not grace >= 0:
            raise ValueError(f"grace is {grace!r}; give seconds, from 0 up")
        object.__setattr__(self, "url", text if "://" in text else Path(text).expanduser().absolute().as_uri())
        object.__setattr__(self, "keep", keep)
        object.__setattr__(self, "full_every", full_every)
        object.__setattr__(self, "grace", float(grace))

    def __repr__(self) -> str:  # Credentials that were put in the URL must not reach a log.
        scheme, _, rest = self.url.partition("?")[0].partition("://")
        url = f"{scheme}://{rest if scheme == 'file' else rest.rpartition('@')[2]}"
        return f"Archive({url!r}, keep={self.keep}, full_every={self.full_every}, grace={self.grace})"


ArchiveLike: TypeAlias = Archive | str | os.PathLike[str]


def as_archive(value: ArchiveLike) -> Archive:
    return value if isinstance(value, Archive) else Archive(value)
