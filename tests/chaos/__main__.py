"""`make chaos`: storms on both transports, then partitions of a Ray cluster. It fails on a torn version or a hang."""

import argparse
import random
import shutil
import subprocess
import sys
import time

from tests.chaos.storm import storm
from weightsync.engine.transports import TRANSPORTS

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--faults", type=int, default=200, help="signals, over all transports (default: 200)")
parser.add_argument("--cuts", type=int, default=5, help="partitions (default: 5)")
parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="default: a random one")
parser.add_argument("--transport", choices=TRANSPORTS, action="append", help="default: shm and tcp")
arguments = parser.parse_args()

if arguments.cuts and (missing := [name for name in ("ip", "nft", "nsenter", "unshare") if not shutil.which(name)]):
    parser.error(f"partitions need {', '.join(missing)} (on Debian: apt install iproute2 nftables); or pass --cuts 0")

sys.stdout.reconfigure(line_buffering=True)
print(f"seed {arguments.seed}")
transports = arguments.transport or ("shm", "tcp")
for index, transport in enumerate(transports):
    if num_faults := len(range(index, arguments.faults, len(transports))):
        began_at = time.monotonic()
        summary = storm(transport, num_faults, arguments.seed + index)
        print(f"{transport}: {num_faults} faults in {time.monotonic() - began_at:.0f} s: {summary}")
if arguments.cuts:
    command = [sys.executable, "-m", "tests.chaos.partition", f"--cuts={arguments.cuts}"]
    subprocess.run(["unshare", "--net", "--map-root-user", *command], check=True)
print("no torn version and no hang")
