"""Settings of the `data` section."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tune_sr.spec.base import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Proper,
    Section,
    as_list,
    fault,
    is_code,
)
from tune_sr.spec.document import Key

Names = Annotated[
    list[str], Field(min_length=1), BeforeValidator(as_list, json_schema_input_type=str | list[str])
]
Shape = Annotated[list[Count], Field(min_length=1)]


class Bins(Section):
    """Equal bins."""

    low: Number
    high: Number
    bins: Annotated[Count, Field(le=1_000_000)]


def edges_of(axis: list[float] | Bins) -> np.ndarray:
    return np.linspace(axis.low, axis.high, axis.bins + 1) if isinstance(axis, Bins) else np.array(axis)


class HitSettings(Section):
    """An image stored as a list of hits in each event."""

    value: str
    """The branch with each hit's energy."""
    indices: Names | None = None
    """One branch of cell indices for each axis of `shape`, or one branch of flat indices."""
    coordinates: Names | None = None
    """One branch of positions for each axis of `edges`."""
    edges: list[list[Number] | Bins] | None = None
    position: Names | None = None
    """The branches x, y and z, or NAME for NAME.x and so on. Then eta, phi and r can be coordinates."""
    centre: Names | None = None
    """The coordinates whose edges count from the centre of each event's energy."""
    whole_cells: bool = True
    """For super-resolution: move the window by whole coarse cells. Otherwise it gives the answer away."""
    outside: Literal["refuse", "drop"] = "refuse"
    """What to do about a hit outside the image."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.indices is None) == (self.coordinates is None):
            raise ValueError("give either 'indices', or 'coordinates' with 'edges'")
        if len(self.coordinates or []) != len(self.edges or []):
            raise fault("edges", "give one set of edges for each of the 'coordinates'")
        for axis in self.edges or []:
            edges = [axis.low, axis.high] if isinstance(axis, Bins) else axis
            if len(edges) < 2 or any(a >= b for a, b in pairwise(edges)):
                raise fault("edges", "each axis needs two or more edges, rising")
        if self.position and (len(self.position) not in (1, 3) or self.indices):
            raise fault("position", "name the three branches x, y and z, and use 'coordinates'")
        if not set(self.centre or []) <= set(self.coordinates or []):
            raise fault("centre", "name some of the 'coordinates'")
        return self

    @property
    def xyz(self) -> list[str]:
        position = self.position or []
        return [f"{position[0]}.{axis}" for axis in "xyz"] if len(position) == 1 else position

    @property
    def branches(self) -> list[str]:
        """The names of all branches that are read, the energies first."""
        stored = [name for name in self.indices or self.coordinates or [] if not self.is_computed(name)]
        return [self.value, *stored, *self.xyz]

    def edges_along(self, coordinate: str) -> np.ndarray:
        assert self.coordinates and self.edges
        return edges_of(self.edges[self.coordinates.index(coordinate)])

    def is_computed(self, coordinate: str) -> bool:
        return bool(self.position) and coordinate in ("x", "y", "z", "r", "eta", "phi")


class Source(Section):
    """Where one side of the data, the inputs or the targets, comes from."""

    files: Names | None = None
    """A path, a glob or a list of them, relative to the space file."""
    tree: str | None = None
    branch: Names | None = None
    """A branch or a list of them, with * as a wildcard; or NAME for the layers NAME_L1, NAME_L2 and so on."""
    exclude: Names | None = None
    """Branches that a wildcard is not to take."""
    length: Count | dict[str, Count] | None = None
    """Lists of varying length are padded or cut to this: one length, or one for each name or pattern."""
    fill: Number = 0.0
    """The value that short lists are padded with."""
    shape: Shape | list[Shape] | None = None
    """The shape of one event; with several branches, one shape for all or one for each.

    For one flat branch of fine images, a list of [rows, columns] gives its layers, which may differ.
    """
    hits: HitSettings | Annotated[list[HitSettings], Field(min_length=1)] | None = None
    """Build the image from a list of hits, or from several collections whose layers follow each other."""
    coarsen: Shape | list[Shape] | None = None
    """Make the inputs by summing blocks of the targets: one block, or [rows, columns] for each layer."""
    noise: NonNegative | Annotated[list[NonNegative], Field(min_length=1)] | None = None
    """Beside `coarsen`: the width of Gaussian noise on each coarse cell, for all layers or for each."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.coarsen is not None and (self.files or self.tree or self.branch or self.shape or self.hits):
            raise fault(
                "coarsen", "stands alone: the inputs are made from the targets. Remove the other keys"
            )
        if self.noise is not None and self.coarsen is None:
            raise fault("noise", "is added to the inputs that 'coarsen' makes. Add 'coarsen', or remove it")
        if self.hits and self.branch:
            raise fault("branch", "'hits' names the branches. Remove 'branch'")
        collections = self.collections
        if any(one.indices for one in collections) and not self.shape:
            raise fault("shape", "hit indices need the image's shape, such as shape: [6, 64, 64]")
        if len({one.value for one in collections}) < len(collections):
            raise fault("hits", "each collection needs a 'value' branch of its own")
        if len({(frozenset(one.centre or []), one.whole_cells) for one in collections}) > 1:
            raise fault("hits", "the collections share one window, so give them all the same 'centre'")
        return self

    @property
    def collections(self) -> list[HitSettings]:
        return self.hits if isinstance(self.hits, list) else [self.hits] if self.hits else []

    @property
    def hit_branches(self) -> list[str]:
        """The names of all branches that the collections of hits are read from."""
        return [branch for one in self.collections for branch in one.branches]


