"""Runs the parts one after another, each in processes of its own. Every load is checked bit for bit."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightsync.bench import hosts
from weightsync.bench.archive.line import FAR, Line
from weightsync.bench.archive.rank import Rollout, Trainer
from weightsync.bench.archive.report import ROUND_TRIP_MS, Results
from weightsync.bench.crew import Crew, Member, scratch
from weightsync.bench.errors import BenchError
from weightsync.bench.report import Report, say
from weightsync.bench.seaweed import BUCKET, HOW_TO_GET, find_weed
from weightsync.bench.sync.methods import why_missing
from weightsync.bench.timing import WARM_UPS, Span, elapsed, soon
from weightsync.bench.workload import RANKS, Workload, llama
from weightsync.channel.store import serve


def run(parts: Sequence[str], nbytes: int, rounds: int) -> Report:
    workload, results = llama(nbytes), Results()
    for part in parts:
        say(f"Timing {part}")
        with scratch() as folder:
            PARTS[part](results, workload, folder, rounds)
    return results.report(workload.nbytes, rounds)


def _disk(results: Results, workload: Workload, folder: Path, rounds: int) -> None:
    """One rank holds the whole model. The cache and the checkpoint are both in the page cache."""
    url, checkpoint = str(folder / "archive"), folder / "model.safetensors"
    with _trainers(workload, 1) as trainer:
        _store(trainer, url, [1, 2])
        trainer.call(Trainer.save, checkpoint)
    with _rollouts(workload, 1) as rollout:

        def start() -> float:
            rollout.call(Rollout.allocate)
            return _seconds(rollout.call(Rollout.open, "disk", None, folder / "cache", archive=url, follow=False))

        start()
        for version in (1, 2):
            _load(rollout, version, "storage")
        for turn in range(-1, rounds):
            seconds = {}
            for case, threads in ("checkpoint-one", 1), ("checkpoint-all", len(os.sched_getaffinity(0))):
                rollout.call(Rollout.allocate)
                seconds[case] = _seconds(rollout.call(Rollout.load_checkpoint, checkpoint, threads))
                rollout.call(Rollout.check, 2)
            seconds |= {"disk-open": start(), "disk-first": _load(rollout, 2, "disk")}
            _record(results, turn, seconds | {"disk-next": _load(rollout, 1, "disk")})


def _peers(results: Results, workload: Workload, folder: Path, rounds: int) -> None:
    """The trainers sync each version to one replica, from which another then loads it."""
    server = serve("127.0.0.1", 0)
    store = f"127.0.0.1:{server.port}"
    with _trainers(workload) as trainers, _rollouts(workload) as lenders, _rollouts(workload) as late:
        for transport in ("shm", "tcp"):
            if reason := why_missing(transport):
                results.skipped[f"peers on {transport}"] = reason
                continue
            trainers.call(Trainer.open, transport, store, transport=transport)
            for crew, name in (lenders, "lender"), (late, "late"):
                crew.call(Rollout.allocate)
                crew.call(Rollout.open, transport, store, replica=name, transport=transport, follow=crew is lenders)
            for version, turn in enumerate(range(-WARM_UPS, rounds), 1):
                trainers.call(Trainer.fill, version)
                dense_s = _sync(trainers)[0] + _seconds(lenders.call(Rollout.swap, version, soon()))
                peers_s = _load(late, version, "peers")
                _record(results, turn, {f"dense-{transport}": dense_s, f"peers-{transport}": peers_s})
                if version == 1:
                    _record(results, 0, {f"peers-first-{transport}": peers_s})
            trainers.call(Trainer.finish)


def _s3(results: Results, workload: Workload, folder: Path, rounds: int) -> None:
    """Each load starts with an empty cache, and fills it."""
    url, cache = f"s3://{BUCKET}/bench", folder / "cache"
    with ExitStack() as stack:
        try:
            if not find_weed():
                raise BenchError(HOW_TO_GET)
            host = stack.enter_context(closing(hosts.Host(0)))
            line = stack.enter_context(closing(Line(host, ROUND_TRIP_MS / 1e3)))
        except BenchError as error:
            results.skipped["loads from S3"] = str(error)
            return
        trainer = stack.enter_context(_trainers(workload, 1))
        trainer.call(Trainer.go, host.namespace, {})
        [near] = trainer.call(Trainer.serve, folder / "server").values()
        far = near | {"AWS_ENDPOINT_URL": near["AWS_ENDPOINT_URL"].replace("127.0.0.1", FAR)}
        _store(trainer, url, [1])
        server = host.call(serve, "127.0.0.1", 0)

        def load(rollouts: Crew[Rollout], store: str | None) -> float:
            shutil.rmtree(cache, ignore_errors=True)
            rollouts.call(Rollout.allocate)
            rollouts.call(Rollout.open, "s3", store, cache, replica="replica", archive=url, follow=False)
            return _load(rollouts, 1, "storage")

        with _rollouts(workload, 1) as rollout:
            rollout.call(Rollout.go, host.namespace, far)
            for turn in range(-1, rounds):
                seconds = {"storage": load(rollout, None)}
                if turn >= 0:
                    _record(results, turn, seconds | {"download": _seconds(rollout.call(Rollout.download, url))})
        by_rows = Workload(tuple(replace(weight, tp_dim=weight.tp_dim and 0) for weight in workload.weights))
        for layout, cut in ("rows", by_rows), ("llama", workload):
            with _rollouts(cut, 4) as rollouts:
                rollouts.call(Rollout.go, host.namespace, far)
                before = line.nbytes
                load(rollouts, f"127.0.0.1:{server.port}")
                results.fetched[layout] = (line.nbytes - before) / sum(rollouts.call(Rollout.nbytes).values())


def _archiving(results: Results, workload: Workload, folder: Path, rounds: int) -> None:
    """Syncs follow each other as closely as new values can be made, so that they meet uploads.

    The cases cannot take turns, since one's uploads would slow another. The baseline runs before and after the others.
    """
    server = serve("127.0.0.1", 0)
    store, urls = f"127.0.0.1:{server.port}", {"sync-folder": str(folder / "archive")}
    with ExitStack() as stack:
        trainers, rollouts = stack.enter_context(_trainers(workload)), stack.enter_context(_rollouts(workload))
        if find_weed():
            owner = stack.enter_context(_trainers(llama(1 << 20), 1))
            trainers.call(Trainer.go, None, *owner.call(Trainer.serve, folder / "server").values())
            urls["sync-s3"] = f"s3://{BUCKET}/bench"
        else:
            results.skipped["archiving to S3"] = HOW_TO_GET
        for number, case in enumerate(["sync", *urls, "sync"]):
            channel = f"sync-{number}"
            rollouts.call(Rollout.allocate)
            rollouts.call(Rollout.open, channel, store, replica="replica")
            trainers.call(Trainer.open, channel, store, archive=urls.get(case))
            for version, turn in enumerate(range(-WARM_UPS, rounds), 1):
                trainers.call(Trainer.fill, version)
                stored = trainers.call(Trainer.stored)[Member("trainer", 0)]
                seconds, snapshot_s = _sync(trainers)
                rollouts.call(Rollout.swap, version, 0)
                _record(results, turn, {case: seconds} | ({"snapshot": snapshot_s} if case in urls else {}))
                if turn >= 0 and case in urls:
                    results.overlapped[case] = results.overlapped.get(case, 0) + (stored < version - 1)
            rollouts.call(Rollout.check, version)
            trainers.call(Trainer.finish)
            if case in urls:
                trainers.call(Trainer.check_archive, urls[case], version)


PARTS = {"disk": _disk, "peers": _peers, "s3": _s3, "sync": _archiving}


def _trainers(workload: Workload, ranks: int = RANKS) -> Crew[Trainer]:
    return Crew({Member("trainer", rank): partial(Trainer, _over(workload, ranks), rank) for rank in range(ranks)})


def _rollouts(workload: Workload, ranks: int = RANKS) -> Crew[Rollout]:
    return Crew({Member("rollout", rank): partial(Rollout, _over(workload, ranks), rank) for rank in range(ranks)})


def _over(workload: Workload, ranks: int) -> Workload:
    return Workload(tuple(replace(weight, ranks=ranks) for weight in workload.weights))


def _store(trainer: Crew[Trainer], url: str, versions: Sequence[int]) -> None:
    """A version's number is the seed of its values."""
    for version in versions:
        trainer.call(Trainer.fill, version)
        trainer.call(Trainer.store, url, version)


def _sync(trainers: Crew[Trainer]) -> tuple[float, float]:
    """The seconds without the snapshot for the archive, and in it."""
    spans, snapshots_s = zip(*trainers.call(Trainer.sync, soon()).values(), strict=True)
    return elapsed(spans), max(snapshots_s)


def _load(rollouts: Crew[Rollout], version: int, tier: str) -> float:
    seconds = _seconds(rollouts.call(Rollout.load, version, tier, soon()))
    rollouts.call(Rollout.check, version)
    return seconds


def _record(results: Results, turn: int, seconds: Mapping[str, float]) -> None:
    """Turns below 0 warm up."""
    for case in seconds if turn >= 0 else ():
        results.rounds_seconds[case].append(seconds[case])


def _seconds(spans: Mapping[Member, Span]) -> float:
    return elapsed(spans.values())
