"""The names of branches that identify or weight an event, and say nothing about its physics."""

import re


def _any_of(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE)


EVENT_NUMBER = _any_of(
    r"_*[if]?_?(event|evt)_*",
    r"(.*[._]|f|mc|gen)?(event|evt|ev)[._ ]?(number|num|nr|nb|no|id|index|idx)",
    r".*\.(event|evt)",
)
NUMBERING = _any_of(
    EVENT_NUMBER.pattern,
    r"(.*[._]|f|mc|random)?(run|lumi|luminosity|entry|bunch|orbit|file)[._ ]?"
    r"(number|num|nr|no|id|index|idx|block|section|crossing)",
    r"_*(run|lumi|i?entry|id|uid|idx|index|row_?(number|id|index)|seed|bcid|dsid)_*",
    r"(.*\.)?(mc)?_?channel_?number|unnamed.*|__index_level.*|rdfentry_",
)
WEIGHT = _any_of(r".*(weight|wgt)s?([._].*|\d*)", r"x_?sec(tion)?|cross_?section")
