"""What every benchmark gives: its figures, for people and for programs, and the targets that they are held against."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Relation = Literal["at most", "at least"]
Table = list[list[str]]
"""The first row is the header."""
Ratio = tuple[str, str, str, Relation, float]
"""A target's name, the methods whose times are its numerator and its denominator, and its bound."""


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    measured: float
    relation: Relation
    bound: float

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.relation == "at most" else self.measured >= self.bound


@dataclass(frozen=True, slots=True)
class Report:
    title: str
    tables: list[Table]
    figures: dict[str, Any]
    """As JSON holds them."""
    targets: Sequence[Target]
    skipped: dict[str, str] = field(default_factory=dict)
    """A reason for each method that cannot run here."""

    def as_json(self) -> dict[str, Any]:
        targets = [asdict(target) | {"met": target.met} for target in self.targets]
        return self.figures | {"targets": targets, "skipped": self.skipped}


def judge(ratios: Iterable[Ratio], seconds: Mapping[str, float]) -> list[Target]:
    """Every target whose two times were measured."""
    return [
        Target(name, seconds[numerator] / seconds[denominator], relation, bound)
        for name, numerator, denominator, relation, bound in ratios
        if numerator in seconds and denominator in seconds
    ]


def milliseconds(*seconds: float) -> list[str]:
    return [f"{1e3 * each:,.2f}" for each in seconds]


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
