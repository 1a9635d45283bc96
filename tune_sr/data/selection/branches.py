"""Choose the tree and the branches that a source means. Refuse a file in which that is ambiguous."""

import re
from fnmatch import fnmatchcase

from tune_sr.data.readers.base import Tree
from tune_sr.data.selection.identifiers import EVENT_NUMBER, LABEL, NUMBERING, WEIGHT, is_metadata
from tune_sr.data.selection.request import Request, Selection
from tune_sr.data.selection.shapes import layout_of
from tune_sr.errors import InputError, listing, suggest
from tune_sr.spec.paths import natural

_LAYER = re.compile(r"(.+)_L(\d+)")
_USUAL = {
    "coarse": ("cell_Energy", "inputs", "coarse"),
    "fine": ("cell_Energy", "showers", "targets", "fine"),
    "features": ("cell_Energy", "showers", "inputs", "images"),
}


def image_groups(tree: Tree) -> dict[str, list[list[str]]]:
    """Return the candidates for each image NAME: the layers NAME_L1, NAME_L2 …, then the branch NAME."""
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
    tree = trees[name]
    branches = _choose_branches(tree, request, path)
    if len({tree.entries(branch) for branch in branches}) > 1:
        counts = listing(f"{branch} has {tree.entries(branch)}" for branch in branches)
        raise InputError(f"{path}: the branches differ in their numbers of events: {counts}.")
    layout = layout_of(tree, branches, request, path)
    numbers = [
        branch
        for branch, column in tree.columns.items()
        if EVENT_NUMBER.fullmatch(branch)
        and (column.is_scalar or column.shape == (None,))
        and tree.entries(branch) == tree.entries(branches[0])
    ]
    reserved = [branch for branch in tree.columns if _is_reserved(tree, branch, request)]
    passed_over = [one for one in reserved if one not in branches and _matches(one, request.source.branch)]
    plain = (one for one in numbers if not tree.columns[one].shape and tree.columns[one].kind != "text")
    return Selection(name, layout, next(plain, None), tuple(numbers), tuple(branches), tuple(passed_over))


def _matches(branch: str, patterns: list[str] | None) -> bool:
    return any(fnmatchcase(branch, pattern) for pattern in patterns or [])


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
    patterns = source.branch or source.hit_branches or ["*"]
    for tree_name, tree in trees.items():
        wanted = (source.tree or tree_name).strip("/")
        for name, reason in tree.unreadable.items():
            if name in tree.columns and (request.role in ("labels", "column") or not source.branch):
                continue  # it can be read as texts
            is_meant = name in patterns or (_matches(name, patterns) and not _matches(name, source.exclude))
            holds_the_tree = f"{wanted}/".startswith(f"{tree_name}/{name}/".lstrip("/"))
            if (is_meant and wanted == tree_name) or holds_the_tree:
                raise InputError(f"{path}: branch {name} {reason}")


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
        return [_named(tree, name, f"{request.key}.hits", path) for name in source.hit_branches]
    if wanted:
        return _listed(tree, request, path)
    if request.role in ("numbers", "labels"):
        if len(candidates := label_branches(tree)) == 1:
            return candidates
        if request.role == "numbers":
            raise InputError(
                f"{path}: cannot tell which branches are to be predicted. Set {request.key}.branch. "
                f"The branches are: {listing(tree.columns)}."
            )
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
    """Expand the source's `branch` list. Matches are sorted naturally, so the file's order cannot matter."""
    source, key = request.source, f"{request.key}.branch"
    numeric = sorted((name for name, column in tree.columns.items() if column.kind != "text"), key=natural)
    branches: list[str] = []
    groups = image_groups(tree)
    for name in source.branch or []:
        if not tree.named(name) and name in groups:
            branches += _without_gaps(groups[name][0], request, path)
            continue
        if tree.named(name) or not set(name) & set("*?["):
            branches.append(_named(tree, name, key, path))
            continue
        matched = [own for own in numeric if fnmatchcase(own, name) and not _matches(own, source.exclude)]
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
