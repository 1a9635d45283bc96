"""Find the tree, the branches and the shapes that a source means. Where the file is ambiguous, ask."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any, Literal

from tune_sr.data.layout import Layout, Shape
from tune_sr.data.readers import reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Bins, Source

MAX_CELLS = 2**24

# How a source is read. "coarse" and "fine" are images of the same events on two grids, "features" are
# numbers of any shape, and "labels" are one whole number for each event.
Role = Literal["coarse", "fine", "features", "labels"]

_LAYER = re.compile(r"(.+)_L(\d+)")
_EVENT_NUMBER = re.compile(r"(event|evt)_?(number|num|no|id)?", re.IGNORECASE)
_LABEL = re.compile(r"labels?|class(es)?|targets?|y|pdg_?(id)?|pid", re.IGNORECASE)
_USUAL = {
    "coarse": ("cell_Energy", "inputs", "coarse"),
    "fine": ("cell_Energy", "showers", "targets", "fine"),
    "features": ("cell_Energy", "showers", "inputs", "images"),
}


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


@dataclass(frozen=True)
class Selection:
    tree: str
    layout: Layout
    event_branch: str | None


def image_groups(tree: Tree) -> dict[str, list[list[str]]]:
    """The candidates for an image, by name: the layers NAME_L1 … in the order of their numbers, then NAME."""
    groups: dict[str, list[list[str]]] = {}
    images = [name for name, column in tree.columns.items() if column.shape]
    layers = [match for name in images if (match := _LAYER.fullmatch(name))]
    for match in sorted(layers, key=lambda match: int(match[2])):
        groups.setdefault(match[1], [[]])[0].append(match[0])
    for name in images:
        if not _LAYER.fullmatch(name):
            groups.setdefault(name, []).append([name])
    return groups


def label_branches(tree: Tree) -> list[str]:
    scalars = [name for name, column in tree.columns.items() if column.shape in ((), (1,))]
    scalars = [name for name in scalars if not _EVENT_NUMBER.fullmatch(name)]
    return [name for name in scalars if _LABEL.fullmatch(name)] or scalars


def select(trees: dict[str, Tree], request: Request, path: str) -> Selection:
    name = _choose_tree(trees, request, path)
    tree, hits = trees[name], request.source.hits
    branches = _choose_branches(tree, request, path)
    if len({tree.entries(branch) for branch in branches}) > 1:
        counts = listing(f"{branch} has {tree.entries(branch)}" for branch in branches)
        raise InputError(f"{path}: the branches differ in their numbers of events: {counts}.")
    if hits:
        layout = Layout((hits.value,), (_hit_shape(tree, branches, request, path),))
    else:
        declared = _declared_shapes(request, len(branches))
        shapes = (_shape(tree, *pair, request, path) for pair in zip(branches, declared, strict=True))
        layout = Layout(tuple(branches), tuple(shapes))
    if layout.size > MAX_CELLS:
        raise InputError(
            f"{path}: {layout} has {layout.size:,} cells in an event, over the limit of {MAX_CELLS:,}. "
            f"Check {request.key}.shape."
        )
    numbers = [
        branch
        for branch, column in tree.columns.items()
        if _EVENT_NUMBER.fullmatch(branch)
        and not column.shape
        and tree.entries(branch) == tree.entries(branches[0])
    ]
    return Selection(name, layout, numbers[0] if numbers else None)


def _choose_tree(trees: dict[str, Tree], request: Request, path: str) -> str:
    wanted = request.source.tree
    if not any(tree.columns for tree in trees.values()):
        raise InputError(f"{path}: holds no numbers that can be read as events. Check {request.key}.files.")
    if wanted is not None:
        name = wanted.strip("/")
        if name not in trees:
            advice = suggest(name, trees) if any(trees) else "This file has no trees: remove that key."
            raise InputError(f"{path}: has no tree '{wanted}' ({request.key}.tree). {advice}")
        return name
    fitting = []
    for name, tree in trees.items():
        try:
            _choose_branches(tree, request, path)
        except InputError:
            if len(trees) == 1:
                raise
        else:
            fitting.append(name)
    if len(fitting) != 1:
        present = "; ".join(f"'{name}' ({listing(tree.columns, 12)})" for name, tree in trees.items())
        raise InputError(
            f"{path}: cannot tell which tree to read. Set {request.key}.tree to one of: {present}."
        )
    return fitting[0]


def _choose_branches(tree: Tree, request: Request, path: str) -> list[str]:
    source, groups = request.source, image_groups(tree)
    wanted = source.branch
    if hits := source.hits:
        wanted = [hits.value, *(hits.indices or hits.coordinates or [])]
    if wanted and len(wanted) == 1 and wanted[0] not in tree.columns and wanted[0] in groups:
        return _without_gaps(groups[wanted[0]][0], request, path)
    if wanted:
        for name in wanted:
            if name not in tree.columns:
                key = f"{request.key}.{'hits' if hits else 'branch'}"
                raise InputError(
                    f"{path}: has no numeric branch '{name}' ({key}). {suggest(name, tree.columns)}"
                )
        return wanted
    if request.role == "labels":
        candidates = label_branches(tree)
        if len(candidates) == 1:
            return candidates
    else:
        grids = [name for name, found in groups.items() if len(tree.columns[found[0][0]].shape) > 1]
        usual = [name for name in _USUAL[request.role] if name in groups]
        candidates = usual[:1] or grids or list(groups)
        if len(candidates) == 1:
            return _without_gaps(groups[candidates[0]][-1 if request.role == "fine" else 0], request, path)
    lists = sum(column.shape == (None,) for column in tree.columns.values())
    advice = f" (or {request.key}.hits, for a list of hits)" if lists > 1 and request.role != "labels" else ""
    raise InputError(
        f"{path}: cannot tell which branch holds the {'labels' if request.role == 'labels' else 'images'}. "
        f"Set {request.key}.branch{advice}. The branches are: {listing(tree.columns)}."
    )


def _without_gaps(branches: list[str], request: Request, path: str) -> list[str]:
    numbers = [int(match[2]) for name in branches if (match := _LAYER.fullmatch(name))]
    if numbers and numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        raise InputError(
            f"{path}: a layer is missing among {listing(branches)}. "
            f"If that is meant, list the layers in {request.key}.branch."
        )
    return branches


def _declared_shapes(request: Request, branches: int) -> list[Shape | None]:
    shape: Any = request.source.shape
    if not shape or isinstance(shape[0], int):
        return [tuple(shape) if shape else None] * branches
    if len(shape) != branches:
        raise InputError(f"{request.key}.shape: gives {len(shape)} shapes for {branches} branches.")
    return [tuple(one) for one in shape]


def _hit_shape(tree: Tree, branches: list[str], request: Request, path: str) -> Shape:
    hits, declared = request.source.hits, _declared_shapes(request, 1)[0]
    assert hits is not None
    for branch in branches:
        if len(tree.columns[branch].shape) != 1:
            raise InputError(f"{path}: branch {branch} is not a flat list of hits. Check {request.key}.hits.")
    if hits.edges:
        shape = tuple(axis.bins if isinstance(axis, Bins) else len(axis) - 1 for axis in hits.edges)
        if declared not in (None, shape):
            raise InputError(f"{request.key}.shape: the edges make {list(shape)}. Remove 'shape'.")
        return shape
    assert declared is not None
    if len(branches) - 1 not in (1, len(declared)):
        raise InputError(f"{request.key}.hits.indices: name one branch for each axis of {list(declared)}.")
    return declared


def regroups(stored: Shape, declared: Shape) -> bool:
    """Whether `declared` only splits the axes of `stored`. Any other reshaping would scramble the image."""
    same_size = math.prod(stored) == math.prod(declared)
    return same_size and set(accumulate(stored, mul)) <= {1, *accumulate(declared, mul)}


def _shape(tree: Tree, branch: str, declared: Shape | None, request: Request, path: str) -> Shape:
    stored: Any = tree.columns[branch].shape
    where = f"{path}: branch {branch}"
    if request.role == "labels":
        if stored not in ((), (1,)):
            raise InputError(f"{where} is not one label for each event. Check {request.key}.branch.")
        return ()
    if declared:
        if None not in stored and not regroups(stored, declared):
            raise InputError(
                f"{where} has the shape {list(stored)}, but {request.key}.shape says {list(declared)}."
            )
        return declared
    if None in stored:
        with reading(f"{where}, entry 0"):
            first = tree.read(branch, 0, 1)
        assert isinstance(first, Ragged)
        stored = tuple(int(lengths[0]) if len(lengths) else 0 for lengths in first.lengths)
    if not math.prod(stored) or (len(stored) < 2 and request.role != "features"):
        raise InputError(
            f"{where} is a flat list of {math.prod(stored)} values, and the file does not say "
            "what image they "
            f"make. Set {request.key}.shape to [layers, rows, columns]."
        )
    return stored or (1,)
