"""Where the store keeps the manifests of each layout: once, and for as long as some group has that layout."""

from pydantic import BaseModel, ConfigDict


class StoredLayout(BaseModel):
    model_config = ConfigDict(frozen=True)

    folder: int
    """In the keys of its manifests. It is never used again, so deleting those cannot harm a group that is joining."""
    users: frozenset[int]
    """The keys of the groups' leads."""


class StoredLayouts(BaseModel):
    """Every change makes a copy, applied by compare-and-set."""

    model_config = ConfigDict(frozen=True)

    by_layout: dict[str, StoredLayout] = {}

    def using(self, layout: str, lead: int, folder: int) -> "StoredLayouts":
        """With one more user. `folder` counts only if it is the first."""
        stored = self.by_layout.get(layout) or StoredLayout(folder=folder, users=frozenset())
        stored = StoredLayout(folder=stored.folder, users=stored.users | {lead})
        return StoredLayouts(by_layout=self.by_layout | {layout: stored})

    def without(self, lead: int) -> "StoredLayouts":
        left = {
            key: StoredLayout(folder=each.folder, users=each.users - {lead}) for key, each in self.by_layout.items()
        }
        return StoredLayouts(by_layout={key: each for key, each in left.items() if each.users})
