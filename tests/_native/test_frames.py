"""The decoder of frames, under the fuzzer in fuzz_frames.c. `make sanitize` adds its flags, and many more rounds."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "_native/src"
ROUNDS = int(os.environ.get("WEIGHTSYNC_TEST_FUZZ_ROUNDS", 50_000))


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzzer") / "fuzz_frames"
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('CFLAGS', '')}")
    sources = [HERE / "fuzz_frames.c", SOURCES / "frame.c", SOURCES / "hub.c", *SOURCES.glob("kernels*.c")]
    subprocess.run(
        [*compiler, "-std=gnu11", "-D_GNU_SOURCE", "-pthread", f"-I{SOURCES}", *sources, "-o", program], check=True
    )
    return program


@pytest.mark.parametrize("seed", range(2))
def test_no_frame_stores_outside_its_region(fuzzer, seed):
    result = subprocess.run([fuzzer, str(seed), str(ROUNDS)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    whole, refused, messages = map(int, result.stdout.split())
    assert min(whole, refused) > ROUNDS / 20 and messages, "the frames no longer reach every branch of the decoder"
