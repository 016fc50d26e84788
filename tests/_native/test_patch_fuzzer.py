"""The decoder of patches, under the fuzzer in fuzz_patches.c."""

from tests._native.fuzzers import ROUNDS, build


def test_no_patch_reaches_outside_its_region(tmp_path):
    rounds = ROUNDS // 8  # A round tries every instruction set.
    verdicts = build(tmp_path, "fuzz_patches.c", "deltas/*.c")(0, rounds)
    assert min(verdicts) > rounds / 50, "the patches no longer get every verdict"
