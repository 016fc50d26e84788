"""Dispatch and combine on verbs."""

import pytest
import torch

from tests.rollout.moe.conftest import one_torch_thread as one_torch_thread
from tests.rollout.moe.rig import FP8, ROUTINGS, Round, exchanges


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_every_kind_of_routing(nics, monkeypatch, dtype):
    monkeypatch.setenv("WEIGHTSYNC_NICS", ",".join(nics))
    sizes = {"hidden_size": 4096}
    with exchanges(2, transport="verbs", dtype=dtype, **sizes) as ranks:
        assert ranks[0].transports == {1: "verbs"}
        for seed, routing in enumerate(ROUTINGS):
            Round(2, seed, routing, dtype, **sizes).play_all(ranks, halves=seed % 2)
