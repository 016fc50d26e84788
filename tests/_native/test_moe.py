"""The two passes against torch, and the routes' refusal of any note that could lead outside a buffer."""

import numpy as np
import pytest
import torch

from tests._native.instruction_sets import on_each
from weightsync._native import moe

instruction_set = on_each(moe)


def rows(tensor):
    return tensor.data_ptr(), len(tensor)


def pick(landed, own, sources):
    """A negative index counts from the end, so the own rows are reversed."""
    return torch.cat([landed, own.flip(0)])[torch.from_numpy(sources)]


@pytest.mark.parametrize("width", [1, 63, 64, 192, 1000, 2112, 14336])
def test_spread_changes_exactly_its_places(instruction_set, width):
    rng = np.random.default_rng(width)
    landed, own, out = (torch.tensor(rng.integers(256, size=(n, width), dtype=np.uint8)) for n in (5, 3, 200))
    sources = rng.integers(-3, 5, 8).repeat([1, 2, 3, 8, 1, moe.MAX_TOP_K + 3, 1, 4])
    places, expected = rng.permutation(200)[: len(sources)], out.clone()
    expected[places] = pick(landed, own, sources)
    moe.spread(rows(landed), rows(own), width, sources, places, rows(out))
    assert torch.equal(out, expected)


@pytest.mark.parametrize("top_k", [1, 3, 8, moe.MAX_TOP_K])
@pytest.mark.parametrize("width", [1, 31, 32, 33, 300, 7168])
def test_sums_have_torchs_bits(instruction_set, width, top_k):
    rng = np.random.default_rng(width + top_k)
    any_bits = torch.tensor(rng.integers(-(1 << 15), 1 << 15, (2, width), dtype=np.int16)).view(torch.bfloat16)
    landed, own = (torch.tensor(rng.standard_normal((n, width))).bfloat16() for n in (200, 100))
    landed[:2] = any_bits
    sources, weights = rng.integers(-100, 200, (7, top_k)), rng.standard_normal((7, top_k), np.float32)
    sources[:2, 0] = 0, 1
    expected, out = torch.zeros(7, width), torch.ones(8, width, dtype=torch.bfloat16)
    for k in range(top_k):
        expected += pick(landed, own, sources[:, k]).float() * torch.from_numpy(weights[:, k, None])
    moe.weighted_sum(rows(landed), rows(own), 2 * width, sources, weights, rows(out))
    torch.testing.assert_close(out[:7], expected.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert (out[7] == 1).all()


@pytest.mark.parametrize(("source", "place"), [(2, 0), (-3, 0), (0, 2), (0, -1)])
def test_a_row_outside_its_buffer_is_refused(source, place):
    two = rows(memory := torch.zeros(2, 64, dtype=torch.uint8))
    with pytest.raises(ValueError, match="is not among"):
        moe.spread(two, two, 64, np.array([source]), np.array([place]), two)
    if source:
        with pytest.raises(ValueError, match="is not among"):
            moe.weighted_sum(two, two, 64, np.array([[source]]), np.ones((1, 1), np.float32), two)
    assert not memory.any()


def test_a_damaged_note_is_refused_or_still_stays_inside_the_buffers():
    rng, refused = np.random.default_rng(0), 0
    ranks = [moe.Routes(rank, 3, 6, 2, 5, 2) for rank in range(3)]
    for turn in range(3000):
        for routes in ranks:
            routes.plan(rng.integers(6, size=(rng.integers(6), 2)), turn)
        ours, notes = ranks[1], np.stack([routes.notes[1] for routes in ranks])
        for _ in range(rng.integers(1, 3)):
            at = rng.choice([0, 2]), rng.integers(ours.note_words)
            notes[at] = rng.choice([notes[at] // 2 + 1, notes[at] // 2 - 1, -1, 6, 2**31 - 1, -(2**31)])
        try:
            ours.tally(notes)
            ours.place(notes)
        except moe.BadNote as error:
            assert str(error).startswith(("rank 0", "rank 2"))
            refused += 1
            continue
        count = ours.num_rows[1]
        assert sorted(ours.places[:count]) == [*range(count)]
        assert ((ours.sources[:count] >= -5) & (ours.sources[:count] < ours.inbox_rows)).all()
    assert 1500 < refused < 3000
