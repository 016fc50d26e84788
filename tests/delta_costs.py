"""Measures what deltas cost a CPU.

python -m tests.delta_costs scan    # comparing and encoding, against memcpy
python -m tests.delta_costs host    # the host's part in a GPU's deltas, for the constants of weightsync/dryrun
"""

import argparse
import threading
import time

import numpy as np
import torch

from tests.patches import BLOCK_BYTES, flat
from weightsync._native import deltas as native
from weightsync.bench.fleet.changes import scan_over_memcpy
from weightsync.deltas import Baseline, notes
from weightsync.engine import Engine, SharedMemory
from weightsync.plan import cutting

ROUNDS = 15


def least_seconds(work):
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return min(times)


def patches_between(old, new):
    source = old.copy()
    [route], _, _ = flat((f"int{8 * old.itemsize}",) * 2, len(old))
    route["src"] = source.ctypes.data
    pieces = cutting.cut(route, cutting.piece_bytes(old.nbytes))
    scanner = Baseline(pieces, None).scanner(pieces, None)
    scanner.run(0, len(pieces), compare=False)
    source[:] = new
    return [patch for patches in scanner.run(0, len(pieces)) for patch in patches]


def report_skim(name, old, new):
    patches, stretches = patches_between(old, new), np.array([[0, old.nbytes, 0, 0]])
    tasks, listed = np.zeros(4 * native.MAX_TASKS * native.TASK_BYTES, np.uint8), np.zeros(64 << 20, np.uint8)

    def skim():
        agenda = native.Agenda(tasks, listed)
        for patch in patches:
            agenda.add(stretches, patch)

    blocks, changes, nbytes = old.nbytes / BLOCK_BYTES, np.count_nonzero(old != new), sum(map(len, patches))
    print(
        f"finding blocks, {name}: {1e9 * least_seconds(skim) / blocks:.0f} ns for a block of {nbytes / blocks:.0f} "
        f"bytes and {changes / blocks:.0f} changes, of which {np.count_nonzero(abs(new - old) > 1) / changes:.0%} large"
    )


def report_assembly(block_bytes, blocks=512):
    copies, coded = native.Copies(flat(("int8", "int8"), blocks * BLOCK_BYTES)[0][0]), np.ones(1 << 20, np.uint8)
    findings = np.column_stack([np.arange(blocks), np.full(blocks, block_bytes), np.arange(blocks) * block_bytes])
    seconds = least_seconds(lambda: copies.assemble(0, 1, findings.ctypes.data, coded.ctypes.data))
    print(f"joining blocks: {1e9 * seconds / blocks:.0f} ns for a block of {block_bytes} bytes")


def report_notes(patch_bytes, count=2000):
    """On shm, whose copies stand for those to and from a NIC's buffers. All other threads count as the receiver."""
    heard, patches = threading.Semaphore(0), [bytes(patch_bytes)]

    def hear(data):
        notes.decode_patches(notes.Note.decode(data).body)
        heard.release()

    with Engine("shm") as sender, Engine("shm", on_message=hear) as receiver:
        region = receiver.register(SharedMemory(64))
        link, times = sender.connect(region.descriptor), []
        for _ in range(5):
            start, all_start = time.thread_time(), time.process_time()
            for _ in range(count // 16):
                for _ in range(16):
                    [body] = notes.encode_patches(patches)
                    link.send(notes.Note(notes.Kind.PATCH, 0, 0, 0, 0, body).encode())
                assert all(heard.acquire(timeout=10) for _ in range(16))
            own = time.thread_time() - start
            times.append((own, time.process_time() - all_start - own))
    sending, hearing = 1e6 * np.min(times, axis=0) / count
    print(f"a note of {patch_bytes} bytes: {sending:.0f} us to send, and {hearing:.0f} us to take in")


def report_scans():
    for name in native.instruction_sets():
        native.use_instruction_set(name)
        for source in ("bfloat16", "float32"):
            print(f"{name}, from {source}: {scan_over_memcpy(256 << 20, 0.01, 7, source):.2f} of memcpy's speed")


def report_host():
    rng = np.random.default_rng(0)
    for fraction in (0.001, 0.01, 0.03):
        zeros = np.zeros(64 << 20, np.int8)
        ones = (rng.random(len(zeros), np.float32) < fraction).astype(np.int8)
        report_skim("by one unit", zeros, ones)
        ones[ones != 0] = rng.geometric(0.85, np.count_nonzero(ones))
        report_skim("some large", zeros, ones)
    for nbytes in (32, 224, 1024):
        report_assembly(nbytes)
    for nbytes in (1000, 120_000):
        report_notes(nbytes)


if __name__ == "__main__":
    reports = {"scan": report_scans, "host": report_host}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", choices=reports)
    torch.set_num_threads(1)
    reports[parser.parse_args().report]()
