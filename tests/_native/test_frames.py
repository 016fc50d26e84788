"""The decoder of frames, under the fuzzer in fuzz_frames.c."""

import pytest

from tests._native.fuzzers import ROUNDS, build


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fuzzer"), "fuzz_frames.c", "engine/frame.c", "engine/hub.c")


@pytest.mark.parametrize("seed", range(2))
def test_no_frame_stores_outside_its_region(fuzz, seed):
    whole, refused, messages = fuzz(seed, ROUNDS)
    assert min(whole, refused) > ROUNDS / 20 and messages, "the frames no longer reach every branch of the decoder"
