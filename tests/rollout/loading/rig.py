"""What the tests of loads share."""

import threading
from contextlib import contextmanager

from prometheus_client import REGISTRY

from tests.channels import PATIENCE_S, eventually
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
    see_through = Lender._write

    def hold(self, ask, *rest):
        holding = self._holdings.find(ask.label)
        view = holding.view

        def late_view(own):
            seen = view(own)
            is_held.set()
            assert may_go.wait(PATIENCE_S)
            return seen

        holding.view = late_view
        return see_through(self, ask, *rest)

    monkeypatch.setattr(Lender, "_write", hold)
    try:
        yield is_held
    finally:
        may_go.set()
