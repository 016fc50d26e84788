"""Part of the trainers' lead: it starts the writes to replicas that have granted, and watches the chains among them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from weightsync.protocol.delivery import Delivery
from weightsync.protocol.messages import Progress, State, Write
from weightsync.protocol.relays import chains

# How long after the last grant a chain waits for more replicas. Those that come later form their own.
GATHER_S = 0.5
# A chain that stands still for this long, or for a quarter of the timeout, is given up from there on.
STALL_S = 2.0


def start_writes(deliveries: Sequence[Delivery], number: int, now: float) -> None:
    """`deliveries` are the open ones of round `number`."""
    unwritten = [each for each in deliveries if not each.write]
    is_proving = any(each.replica.plan is None for each in unwritten)
    kinds = defaultdict(list)
    for delivery in unwritten:
        if delivery.site:  # Notes are passed on unchanged, and name their base and their attempt.
            kinds[delivery.site.layout, delivery.base, delivery.attempt].append(delivery)
        elif delivery.granted_at is not None:
            _start([delivery], number)
    for alike in kinds.values():
        granted = {each: each.site for each in alike if each.granted_at is not None and each.site}
        last_at = max((each.granted_at or 0 for each in granted), default=now)
        if (len(granted) == len(alike) and not is_proving) or now - last_at >= GATHER_S:
            for chain in chains(granted):
                _start(chain, number)


def follow_chain(
    delivery: Delivery, state: State | None, ranks: Collection[Progress], now: float, timeout_s: float
) -> bool:
    """Whether a replica that is behind others in a chain can still expect the version from them."""
    replica, head, relay = delivery.replica, delivery.upstream[0][0], delivery.upstream[-1][0]
    moved = replica.reply.moved
    lags = relay.delivered or relay.is_misfit or relay.replica.reply.moved > moved
    # One that has all that its relay has waits on that relay's clock, so a stall is found at the hop where it is.
    # Where many routes share a slow link, the trainers' bytes move for long before any piece is whole.
    is_waiting = not lags and (relay is not head or any(head.replica.key in each.feeding for each in ranks))
    is_excused = is_waiting or any(head.replica.key in each.preparing for each in ranks)
    if moved != delivery.moved or is_excused:
        delivery.moved, delivery.since = moved, now
    if delivery.is_cut_off or state != "granted":
        return False
    if now - delivery.since < min(STALL_S, timeout_s / 4):
        return True
    if lags:  # Either end may be at fault, and this one must not head the next attempt of those behind it.
        relay.replica.forwarding.fail()
        replica.following.fail()
        delivery.may_chain = False
    return False


def retry_misfits(deliveries: Sequence[Delivery], now: float) -> None:
    """A new grant stops a relay, so it waits for those that it still feeds."""
    feeding = {relay for each in deliveries if not each.is_misfit for relay, _ in each.upstream}
    for delivery in deliveries:
        if delivery.is_misfit and delivery not in feeding:
            if delivery.base:
                delivery.replica.patching.fail()
            elif delivery.upstream and (relay := delivery.upstream[-1][0]).delivered:  # It got the pieces right.
                relay.replica.forwarding.fail()
            delivery.retry(now)


def _start(chain: Sequence[Delivery], number: int) -> None:
    writes = []
    for place, delivery in enumerate(chain):
        replica, offer = delivery.replica, delivery.offer
        assert offer
        replica.holds = 0
        delivery.upstream = [(each, each.attempt) for each in chain[:place]]
        delivery.write = Write(
            number,
            offer.version,
            replica.key,
            replica.reply.targets,
            delivery.patience_s,
            delivery.attempt,
            delivery.base,
            is_relayed=place > 0,
        )
        writes.append(delivery.write)
    chain[0].write = replace(writes[0], followers=tuple(each.replica for each in writes[1:]))
    chain[0].onward = tuple(writes[1:])
