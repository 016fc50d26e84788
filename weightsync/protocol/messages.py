"""What the machines say to each other, and its encoding."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from weightsync import errors
from weightsync.engine import MAX_MESSAGE_BYTES, Descriptor

PROTOCOL = 1

# These keep every message within MAX_MESSAGE_BYTES. A grant has a descriptor for each rank, and an outcome may name
# each replica twice.
MAX_REPLICA_RANKS = MAX_MESSAGE_BYTES // 1024
MAX_REPLICAS = MAX_MESSAGE_BYTES // 512
MAX_NAME_BYTES = 64
MAX_TEXT_BYTES = 16 << 10
# This only bounds what a peer can make us expect.
MAX_TRAINER_RANKS = 8192
MAX_ATTEMPT = 2

Peer = Descriptor
"""A rank's mailbox. Its key, which is random, is that rank's identity for one life."""

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Attempt = Annotated[int, Field(ge=0, le=MAX_ATTEMPT)]
Step = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | None
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Kind = Literal["PlanError", "TransportError", "SyncTimeout", "ChannelClosed", "Superseded"]
Tier = Literal["disk", "peers", "storage"]
"""Where a load comes from, fastest first."""
State = Literal["opening", "granted", "whole", "misfit", "dropped"]
"""Of a version that a replica has accepted. A misfit has landed, but its patches did not give the trainers' bytes."""


def immediate(version: int) -> int:
    """What a version's writes carry. It needs no epoch: a region that an older writer could reach is closed.

    The top bit is left to the pieces of streams.
    """
    return version % (1 << 31)


def meets(version: int, wants: int, is_exact: bool) -> bool:
    return version == wants if is_exact else version >= wants


def clip(text: str, nbytes: int = MAX_TEXT_BYTES) -> str:
    """As much of a text as takes `nbytes` in a message, where one character may take six."""
    text, ending = text[: nbytes + 1].encode(errors="replace").decode(), ""
    while text and (taken := len(to_json(text + ending)) - len('""')) > nbytes:
        text, ending = text[: len(text) * nbytes // taken], " [...]"
    return text + ending


@dataclass(frozen=True, slots=True)
class Failure:
    """An error on its way to the rank that will raise it."""

    kind: Kind
    text: str

    def __post_init__(self) -> None:
        # Failures are passed on, with words added, so each one must leave room in any message.
        object.__setattr__(self, "text", clip(self.text))

    @classmethod
    def of(cls, error: BaseException, prefix: str = "") -> Self:
        kind: Kind = "PlanError" if isinstance(error, errors.PlanError) else "TransportError"
        return cls(kind, f"{prefix}{error}")

    def error(self) -> errors.WeightSyncError:
        if self.kind == "PlanError":
            return errors.PlanError(self.text.splitlines())
        error: errors.WeightSyncError = getattr(errors, self.kind)(self.text)
        return error


@dataclass(frozen=True, slots=True)
class Offer:
    """A version, and how many ranks of trainers or peers will write to each rank of one replica."""

    version: Count
    step: Step
    counts: tuple[Annotated[int, Field(ge=0, le=MAX_TRAINER_RANKS)], ...]
    witnesses: Annotated[int, Field(ge=0, le=MAX_TRAINER_RANKS)] = 0
    """How many trainer ranks send digests, which what landed must match. 0 unless the sender verifies."""
    attempt: Attempt = 0
    """A later one for the same version starts it afresh."""
    number: Count = 0
    """A replica's lead counts the offers that it takes. Versions cannot order them, since loads may go back."""
    epoch: Count = 0
    """Of the trainers that made the version. The replica's lead fills it in."""
    tier: Tier | None = None
    """Set for a load (loads.py)."""

    @property
    def is_archived(self) -> bool:
        """Whether each rank fills its spare itself, so that nobody else is told where that is."""
        return self.tier in ("disk", "storage")


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a round ended. `failure` is set if `sync()` must raise."""

    round: Count = 0
    version: Count = 0
    delivered: tuple[tuple[str, int], ...] = ()
    """Each replica's name and identity."""
    failed: tuple[tuple[str, str], ...] = ()
    """Each replica's name and reason."""
    unplannable: tuple[tuple[str, int], ...] = ()
    """The name and identity of each failed replica that can never be planned."""
    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class Progress:
    """A trainer rank to its lead. A round is one call of `sync()`, counted from 1."""

    round: Count = 0
    waiting: bool = False
    step: Step = None
    written: tuple[int, ...] = ()
    """The replicas whose writes have ended well. Here and below, a replica is the key of its lead."""
    unwritable: tuple[tuple[int, Failure], ...] = ()
    failure: Failure | None = None
    """Why this rank can take no part."""
    attempts: tuple[tuple[int, Attempt], ...] = ()
    """For each replica that is past its first: the one that this message speaks of."""
    preparing: tuple[int, ...] = ()
    """The heads of chains to which no byte could go yet."""
    feeding: tuple[int, ...] = ()
    """Those to which bytes have just gone."""
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True, slots=True)
class Round:
    """The trainers' lead to each of its ranks."""

    replicas: tuple[int, ...] = ()
    """Those whose plans are proven. Routes to any other can be dropped."""
    outcome: Outcome = Outcome()
    """Of the last round that ended."""
    silent: tuple[int, ...] = ()
    """Those of `replicas` that do not answer."""
    kind: Literal["round"] = "round"


