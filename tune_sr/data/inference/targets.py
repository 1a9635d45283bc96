"""Choose what is to be predicted, other than an image, and tell classes from numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tune_sr.data.inference import names
from tune_sr.data.inference.cuts import quoted
from tune_sr.data.inference.tables import Table
from tune_sr.data.statistics.markers import cut_without_marker, marker_among_targets
from tune_sr.errors import InputError, listing, suggest

MOST_NUMBERS = 100  # that a regression predicts
_MOST_CLASSES = 100
_MOST_OFFERED = 100  # branches that are looked at for the list of possible targets
_MOSTLY = 0.9  # of the events must flag one class, for branches to count as the flags of classes


@dataclass(frozen=True)
class Answers:
    """The labels or the numbers that the network is to predict for each event of a table."""

    table: Table
    branches: list[str]  # none where the classes are samples
    classes: np.ndarray  # each event's class from 0, or 0 in a regression; -1 for an event without an answer
    class_names: list[str]  # none in a regression
    numbers: np.ndarray | None = None  # (events, targets) in a regression
    condition: str = ""  # that the events with an answer meet, if a cut can say it


def stated_answers(tables: Sequence[Table], targets: Sequence[str], has_classes: bool | None) -> Answers:
    """Examine the branches that `--target` names. `has_classes` is None if their values are to decide."""
    resolved = [(table, [table.aliases.get(name, name) for name in targets]) for table in tables]
    fitting = [(table, found) for table, found in resolved if set(found) <= table.columns.keys()]
    if not fitting:
        every_branch = list(dict.fromkeys(name for table in tables for name in table.columns))
        missing = next((name for name in targets if name not in every_branch), targets[0])
        if reason := next((table.unusable[missing] for table in tables if missing in table.unusable), None):
            raise InputError(f"--target: the branch {missing} is {reason}. Choose another.")
        raise InputError(f"--target: there is no branch '{missing}'. {suggest(missing, every_branch)}")

    def preference(found: tuple[Table, list[str]]) -> tuple[int, int]:
        """Return a sort key that puts the smallest branch first: X.npy and y.npy both have `values`."""
        shape = found[0].columns[found[1][0]].shape
        return math.prod(axis or MOST_NUMBERS for axis in shape), -len(found[0].features)

    table, branches = min(fitting, key=preference)
    answers = _examined(table, branches, has_classes)
    if answers is None:
        raise InputError(
            f"--target: {listing(branches)} cannot be predicted. A target is one label, or the same few "
            f"numbers, in every event, and it varies from event to event. {_offer(tables)}"
        )
    return answers


def guessed_answers(tables: Sequence[Table], has_classes: bool | None) -> list[Answers]:
    """Return the targets that the branches' names suggest. A plainly named label overrules the others."""
    named = [(table, name) for table in tables for name in names.labels_among(table.columns)]
    for table in tables:  # such as y.npy, whose one array has no name
        by_file = {Path(table.paths[0]).stem: column for column in table.columns.values()}
        if list(table.columns) == ["values"] and names.labels_among(by_file):
            named.append((table, "values"))
    for candidates in ([pair for pair in named if names.is_plain_label(pair[1])], named):
        if found := [own for table, name in candidates if (own := _examined(table, [name], has_classes))]:
            return found
    flags = [(table, branches) for table in tables if (branches := class_flags(table))]
    return [answers for table, own in flags if (answers := _examined(table, own, True))]


def unnamed_labels(tables: Sequence[Table]) -> list[Answers]:
    """Return the branches of a few whole numbers. Beside an image, they are labels whatever their names."""
    found = [
        _examined(table, [name], None)
        for table in tables
        for name in _possible_targets(table)
        if table.columns[name].is_scalar
        and "energ" not in name.lower()
        and not names.is_count(name, table.columns)
    ]
    return [answers for answers in found if answers and answers.class_names]


def question(tables: Sequence[Table], choices: Sequence[Answers] = (), note: str = "") -> InputError:
    """Return the error that asks what is to be predicted."""
    named = [answers.branches[0] for answers in choices]
    offer = f"Add --target BRANCH, with one of: {listing(named)}." if named else _offer(tables)
    return InputError(f"cannot tell what is to be predicted. {offer} {note}".strip())


