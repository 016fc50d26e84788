"""Compares the dry run's prediction with real dense syncs, on rate-limited links in network namespaces.

    scripts/isolate .venv/bin/python -m tests.forecasts [--mbps 100] [--mib 64] [--syncs 3] [LAYOUT ...]

Every rank is a host with a link of its own. The prediction is `weightsync plan --channel`'s, for those very ranks.
"""

import argparse
import statistics
import sys
import time
from functools import partial

import torch

from tests.channels import Channel, Ranks, assert_serves, blank, split, together, train
from weightsync.bench.hosts import address, star
from weightsync.channel.store import serve
from weightsync.dryrun.live import forecast_channel

TOLERANCE = 0.15
COLUMNS = 2048


def matrices(mib, names="abcd"):
    return blank({name: (int(mib * 2**20) // len(names) // COLUMNS // 2, COLUMNS) for name in names}, torch.bfloat16)


def even(trainers, ranks, replicas=1):
    """Trainers cut by rows, and replicas by columns."""
    return lambda mib: (split(matrices(mib), trainers), [split(matrices(mib), ranks, 1) for _ in range(replicas)])


def experts(mib):
    """Each rollout rank wants one trainer rank's expert, and all of what the trainers share out by rows."""
    trainers, shared = split(matrices(mib / 2, "s"), 4), partial(matrices, mib / 2, "s")
    ranks = [[] for _ in trainers]
    for name, trainer, rank in zip("abcd", trainers, ranks, strict=True):
        trainer += split(matrices(mib / 2, name), 1)[0]
        rank += split(matrices(mib / 2, name) | shared(), 1)[0]
    return trainers, [ranks]


def lopsided(mib):
    """One trainer rank holds half. It gets only a quarter of each receiver's link until the others have finished."""
    trainers = [*split(matrices(mib, "a"), 1), *split(matrices(mib, "bcd"), 3)]
    return trainers, [split(matrices(mib, "a") | matrices(mib, "bcd"), 2, 1)]


def unlike(mib):
    """Replicas of different layouts cannot relay."""
    return split(matrices(mib), 2), [split(matrices(mib), 1), split(matrices(mib), 2), split(matrices(mib), 2, 1)]


LAYOUTS = {
    "1-to-1": even(1, 1),
    "4-to-1": even(4, 1),
    "2-to-4": even(2, 4),
    "experts": experts,
    "lopsided": lopsided,
    "unlike": unlike,
    "1-to-4x1": even(1, 1, replicas=4),
    "2-to-3x2": even(2, 2, replicas=3),
}


def compare(source, replicas, mbps, syncs):
    """The forecast, and the seconds of each sync after the first."""
    with star(len(source) + sum(map(len, replicas)), mbps) as (switch, hosts):
        server = switch.call(serve, address(switch), 0)
        store, free = f"{address(switch)}:{server.port}", iter(hosts)
        with Channel(store=store, transport="tcp") as channel:

            def group(make, weights_by_rank, **options):
                options["world_size"] = len(weights_by_rank)
                calls = [
                    partial(next(free).call, make, weights, rank=rank, **options)
                    for rank, weights in enumerate(weights_by_rank)
                ]
                return Ranks(future.result() for future in together(calls))

            served = [
                group(channel.receiver, each, replica=str(name), mode="copy") for name, each in enumerate(replicas)
            ]
            trainers = group(channel.sender, source, min_replicas=len(replicas), delta=False)
            forecast = switch.call(forecast_channel, "policy", store, mbps / 1000)
            seconds, sent = [], []
            for seed in range(syncs + 1):
                train(source, seed)
                began = time.monotonic()
                reports = trainers.sync()
                seconds.append(time.monotonic() - began)
                sent.append([report.nbytes for report in reports])
                for replica, weights in zip(served, replicas, strict=True):
                    replica.swap(reports[0].version)
                    assert_serves(weights, seed)
            for nbytes, load in zip(zip(*sent, strict=True), forecast.trainers, strict=True):
                assert load.nbytes <= max(nbytes) <= 1.01 * load.nbytes, (
                    f"the live job took other chains than {forecast.chains}"
                )
    return forecast, seconds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--mbps", type=float, default=100, help="each link's rate in Mbit/s")
    parser.add_argument("--mib", type=float, default=64, help="about what a replica holds")
    parser.add_argument("--syncs", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.layouts) - set(LAYOUTS):
        parser.error(f"there is no layout {min(unknown)!r}; use {', '.join(LAYOUTS)}")

    torch.set_num_threads(1)
    print("| Layout | Route | Bound | Predicted | Measured | Least to most | Error |\n|---|---|--:|--:|--:|--:|--:|")
    worst = 0
    for name in options.layouts or LAYOUTS:
        forecast, seconds = compare(*LAYOUTS[name](options.mib), options.mbps, options.syncs)
        measured = statistics.median(seconds)
        error = forecast.predicted_seconds / measured - 1
        times = " | ".join(f"{each:.2f} s" for each in (forecast.bound_seconds, forecast.predicted_seconds, measured))
        spread = f"{min(seconds):.2f} to {max(seconds):.2f} s"
        print(f"| `{name}` | {forecast.delivery} | {times} | {spread} | {error:+.0%} |", flush=True)
        worst = max(worst, abs(error))
    return worst > TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
