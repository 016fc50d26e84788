"""Plans and runs a sync between lists of shards, one list for each rank."""

import math
from collections.abc import Sequence

import numpy as np
import pytest
import torch

from weightsync._native import kernels
from weightsync._native.copies import COPY, ITEMSIZES, nbytes
from weightsync.errors import PlanError
from weightsync.layout import Layout, check_writable
from weightsync.manifest import Manifest
from weightsync.plan import Sources, read_landed, traffic
from weightsync.plan.briefs import Brief, Planner
from weightsync.plan.parts import Assignment
from weightsync.shard import Shard

SENTINEL = -7


def distinct(*shape, start=0, dtype=torch.float32):
    return torch.arange(start, start + math.prod(shape)).reshape(shape).to(dtype)


def blank(*shape, dtype=torch.float32):
    return torch.full(shape, SENTINEL).to(dtype)


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def part(name, whole, dim, start, stop):
    """A shard that holds a copy of one slice of `whole`."""
    offset = [start if index == dim else 0 for index in range(whole.ndim)]
    return Shard(name, whole.narrow(dim, start, stop - start).contiguous().clone(), whole.shape, offset)


def manifests(ranks: Sequence[Sequence[Shard]], layout=Layout.mirrored) -> list[Manifest]:
    return [Manifest.decode(layout(shards).manifest.encode()) for shards in ranks]


def faults(trainers, rollouts) -> tuple[str, ...]:
    with pytest.raises(PlanError) as caught:
        Assignment(Sources(manifests(trainers)), manifests(rollouts))
    return caught.value.faults


def byte_addresses(copy, side):
    """Every byte that one side of a copy touches."""
    addresses = np.array([copy[side]])
    for dim in range(copy["ndim"]):
        addresses = np.add.outer(addresses, np.arange(copy["shape"][dim]) * copy[f"{side}_strides"][dim])
    itemsize = kernels.spans(copy)[side == "dst"] - (addresses.max() - addresses.min())
    return np.add.outer(addresses, np.arange(itemsize)).ravel()


def lands_contiguously(copy):
    shape, strides = copy["shape"][: copy["ndim"]], copy["dst_strides"][: copy["ndim"]]
    return strides.tolist() == [ITEMSIZES[copy["dst_dtype"]] * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def count_writes(copies):
    """One for each copy, but only one for contiguous destinations that adjoin."""
    writes, end = 0, None
    for copy, length in zip(copies, nbytes(copies), strict=True):
        is_run = lands_contiguously(copy)
        writes += not (is_run and copy["dst"] == end)
        end = copy["dst"] + length if is_run else None
    return writes


def locate(layout, copies, side):
    """Puts one side of the copies in terms of real pointers, and checks that each stays in one segment."""
    for copy in copies:
        end = copy[side] + kernels.spans(copy)[side == "dst"]
        [segment] = [s for s in layout.segments if s.address <= copy[side] and end <= s.address + s.nbytes]
        copy[side] += segment.storage.data_ptr() + segment.start - segment.address


def parts(trainers, replica, *, verify=False):
    """Each trainer rank's, as it gets it from rank 0."""
    plan = Planner(trainers).plan(replica)
    sent = (plan.brief(rank, verify=verify).encode() for rank in range(len(trainers)))
    return [Brief.decode(data, trainers[rank], rank, len(trainers)).part for rank, data in enumerate(sent)]


def routes_of(trainers, replica, *, verify=False):
    """By trainer and rollout rank."""
    found = [part.routes(own) for part, own in zip(parts(trainers, replica, verify=verify), trainers, strict=True)]
    return [[row.get(rank, np.zeros(0, COPY)) for rank in range(len(replica))] for row in found]


def check_readings(readings, senders, receiver, packed):
    """Each trainer rank reads, in what it holds, the bytes that the receiver reads in what has landed."""
    for (pieces, reading), sender in zip(readings, senders, strict=True):
        held, landed = reading.copy(), read_landed(receiver.manifest, pieces)
        locate(sender, held, "src")
        if packed is None:
            locate(receiver, landed, "src")
        else:
            landed["src"] += packed.data_ptr()
        assert kernels.Digester().run(held).tolist() == kernels.Digester().run(landed).tolist()


def sync(trainers, rollouts, *, packed=False):
    """Runs every route, checks what holds for any plan, and returns the routes by trainer and rollout rank."""
    senders = [Layout.mirrored(shards) for shards in trainers]
    receivers = [Layout.packed(shards) if packed else Layout.mirrored(shards) for shards in rollouts]
    sources, replica = Sources([layout.manifest for layout in senders]), [layout.manifest for layout in receivers]
    counts, routes = Assignment(sources, replica).counts, routes_of(sources.manifests, replica)
    witnesses = list(zip(parts(sources.manifests, replica, verify=True), sources.manifests, strict=True))
    readings = [part.readings(own) for part, own in witnesses]
    for (part, own), row in zip(witnesses, routes, strict=True):
        assert all(np.array_equal(copies, row[rank]) for rank, copies in part.routes(own).items())

    totals = traffic(sources, replica)
    assert totals.nbytes.tolist() == [[nbytes(copies).sum() for copies in row] for row in routes]
    assert totals.writes.tolist() == [[count_writes(copies) for copies in row] for row in routes]
    for index, receiver in enumerate(receivers):
        check_writable(receiver.shards)
        assert counts[index] == sum(len(row[index]) > 0 for row in routes)
        buffer = torch.zeros(receiver.manifest.nbytes, dtype=torch.uint8)
        times_written = np.zeros(receiver.manifest.nbytes, np.int8)
        for sender, row in zip(senders, routes, strict=True):
            copies = row[index].copy()
            assert (np.diff(copies["dst"]) > 0).all()
            for copy in copies:
                times_written[byte_addresses(copy, "dst")] += 1
            locate(sender, copies, "src")
            if not packed:
                locate(receiver, copies, "dst")
            kernels.run(copies, 0, buffer.data_ptr() if packed else 0)
        assert times_written.max(initial=0) <= 1
        check_readings([row[index] for row in readings], senders, receiver, buffer if packed else None)
        if packed:
            kernels.run(receiver.unpacking(), buffer.data_ptr(), 0)
    return routes
