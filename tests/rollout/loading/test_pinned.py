"""`follow=False` and `swap(version=N)`."""

import pytest

import weightsync as ws
from tests.channels import MODES, SHORT_S, assert_blank, assert_serves, blank, deliver, split, train, trained
from tests.channels import channel as channel
from tests.rollout.loading.rig import Uploader


@pytest.mark.parametrize("mode", MODES)
def test_trainers_neither_count_nor_feed_it_and_it_stays_where_it_is_put(channel, mode):
    source, served = trained(1), split(blank(), 2)
    pinned = channel.replica("eval", served, follow=False, mode=mode)
    sender, other = channel.sender(source), channel.receiver(blank(), replica="other")
    report = deliver(sender, other)
    assert (report.delivered, report.failed, pinned.swap()) == (("other",), {}, 0)
    assert_blank(served)

    assert pinned.swap(version=1) == 1
    for seed in 2, 3:
        train(source, seed)
        deliver(sender, other)
        assert pinned.swap() == pinned.swap(version=1) == pinned.swap(1) == 1
        assert_serves(served, 1)
    assert pinned.swap(2) == 3
    assert_serves(served, 3)


def test_it_does_not_make_up_min_replicas(channel):
    channel.receiver(blank(), follow=False)
    with pytest.raises(ws.SyncTimeout):
        channel.sender(trained(1), timeout=SHORT_S).sync()


@pytest.mark.parametrize("mode", MODES)
def test_it_goes_back_and_forth_in_the_archive(channel, tmp_path, mode):
    Uploader(tmp_path).store(1, 2, 3)
    served = split(blank(), 2, -1)
    pinned = channel.replica("eval", served, follow=False, archive=tmp_path, mode=mode)
    for version in 2, 1, 3, 1:
        assert (pinned.swap(version=version), pinned[1].step) == (version, 10 * version)
        assert_serves(served, version)


@pytest.mark.parametrize("mode", MODES)
def test_a_version_that_no_tier_has_raises_and_changes_nothing(channel, tmp_path, mode):
    Uploader(tmp_path, keep=1).store(1, 2)
    served = blank()
    pinned = channel.receiver(served, follow=False, archive=tmp_path, mode=mode, timeout=SHORT_S)
    assert pinned.swap(version=2) == 2
    with pytest.raises(ws.SyncTimeout, match=r"version 1 did not arrive.*storage: no version 1"):
        pinned.swap(version=1)
    assert pinned.swap() == 2
    assert_serves(served, 2)


def test_a_peer_with_another_runs_version_of_that_number_is_passed_over(channel, tmp_path):
    for seed in 7, 8:
        Uploader(tmp_path / f"run-{seed}").store(seed)
    for seed in 8, 7:
        served = blank()
        pinned = channel.receiver(served, follow=False, archive=tmp_path / f"run-{seed}")
        assert (pinned.swap(version=1), pinned.step) == (1, 10 * seed)
        assert_serves(served, seed)


def test_wait_fetches_a_version_and_only_a_swap_that_asks_for_it_serves_it(channel, tmp_path):
    Uploader(tmp_path).store(1)
    served = blank()
    pinned = channel.receiver(served, follow=False, archive=tmp_path)
    assert (pinned.wait(1), pinned.swap()) == (1, 0)
    assert_blank(served)
    assert pinned.swap(version=1) == 1
    assert_serves(served, 1)


def test_it_lends_what_it_serves_but_draws_no_follower_back(channel):
    source, served = trained(1), blank()
    sender, other, pinned = channel.sender(source), channel.receiver(blank()), channel.receiver(blank(), follow=False)
    deliver(sender, other)
    pinned.swap(version=1)
    train(source, 2)
    deliver(sender, other)
    assert channel.receiver(blank()).swap(1) == 2
    assert channel.receiver(served, follow=False).swap(version=1) == 1
    assert_serves(served, 1)


def test_arguments_that_make_no_sense_are_refused(channel):
    follower, pinned = channel.receiver(blank()), channel.receiver(blank(), follow=False)
    with pytest.raises(ValueError, match="give the constructor follow=False"):
        follower.swap(version=1)
    with pytest.raises(ValueError, match="not both"):
        pinned.swap(1, version=1)
    with pytest.raises(ValueError, match="version"):
        pinned.swap(version=0)
    with pytest.raises(TypeError, match="follow must be True or False"):
        channel.receiver(blank(), follow="no")
    with pytest.raises(TypeError, match="give a URL"):
        channel.receiver(blank(), archive=7)