@dataclass(frozen=True, slots=True)
class Write:
    """The trainers' lead to each of its ranks: one replica's grant."""

    round: Count
    version: Count
    replica: int
    targets: tuple[Descriptor, ...]
    patience_s: Seconds | None = None
    """How long the write may stand still, if not for the rank's whole timeout."""
    attempt: Attempt = 0
    base: Count = 0
    """A version that the replica holds, so that patches to it will do."""
    followers: tuple[int, ...] = ()
    """The rest of the chain that this replica heads. Each has a `Write` of this attempt that `is_relayed`."""
    is_relayed: bool = False
    kind: Literal["write"] = "write"


@dataclass(frozen=True, slots=True)
class Request:
    """The trainers' lead to a replica's lead. Taking the offer back ends the grant."""

    epoch: Count
    reply_to: Peer
    offer: Offer | None = None
    unused: Count = 0
    """A version that was taken back before any rank was told to write it."""
    failure: Failure | None = None
    """Why this group will never feed the replica."""
    missed: Count = 0
    """The newest version that was delivered, if the replica did not get it."""
    kind: Literal["request"] = "request"


@dataclass(frozen=True, slots=True)
class Reply:
    """A replica's lead to the trainers' lead."""

    epoch: Count
    highest: Count
    """The newest epoch and version that it has ever seen. The rest speaks of that epoch only."""
    accepted: Count = 0
    """The last offered version that it took."""
    state: State = "dropped"
    targets: tuple[Descriptor, ...] = ()
    """The grant: where each of its ranks may be written."""
    busy_for: Count = 0
    """An offered version that it cannot take yet: it is written in place, and is not waiting in `swap()`."""
    detail: str = ""
    """The ranks that are still opening, or why a rank refused what landed."""
    failure: Failure | None = None
    attempt: Attempt = 0
    """The one that it accepted."""
    moved: Count = 0
    """Changes while streams arrive."""
    kind: Literal["reply"] = "reply"


@dataclass(frozen=True, slots=True)
class Swap:
    """A decision: every rank starts to serve `version` in its call of `swap()` number `meeting`."""

    version: Count = 0
    step: Step = None
    meeting: Count = 0
    epoch: Count = 0


@dataclass(frozen=True, slots=True)
class Order:
    """A replica's lead to each of its ranks."""

    offer: Offer | None = None
    """What the spare buffers are for."""
    ready: Count = 0
    """The version that a `swap()` would now get."""
    decided: Count = 0
    """Meetings up to this one keep their version, except that of `swap`."""
    swap: Swap = Swap()
    torn: bool = False
    """The weights are written in place, and may hold part of a version."""
    failure: Failure | None = None
    """Why no new version can be expected."""
    coming: Offer | None = None
    """A load that has been found, and has yet to begin."""
    lack: str = ""
    """What each tier lacked when the lead last looked for a load."""
    kind: Literal["order"] = "order"


@dataclass(frozen=True, slots=True)
class Status:
    """A replica's rank to its lead."""

    opened: Count = 0
    """An offer's number."""
    target: Descriptor | None = None
    """Where the opened version may be written."""
    landed_after: Count | None = None
    """How many meetings this rank had left when its count was full."""
    refusal: tuple[Count, str] = (0, "")
    """The number of the last offer that landed wrong, and how."""
    hold_s: Seconds = 0
    """How long to keep the opened version for the next `swap()`, once it is whole."""
    meeting: Count = 0
    """The one whose verdict this rank is waiting for, or 0."""
    wants: Count = 0
    """That meeting's lowest version."""
    is_exact: bool = False
    """Whether it wants just that version."""
    expired: bool = False
    """Whether its time is up."""
    failure: Failure | None = None
    """Why this rank can take no part."""
    is_misfit: bool = False
    moved: Annotated[int, Field(ge=0, lt=1 << 48)] = 0
    awaited: Count = 0
    """If the replica does not follow: the version that a `wait()` is for."""
    prefetched: Count = 0
    """The last coming version that this rank has had its chance to download."""
    kind: Literal["status"] = "status"


Message = Progress | Round | Write | Request | Reply | Order | Status


@dataclass(frozen=True, slots=True)
class Envelope:
    sender: int
    sequence: Count
    timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """The sender's, which tells the addressee how often to be heard."""
    message: Annotated[Message, Field(discriminator="kind")]


_HEADER = b"WS%c" % PROTOCOL
_ENVELOPE = TypeAdapter(Envelope)


def encode(envelope: Envelope) -> bytes:
    return _HEADER + _ENVELOPE.dump_json(envelope)


def decode(data: bytes) -> Envelope:
    """The inverse of `encode`, for bytes from a peer: anything else raises `WeightSyncError`."""
    if len(data) > MAX_MESSAGE_BYTES or not data.startswith(_HEADER):
        raise errors.WeightSyncError(
            f"a message of {len(data)} bytes is not in protocol {PROTOCOL}; run one release of weightsync on all ranks"
        )
    try:
        return _ENVELOPE.validate_json(data[len(_HEADER) :])
    except ValidationError as error:
        raise errors.WeightSyncError(f"a message is malformed: {error.errors()[0]['msg']}") from None
