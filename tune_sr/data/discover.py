"""Find the images and the labels in files for which there is no space yet."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tune_sr.data.cache import cached
from tune_sr.data.decode import decode, is_empty
from tune_sr.data.layout import Layout
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Tree
from tune_sr.data.select import Request, Role, image_groups, label_branches
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Source
from tune_sr.support.json_values import Json

Say = Callable[[str], None]


class Geometry(NamedTuple):
    shape: list[int]
    coarsen: list[int]


# CaloChallenge's data sets 2 and 3, by their number of cells. They store flat lists.
CALO_CHALLENGE = {6480: Geometry([45, 16, 9], [5, 2, 1]), 40500: Geometry([45, 50, 18], [5, 2, 2])}
_MOST_CLASSES = 100


@dataclass(frozen=True)
class ImageSet:
    """One kind of image, and how to read it."""

    source: Json
    layout: Layout
    lit: float  # cells in an event


@dataclass(frozen=True)
class Discovery:
    images: list[ImageSet]  # the coarsest first
    labels: Json | None  # a source; looked for only beside one kind of image
    files: list[str]  # those that hold events


def discover(files: list[str], say: Say) -> Discovery:
    images: dict[tuple[str, tuple[str, ...], object], list[str]] = defaultdict(list)
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    with_events = []
    for path in files:
        with open_file(path) as trees:
            say(relative(path))
            if not is_empty(trees):
                with_events.append(path)
            for name, tree in trees.items():
                _describe(name, tree, say)
                for branches in _image_candidates(tree):
                    shapes = tuple(tree.columns[branch].shape for branch in branches)
                    images[name, tuple(branches), shapes].append(path)
                for branch in label_branches(tree):
                    labels[name, branch].append(path)
    found = []
    for (name, names, _), paths in images.items():
        found += _image_sets(paths, name, list(names), say)
    found.sort(key=_fineness)
    return Discovery(found, _labels(labels, say) if len(found) == 1 else None, with_events)


def relative(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd().resolve()) else path


def _fineness(images: ImageSet) -> tuple[int, bool, float]:
    words = re.split(r"[\W_]", Path(images.source["files"][0]).stem)
    return images.layout.size, "lr" not in words, images.lit


def _describe(name: str, tree: Tree, say: Say) -> None:
    events = max((tree.entries(column) for column in tree.columns), default=0)
    title = f"tree {name}: " if name else ""
    say(f"  {title}{events:,} events")
    shapes = ("".join(f"[{axis or ''}]" for axis in column.shape) for column in tree.columns.values())
    say(f"    branches: {listing(map(str.__add__, tree.columns, shapes))}")


def _image_candidates(tree: Tree) -> list[list[str]]:
    groups = image_groups(tree)
    shapes = {name: tree.columns[found[0][0]].shape for name, found in groups.items()}
    names = [name for name in groups if shapes[name] != (1,)]
    usual = [name for name in ("cell_Energy", "showers") if name in names]
    grids = [name for name in names if len(shapes[name]) > 1]
    only = names if len(names) == 1 else []
    chosen = usual or grids or only
    return [branches for name in chosen for branches in groups[name] if tree.entries(branches[0])]


def _image_sets(paths: list[str], tree: str, branches: list[str], say: Say) -> list[ImageSet]:
    """Files of one form are parts of one set, if their names differ only in their numbers."""
    families: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        families[re.sub(r"\d+", "", path)].append(path)
    sets = [_image_set(family, tree, branches, say) for family in families.values()]
    if len(sets) == 2 and _are_the_same_events(sets):  # already upsampled inputs beside their targets
        return sets
    return sets if len(sets) == 1 else [_image_set(paths, tree, branches, say)]


def _source(paths: list[str], tree: str) -> Json:
    return {"files": paths, "tree": tree} if tree else {"files": paths}


def _request(source: Json, role: Role) -> Request:
    return Request(Source(**source), role, "data.inputs")


def _are_the_same_events(sets: list[ImageSet]) -> bool:
    first, second = (cached(_request(images.source, "features")).totals for images in sets)
    return len(first) == len(second) > 2 and bool(np.corrcoef(first, second)[0, 1] > 0.9)


def _shortest_name(path: str, tree: str, branches: list[str]) -> str | list[str]:
    """NAME stands for the layers NAME_L1, NAME_L2 and so on, unless it is a branch itself."""
    if numbered := re.fullmatch(r"(.+)_L\d+", branches[0]):
        with open_file(path) as trees:
            if numbered[1] not in trees[tree].columns:
                return numbered[1]
    return branches[0] if len(branches) == 1 else branches


def _image_set(paths: list[str], tree: str, branches: list[str], say: Say) -> ImageSet:
    source = _source(paths, tree)
    chunk = next(decode(_request(source | {"branch": branches}, "features")))
    source["branch"] = _shortest_name(paths[0], tree, branches)
    layout, lit = chunk.selection.layout, np.count_nonzero(chunk.values) / len(chunk.values)
    if branches == ["showers"] and len(layout.shapes[0]) == 1 and layout.size in CALO_CHALLENGE:
        source["shape"] = CALO_CHALLENGE[layout.size].shape
        layout = Layout(layout.names, (tuple(source["shape"]),))
    say(f"Images {layout} in {listing(map(relative, paths), 3)}: occupancy {lit / layout.size:.1%}")
    return ImageSet(source, layout, lit)


def _labels(candidates: dict[tuple[str, str], list[str]], say: Say) -> Json | None:
    for (tree, branch), paths in candidates.items():
        source = _source(paths, tree) | {"branch": branch}
        try:
            values = cached(_request(source, "labels")).totals
        except InputError:  # not whole numbers
            continue
        codes = np.unique(values)
        if 2 <= len(codes) <= min(_MOST_CLASSES, len(values) / 2) and "energ" not in branch.lower():
            say(f"Labels {branch}: {listing((int(code) for code in codes), 12)}")
            return source
    return None
