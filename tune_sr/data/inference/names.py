"""Tell what a branch, a tree or a file is for, from its name and the field's conventions."""

import re
from collections.abc import Iterable, Mapping

from tune_sr.data.readers.base import Column
from tune_sr.data.selection.identifiers import LABEL, NUMBERING, WEIGHT

# Why a branch is no input. Each completes the sentence "Left out of the inputs, as ...".
PRIVATE = "a framework's bookkeeping"
NUMBERS = "event numbers"
INDICES = "indices"
WEIGHTS = "weights"
TRUTH = "truth"
TRIGGERS = "trigger bits"
TEXTS = "texts"

SIGNAL, BACKGROUND = "signal", "background"

_WORD = re.compile(r"MC(?=[a-z]{3})|[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
_PRIVATE = re.compile(
    r"_collection\d+\b.*|(.*[./])?@.*|\w+#\d+\..*|.*\.(fUniqueID|fBits|fSize|refs?|collectionID|m_pers\w+|\w+_begin|\w+_end)"
    r"|GP\w+(Keys|Values)|(PARAMETERS[./].*|_\w+Map\b.*)|(Event(Header|Info|LHEF)|xTrigDecision|TrigConf).*"
)
_TRIGGER = re.compile(r"(HLT|L1|DST|Flag)(_|rigger).*")
_PLAIN_LABEL = re.compile(r"labels?|class(es)?|targets?|(is_?)?sig(nal)?", re.IGNORECASE)
_OTHER_LABEL = re.compile(r"particle(_?type)?|.*_(label|target)|category|class_?id", re.IGNORECASE)
CLASS_FLAG = re.compile(r"(.*_)?is[A-Z_].*|(?i:label|class|y|j)_.*")
_LISTED_WEIGHTS = ("Event.Weight", "EventHeader.weight")  # Delphes' and EDM4hep's, in lists of one item
_MAIN_WEIGHTS = (r"((event|evt|total)_?)?(weight|wgt)s?", r"(gen|mc)_?(event_?)?weight", r".*(weight|wgt).*")
_KINEMATICS = {"x", "z", "pt", "eta", "phi", "m", "mass"}  # beside one of these, y is no label
_OF_THE_PARTICLE = {"e", "energy", "ekin", "p", "momentum"}  # beside its code, these are the truth

# These are searched for in a name's words, in lower case with a space between them.
_WEIGHT_WORDS = re.compile(
    r"^w$|(weight|wgt)s?\b"
    r"|\b(sf|scale ?factor|x ?sec(tion)?|cross ?section|k ?fac(tor)?|filt ?eff|prescales?)\b"
)
_INDEX_WORDS = re.compile(r"\b(idx|index|indices|time ?stamp|ids?( \d+)?$)\b")
_TRUTH_WORDS = re.compile(
    r"true|truth|\b(gen(?!era[l]|eric|der|u)|mc(?!t\b|orr|h)|lhe|parton|pdg|sim(?=ul|hit|track|\b))"
    r"|\b(pt|eta|phi|e|m|mass)gen\b|^(incident|beam|born|pileup|primary(?! (vert|vtx)))"
    r"|(?<!deep )\b(flav(ou?r)?|pid$|htxs|hard scatter|mother|parent|barcode|bkgcat|process|labels?)\b"
)
_SIDES = {
    SIGNAL: re.compile(r"\b(t|tree)?(sig|signal|sgn)(s|tree)?\b|^(t|tree) s\b"),
    BACKGROUND: re.compile(r"\b(t|tree)?(bkgd?|bg|bck|back|background)(s|tree)?\b|^(t|tree) b\b"),
}
# A collection with one of these fields is the generator's record, in EDM4hep and in Delphes.
_GENERATOR_FIELDS = {"generatorStatus", "IsPU", "ProcessID"}


def words(name: str) -> str:
    """Split a name at capitals, digits and punctuation: MCphoton_pt becomes "mc photon pt"."""
    return " ".join(_WORD.findall(name)).lower()


def reasons_to_leave_out(columns: Mapping[str, Column]) -> dict[str, str]:
    """Return the reason for each branch whose name or type shows that it is no measurement."""
    # Some groups begin every branch with an underscore. Elsewhere, that marks a private one.
    underscore_is_private = 4 * sum(name.startswith("_") for name in columns) < 3 * len(columns)
    generated = {name.partition(".")[0] for name in columns if name.partition(".")[2] in _GENERATOR_FIELDS}
    has_code = any(name.lower().startswith(("pdg", "pid")) for name in columns)
    labels = set(labels_among(columns))

    def reason(name: str, column: Column) -> str | None:
        spelt = words(name)
        if NUMBERING.fullmatch(name) or NUMBERING.fullmatch(spelt.replace(" ", "")):
            return NUMBERS
        if _PRIVATE.fullmatch(name) or (underscore_is_private and name.startswith("_")):
            return PRIVATE
        if WEIGHT.fullmatch(name) or _WEIGHT_WORDS.search(spelt):
            return WEIGHTS
        if column.kind == "flag" and _TRIGGER.fullmatch(name):
            return TRIGGERS
        is_generated = re.split(r"\.|_size$", name)[0] in generated
        is_of_the_particle = has_code and name.lower() in _OF_THE_PARTICLE
        if name in labels or _TRUTH_WORDS.search(spelt) or is_generated or is_of_the_particle:
            return TRUTH
        if column.kind != "flag" and _INDEX_WORDS.search(spelt):
            return INDICES
        return TEXTS if column.kind == "text" else None

    return {name: found for name, column in columns.items() if (found := reason(name, column))}


def labels_among(columns: Mapping[str, Column]) -> list[str]:
    """Return the branches that are named like something to be predicted."""
    scalars_and_lists = [name for name, column in columns.items() if column.is_scalar or None in column.shape]
    has_kinematics = any(name.lower() in _KINEMATICS for name in scalars_and_lists)
    y_is_coordinate = has_kinematics and "y" in map(str.lower, columns)
    return [
        name
        for name, column in columns.items()
        if len(column.shape) < 2
        and (LABEL.fullmatch(name) or is_plain_label(name) or _OTHER_LABEL.fullmatch(name))
        and not (y_is_coordinate and name.lower() == "y")
    ]


def is_plain_label(name: str) -> bool:
    """Return whether the name can hardly mean anything but the target, unlike `pdg` or `category`."""
    return _PLAIN_LABEL.fullmatch(name) is not None


def is_count(name: str, branches: Iterable[str]) -> bool:
    """Return whether the branch counts objects, as nJet, jet_n and Jet_size do."""
    if re.search(r"^(n|num)\b|\b(n|size|count|multiplicity)$", words(name)):
        return True
    return name[:1] in "nN" and len(name) > 1 and any(other.startswith(name[1:]) for other in branches)


def is_energy(name: str) -> bool:
    """Return whether the branch is in the unit of energies, as a momentum or a mass is."""
    return re.search(r"energ|moment|mass|\b(e|et|ekin|etrue|p|pt|m)\b", words(name)) is not None


def main_weight(columns: Mapping[str, Column], left_out: Mapping[str, str]) -> str | None:
    """Return the event's own weight, if one stands out among the weights."""
    weights = [
        name
        for name, column in columns.items()
        if name in _LISTED_WEIGHTS
        or (left_out.get(name) == WEIGHTS and column.is_scalar and column.kind != "text")
    ]
    for pattern in _MAIN_WEIGHTS:
        if found := [name for name in weights if re.fullmatch(pattern, name, re.IGNORECASE)]:
            return found[0] if len(found) == 1 and "sum" not in words(found[0]) else None
    return None


def side_of(name: str) -> str | None:
    """Return SIGNAL or BACKGROUND if the name of a tree or a file says which it holds."""
    sides = [side for side, pattern in _SIDES.items() if pattern.search(words(name))]
    return sides[0] if len(sides) == 1 else None
