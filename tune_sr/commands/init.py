"""`init`: look at data files, and write a space for them."""

import json
import math
import os
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.data.cache import cached
from tune_sr.data.decode import decode, is_empty
from tune_sr.data.layout import Layout, blocks
from tune_sr.data.pairs import open_pairs
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Tree
from tune_sr.data.select import Request, Role, image_groups, label_branches
from tune_sr.errors import InputError, listing, printable
from tune_sr.spec.data import Source
from tune_sr.spec.paths import expand, natural
from tune_sr.spec.space import load_space

SAMPLE = Path(__file__).parent.parent / "sample"
_TARGET = Path("space.yaml")
_CALO_CHALLENGE = {6480: ([45, 16, 9], [5, 2, 1]), 40500: ([45, 50, 18], [5, 2, 2])}  # data sets 2 and 3
_MOST_CLASSES = 100

_TEMPLATE = """\
# Run this with: python -m tune_sr search space.yaml
task: {task}
data:                                 # paths are relative to this file
  inputs: {inputs}
  targets: {targets}
{extra}  split: {{validation: 0.15, test: 0.15}}
# model: {{name: my_model.py:MyNet}}    # your own; left out, a built-in one is chosen for the data
training:
  epochs: 10
  lr: {{loguniform: [1e-3, 3e-2]}}      # any value under model and training may be a distribution
search:
  trials: 6                           # for the dense network
pruning:
  sparsity: [0.5, 0.75, 0.875]        # cumulative, one round each
  trials: 2                           # in each round
  training: {{epochs: 5}}
"""


@dataclass(frozen=True)
class _Side:
    """One reading of some files."""

    source: dict[str, Any]
    layout: Layout
    lit: float  # cells in an event


def main(arguments: Namespace) -> None:
    if os.path.lexists(_TARGET):
        raise InputError(
            f"{_TARGET} exists already, and is left as it is. Move it, or run init in another folder."
        )
    if arguments.files:
        files = sorted(expand(arguments.files, Path.cwd()), key=natural)
        text = _space_for(files)
    else:
        text = (SAMPLE / "quickstart.yaml").read_text(encoding="utf-8")
        text = re.sub(
            r"sample_\w+\.root", lambda match: json.dumps(str(SAMPLE / match[0]), ensure_ascii=False), text
        )
    with _TARGET.open("x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {_TARGET}. Next: python -m tune_sr search {_TARGET}")


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _space_for(files: list[str]) -> str:
    images: dict[Any, list[str]] = {}
    labels: dict[Any, list[str]] = {}
    unused = []
    for path in files:
        with open_file(path) as trees:
            _say(_relative(path))
            unused += [] if is_empty(trees) else [path]
            for name, tree in trees.items():
                _describe(name, tree)
                for branches in _image_candidates(tree):
                    images.setdefault(
                        (name, tuple(branches), tuple(tree.columns[b].shape for b in branches)), []
                    ).append(path)
                for branch in label_branches(tree):
                    labels.setdefault((name, branch), []).append(path)
    if not images:
        raise InputError(
            "found no images in these files. Write the space by hand; "
            "docs/data.md has the forms, hit lists too."
        )
    sides = [
        side
        for (tree, branches, _), paths in images.items()
        for side in _readings(paths, tree, list(branches))
    ]
    sides.sort(
        key=lambda side: (
            side.layout.size,
            "lr" not in re.split(r"[\W_]", Path(side.source["files"][0]).stem),
            side.lit,
        )
    )
    task, extra = "super_resolution", ""
    if len(sides) == 2:
        inputs, targets = (side.source for side in sides)
        if blocks(sides[0].layout, sides[1].layout) is None:
            raise InputError(
                f"{sides[0].layout} and {sides[1].layout} do not nest. Write the space by hand: "
                "a flat list needs its `shape`, and grids without a whole ratio need your own model."
            )
    elif len(sides) > 2:
        raise InputError(
            f"found {len(sides)} kinds of images: {listing(side.layout for side in sides)}. "
            "Name just the files of one task."
        )
    elif label := _label(labels):
        task, inputs, targets = "classification", sides[0].source, label
    else:
        layers, known = sides[0].layout.layers, _CALO_CHALLENGE.get(sides[0].layout.size)
        common = (math.gcd(*axis) for axis in zip(*layers, strict=True))
        block = [next((n for n in range(2, cells + 1) if cells % n == 0), 1) for cells in common]
        if known and "shape" in sides[0].source:
            block, extra = known[1], "  periodic: [rows]                    # the angle\n"
        inputs, targets = {"coarsen": block}, sides[0].source
        _say(
            "There is one kind of image and no label, so the inputs will be sums of "
            f"{'×'.join(map(str, block))} cells."
        )
    if unused := [path for path in unused if path not in (*inputs.get("files", []), *targets["files"])]:
        raise InputError(
            f"cannot tell what {listing(unused, 3)} is for. Leave it out, or write the space by hand; "
            "docs/data.md has the forms, hit lists too."
        )
    pair = open_pairs(load_space({"task": task, "data": {"inputs": inputs, "targets": targets}}).settings)[
        "main"
    ]
    _say(f"Task: {task}, from {pair.inputs.layout} to {pair.targets.layout}, on {len(pair.inputs):,} events.")
    return _TEMPLATE.format(task=task, inputs=_flow(inputs), targets=_flow(targets), extra=extra)


