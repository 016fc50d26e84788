import pytest
import torch

from weightsync.bench.workload import FEW, MANY, RANKS, bits, llama, uniform

SMALL = llama(1 << 20)


def filled(side, rank, seed):
    tensors = SMALL.allocate(side, rank)
    SMALL.fill(tensors, side, rank, seed)
    return tensors


def test_a_gib_of_llama_has_the_stated_shapes():
    model = llama(1 << 30)
    shapes = {weight.name: weight.shape for weight in model.weights}
    assert shapes["model.layers.11.mlp.down_proj.weight"] == (2048, 5632)
    assert shapes["model.layers.11.self_attn.k_proj.weight"] == (512, 2048)
    assert model.nbytes == pytest.approx(1 << 30, rel=0.01)


@pytest.mark.parametrize("nbytes", [1 << 20, 1 << 30])
def test_few_and_many_tensors_hold_the_same_bytes(nbytes):
    few, many = uniform(nbytes, FEW), uniform(nbytes, MANY)
    assert (len(few.weights), len(many.weights)) == (100, 20_000)
    assert few.nbytes == many.nbytes == pytest.approx(nbytes, abs=1 << 20)


@pytest.mark.parametrize("rank", range(RANKS))
def test_a_rollouts_values_are_its_part_of_the_trainers(rank):
    trainers, rollout = [filled("trainer", trainer, 7) for trainer in range(RANKS)], filled("rollout", rank, 7)
    for weight in SMALL.weights:
        whole = torch.cat([tensors[weight.name] for tensors in trainers])
        part = whole if weight.tp_dim is None else whole.chunk(RANKS, weight.tp_dim)[rank]
        assert (bits(rollout[weight.name]) == bits(part)).all(), weight.name


def test_the_check_sees_old_values_another_ranks_and_one_flipped_bit():
    tensors = filled("rollout", 0, 7)
    assert SMALL.wrong(tensors, "rollout", 0, 7) == []
    assert SMALL.wrong(tensors, "rollout", 0, 8) == list(tensors)
    assert SMALL.wrong(tensors, "rollout", 1, 7) == [w.name for w in SMALL.weights if w.tp_dim is not None]
    name = SMALL.weights[-1].name
    bits(tensors[name])[-1, -1] ^= 1
    assert SMALL.wrong(tensors, "rollout", 0, 7) == [name]
