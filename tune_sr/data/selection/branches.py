"""Find the tree, the branches and the shapes that a source means. Where the file is ambiguous, ask."""

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from operator import mul
from typing import Any, Literal

from tune_sr.data.layout import Layout, Shape
from tune_sr.data.readers import reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.selection.identifiers import EVENT_NUMBER, NUMBERING, WEIGHT
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.data import Bins, Source
from tune_sr.spec.paths import natural

MAX_CELLS = 2**24

# How a source is read. "coarse" and "fine" are images of the same events on two grids, "features" are
# numbers of any shape, "numbers" are a few to be predicted, and "labels" are one class for each event.
# A "column" is one exact value for each event, as a cut needs it.
Role = Literal["coarse", "fine", "features", "numbers", "labels", "column"]

_LAYER = re.compile(r"(.+)_L(\d+)")
LABEL = re.compile(r"labels?|class(es)?|targets?|y|pdg_?(id)?|pid", re.IGNORECASE)
_METADATA = re.compile(
    r".*meta_?(data|info)?.*|runs?|luminosityblocks|parametersets|parentage|config.*|sumweights|cutflow",
    re.IGNORECASE,
)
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
    texts: tuple[str, ...] = ()  # all that a branch of texts holds, in the order of their codes
    lenient: bool = False  # whether NaN and unclear labels are passed on
    reserved: tuple[str, ...] = ()  # branches that no wildcard takes, such as those of the weight
    centre_steps: tuple[tuple[str, float], ...] = ()  # the coarse cell's width along centred coordinates
    files_key: str | None = None  # where the files and the tree stand in the space, if not under `key`

    @property
    def place(self) -> str:
        return self.files_key or self.key


@dataclass(frozen=True)
class Selection:
    tree: str
    layout: Layout
    event_branch: str | None = None  # the first of `event_branches` that is a plain number
    event_branches: tuple[str, ...] = ()  # that are named like an event number
    branches: tuple[str, ...] = ()  # that are read
    passed_over: tuple[str, ...] = ()  # by a wildcard that matches them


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
    scalars = [name for name, column in tree.columns.items() if column.is_scalar]
    scalars = [name for name in scalars if not EVENT_NUMBER.fullmatch(name)]
    named = [name for name in scalars if LABEL.fullmatch(name)]
    named = named or [name for name, column in tree.columns.items() if LABEL.fullmatch(name)]  # one-hot rows
    return named or [name for name in scalars if tree.columns[name].kind != "text"] or scalars


def select(trees: dict[str, Tree], request: Request, path: str) -> Selection:
    _refuse_unreadable(trees, request, path)
    name = _choose_tree(trees, request, path)
    tree, hits = trees[name], request.source.hits
    branches = _choose_branches(tree, request, path)
    if len({tree.entries(branch) for branch in branches}) > 1:
        counts = listing(f"{branch} has {tree.entries(branch)}" for branch in branches)
        raise InputError(f"{path}: the branches differ in their numbers of events: {counts}.")
    if hits:
        layout = Layout((hits.value,), (_hit_shape(tree, branches, request, path),))
    elif request.role in ("labels", "column"):
        layout = _one_value(tree, branches, request, path)
    else:
        declared = _declared_shapes(request, len(branches))
        shapes = (_shape(tree, *pair, request, path) for pair in zip(branches, declared, strict=True))
        kinds = tuple(tree.columns[branch].kind for branch in branches)
        layout = Layout(tuple(branches), tuple(shapes), kinds)
    if layout.size > MAX_CELLS:
        raise InputError(
            f"{path}: {layout} has {layout.size:,} cells in an event, over the limit of {MAX_CELLS:,}. "
            f"Check {request.key}.shape."
        )
    numbers = [
        branch
        for branch, column in tree.columns.items()
        if EVENT_NUMBER.fullmatch(branch)
        and (column.is_scalar or column.shape == (None,))
        and tree.entries(branch) == tree.entries(branches[0])
    ]
    passed_over = [
        branch
        for branch in tree.columns
        if _is_reserved(tree, branch, request)
        and branch not in branches
        and any(fnmatchcase(branch, pattern) for pattern in request.source.branch or [])
    ]
    plain = (one for one in numbers if not tree.columns[one].shape and tree.columns[one].kind != "text")
    return Selection(name, layout, next(plain, None), tuple(numbers), tuple(branches), tuple(passed_over))


