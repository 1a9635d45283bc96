"""Recognise labels, weights, event numbers and metadata trees by their names."""

import re


def _any_of(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE)


EVENT_NUMBER = _any_of(
    r"_*[ifn]?_?(event|evt|ev)_*",
    r"(.*[._]|f|mc|gen|global|source|original)?(event|evt|ev)[._ ]?(number|num|nr|nb|no|id|index|idx)_*",
    r"(.*\.|(jet|track|info|eventinfo|mc|gen)_)(event|evt)",
)
RUN_NUMBER = _any_of(r"(.*[._]|f)?run[._ ]?(number|num|nr|no|id)_*", r"run")
NUMBERING = _any_of(
    EVENT_NUMBER.pattern,
    r"(.*[._]|f|mc|random)?(run|lumi|luminosity|entry|bunch|orbit|file)[._ ]?"
    r"(number|num|nr|no|id|index|idx|block|section|crossing)",
    r"_*(run|lumi|i?entry|id|uid|row(_?(number|id|index))?|seed|bcid|dsid)_*",
    r"(.*[._])?(idx|index)_*|(?-i:.*[a-z](Idx|Index))|level_\d+",
    r"(.*\.)?(mc)?_?channel_?number|unnamed.*|__index_level.*|rdfentry_",
)
WEIGHT = _any_of(r".*(weight|wgt)s?([._].*|\d*|(?-i:[A-Z]).*)", r"(.*_)?wt", r"x_?sec(tion)?|cross_?section")
LABEL = _any_of(r"labels?|class(es)?|targets?|y|pdg_?(id)?|pid")
_METADATA = _any_of(
    r".*meta_?(data|info)?.*|runs?|luminosityblocks|parametersets|parentage|config.*|sumweights|cutflow"
)
SHOWERS, INCIDENT_ENERGIES = "showers", "incident_energies"  # the data sets of a CaloChallenge file


def is_metadata(tree: str) -> bool:
    """Return whether a tree's name shows that its entries are files or runs, rather than events."""
    return _METADATA.fullmatch(tree.rpartition("/")[2]) is not None
