"""What planning costs a live job of Kimi-K2 with FP8: on trainer rank 0, and on each rank.

python -m tests.planning_costs
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from weightsync.manifest import Manifest
from weightsync.plan.briefs import Brief, Planner

CONFIG = Path(__file__).parents[1] / "configs/kimi-k2.yaml"


def peak_gib():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20


def measure(encoded_trainers, encoded_replica, verify):
    before_gib, start_s = peak_gib(), time.process_time()
    decoded = {each: Manifest.decode(each) for each in {*encoded_trainers, *encoded_replica}}
    trainers, replica = ([decoded[each] for each in side] for side in (encoded_trainers, encoded_replica))
    plan = Planner(trainers).plan(replica)
    briefs = [plan.brief(rank, verify=verify).encode() for rank in range(len(trainers))]
    lead = f"rank 0 took {time.process_time() - start_s:.2f} s and {peak_gib() - before_gib:.2f} GiB"

    seconds = []
    for rank, (own, encoded) in enumerate(zip(trainers, briefs, strict=True)):
        start_s = time.process_time()
        brief = Brief.decode(encoded, own, rank, len(trainers))
        brief.part.routes(held := brief.held(own))
        if verify:
            brief.part.readings(held)
        seconds.append(time.process_time() - start_s)
    return f"verify={verify}: {lead}, and the slowest of {len(trainers)} ranks {max(seconds):.3f} s"


if __name__ == "__main__":
    # Not at the top, so that the processes that measure are without transformers.
    from weightsync.config import load
    from weightsync.dryrun.job import lay_out
    from weightsync.job.config import JobConfig

    settings = load(CONFIG, JobConfig).model_dump()
    settings["rollout"]["quant"] = "fp8"
    _, *sides = lay_out(JobConfig(**settings))
    encoded = [[manifest.encode() for manifest in side] for side in sides]
    for verify in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(measure, *encoded, verify).result())