def _describe(name: str, tree: Tree) -> None:
    events = max((tree.entries(column) for column in tree.columns), default=0)
    _say(f"  {f'tree {name}: ' if name else ''}{events:,} events")
    shapes = ("".join(f"[{axis or ''}]" for axis in column.shape) for column in tree.columns.values())
    _say(f"    branches: {listing(map(str.__add__, tree.columns, shapes))}")


def _image_candidates(tree: Tree) -> list[list[str]]:
    groups = {
        name: found for name, found in image_groups(tree).items() if tree.columns[found[0][0]].shape != (1,)
    }
    usual = [name for name in ("cell_Energy", "showers") if name in groups]
    grids = [name for name, found in groups.items() if len(tree.columns[found[0][0]].shape) > 1]
    chosen = usual or grids or (list(groups) if len(groups) == 1 else [])
    return [branches for name in chosen for branches in groups[name] if tree.entries(branches[0])]


def _readings(paths: list[str], tree: str, branches: list[str]) -> list[_Side]:
    """Files of one form are parts of one side, if their names differ only in their numbers."""
    families: dict[str, list[str]] = {}
    for path in paths:
        families.setdefault(re.sub(r"\d+", "", path), []).append(path)
    groups = list(families.values())
    sides = [_side(group, tree, branches) for group in groups]
    if len(sides) == 2 and _are_the_same_events(sides):  # already upsampled inputs beside their targets
        return sides
    return sides if len(sides) == 1 else [_side(paths, tree, branches)]


def _request(source: dict[str, Any], role: Role) -> Request:
    return Request(Source(**source), role, "data.inputs")


def _are_the_same_events(sides: list[_Side]) -> bool:
    first, second = (cached(_request(side.source, "features")).totals for side in sides)
    return len(first) == len(second) > 2 and bool(np.corrcoef(first, second)[0, 1] > 0.9)


def _side(paths: list[str], tree: str, branches: list[str]) -> _Side:
    numbered = re.fullmatch(r"(.+)_L\d+", branches[0])
    source: dict[str, Any] = {"files": paths} | ({"tree": tree} if tree else {})
    chunk = next(decode(_request(source | {"branch": branches}, "features")))
    with open_file(paths[0]) as trees:
        by_prefix = numbered and numbered[1] not in trees[tree].columns
    source["branch"] = (
        numbered[1] if numbered and by_prefix else branches[0] if len(branches) == 1 else branches
    )
    layout, lit = chunk.selection.layout, np.count_nonzero(chunk.values) / len(chunk.values)
    if branches == ["showers"] and len(layout.shapes[0]) == 1 and layout.size in _CALO_CHALLENGE:
        source["shape"] = _CALO_CHALLENGE[layout.size][0]
        layout = Layout(layout.names, (tuple(source["shape"]),))
    _say(f"Images {layout} in {listing(map(_relative, paths), 3)}: occupancy {lit / layout.size:.1%}")
    return _Side(source, layout, lit)


def _label(candidates: dict[Any, list[str]]) -> dict[str, Any] | None:
    for (tree, branch), paths in candidates.items():
        source = {"files": paths} | ({"tree": tree} if tree else {}) | {"branch": branch}
        try:
            values = cached(_request(source, "labels")).totals
        except InputError:  # not whole numbers
            continue
        if (
            2 <= len(codes := np.unique(values)) <= min(_MOST_CLASSES, len(values) / 2)
            and "energ" not in branch.lower()
        ):
            _say(f"Labels {branch}: {listing((int(code) for code in codes), 12)}")
            return source
    return None


def _relative(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd().resolve()) else path


def _flow(source: dict[str, Any]) -> str:
    """YAML in flow style. JSON's quoting keeps any name a plain string."""
    files = [_relative(path) for path in source.get("files", [])]
    values = source | ({"files": files[0] if len(files) == 1 else files} if files else {})
    return (
        "{"
        + ", ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
        + "}"
    )
