"""Work out the shapes of the chosen branches, from the file and from what the space declares."""

import math
from fnmatch import fnmatchcase
from itertools import accumulate
from operator import mul
from typing import Any

from tune_sr.data.layout import Layout, Shape
from tune_sr.data.readers import reading
from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.selection.request import Request
from tune_sr.errors import InputError
from tune_sr.spec.data import Bins, HitSettings, Source

MAX_CELLS = 2**24


def layout_of(tree: Tree, branches: list[str], request: Request, path: str) -> Layout:
    if collections := request.source.collections:
        layout = _of_hits(tree, branches, collections, request, path)
    elif request.role in ("labels", "column"):
        layout = _one_value(tree, branches, request, path)
    elif planes := _planes(request, len(branches)):
        layout = _of_planes(tree, branches[0], planes, request, path)
    else:
        declared = _declared_shapes(request, len(branches))
        shapes = (_shape(tree, *pair, request, path) for pair in zip(branches, declared, strict=True))
        kinds = tuple(tree.columns[branch].kind for branch in branches)
        dtypes = tuple(tree.columns[branch].dtype for branch in branches)
        layout = Layout(tuple(branches), tuple(shapes), kinds, dtypes=dtypes)
    if layout.size > MAX_CELLS:
        raise InputError(
            f"{path}: {layout} has {layout.size:,} cells in an event, over the limit of {MAX_CELLS:,}. "
            f"Check {request.key}.shape."
        )
    return layout


def _declared_shapes(request: Request, branches: int) -> list[Shape | None]:
    shape: Any = request.source.shape
    if not shape or isinstance(shape[0], int):
        return [tuple(shape) if shape else None] * branches
    if len(shape) != branches:
        raise InputError(f"{request.key}.shape: gives {len(shape)} shapes for {branches} branches.")
    return [tuple(one) for one in shape]


def _planes(request: Request, branches: int) -> list[tuple[int, int]]:
    """Return the layers of a single branch of fine images, if `shape` lists them as [rows, columns]."""
    shape: Any = request.source.shape or []
    is_list = len(shape) > 1 and all(isinstance(one, list) and len(one) == 2 for one in shape)
    return [tuple(one) for one in shape] if is_list and branches == 1 and request.role == "fine" else []


def _of_planes(tree: Tree, branch: str, planes: list[tuple[int, int]], request: Request, path: str) -> Layout:
    """Return the layout of a branch that holds these layers in turn. It stays flat if they differ."""
    column, is_stack = tree.columns[branch], len(set(planes)) == 1
    declared = (len(planes), *planes[0]) if is_stack else (sum(map(math.prod, planes)),)
    shapes, own = (_shape(tree, branch, declared, request, path),), () if is_stack else tuple(planes)
    return Layout((branch,), shapes, (column.kind,), dtypes=(column.dtype,), planes=own)


def _of_hits(
    tree: Tree, branches: list[str], collections: list[HitSettings], request: Request, path: str
) -> Layout:
    """Return the layout in which each collection of hits is one branch."""
    for branch in branches:
        if len(tree.columns[branch].shape) != 1:
            raise InputError(f"{path}: branch {branch} is not a flat list of hits. Check {request.key}.hits.")
    declared = _declared_shapes(request, len(collections))
    shapes = (_hit_shape(*pair, request) for pair in zip(collections, declared, strict=True))
    return Layout(tuple(hits.value for hits in collections), tuple(shapes))


def _hit_shape(hits: HitSettings, declared: Shape | None, request: Request) -> Shape:
    if hits.edges:
        shape = tuple(axis.bins if isinstance(axis, Bins) else len(axis) - 1 for axis in hits.edges)
        if declared not in (None, shape):
            raise InputError(f"{request.key}.shape: the edges make {list(shape)}. Remove 'shape'.")
        return shape
    assert declared is not None
    if len(hits.indices or []) not in (1, len(declared)):
        raise InputError(f"{request.key}.hits.indices: name one branch for each axis of {list(declared)}.")
    return declared


def _one_value(tree: Tree, branches: list[str], request: Request, path: str) -> Layout:
    """Return the layout of a label or a column. A label may be one-hot, in several branches or in one."""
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
    """Return the shape of a list's items, such as each track's features, from the first entries."""
    with reading(where):
        first = tree.read(branch, 0, min(1000, tree.entries(branch)))
    assert isinstance(first, Ragged)
    if not len(first.values):
        raise InputError(f"{where} is empty in its first entries, so the shape of its items is not known.")
    return tuple(int(lengths[0]) for lengths in first.lengths[1:])


def regroups(stored: Shape, declared: Shape) -> bool:
    """Return whether `declared` only splits the axes of `stored`. Other reshaping scrambles an image."""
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
            f"{where} is a flat list of {math.prod(stored)} values, and the file does not say what image "
            f"they make. Set {request.key}.shape to [layers, rows, columns]."
        )
    return stored or (1,)
