"""Format tables as CSV, plain text, Markdown or LaTeX, escaping whatever a user wrote."""

import re
from typing import Any

import pandas as pd

from tune_sr.errors import printable

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {"±": r"$\pm$", "µ": r"$\mu$", "†": r"$\dagger$"}


def _not_a_formula(value: Any) -> Any:
    dangerous = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    )
    return f"'{value}" if dangerous else value


def to_csv(table: pd.DataFrame) -> str:
    escaped = table.astype(object).map(_not_a_formula).rename(columns=_not_a_formula)
    return escaped.to_csv(index=False, lineterminator="\n")


def _lines(table: pd.DataFrame) -> list[list[str]]:
    rows = [table.columns, *table.to_numpy()]
    return [[" ".join(printable(str(cell)).split()) for cell in row] for row in rows]


def to_plain(table: pd.DataFrame) -> str:
    lines = _lines(table)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in lines)


def to_markdown(table: pd.DataFrame) -> str:
    head, *body = ([re.sub(r"([\\`*_|<>\[\]&$])", r"\\\1", cell) for cell in line] for line in _lines(table))
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---:"] * len(head), *body])


def to_latex(table: pd.DataFrame) -> str:
    # The braces keep a row that starts with a bracket or a star from being read as part of the line break.
    head, *body = (
        "{}" + " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\"
        for line in _lines(table)
    )
    begin = rf"\begin{{tabular}}{{{'r' * len(table.columns)}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])
