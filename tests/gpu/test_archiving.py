"""A trainer whose weights are on a GPU archives them."""

import pytest

from tests import stored
from tests.channels import PATIENCE_S, Channel, eventually, trained
from tests.gpu.test_sync import put, train


@pytest.mark.parametrize("on_gpu", [("embed", "proj", "bias"), ("proj",)])
def test_versions_are_stored_as_they_were_at_the_sync(gpu, tmp_path, on_gpu):
    weights = trained(0)
    source = put(gpu, weights | {"proj": weights["proj"].t().contiguous().t()}, on_gpu)
    with Channel(archive=tmp_path, min_replicas=0) as channel:
        sender = channel.sender(source)
        train(gpu, source, 1)
        sender.sync()
        train(gpu, source, 2)
        eventually(lambda: stored.versions(tmp_path))
        syncing = sender.sync_async()
        train(gpu, source, 3)
        syncing.result(PATIENCE_S)
    for version in (1, 2):
        stored.assert_holds(tmp_path, version, trained(version))
