"""Metrics, traces and the log, from real syncs."""

import logging
import secrets

import pytest
import torch
from prometheus_client import REGISTRY, generate_latest
from torch.profiler import ProfilerActivity, profile

import weightsync as ws
from tests.channels import BRIEF_S, Channel, blank, break_write, deliver, trained
from weightsync import metrics


@pytest.fixture
def channel():
    """With a name, and so with series, that no other test has."""
    with Channel(channel=secrets.token_hex(4)) as opened:
        yield opened


def sample(channel, name, **labels):
    return REGISTRY.get_sample_value(f"weightsync_{name}", {"channel": channel.options["channel"], **labels})


def series(channel):
    lines = generate_latest().decode().splitlines()
    return {line.rpartition(" ")[0] for line in lines if channel.options["channel"] in line}


def test_syncs_are_counted_as_they_were_reported(channel):
    sender = channel.sender(trained(1))
    channel.receiver(blank())
    reports = [sender.sync(), sender.sync_async().result()]
    assert sample(channel, "sync_seconds_count") == 2
    assert sample(channel, "sync_seconds_sum") == pytest.approx(sum(report.seconds for report in reports))
    assert sample(channel, "sent_bytes_total") == 2 * 129 * 4
    assert sample(channel, "deliveries_total", result="delivered") == 2
    for stage in reports[0].stages:
        total = sum(report.stages[stage] for report in reports)
        assert sample(channel, "sync_stage_seconds_sum", stage=stage) == pytest.approx(total)


def test_failures_are_counted_by_error(channel, monkeypatch):
    sender, receiver = channel.sender(trained(1)), channel.receiver(blank())
    break_write(monkeypatch, 1)
    with pytest.raises(ws.TransportError):
        sender.sync()
    with pytest.raises(ws.SyncTimeout):
        receiver.swap(1, timeout=BRIEF_S)
    assert sample(channel, "sync_failures_total", error="TransportError") == 1
    assert sample(channel, "deliveries_total", result="failed") == 1
    assert sample(channel, "swap_failures_total", error="SyncTimeout") == 1
    assert sample(channel, "sync_seconds_count") is None


def test_lag_grows_until_a_swap_and_only_real_swaps_are_pauses(channel):
    sender, receiver = channel.sender(trained(1)), channel.receiver(blank(), replica="a")

    def versions():
        return [sample(channel, name, replica="a") for name in ("served_version", "lag_versions")]

    sender.sync(), sender.sync()
    assert versions() == [0, 2]
    assert [receiver.swap() for _ in range(3)] == [2, 2, 2]
    assert versions() == [2, 0]
    assert [sample(channel, "pause_seconds_count", stage=stage) for stage in ("wait", "apply")] == [1, 1]


def test_series_do_not_grow_as_replicas_come_and_go(channel):
    sender, seen = channel.sender(trained(1)), []
    for _ in range(3):
        with channel.receiver(blank()) as receiver:
            deliver(sender, receiver)
        seen.append(series(channel))
    assert seen[0] and seen[0] == seen[1] == seen[2]


def test_a_successor_keeps_its_gauges_when_the_old_replica_closes(channel):
    old, _ = (channel.receiver(blank(), replica="a") for _ in range(2))
    old.close()
    assert sample(channel, "served_version", replica="a") == 0


def test_a_profiler_sees_the_stages_of_both_sides_in_order(channel):
    sender, receiver = channel.sender(trained(1)), channel.receiver(blank())
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        receiver.swap(sender.sync().version)
        receiver.swap()
    stages = ["sync.prepare", "sync.grant", "sync.write", "sync.ack", "swap.wait", "swap.apply"]
    assert [event.name for event in profiler.events() if event.name.startswith("weightsync.")] == [
        f"weightsync.{stage}" for stage in stages
    ]


def test_without_a_profiler_nothing_is_recorded():
    assert not isinstance(metrics.span("sync.write"), torch.profiler.record_function)


def test_a_replica_that_fails_and_returns_is_logged_once_each_and_nothing_is_printed(channel, caplog, capfd):
    sources = [trained(1), trained(2)]  # They disagree, so each verified sync fails.
    trainers = channel.trainers(sources, verify=True, min_replicas=0)
    channel.receiver(blank(), replica="a")
    with caplog.at_level(logging.INFO, "weightsync"):
        assert all(trainers.sync()[0].failed for _ in range(3))
        sources[1].update(trained(1))
        assert all(trainers.sync()[0].delivered for _ in range(3))
    missed, back = caplog.messages
    assert "replica 'a'" in missed and "missed version 1: rollout rank 0" in missed
    assert "is back, with version 4" in back
    assert capfd.readouterr() == ("", "")
