"""What the tests of loads share."""

import threading
from contextlib import contextmanager

import torch.distributed as dist
from prometheus_client import REGISTRY

import weightsync as ws
from tests.channels import PATIENCE_S, SHAPES, eventually, train, trained
from weightsync.channel.status import live_status
from weightsync.rollout.loading.lender import Lender


def loads(channel, replica, count=1):
    """The versions and tiers of a replica's loads, as the channel's status shows them, once there are so many."""

    def shown():
        found = live_status(channel.options["store"], "policy").replicas[replica].loads
        return len(found) >= count and [(each.version, each.tier) for each in found]

    return eventually(shown)


def counter(name, **labels):
    """Gives how much a metric has grown since this call."""

    def read():
        return REGISTRY.get_sample_value(f"weightsync_{name}", {"channel": "policy", **labels}) or 0

    before = read()
    return lambda: read() - before


@contextmanager
def loans_held(monkeypatch):
    """Holds each loan just before it reads the lender's memory. Gives an event that is set once one is held."""
    is_held, may_go = threading.Event(), threading.Event()
    write = Lender._write

    def hold(self, ask, *rest):
        lendable = self._lendables.find(ask.label)
        view = lendable.view

        def late_view(own):
            seen = view(own)
            is_held.set()
            assert may_go.wait(PATIENCE_S)
            return seen

        lendable.view = late_view
        return write(self, ask, *rest)

    monkeypatch.setattr(Lender, "_write", hold)
    try:
        yield is_held
    finally:
        may_go.set()


class Uploader:
    """A trainer in another region: it shares nothing with the replicas but the archive."""

    def __init__(self, url, shapes=SHAPES, **options):
        self.url, self._source = url, trained(0, shapes)
        self._options = {"store": dist.HashStore(), "archive": ws.Archive(url, **options), "min_replicas": 0}

    def store(self, *seeds):
        """A version for each seed, whose step is ten times that."""
        for seed in seeds:
            train(self._source, seed)
            with ws.Sender(self._source, "policy", **self._options) as sender:
                sender.sync(10 * seed)
        return self


def spoil(files, how="flipped"):
    """Flips the last byte of each, which is one of the weights, or leaves it "truncated"."""
    files = list(files)
    assert files
    for path in files:
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data if how == "flipped" else data[:-1])
