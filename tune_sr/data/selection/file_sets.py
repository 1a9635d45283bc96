"""A set of files that is read with one tree, one cut and one weight."""

from dataclasses import dataclass

from tune_sr.data.selection.branches import Request
from tune_sr.data.selection.cuts import Branches
from tune_sr.data.storage.cache import Cached
from tune_sr.spec.data import Source


@dataclass(frozen=True)
class FileSet:
    """Each of `data.samples` is one. Without them, all the files are one."""

    key: str  # where it stands in the space
    inputs: Request
    targets: Request | None
    branches: Branches
    kept: Cached | None  # a flag for each entry, if there is a cut
    # The rest is for one of `data.samples`.
    name: str | None = None
    tree: str = ""
    cut: str | None = None
    weight: str | float | None = None
    entries: int = 0  # before the cuts

    @property
    def events(self) -> int:
        return self.entries if self.kept is None else int(self.kept.column.sum())


def reserved_branches(branches: Branches, weight: object, group: object, key: str) -> tuple[str, ...]:
    """Return the branches that make up the weight and the group, which no wildcard is to take as inputs."""
    names = (weight.branch or []) if isinstance(weight, Source) else []
    for text, place in ((weight, f"{key}.weight"), (group, "data.group")):
        names = [*names, *branches.names_in(text, place)] if isinstance(text, str) else names
    return tuple(names)