def _is_reserved(tree: Tree, branch: str, request: Request) -> bool:
    """Return whether a branch numbers or weights the events. Such an input could give the class away."""
    if request.role != "features":
        return False
    is_named = (EVENT_NUMBER.fullmatch(branch) and tree.columns[branch].shape == (None,)) or (
        tree.columns[branch].is_scalar and (NUMBERING.fullmatch(branch) or WEIGHT.fullmatch(branch))
    )
    return bool(is_named) or any(tree.named(name) == branch for name in request.reserved)


def _refuse_unreadable(trees: dict[str, Tree], request: Request, path: str) -> None:
    """Refuse a branch that cannot be read as numbers, where a pattern or a guess would pass it over."""
    source = request.source
    patterns = source.branch or (source.hits.branches if source.hits else ["*"])
    for tree_name, tree in trees.items():
        wanted = (source.tree or tree_name).strip("/")
        for name, reason in tree.unreadable.items():
            if name in tree.columns and (request.role in ("labels", "column") or not source.branch):
                continue  # it can be read as texts
            is_excluded = any(fnmatchcase(name, own) for own in source.exclude or [])
            is_meant = name in patterns or (
                not is_excluded and any(fnmatchcase(name, own) for own in patterns)
            )
            holds_the_tree = f"{wanted}/".startswith(f"{tree_name}/{name}/".lstrip("/"))
            if (is_meant and wanted == tree_name) or holds_the_tree:
                raise InputError(f"{path}: branch {name} {reason}")


def is_metadata(tree: str) -> bool:
    """Whether its entries are files or runs, going by the names that frameworks give such trees."""
    return _METADATA.fullmatch(tree.rpartition("/")[2]) is not None


def _choose_tree(trees: dict[str, Tree], request: Request, path: str) -> str:
    wanted = request.source.tree
    if not any(tree.columns for tree in trees.values()):
        raise InputError(f"{path}: holds no numbers that can be read as events. Check {request.place}.files.")
    if wanted is not None:
        name = wanted.strip("/")
        if name not in trees:
            advice = suggest(name, trees) if any(trees) else "This file has no trees: remove that key."
            raise InputError(f"{path}: has no tree '{wanted}' ({request.place}.tree). {advice}")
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
    fitting = [name for name in fitting if not is_metadata(name)] or fitting
    if len(fitting) != 1:
        present = "; ".join(f"'{name}' ({listing(tree.columns, 12)})" for name, tree in trees.items())
        raise InputError(
            f"{path}: cannot tell which tree to read. Set {request.place}.tree to one of: {present}."
        )
    return fitting[0]


def _choose_branches(tree: Tree, request: Request, path: str) -> list[str]:
    source, groups = request.source, image_groups(tree)
    wanted = source.branch
    if source.hits:
        return [_named(tree, name, f"{request.key}.hits", path) for name in source.hits.branches]
    if wanted:
        return _listed(tree, request, path)
    if request.role == "numbers":
        candidates = label_branches(tree)
        if len(candidates) == 1:
            return candidates
        raise InputError(
            f"{path}: cannot tell which branches are to be predicted. Set {request.key}.branch. "
            f"The branches are: {listing(tree.columns)}."
        )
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


def _named(tree: Tree, name: str, key: str, path: str) -> str:
    found = tree.named(name)
    if found is None:
        raise InputError(f"{path}: has no numeric branch '{name}' ({key}). {suggest(name, tree.columns)}")
    return found


