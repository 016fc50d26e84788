"""A stored version as a Hugging Face checkpoint, written a batch at a time."""

import json
import math
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from weightsync.archive.heads import Box, safetensors_header
from weightsync.archive.reader import Reader, Record
from weightsync.errors import ArchiveError, PlanError, UsageError, WeightSyncError
from weightsync.shard import Shard
from weightsync.units import format_bytes
from weightsync.weights.hf.files import INDEX, WHOLE
from weightsync.weights.hf.meta import CONFIG, model_of, tied_names

# What is in memory at a time. It is enough to keep all of the reader's requests busy.
BATCH_BYTES = 256 << 20
# A larger tensor has a file to itself.
FILE_BYTES = 5 * 10**9
UNFINISHED = ".unfinished-export"


@dataclass(frozen=True)
class Checkpoint:
    """What is to be written. Each box is a whole tensor, under one name."""

    files: dict[str, list[Box]]
    missing: list[str]
    """Names that the config's model has, and the version lacks."""

    @classmethod
    def of(cls, boxes: Sequence[Box], folder: Path) -> Self:
        """`folder` has the config, if there is one. A tensor that it ties is written once."""
        stored = {name: box for box in boxes for name in box.names}
        groups = tied_names(model_of(folder), stored, _settings(folder))
        missing = [names[0] for names in groups if stored.keys().isdisjoint(names)]
        aliases = {name for first, *rest in groups if first in stored for name in rest if name in stored[first].names}
        tensors = [
            box.model_copy(update={"names": (name,), "offset": (0,) * len(box.shape), "size": box.shape})
            for name, box in sorted(stored.items())
            if name not in aliases
        ]
        files = [sorted(group, key=lambda box: -box.itemsize) for group in _grouped(tensors, FILE_BYTES)]
        names = [f"model-{number:05d}-of-{len(files):05d}.safetensors" for number in range(1, len(files) + 1)]
        return cls(dict(zip([WHOLE] if len(files) == 1 else names, files, strict=True)), missing)

    @property
    def tensors(self) -> list[Box]:
        return [box for boxes in self.files.values() for box in boxes]

    @property
    def nbytes(self) -> int:
        return sum(box.nbytes for box in self.tensors)

    def write(self, reader: Reader, record: Record, folder: Path, pace: Callable[[int], object]) -> None:
        disk = shutil.disk_usage(folder)
        if disk.total and disk.free < self.nbytes:  # Some network file systems tell no size.
            raise WeightSyncError(
                f"version {record.version} has {format_bytes(self.nbytes)}, and the disk of {folder.parent} has "
                f"{format_bytes(disk.free)} free; make room, or export to another disk"
            )
        buffer = torch.empty(min(self.nbytes, BATCH_BYTES), dtype=torch.uint8)
        for name, boxes in self.files.items():
            with _created(folder / name) as file:
                file.write(safetensors_header({box.names[0]: (box.dtype, box.shape) for box in boxes}, {}))
                for batch in _grouped((part for box in boxes for part in _parts(box)), BATCH_BYTES):
                    pace(file.write(_read(reader, record, batch, buffer)))
        if WHOLE not in self.files:
            places = {box.names[0]: name for name, boxes in self.files.items() for box in boxes}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            write_files(folder, {INDEX: json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"})


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        with _created(folder / name) as file:
            file.write(data)


def check_vacant(folder: Path, own: Collection[str] = ()) -> None:
    """Raises `UsageError` unless it is an empty folder, or nothing."""
    try:
        names = sorted({path.name for path in folder.iterdir()}.difference(own))
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"cannot export to {folder}: {error.strerror}; give a new or empty folder") from None
    if UNFINISHED in names:
        raise UsageError(f"another export to {folder} is running, or was killed; if so, remove {folder / UNFINISHED}")
    if names:
        raise UsageError(f"{folder} is not empty: it has {names[0]}; give a new or empty folder")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a folder whose files move to `folder` at the end. After any error, all is as it was.

    It lies inside `folder`, which may be a mount point or the working directory, and so cannot be replaced.
    """
    stage, moved = folder / UNFINISHED, list[Path]()
    made = list(takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    try:
        stage.mkdir(parents=True)
    except OSError as error:
        check_vacant(folder)
        raise UsageError(f"cannot export to {folder}: {error.strerror}; give a folder that you can write") from None
    try:
        yield stage
        check_vacant(folder, own=[UNFINISHED])
        # These come last, since nothing loads before them.
        for path in sorted(stage.iterdir(), key=lambda path: path.name in (WHOLE, INDEX)):
            moved.append(folder / path.name)
            path.rename(moved[-1])
        stage.rmdir()
    except BaseException as error:
        shutil.rmtree(stage, ignore_errors=True)
        with suppress(OSError):
            for path in moved:
                path.unlink(missing_ok=True)
            for path in made:
                path.rmdir()
        if isinstance(error, OSError):
            raise WeightSyncError(f"cannot write in {folder}: {error}; check the disk and its free space") from None
        raise


@contextmanager
def _created(path: Path) -> Iterator[BinaryIO]:
    """Flushed to the disk, since the archive may be deleted next."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _settings(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(settings := json.loads((folder / CONFIG).read_bytes()), dict):
            return settings
    return {}


def _grouped(boxes: Iterable[Box], limit_bytes: int) -> Iterator[list[Box]]:
    group, nbytes = list[Box](), 0
    for box in boxes:
        if group and nbytes + box.nbytes > limit_bytes:
            yield group
            group, nbytes = [], 0
        group.append(box)
        nbytes += box.nbytes
    if group:
        yield group


def _parts(box: Box, dim: int = 0) -> Iterator[Box]:
    """Boxes that each fit in a batch, in the order of their bytes."""
    if box.nbytes <= BATCH_BYTES:
        yield from [box] if box.nbytes else []
        return
    step = max(BATCH_BYTES // (math.prod(box.size[dim + 1 :]) * box.itemsize), 1)
    for start in range(0, box.size[dim], step):
        offset, size = list(box.offset), list(box.size)
        offset[dim], size[dim] = start, min(step, size[dim] - start)
        yield from _parts(box.model_copy(update={"offset": tuple(offset), "size": tuple(size)}), dim + 1)


def _read(reader: Reader, record: Record, batch: Sequence[Box], buffer: torch.Tensor) -> memoryview:
    """The boxes end to end. They come by falling element size, so all are aligned."""
    shards, end = [], 0
    for box in batch:
        start, end = end, end + box.nbytes
        view = buffer[start:end].view(getattr(torch, box.dtype)).view(box.size)
        shards.append(Shard(box.names[0], view, box.shape, box.offset))
    try:
        reader.read(record, shards)
    except PlanError as error:
        raise ArchiveError(f"version {record.version} does not have all of its tensors whole:\n{error}") from None
    return buffer[:end].numpy().data
