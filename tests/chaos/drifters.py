"""The roles of a drift run: trainer ranks that send a real model's masters, and rollout ranks that hold it in bf16."""

import hashlib
import logging
import math
import os
from concurrent.futures import Future
from typing import NamedTuple

import torch

from weightsync import Receiver, Sender, Shard, TransportError, WeightSyncError
from weightsync.deltas import notes
from weightsync.engine import Link


def map_masters(path, shapes):
    """Tensors in a file, which the optimizer changes and the trainer ranks read. So they outlive any rank."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    parts = torch.from_file(path, shared=True, size=sum(sizes), dtype=torch.float32).split(sizes)
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def shards_of(whole, rank, world_size, dim):
    shards = []
    for name, tensor in whole.items():
        parts, offset = tensor.tensor_split(world_size, dim), [0] * tensor.ndim
        offset[dim] = sum(part.shape[dim] for part in parts[:rank])
        shards.append(Shard(name, parts[rank], tensor.shape, offset))
    return shards


def fingerprint(shards):
    digest = hashlib.sha256()
    for shard in shards:
        digest.update(shard.tensor.contiguous().view(torch.int16).numpy())
    return digest.hexdigest()


class _Drifter:
    """It can strike at an exact note of a stream, whether this process is the stream's source or a relay."""

    def __init__(self):
        self._notes, self._strikes_at, self._signal = 0, math.inf, None
        send = Link.send

        def counting(link, message):
            if message.startswith(notes.PREFIX):
                self._count_note()
            return send(link, message)

        Link.send = counting

    def arm(self, after_notes, signal):
        """Without a signal, that note and all later ones fail."""
        self._strikes_at, self._signal = self._notes + after_notes + 1, signal

    def disarm(self):
        """Whether it has struck."""
        has_struck, self._strikes_at = self._notes >= self._strikes_at, math.inf
        return has_struck

    def _count_note(self):
        self._notes += 1
        if self._notes >= self._strikes_at and not self._signal:
            raise TransportError("the link broke")
        if self._notes == self._strikes_at:
            os.kill(os.getpid(), self._signal)


class Trainer(_Drifter):
    def __init__(self, rank, world_size, path, shapes, **options):
        super().__init__()
        shards = shards_of(map_masters(path, shapes), rank, world_size, 0)
        self._sender = Sender(shards, rank=rank, world_size=world_size, **options)

    def begin(self, step, is_async):
        """Once it returns, the masters may change."""
        self._syncing = Future()
        try:
            if is_async:
                self._syncing = self._sender.sync_async(step)
            else:
                self._syncing.set_result(self._sender.sync(step))
        except WeightSyncError as error:
            self._syncing.set_exception(error)

    def finish(self):
        """The report, or None if the sync has failed."""
        try:
            return self._syncing.result()
        except WeightSyncError:
            return None


class Swapped(NamedTuple):
    step: int | None
    fingerprint: str | None
    """None if the weights are not to be served: damaged on purpose, or torn in place."""
    error: str | None
    notes: int
    """How many it has passed on since the last swap."""


class Rollout(_Drifter):
    def __init__(self, rank, world_size, shapes, **options):
        super().__init__()
        blank = {name: torch.full(shape, torch.nan, dtype=torch.bfloat16) for name, shape in shapes.items()}
        views = shards_of(blank, rank, world_size, -1)
        self._shards = [Shard(each.name, each.tensor.clone(), each.shape, each.offset) for each in views]
        self._receiver = Receiver(self._shards, rank=rank, world_size=world_size, **options)
        self._holds = fingerprint(self._shards)
        self._damaged_version = None
        self._reported_notes = self._damages = self._bad_digests = 0
        logger = logging.getLogger("weightsync.rollout.streams")
        logger.setLevel(logging.WARNING)
        logger.addFilter(self._overhear)

    def swap(self, min_version=None):
        receiver, error = self._receiver, None
        assert fingerprint(self._shards) == self._holds, "the weights have changed between two swaps"
        # A dense copy repairs whatever patches get wrong, and so would hide it.
        assert self._bad_digests <= self._damages, "a patch has failed on weights that nobody damaged"
        try:
            receiver.swap(min_version)
        except WeightSyncError as raised:
            error = str(raised)
        self._holds = fingerprint(self._shards)
        is_unfit = receiver.version == self._damaged_version or (error and receiver.mode == "inplace")
        passed_on, self._reported_notes = self._notes - self._reported_notes, self._notes
        return Swapped(receiver.step, None if is_unfit else self._holds, error, passed_on)

    def swap_in_place(self):
        return self.swap(self._receiver.version + 1)

    def damage(self, number):
        """Flips one bit."""
        bits = self._shards[number % len(self._shards)].tensor.view(torch.int16).view(-1)
        bits[number % len(bits)] ^= 1 << number % 15
        self._holds, self._damaged_version = fingerprint(self._shards), self._receiver.version
        self._damages += 1
        return self._bad_digests

    def bad_digests(self):
        return self._bad_digests

    def _overhear(self, record):
        self._bad_digests += "needs a dense copy" in record.getMessage()
        return False
