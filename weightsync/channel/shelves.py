"""Shelves: where the store keeps the manifests of each layout, once, for as long as some group has it."""

from pydantic import BaseModel, ConfigDict


class Shelf(BaseModel):
    model_config = ConfigDict(frozen=True)

    home: int
    """In the keys of its manifests. No later shelf has it, so deleting those cannot harm a group that is joining."""
    users: frozenset[int]
    """The keys of the groups' leads."""


class Shelves(BaseModel):
    """Every change makes a copy, applied by compare-and-set."""

    model_config = ConfigDict(frozen=True)

    by_layout: dict[str, Shelf] = {}

    def using(self, layout: str, lead: int, home: int) -> "Shelves":
        """With one more user. `home` counts only if it is the first."""
        shelf = self.by_layout.get(layout) or Shelf(home=home, users=frozenset())
        return Shelves(by_layout=self.by_layout | {layout: Shelf(home=shelf.home, users=shelf.users | {lead})})

    def without(self, lead: int) -> "Shelves":
        shelves = {key: Shelf(home=each.home, users=each.users - {lead}) for key, each in self.by_layout.items()}
        return Shelves(by_layout={key: shelf for key, shelf in shelves.items() if shelf.users})