class UserDataset(Section):
    """A callable that returns a torch Dataset. The other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    name: str

    @field_validator("name")
    @classmethod
    def _code(cls, name: str) -> str:
        if not is_code(name):
            raise ValueError(f"write file.py:callable or package.module:callable, not {name!r}")
        return name


def _files_shorthand(value: Any) -> Any:
    return {"files": value} if isinstance(value, str | list) else value


def name_shorthand(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


_Source = Annotated[
    Source, BeforeValidator(_files_shorthand, json_schema_input_type=Source | str | list[str])
]
_Dataset = Annotated[UserDataset, BeforeValidator(name_shorthand, json_schema_input_type=UserDataset | str)]


class ClassSample(Section):
    """The events of one class: a tree, or a set of files."""

    files: Names
    """A path, a glob or a list of them, relative to the space file."""
    tree: str | None = None
    weight: str | Literal[False] | Number | None = None
    """Each event's weight, in place of `data.weight`: a number, a branch or an expression. false for none."""
    cut: str | None = None
    """Only the events for which this expression holds, and `data.cut` too, are used."""


_ClassSample = Annotated[
    ClassSample, BeforeValidator(_files_shorthand, json_schema_input_type=ClassSample | str | list[str])
]


class Sample(Section):
    """A set of events: files of inputs and targets, files for each class, or a user's Dataset."""

    inputs: _Source | None = None
    targets: _Source | None = None
    samples: dict[str, _ClassSample] | None = None
    """One class for each name, in place of `targets` and of the files of `inputs`."""
    dataset: _Dataset | None = None
    weight: str | Literal[False] | Source | None = None
    """Each event's weight: a branch, an expression of branches, or a Dataset's key. false for none."""

    @field_validator("samples", mode="before")
    @classmethod
    def _names_as_texts(cls, samples: Any) -> Any:
        return {str(name): one for name, one in samples.items()} if isinstance(samples, dict) else samples

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.dataset and (self.inputs or self.targets or self.samples):
            raise fault("dataset", "give either 'dataset' or the keys that name files, not both")
        if self.samples is not None:
            return self._complete_with_samples()
        for side in ("inputs", "targets"):
            if not self.dataset and getattr(self, side) is None:
                raise fault(side, f"this key is required. Add {side}: {{files: FILE}}")
        for side in ("inputs", "targets", "weight"):
            source = getattr(self, side)
            if isinstance(source, Source) and not (source.files or source.coarsen):
                raise fault(f"{side}.files", "this key is required. Name the data files")
        if self.targets and self.targets.coarsen:
            raise fault("targets", "'coarsen' belongs under 'inputs'")
        return self

    def _complete_with_samples(self) -> Self:
        if len(self.samples or {}) < 2 or not all(name.strip() for name in self.samples or {}):
            raise fault("samples", "name two or more, such as {signal: s.root, background: b.root}")
        if self.targets:
            raise fault("targets", "the names of the 'samples' are the classes. Remove 'targets'")
        if self.inputs and (self.inputs.files or self.inputs.coarsen):
            raise fault("inputs", "the 'samples' name the files. Write only inputs: {branch: ...}")
        if isinstance(self.weight, Source):
            raise fault("weight", "with 'samples', write a branch or an expression of their own trees")
        return self


class SplitFractions(Section):
    """The fractions of the events that are held out, unless separate files are named."""

    validation: Proper = 0.15
    test: Fraction = 0.15


