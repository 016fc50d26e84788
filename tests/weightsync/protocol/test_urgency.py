import pytest

from tests.weightsync.protocol.bench import Bench, peer
from weightsync.protocol.messages import Failure, Offer, Progress, Reply, Request, Status
from weightsync.protocol.urgency import MAX_WAIT_S

FAILURE = Failure("TransportError", "no")
ENTERED, OFFERED = Progress(1, waiting=True), Request(1, peer(1), Offer(1, None, (1,)))


class Speaker:
    def advance(self):
        return [(peer(2), self.message)]


def said_at_once_and_soon(first, second):
    bench = Bench(1)
    speaker = bench.add(Speaker())
    for speaker.message in first, second:
        bench.node.step()
    at_once = bench.sent[-1][1].message
    bench.wait(MAX_WAIT_S)
    return at_once, bench.sent[-1][1].message


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ENTERED, Progress(1, waiting=True, written=(7,))),
        (OFFERED, Request(1, peer(1))),
        (Reply(1, 1, 1, "whole"), Reply(1, 2, 2, "opening")),
        (Status(opened=1, meeting=3), Status()),
    ],
)
def test_news_that_holds_nobody_up_is_sent_a_little_later(first, second):
    assert said_at_once_and_soon(first, second) == (first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ENTERED, Progress(2, waiting=True)),
        (ENTERED, Progress(1, waiting=True, unwritable=((7, FAILURE),))),
        (ENTERED, Progress(1, failure=FAILURE)),
        (OFFERED, Request(1, peer(1), unused=1)),
        (OFFERED, Request(1, peer(1), failure=FAILURE)),
        (Reply(1, 1, 1, "whole", busy_for=2), Reply(1, 2, 2, "opening")),
        (Reply(1, 1, 1, "whole"), Reply(1, 2, 2, "granted")),
        (Status(opened=1, meeting=3), Status(meeting=4)),
        (Status(opened=1, meeting=3), Status(failure=FAILURE)),
    ],
)
def test_other_news_is_sent_at_once(first, second):
    assert said_at_once_and_soon(first, second) == (second, second)
