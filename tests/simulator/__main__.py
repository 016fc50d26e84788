"""Searches many seeds for a broken promise, or replays one."""

import argparse
import multiprocessing
import sys
import time
from contextlib import ExitStack

from tests.simulator.chaos import simulate


def attempt(seed):
    try:
        simulate(seed)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}"
    return None


def search(seeds, jobs):
    started, failures = time.monotonic(), 0
    with ExitStack() as stack:
        if jobs > 1:
            results = stack.enter_context(multiprocessing.Pool(jobs)).imap(attempt, seeds, chunksize=16)
        else:
            results = map(attempt, seeds)
        for done, failure in enumerate(results, start=1):
            if failure:
                failures += 1
                print(failure, flush=True)
            if done % 1000 == 0 or done == len(seeds):
                print(
                    f"{done} seeds, {failures} failed, {done / (time.monotonic() - started):.1f} a second", flush=True
                )
    return failures


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--seed", type=int, help="replay this one, and print its trace")
    options = parser.parse_args(arguments)
    if options.seed is not None:
        simulate(options.seed, trace=print)
        return 0
    return int(search(range(options.first, options.first + options.seeds), options.jobs) > 0)


if __name__ == "__main__":
    sys.exit(main())
