"""Descriptors: what travels from a region's owner to its writers."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from weightsync._native.engine import MAX_ADDRESS_BYTES

MAX_DESCRIPTOR_BYTES = 1000
"""As JSON. One message then holds a descriptor for each rank of the largest replica."""

_Word = Annotated[str, Field(max_length=255)]
_Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$", max_length=2 * MAX_ADDRESS_BYTES)]


class Door(NamedTuple):
    """Where a region listens on one NIC."""

    transport: _Word
    network: _Word
    """The NIC's IP address, if it has one."""
    address: _Hex
    direct: bool
    """Whether this NIC can write the region without its owner's help."""


@dataclass(frozen=True, slots=True)
class Descriptor:
    """All that a peer needs to reach a region. It travels as JSON, alone or as a field of a pydantic model.

    Made by `Engine.register`, as its region's `descriptor`.
    """

    host: _Word
    """The address on which the region's engine listens."""
    scope: _Word
    """Equal for regions whose processes can share memory."""
    key: Annotated[int, Field(ge=0, lt=1 << 64)]
    """Unguessable, and never used for another region."""
    nbytes: Annotated[int, Field(ge=0, lt=1 << 62)]
    """The region's length."""
    _doors: Annotated[tuple[Door, ...], Field(max_length=16)]

    def to_json(self) -> str:
        """At most 1,000 bytes."""
        return _JSON.dump_json(self).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Descriptor":
        """Reads what `to_json` wrote. Anything else raises `ValueError`."""
        return _JSON.validate_json(text)


_JSON = TypeAdapter(Descriptor)


def doors_of(descriptor: Descriptor, transport: str) -> list[Door]:
    return [door for door in descriptor._doors if door.transport == transport]