def _listed(tree: Tree, request: Request, path: str) -> list[str]:
    """A pattern's branches come in natural order, so that files which order them otherwise give the same."""
    source, key = request.source, f"{request.key}.branch"
    numeric = sorted((name for name, column in tree.columns.items() if column.kind != "text"), key=natural)
    free = [
        name for name in numeric if not any(fnmatchcase(name, pattern) for pattern in source.exclude or [])
    ]
    branches: list[str] = []
    groups = image_groups(tree)
    for name in source.branch or []:
        if not tree.named(name) and name in groups:
            branches += _without_gaps(groups[name][0], request, path)
            continue
        if tree.named(name) or not set(name) & set("*?["):
            branches.append(_named(tree, name, key, path))
            continue
        matched = [own for own in free if fnmatchcase(own, name)]
        if not matched:
            raise InputError(f"{path}: no numeric branch matches '{name}' ({key}). {suggest(name, numeric)}")
        matched = [own for own in matched if not _is_reserved(tree, own, request)]
        if not matched:
            raise InputError(
                f"{path}: '{name}' ({key}) matches only event numbers, indices and weights, which a wildcard "
                "never takes. To use such a branch as an input, write its whole name."
            )
        taken = {*branches, *(source.branch or [])}
        branches += [own for own in matched if own not in taken]
    return branches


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


def _one_value(tree: Tree, branches: list[str], request: Request, path: str) -> Layout:
    """A label may also be a flag for each class: in branches of their own, or in one row."""
    columns = [tree.columns[branch] for branch in branches]
    is_row = request.role == "labels" and len(columns) == 1 and len(columns[0].shape) == 1
    for branch, column in zip(branches, columns, strict=True):
        if not (column.is_scalar or is_row or column.shape == (None,)) or (
            column.kind == "text" and len(columns) > 1
        ):
            what = "label" if request.role == "labels" else "value"
            raise InputError(
                f"{path}: branch {branch} is not one {what} for each event. Check {request.key}."
            )
    if len(branches) > 1:
        return Layout(("label",), ((),), texts=tuple(branches))
    return Layout(tuple(branches), ((),), texts=request.texts)


def padded_length(source: Source, branch: str) -> int | None:
    if not isinstance(source.length, dict):
        return source.length
    fitting = (length for pattern, length in source.length.items() if fnmatchcase(branch, pattern))
    return source.length.get(branch) or next(fitting, None)


def _first_inner_shape(tree: Tree, branch: str, where: str) -> Shape:
    """Of the items of a list, such as each track's features."""
    with reading(where):
        first = tree.read(branch, 0, min(1000, tree.entries(branch)))
    assert isinstance(first, Ragged)
    if not len(first.values):
        raise InputError(f"{where} is empty in its first entries, so the shape of its items is not known.")
    return tuple(int(lengths[0]) for lengths in first.lengths[1:])


def regroups(stored: Shape, declared: Shape) -> bool:
    """Whether `declared` only splits the axes of `stored`. Any other reshaping would scramble the image."""
    same_size = math.prod(stored) == math.prod(declared)
    return same_size and set(accumulate(stored, mul)) <= {1, *accumulate(declared, mul)}


def _shape(tree: Tree, branch: str, declared: Shape | None, request: Request, path: str) -> Shape:
    stored: Any = tree.columns[branch].shape
    where = f"{path}: branch {branch}"
    if tree.columns[branch].kind == "text":
        raise InputError(f"{where} holds texts, not numbers. Check {request.key}.branch.")
    length = padded_length(request.source, branch) if stored[:1] == (None,) else None
    if length:
        if None in stored[1:]:
            stored = (None, *_first_inner_shape(tree, branch, where))
        return (length, *stored[1:])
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
    if not math.prod(stored) or (len(stored) < 2 and request.role in ("coarse", "fine")):
        if request.role == "features":
            raise InputError(f"{where} has lists of varying length. Set {request.key}.length.")
        raise InputError(
            f"{where} is a flat list of {math.prod(stored)} values, and the file does not say "
            "what image they "
            f"make. Set {request.key}.shape to [layers, rows, columns]."
        )
    return stored or (1,)
