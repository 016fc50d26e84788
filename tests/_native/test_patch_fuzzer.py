"""The decoder of patches, under the fuzzer in fuzz_patches.c. `make sanitize` adds its flags, and more rounds."""

import os
import shlex
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "_native/src"
ROUNDS = int(os.environ.get("WEIGHTSYNC_TEST_FUZZ_ROUNDS", 50_000)) // 8  # A round tries every instruction set.


def test_no_patch_reaches_outside_its_region(tmp_path):
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('CFLAGS', '')}")
    sources = [HERE / "fuzz_patches.c", *SOURCES.glob("deltas/*.c"), *SOURCES.glob("kernels*.c")]
    subprocess.run([*compiler, "-std=gnu11", f"-I{SOURCES}", *sources, "-o", tmp_path / "fuzz"], check=True)
    result = subprocess.run([tmp_path / "fuzz", "0", str(ROUNDS)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert min(map(int, result.stdout.split())) > ROUNDS / 50, "the patches no longer get every verdict"
