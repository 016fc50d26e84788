"""Loads into and out of weights on a GPU."""

import pytest

from tests.channels import SHAPES, assert_serves, blank, deliver, eventually, trained
from tests.channels import channel as channel
from tests.gpu.test_sync import get, put
from tests.rollout.loading.rig import Uploader, loads
from tests.transports import on_each

transport = on_each("shm", "tcp", "efa-shuffled")


@pytest.mark.parametrize("mode", ["copy", "inplace"])
@pytest.mark.parametrize(("theirs", "ours"), [(SHAPES, SHAPES), (SHAPES, ()), ((), SHAPES)], ids=["both", "from", "to"])
def test_a_late_replica_loads_from_a_peer(channel, gpu, transport, theirs, ours, mode):
    deliver(channel.sender(trained(1)), channel.receiver(put(gpu, blank(), theirs), mode=mode))
    served = put(gpu, blank(), ours)
    assert channel.receiver(served, mode=mode).swap(1) == 1
    assert_serves(get(gpu, served), 1)


@pytest.mark.parametrize("mode", ["copy", "inplace"])
def test_a_pinned_replica_loads_from_storage_and_the_disk(channel, gpu, tmp_path, mode):
    Uploader(tmp_path).store(1, 2, 3)
    served = put(gpu, blank())
    pinned = channel.receiver(served, replica="eval", archive=tmp_path, follow=False, mode=mode)
    for version in 1, 3, 1:
        assert pinned.swap(version=version) == version
        assert_serves(get(gpu, served), version)
    eventually(lambda: loads(channel, "eval") == [(1, "storage"), (3, "storage"), (1, "disk")])
