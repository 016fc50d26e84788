"""The efa transport's links and their ordering, under the simulation in fuzz_efa.c. It needs no libfabric."""

import pytest

from tests._native.fuzzers import ROUNDS, build


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    sources = "transports/efa/efa.c", "transports/efa/order.c", "engine/frame.c", "engine/hub.c"
    run = build(tmp_path_factory.mktemp("fuzzer"), "fuzz_efa.c", *sources, flags=["-DWS_HAS_FABRIC=1"])
    return lambda seed, damage: run(seed, ROUNDS, damage)


@pytest.mark.parametrize("seed", range(3))
def test_nothing_takes_effect_early_twice_or_never(simulate, seed):
    effects, overtakes, breaks = simulate(seed, damage=0)
    assert min(effects, overtakes) > ROUNDS / 20 and breaks, "the simulation has become too tame"


@pytest.mark.parametrize("seed", range(3))
def test_damaged_packets_cost_only_links(simulate, seed):
    *_, breaks = simulate(seed, damage=1)
    assert breaks > ROUNDS / 1000, "the damage no longer reaches the checks"