def _offer(tables: Sequence[Table]) -> str:
    """Name the branches that would do as a target, or else the flag that makes classes of files."""
    offered = []
    for table in tables:
        sample = table.sample(_possible_targets(table)[:_MOST_OFFERED])
        offered += [
            name
            for name, values in sample.items()
            if values[0].size == 1 and (values != values[0]).any() and (values == values).all()
        ]
    by_files = "name each class and its files with --sample NAME=FILE."
    if not offered:
        return f"No branch has one value for each event that varies, so {by_files}"
    several = any(len(table.parts) > 1 for table in tables)
    alternative = f" If the files are the classes, {by_files}" if several else ""
    return f"Add --target BRANCH, with one of: {listing(dict.fromkeys(offered), 25)}.{alternative}"


def _possible_targets(table: Table) -> list[str]:
    """Return the branches that are no bookkeeping, with the likeliest targets first."""
    possible = [
        name
        for name, column in table.columns.items()
        if table.left_out.get(name) in (None, names.TRUTH, names.TEXTS) and len(column.shape) < 2
    ]

    def rank(name: str) -> tuple[bool, bool, bool]:
        is_count = names.is_count(name, table.columns)
        return not table.columns[name].is_scalar, is_count, name not in table.left_out

    return sorted(possible, key=rank)


def class_flags(table: Table) -> list[str]:
    """Return the branches that are named like flags, if exactly one of them is 1 in nearly every event."""
    named = [
        name
        for name, column in table.columns.items()
        if names.CLASS_FLAG.fullmatch(name) and not column.shape and column.kind != "text"
    ]
    flags = {name: values for name, values in table.sample(named).items() if np.isin(values, (0, 1)).all()}
    if len(flags) < 2 or np.mean(np.sum(list(flags.values()), axis=0) == 1) < _MOSTLY:
        return []
    return list(flags)


def _examined(table: Table, branches: list[str], has_classes: bool | None) -> Answers | None:
    """Read the branches whole. Return None if they cannot be a target."""
    lists = [name for name in branches if not table.columns[name].is_scalar]
    if sum(values[0].size <= MOST_NUMBERS for values in table.sample(lists).values()) < len(lists):
        return None
    columns = [values for name in branches if (values := table.whole(name)) is not None]
    if len(columns) < len(branches):
        return None
    is_row = any(values.shape[1] > 1 for values in columns)
    terms = [] if is_row else [quoted(name) for name in branches]  # a cut cannot look into a row
    if any(values.dtype.kind == "U" for values in columns):
        texts = columns[0][:, 0]
        return _coded(table, branches, texts, texts != "", f'{terms[0]} != ""') if len(columns) == 1 else None
    rows = np.concatenate(columns, axis=1).astype(np.float64)
    is_finite = np.isfinite(rows).all(axis=1)
    finite = " and ".join(f"isfinite({term})" for term in terms)
    if not is_finite.any() or not np.ptp(rows[is_finite], axis=0).any():
        return None
    is_flagged = np.isin(rows, (0, 1)).all(axis=1) & (rows.sum(axis=1) == 1)
    if has_classes is not False and rows.shape[1] > 1 and is_flagged.mean() >= _MOSTLY:
        class_names = [str(place) for place in range(rows.shape[1])] if is_row else branches
        condition = f"{' + '.join(f'abs({term})' for term in terms)} == 1" if terms else ""
        classes = np.where(is_flagged, rows.argmax(1), -1)
        return Answers(table, branches, classes, class_names, None, condition)
    codes = np.unique(rows[is_finite])
    most = np.inf if has_classes else min(_MOST_CLASSES, len(rows) / 2)
    if has_classes is not False and rows.shape[1] == 1 and len(codes) <= most and not (codes % 1).any():
        whole = np.where(is_finite, rows[:, 0], 0).astype(np.int64)
        return _coded(table, branches, whole, np.asarray(is_finite), finite)
    conditions, is_valid = [] if is_finite.all() else [finite], is_finite
    for term, values in zip(terms, rows.astype(np.float32).T, strict=False):
        while is_valid.any() and (marker := marker_among_targets(values[is_valid])) is not None:
            conditions.append(cut_without_marker(term, marker))
            is_valid = is_valid & (values != marker)
    return Answers(table, branches, np.where(is_valid, 0, -1), [], rows, " and ".join(conditions))


def _coded(
    table: Table, branches: list[str], labels: np.ndarray, is_valid: np.ndarray, condition: str
) -> Answers | None:
    codes = np.unique(labels[is_valid])
    if len(codes) < 2:
        return None
    classes = np.where(is_valid, np.searchsorted(codes, labels), -1)
    return Answers(table, branches, classes, list(map(str, codes)), None, condition)
