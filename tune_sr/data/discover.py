"""Find the inputs and the targets in files for which there is no space yet."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tune_sr.data import barrel
from tune_sr.data.cache import cached, cached_with_texts
from tune_sr.data.decode import decode, is_empty
from tune_sr.data.inference.discovery import CALO_CHALLENGE, Discovery, ImageSet, Target
from tune_sr.data.layout import Layout
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.select import Request, Role, image_groups, is_metadata, label_branches
from tune_sr.data.table_roles import TableRoles, first_values, table_roles, varies
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Source
from tune_sr.support.json_values import Json

Say = Callable[[str], None]


_MOST_CLASSES = 100
_FEW_ENTRIES = 10


@dataclass
class _Table:
    """The trees of one name and form in all files."""

    name: str
    roles: TableRoles
    columns: list[str]
    scalars: list[str]  # that could be labels, for want of a better name
    paths: list[str] = field(default_factory=list)
    hits: Json | None = None


def discover(files: list[str], say: Say, targets: Sequence[str] = ()) -> Discovery:
    """`targets` are the branches that the user wants predicted."""
    found = Discovery()
    images: dict[tuple[str, tuple[str, ...], object], list[str]] = defaultdict(list)
    tables: dict[tuple[str, frozenset[object]], _Table] = {}
    for path in files:
        with open_file(path) as trees:
            say(relative(path))
            if not is_empty(trees):
                found.files.append(path)
            for name, tree in trees.items():
                _describe(name, tree, say)
            for name, tree in _with_events(trees, found).items():
                key = (name, frozenset((branch, column.shape) for branch, column in tree.columns.items()))
                tables[key] = tables.get(key) or _table(name, tree, path, targets, found)
                tables[key].paths.append(path)
                for branches in _image_candidates(tree, [*targets, *_one_hot_labels(tree, tables[key])]):
                    shapes = tuple(tree.columns[branch].shape for branch in branches)
                    images[name, tuple(branches), shapes].append(path)
    for (name, names, _), paths in images.items():
        found.images += _image_sets(paths, name, list(names), say)
    found.images.sort(key=_fineness)
    if tables and len(found.images) < 2:
        _inputs_and_target(list(tables.values()), targets, found, say)
    return found


def _with_events(trees: dict[str, Tree], found: Discovery) -> dict[str, Tree]:
    """A tree that is named as metadata, or that has very few entries beside another, holds none."""
    sizes = {name: max(map(tree.entries, tree.columns), default=0) for name, tree in trees.items()}
    most = max((size for name, size in sizes.items() if not is_metadata(name)), default=0)
    chosen = {}
    for name, size in sizes.items():
        if size and not (most and is_metadata(name)) and (size > _FEW_ENTRIES or 10 * size > most):
            chosen[name] = trees[name]
        elif size and f"The tree {name} is taken for metadata." not in found.remarks:
            found.remarks.append(f"The tree {name} is taken for metadata.")
    return chosen


def _table(name: str, tree: Tree, path: str, targets: Sequence[str], found: Discovery) -> _Table:
    stated = [tree.named(target) or target for target in targets]
    table = _Table(name, table_roles(tree, stated), list(tree.columns), label_branches(tree))
    table.columns += [target for target in targets if tree.named(target)]
    if collections := barrel.collections(tree):
        table.hits = barrel.window(tree, collections[0], path)
        found.remarks.append(
            f"The hits of {collections[0]} are binned in r, and in eta and phi around each event's centre. "
            "Set the edges to those of your cells."
        )
        if collections[1:]:
            found.remarks.append(f"Other collections of hits: {listing(collections[1:], 10)}.")
    return table


def _one_hot_labels(tree: Tree, table: _Table) -> list[str]:
    """An image may be named `target` or `y` too."""
    rows = {name: first_values(tree, name) for name in table.roles.labels if tree.columns[name].shape}
    flat = {name: own.values if isinstance(own, Ragged) else own for name, own in rows.items()}
    return [name for name, values in flat.items() if np.isin(values, (0, 1)).all()]


def _inputs_and_target(tables: list[_Table], targets: Sequence[str], found: Discovery, say: Say) -> None:
    main = max(tables, key=lambda table: (table.hits is not None, len(table.roles.features)))
    if not found.images and main.hits:
        source = _source(main.paths, main.name) | {"hits": main.hits}
        chunk = next(decode(_request(source, "features")))
        found.images.append(ImageSet(source, chunk.selection.layout, 0.0))
    if found.images:
        found.inputs = found.images[0].source
        found.target = _target(tables, targets, say, ask=False)
    elif any(name not in main.roles.lengths for name in main.roles.features) or main.roles.labels or targets:
        _refuse_rival_trees(main, tables)
        found.target = _target(tables, targets, say, ask=True)
        found.inputs = _features(main, found)
    if found.target is None:
        return
    found.weight = main.roles.weight
    used = [*found.target.source["branch"], found.weight]
    left_out = main.roles.left_out | ({"other branches": main.roles.features} if found.images else {})
    for reason, names in left_out.items():
        unused = [name for name in names if name not in used and not _is_image(name, found)]
        if unused:
            found.remarks.append(f"Left out of the inputs, as {reason}: {listing(unused, 20)}.")
    kind = "classes" if found.target.has_classes else "numbers"
    found.remarks.append(
        f"The target is {listing(used[:-1])}, as {kind}. `init --target BRANCH` chooses another."
    )
    if found.weight:
        found.remarks.append(f"Each event counts by its {found.weight}. Remove `weight` to count all alike.")


def _is_image(branch: str, found: Discovery) -> bool:
    return any(branch in images.layout.names for images in found.images)


def _refuse_rival_trees(main: _Table, tables: list[_Table]) -> None:
    """Such as one tree of signal and one of background."""
    rivals = [
        table
        for table in tables
        if table is not main and set(table.roles.features) & set(main.roles.features)
    ]
    if rivals:
        raise InputError(
            "cannot tell which events to use: "
            f"{listing(table.name or table.paths[0] for table in [main, *rivals])} "
            "hold the same kind of branches. Name files of one form, or write the space by hand with `tree`."
        )


def _features(table: _Table, found: Discovery) -> Json:
    roles = table.roles
    if not roles.features:
        raise InputError(
            f"no branch is left as an input among {listing(table.columns)}. Write the space by hand."
        )
    source = _source(table.paths, table.name) | {"branch": roles.features}
    if roles.lengths:
        source["length"] = roles.lengths
        found.remarks.append("Lists of varying length are padded or cut to a length that holds 99% of them.")
    return source


def _target(tables: list[_Table], targets: Sequence[str], say: Say, *, ask: bool) -> Target | None:
    """Beside an image, any lone branch of a few whole numbers is a label.

    A table's must be named like one.
    """
    every_branch = list(dict.fromkeys(name for table in tables for name in table.columns))
    if targets:
        table = next((table for table in tables if set(targets) <= set(table.columns)), None)
        if table is None:
            missing = next((name for name in targets if name not in every_branch), targets[0])
            raise InputError(f"--target: there is no branch '{missing}'. {suggest(missing, every_branch)}")
        return _examined(table, list(targets), say, is_stated=True)
    named = [(table, [label]) for table in tables for label in table.roles.labels]
    named = named or [(table, table.roles.flags) for table in tables if table.roles.flags]
    if ask and len(named) != 1:
        choices = [branches[0] for _, branches in named] or every_branch
        raise InputError(
            f"cannot tell what is to be predicted. Add --target BRANCH, with one of: {listing(choices)}."
        )
    if ask:
        return _examined(*named[0], say, is_stated=False)
    lone = [(table, [name]) for table in tables for name in table.scalars if "energ" not in name.lower()]
    for table, branches in named or lone:
        if branches[0] not in table.roles.left_out.get("event numbers", []) + table.roles.left_out.get(
            "weights", []
        ):
            target = _examined(table, branches, say, is_stated=False)
            if target.has_classes or named:
                return target
    return None


def _examined(table: _Table, branches: list[str], say: Say, *, is_stated: bool) -> Target:
    source = _source(table.paths, table.name) | {"branch": branches}
    request = _request(source, "labels")
    try:
        labels = cached_with_texts(request)
    except InputError:  # neither whole numbers, nor flags, nor texts
        return Target(source, has_classes=False, is_stated=is_stated)
    codes, texts = np.unique(labels.totals).astype(int), labels.layout.texts
    has_classes = bool(texts) or 2 <= len(codes) <= min(_MOST_CLASSES, len(labels) / 2)
    if has_classes:
        say(f"Labels {listing(branches)}: {listing(texts or codes, 12)}")
    return Target(source, has_classes, is_stated)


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


def _image_candidates(tree: Tree, not_images: list[str]) -> list[list[str]]:
    groups = image_groups(tree)
    shapes = {name: tree.columns[found[0][0]].shape for name, found in groups.items()}
    names = [name for name in groups if shapes[name] != (1,) and name not in not_images]
    usual: list[str] = [name for name in ("cell_Energy", "showers") if name in names]
    grids = [name for name in names if len(shapes[name]) > 1]
    only = names if len(names) == 1 else []
    chosen = usual or [name for name in grids or only if not varies(tree, groups[name][0][0])]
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
