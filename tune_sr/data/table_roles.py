"""Tell what the branches of an ntuple are for: by their names, and by their first values."""

import re
from dataclasses import dataclass, field

import numpy as np

from tune_sr.data.readers.base import Ragged, Tree
from tune_sr.data.select import EVENT_NUMBER, LABEL

_LOOKED_AT = 2000  # entries
_MOST_ITEMS = 128  # of a list of varying length


def _pattern(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE)


_NUMBERING = _pattern(
    EVENT_NUMBER.pattern,
    r"(.*[._])?(event|evt|run|lumi|luminosity|entry|row|bunch|orbit)_?"
    r"(number|num|nr|no|id|index|block|section|crossing)",
    r"run|lumi|entry|id|idx|index|ievt|seed|bcid|dsid|(mc)?_?channel_?number|unnamed.*|__index_level.*",
)
_WEIGHT = _pattern(r".*(weight|wgt)s?([._].*|\d*)", r"w", r"x_?sec(tion)?")
_MAIN_WEIGHT = _pattern(r"((event|evt|total)_?)?(weight|wgt)s?")
_LABEL = _pattern(LABEL.pattern, r"(is_?)?sig(nal)?|particle(_?type)?|(.*_)?(label|target)|category")
_TRUTH_WORD = r"(?i:true|truth|gen|mc)"
_TRUTH = re.compile(
    rf"(.*[._])?{_TRUTH_WORD}([._A-Z].*)?|(?i:sim|incident|beam|primary)([._A-Z].*)?"
    r"|.*[a-z](True|Truth|Gen|MC)([._A-Z].*)?|.*(?i:flavou?r|pdg_?(id)?)"
)
_OF_THE_PARTICLE = _pattern(r"e|energy|ekin|p|momentum")  # beside its code, these are the simulation's truth
_FLAG = re.compile(r"(.*_)?is[A-Z_].*|(?i:label|class|y|j)_.*")


@dataclass
class TableRoles:
    labels: list[str] = field(default_factory=list)  # each of them could be the target
    flags: list[str] = field(default_factory=list)  # together they could be
    features: list[str] = field(default_factory=list)
    lengths: dict[str, int] = field(default_factory=dict)  # that hold 99% of these features' lists
    weight: str | None = None
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by the reason


def first_values(tree: Tree, branch: str) -> np.ndarray | Ragged:
    return tree.read(branch, 0, min(_LOOKED_AT, tree.entries(branch)))


def varies(tree: Tree, branch: str) -> bool:
    """Whether its lists differ in length."""
    if tree.columns[branch].shape[:1] != (None,):
        return False
    values = tree.read(branch, 0, min(_LOOKED_AT // 20, tree.entries(branch)))
    return isinstance(values, Ragged) and len(set(values.lengths[0].tolist())) > 1


def table_roles(tree: Tree, targets: list[str]) -> TableRoles:
    """`targets` are those that the user has named."""
    roles = TableRoles(flags=_flags(tree))
    for name, column in tree.columns.items():
        is_label = _LABEL.fullmatch(name) and len(column.shape) < 2 and not varies(tree, name)
        if is_label and not (name.lower() == "y" and {"x", "X"} & tree.columns.keys()):
            roles.labels.append(name)
    has_code = any(name.lower().startswith(("pdg", "pid")) for name in tree.columns)
    for name, column in tree.columns.items():
        if name in targets:
            continue
        if _NUMBERING.fullmatch(name):
            reason = "event numbers"
        elif _WEIGHT.fullmatch(name):
            reason = "weights"
        elif (
            name in roles.labels + roles.flags
            or _TRUTH.fullmatch(name)
            or (has_code and _OF_THE_PARTICLE.fullmatch(name))
        ):
            reason = "truth"
        elif column.kind == "text":
            reason = "texts"
        else:
            roles.features.append(name)
            continue
        roles.left_out.setdefault(reason, []).append(name)
    for name in roles.features:
        values = first_values(tree, name) if None in tree.columns[name].shape[:1] else None
        if isinstance(values, Ragged):
            roles.lengths[name] = int(np.clip(np.ceil(np.quantile(values.lengths[0], 0.99)), 1, _MOST_ITEMS))
    weights = [name for name in roles.left_out.get("weights", []) if tree.columns[name].is_scalar]
    main = [name for name in weights if _MAIN_WEIGHT.fullmatch(name)] or weights
    if len(main) == 1 and re.search("weight|wgt", main[0], re.IGNORECASE):
        roles.weight = main[0]
    return roles


def _flags(tree: Tree) -> list[str]:
    """Branches of which exactly one is 1 in each event."""
    named = [name for name, column in tree.columns.items() if _FLAG.fullmatch(name) and not column.shape]
    values = {
        name: np.asarray(first_values(tree, name)) for name in named if tree.columns[name].kind != "text"
    }
    flags = {name: own.astype(int) for name, own in values.items() if np.isin(own, (0, 1)).all()}
    return list(flags) if len(flags) > 1 and np.all(sum(flags.values()) == 1) else []
