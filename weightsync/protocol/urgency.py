"""Which news can wait. A third of a sync's messages hold nobody up, and the next one often outdates them.

Any message may be late without harm to what is served, so a mistake here only costs time.
"""

from weightsync.protocol.messages import Message, Progress, Reply, Request, Status

MAX_WAIT_S = 0.05
"""Such news goes with the first step after this."""


def can_wait(said: Message, news: Message) -> bool:
    match said, news:
        case Progress(), Progress():  # The rank has written, or has left the round.
            is_same = (said.round, said.failure, said.attempts) == (news.round, news.failure, news.attempts)
            return is_same and not news.unwritable and said.preparing == news.preparing
        case Request(), Request():  # The offer has ended.
            return not news.offer and (said.unused, said.failure) == (news.unused, news.failure)
        case Reply(), Reply():  # The ranks are opening the next version.
            return (said.state, news.state) == ("whole", "opening") and not said.busy_for and said.epoch == news.epoch
        case Status(), Status():  # The rank has left a meeting, and has nothing open.
            is_idle = bool(said.meeting) and not (news.meeting or news.opened)
            return is_idle and (said.failure, said.refusal) == (news.failure, news.refusal)
    return False