class Data(Sample):
    split: SplitFractions = SplitFractions()
    validation: Sample | None = None
    test: Sample | None = None
    cut: str | None = None
    """Only the events for which this expression of branches holds are used."""
    group: str | Literal[False] | None = None
    """Entries with one value of this branch or expression lie in one split. By default the event number."""
    conditions: Names | None = None
    """Branches that a super-resolution model sees beside the coarse image, such as the incident energy."""
    extras: Names | None = None
    """Branches, expressions or a Dataset's keys that your step or metric sees, and the model does not."""
    input_key: str | Annotated[list[str], Field(min_length=1)] = "img"
    """The key of the inputs, or their keys, where a Dataset's items are dicts."""
    target_key: str = "target"
    periodic: list[Literal["rows", "columns"]] = Field(default_factory=list)
    """The axes of a layer that wrap around, such as an angle."""
    cylinder: list[NonNegative] | Bins | list[list[NonNegative] | Bins] | None = None
    """For a grid whose rows are angles: the radii of the fine columns' edges, for all layers or for each."""
    target_scaling: Literal["auto", "standard", "log", "none"] = "auto"
    """For regression: what the network's outputs stand for."""
    parts: Count | None = None
    """The number of target images that are parts of each cell's energy; 1 if they are layers."""
    check_alignment: bool = True
    """Refuse files whose inputs and targets have uncorrelated totals."""
    unit: str | None = None
    """The unit of the values, for labels. An image's is MeV by default, and GeV for EDM4hep's hits."""
    threshold: Positive | None = None
    """A cell counts as occupied from this energy on. Default: the smallest in the training targets."""

    @model_validator(mode="after")
    def _leaves_training_events(self) -> Self:
        held_out = (0 if self.validation else self.split.validation) + (0 if self.test else self.split.test)
        if held_out >= 1:
            raise fault("split", "validation and test leave nothing to train on. Lower them")
        if self.cut and any(sample.dataset for sample in self.by_split().values()):
            raise fault("cut", "applies to files only. Leave the events out of the Dataset itself")
        if self.conditions and any(sample.dataset for sample in self.by_split().values()):
            raise fault("conditions", "names branches, so it applies to files only")
        for key, names in (("conditions", self.conditions or []), ("extras", self.extras or [])):
            if len(set(names)) < len(names):
                raise fault(key, "name each branch once")
        if both := set(self.conditions or []) & set(self.extras or []):
            raise fault("extras", f"{min(both)} is a condition, which the model sees. Take it out of one")
        return self

    def weight_of(self, sample: Sample) -> str | Literal[False] | Source | None:
        """Return a sample's `weight` setting, which defaults to that of the training events."""
        return self.weight if sample.weight is None else sample.weight

    def radii(self, layers: int) -> tuple[tuple[float, ...], ...]:
        """Return the edges of each layer's rings, or nothing without a `cylinder`."""
        if not self.cylinder:
            return ()
        given: Any = self.cylinder
        by_layer = (
            given if isinstance(given, list) and isinstance(given[0], list | Bins) else [given] * layers
        )
        return tuple(tuple(map(float, edges_of(axis))) for axis in by_layer)

    @property
    def cell_unit(self) -> str:
        """The unit of an image's cells: the stated one, GeV for EDM4hep's hits, and MeV otherwise."""
        hits = [one for source in (self.inputs, self.targets) if source for one in source.collections]
        is_edm4hep = any(one.value.endswith(".energy") and ".position" in "".join(one.xyz) for one in hits)
        return self.unit or ("GeV" if is_edm4hep else "MeV")

    def file_lists(self) -> Iterator[tuple[Key, list[str]]]:
        """Yield every list of data files, with the key at which it stands in the space."""
        for name, sample in self.by_split().items():
            for side in ("inputs", "targets", "weight"):
                if files := getattr(getattr(sample, side), "files", None):
                    yield (*sample_key(name), side, "files"), files
            for title, own in (sample.samples or {}).items():
                yield (*sample_key(name), "samples", title, "files"), own.files

    def by_split(self) -> dict[str, Sample]:
        """Return the events of `data` itself as "main", and those of `validation` and `test` if given."""
        named = {"main": self, "validation": self.validation, "test": self.test}
        return {name: sample for name, sample in named.items() if sample is not None}


def sample_key(name: str) -> Key:
    """Return the key in the space of a sample that `Data.by_split` names."""
    return ("data",) if name == "main" else ("data", name)
