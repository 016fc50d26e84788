import itertools
import queue

import numpy as np
import pytest

from weightsync import TransportError
from weightsync.engine import Progress, Watcher


def test_changes_form_an_unbroken_chain_that_ends_at_the_last_value():
    word, changes = np.array([5], np.int64), []
    with Watcher(word, lambda *change: changes.append(change)):
        for value in range(6, 100_000):
            word[0] = value
    assert changes[0][0] == 5 and changes[-1][1] == 99_999
    assert all(before[1] == after[0] < after[1] for before, after in itertools.pairwise(changes))


def test_an_expectation_is_met_by_a_value_that_was_skipped():
    word = np.zeros(1, np.int64)
    with Watcher(word) as watcher:
        near, far = watcher.expect(2), watcher.expect(9)
        word[0] = 3
        assert near.result(30) == watcher.expect(1).result(0) == 3
        assert not far.done()
    for late in (far, watcher.expect(4)):
        with pytest.raises(TransportError, match="closed at 3"):
            late.result(0)


def test_a_callback_that_raises_does_not_stop_the_watcher():
    word, seen = np.zeros(1, np.int64), queue.Queue()
    with Watcher(word, lambda old, new: seen.put(new) or 1 / 0):
        for value in (1, 2):
            word[0] = value
            assert seen.get(timeout=30) == value


@pytest.mark.parametrize("word", [np.zeros(1, np.int32), np.zeros(16, np.uint8)[1:9]])
def test_only_one_aligned_word_can_be_watched(word):
    with pytest.raises(ValueError, match="one aligned 64-bit integer"):
        Watcher(word)


def test_waking_reports_only_changes_and_loses_none():
    progress, seen = Progress(), queue.Queue()
    with Watcher(progress.word, lambda old, new: seen.put(new)) as watcher:
        for value in range(1, 200):
            watcher.wake()
            progress.advance(value)
            watcher.wake()
            assert seen.get(timeout=30) == value
    watcher.wake()
    assert seen.empty()
    with pytest.raises(ValueError, match="cannot advance to 199"):
        progress.advance(199)
