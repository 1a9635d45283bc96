"""A request to read one source of events, and the selection of branches that answers it."""

from dataclasses import dataclass
from typing import Literal

from tune_sr.data.layout import Layout
from tune_sr.spec.data import Source, sample_key
from tune_sr.spec.document import dotted

# How a source is read. "coarse" and "fine" are images of the same events on two grids, "features" are
# numbers of any shape, "numbers" are a few to be predicted, and "labels" are one class for each event.
# A "column" is one exact value for each event, as a cut needs it. "conditions" accompany a coarse image.
Role = Literal["coarse", "fine", "features", "numbers", "labels", "column", "conditions"]
Steps = tuple[tuple[str, float], ...]  # the width of a coarse cell along each centred coordinate


@dataclass(frozen=True)
class Roles:
    inputs: Role
    targets: Role

    @property
    def two_grids(self) -> bool:
        return (self.inputs, self.targets) == ("coarse", "fine")


@dataclass(frozen=True)
class Request:
    source: Source
    role: Role
    key: str  # where the source stands in the space, for messages
    texts: tuple[str, ...] = ()  # the distinct values of a text branch, in the order of their codes
    lenient: bool = False  # whether NaN and unclear labels are let through, rather than refused
    reserved: tuple[str, ...] = ()  # branches that no wildcard takes, such as those of the weight
    centre_steps: Steps = ()
    files_key: str | None = None  # where the files and the tree stand in the space, if not under `key`

    @property
    def place(self) -> str:
        return self.files_key or self.key


@dataclass(frozen=True)
class Selection:
    tree: str
    layout: Layout
    event_branch: str | None = None  # the first of `event_branches` that is a plain number
    event_branches: tuple[str, ...] = ()  # the branches that are named like an event number
    branches: tuple[str, ...] = ()  # the branches to read
    passed_over: tuple[str, ...] = ()  # reserved branches that a wildcard matched but did not take


def key_of_set(name: str) -> str:
    """Return the space's key for the set of events "main", "validation" or "test", such as "data.test"."""
    return dotted(sample_key(name))
