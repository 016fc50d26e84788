"""Builds and runs the fuzzers in this folder. `make sanitize` adds its flags, and many more rounds."""

import os
import shlex
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "_native/src"
ROUNDS = int(os.environ.get("WEIGHTSYNC_TEST_FUZZ_ROUNDS", 50_000))


def build(folder, name, *patterns, flags=()):
    """Links `name` with the kernels and those sources. Gives a call that runs it, and returns the numbers it prints."""
    program = folder / "fuzzer"
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('CFLAGS', '')}")
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-pthread", f"-I{SOURCES}", *flags]
    sources = [path for pattern in (*patterns, "kernels/*.c") for path in SOURCES.glob(pattern)]
    subprocess.run([*compiler, *flags, HERE / name, *sources, "-o", program], check=True)

    def run(*arguments):
        result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [int(word) for word in result.stdout.split()]

    return run
