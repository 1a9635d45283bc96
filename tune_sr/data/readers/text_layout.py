"""Find the separator, the header and the kinds of the columns in the first lines of a text table.

CleverCSV guesses the separator. The rest follows from one rule: events begin where numbers do.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from clevercsv.consistency import ConsistencyDetector
from clevercsv.dialect import SimpleDialect

from tune_sr.data.readers.base import Kind
from tune_sr.errors import InputError

Row = list[str]

PADDING = ' \t\xa0"'
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")  # in lower case
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(r"[-+−($€£\s]*\d[\d.,'\u2019\s]*([eE][-+−]?\d+)?[-)%$€£\s]*")
_UNIT = re.compile(r"[\[(]?([kMGT]?eV\S*|[cmµun][ms]|m?rad|deg|ADC)[\])]?")
_NO_SEPARATOR = "\x1f"  # for a table of one column


@dataclass(frozen=True)
class Dialect:
    separator: str
    is_aligned: bool = False  # whether a run of spaces is one separator, rather than some empty cells

    def rows(self, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
        """Yield each row's cells with the number of its last line."""
        if self.is_aligned:
            lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
        skips_spaces = self.is_aligned or self.separator != " "
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=skips_spaces)
        return ((reader.line_num, row) for row in reader)

    def is_comment(self, row: Row, width: int) -> bool:
        """Return whether a row is a comment. A whole row that starts with #N/A or #7 is not."""
        if not row[0].startswith("#"):
            return False
        return len(row) != width or row[0].startswith("# ") or (row[0], self.separator) == ("#", " ")


@dataclass(frozen=True)
class TextLayout:
    dialect: Dialect
    header_lines: int  # above the first event
    names: Row  # empty for a column that has none, such as R's row names
    sample: list[Row]  # the first events


def find_layout(lines: list[str], path: str, keep_empty_rows: bool) -> TextLayout:
    """Return the layout of a table that starts with these lines."""
    lines = ["\n" if re.fullmatch("sep=.\n", line) else line for line in lines]  # a hint for Excel
    dialect = _dialect(lines)
    trimmed = ((line, [cell.strip(PADDING) for cell in row]) for line, row in dialect.rows(lines))
    rows = {line: row for line, row in trimmed if any(row)}
    if not rows:
        raise InputError(f"{path} has no rows. Check the path.")
    plain = [row for row in rows.values() if not row[0].startswith("#")] or list(rows.values())
    width = _usual(map(len, plain))
    whole = {
        line: row for line, row in rows.items() if len(row) == width and not dialect.is_comment(row, width)
    }
    filled = _usual(sum(map(bool, row)) for row in whole.values())
    full = [line for line, row in whole.items() if 2 * sum(map(bool, row)) > filled]  # unlike a title
    first = next((line for line in full if any(map(_is_number, whole[line]))), None)
    if first is None:  # there are only texts
        end = min(full or rows)
        return TextLayout(dialect, end, rows[end], [row for line, row in whole.items() if line > end])
    body = [row for line, row in whole.items() if line >= first]
    numeric = {place for place, cells in enumerate(zip(*body, strict=True)) if _mostly_numbers(cells)}
    above = [line for line in full if line < first]
    if not above and body[0][0] == "0":  # pandas gives its index no name, which leaves half a header empty
        above = [line for line, row in whole.items() if line < first and not row[0]]
    while above and _is_event(whole[above[-1]], body, numeric, len(above) > 1, keep_empty_rows):
        above.pop()
    if above:
        end, names = above[-1], _names_among([whole[line] for line in above], dialect.separator == " ")
    elif _starts_with_header(body, numeric) and not _follows_numbers(rows, first):
        end, names = first, body[0]
    else:
        above = [line for line in rows if line < next(iter(whole))]
        end, names = max(above, default=0), _names_beside([rows[line] for line in above], body, path)
    names = [names[0].lstrip("# ") or names[0], *names[1:]]
    return TextLayout(dialect, end, names, [row for line, row in whole.items() if line > end])


def _usual(counts: Iterable[int]) -> int:
    """Return the commonest count, and of equally common ones the last."""
    return next(iter(Counter(reversed(list(counts))).most_common(1)), (0,))[0]


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def _mostly_numbers(cells: Iterable[str]) -> bool:
    found = [_is_number(cell) for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(found) >= len(found) > 0


def _dialect(lines: list[str]) -> Dialect:
    lines = [line for line in lines if line.strip("\n") and not line.startswith("#")]
    tidy = [re.sub("[ \0]+", " ", line).strip(" \n") for line in lines[:10] + lines[10:][-50:]]
    count = max(2, sum(size < 2**14 for size in accumulate(map(len, tidy))))  # CleverCSV is slow
    sample = "\n".join(tidy[:count])
    common = [own for own in ",;\t| " if 2 * sum(own in line for line in tidy) >= len(tidy)]
    candidates = [SimpleDialect(own, '"', "") for own in (*common, "")]
    scores = ConsistencyDetector(skip=True).compute_consistency_scores(sample, candidates) if sample else {}
    separator = max(scores, key=lambda own: scores[own].Q or 0).delimiter if scores else ""
    if separator != " ":
        return Dialect(separator or _NO_SEPARATOR)
    rows = [row for _, row in Dialect(" ").rows(lines)]
    if not any(_is_number(cell) for row in rows for cell in row):  # one column of texts, such as "b jet"
        return Dialect(_NO_SEPARATOR)
    is_regular = len(set(map(len, rows))) == 1 and all(rows[0][1:]) and any(row[0] for row in rows)
    return Dialect(" ", is_aligned=not is_regular)


def _is_event(row: Row, body: list[Row], numeric: set[int], is_below_names: bool, is_strict: bool) -> bool:
    """Tell an event whose numbers are all missing or garbled from a row of names or units.

    With `is_strict`, any word that fills a whole row and is no unit is taken for a missing value.
    """
    cells = {row[place] for place in numeric}
    if any(cells) and all(cell.lower() in MISSING for cell in cells):
        return True
    if not is_below_names:
        return False
    texts = set(range(len(row))) - numeric
    has_known_text = any(row[place] and row[place] == other[place] for place in texts for other in body)
    are_garbled = bool(cells) and all(re.search(r"\d[.,]\d|^\W*\d+\W*$|^#[A-Z]", cell) for cell in cells)
    return (
        has_known_text or are_garbled or (is_strict and len(cells) == 1 and not _UNIT.fullmatch(min(cells)))
    )


def _names_among(rows: list[Row], may_be_titles: bool) -> Row:
    """Return the row with the most names. Units stand below it, and a title of as many words above it."""
    if may_be_titles:
        rows = [row for row in reversed(rows) if not any(map(_UNIT.fullmatch, row))] or rows
    return max(rows, key=lambda row: len(set(row) - {""}))


def _follows_numbers(rows: dict[int, Row], line: int) -> bool:
    """Return whether a row above this line has numbers, and so may be an event of another length."""
    earlier = (row for own, row in rows.items() if own < line and not row[0].startswith("#"))
    return any(_is_number(cell) for row in earlier for cell in row)


def _starts_with_header(body: list[Row], numeric: set[int]) -> bool:
    """Return whether the first row with numbers is a header all the same.

    It is if it counts its columns, has a word above numbers, or has a text above repeated other texts.
    """
    numbers = [cell for cell in body[0] if _is_number(cell)]
    start = int(numbers[0] == "1")
    counts = numbers == [str(start + n) for n in range(len(numbers))] and len(numbers) > 1 + start
    if counts and 2 * len(numbers) >= len(body[0]) - 1:
        return True
    for place, (first, *others) in enumerate(zip(*body, strict=True)):
        is_word = first.lower() not in MISSING and re.search(r"[^\W\d]", first) and not _is_number(first)
        if is_word and (place in numeric or (first not in others and 2 * len(set(others)) <= len(others))):
            return True
    return body[0] == ["0"] and any("." in row[0] for row in body)  # pandas' name for a lone column


def _names_beside(above: list[Row], body: list[Row], path: str) -> Row:
    """Return the names of a table that has no header of its own width.

    NumPy writes them in a comment, R writes none for its row names, and many programs write none at all.
    """
    width = len(body[0])
    if above and not above[-1][0].startswith("#"):
        names, firsts = above[-1], [row[0] for row in body]
        if len(names) > width and not any(names[width:]):
            return names[:width]
        if len(names) == width - 1 and not any(map(_is_number, names)):
            if not any(row[-1] for row in body):
                return [*names, ""]
            are_floats = any(re.match(r"-?\d+\.", cell) for cell in firsts)
            has_row_names = len(set(firsts)) == len(firsts) and not are_floats
            if has_row_names and (width > 2 or not all(row[1].isdigit() for row in body)):  # unlike 1,5
                return ["", *names]
        raise InputError(
            f"{path}: most rows have {width} cells, but the row '{' '.join(names):.80}' above them has "
            f"{len(names)}. Give the header one name for each column, and every row as many cells."
        )
    comments = [row[1:] if row[0] == "#" else [row[0].lstrip("# "), *row[1:]] for row in above]
    comments = [row if len(row) == width else re.findall(r"[^\s,;]+", " ".join(row)) for row in comments]
    fitting = [row for row in comments if len(row) == width]
    return _names_among(fitting, True) if fitting else [f"column_{place}" for place in range(width)]


def kind_of(cells: Iterable[str]) -> tuple[Kind, str | None]:
    """Return the kind of most of a column's cells, and one of them if they are numbers such as 5% or $5."""
    cells = [cell for cell in cells if cell.lower() not in MISSING]
    if cells and all(cell.lower() in ("true", "false") for cell in cells):
        return "flag", None
    numbers = [cell for cell in cells if _is_number(cell)]
    formatted = [cell for cell in cells if not _is_number(cell) and _FORMATTED_NUMBER.fullmatch(cell)]
    if 2 * (len(numbers) + len(formatted)) < len(cells):
        return "text", None
    if formatted and not numbers:
        return "text", formatted[0]
    return "integer" if cells and all(cell.lstrip("+-").isdigit() for cell in cells) else "float", None


def has_decimal_comma(cells: Iterable[str], path: str) -> bool:
    """Return whether the cells of the columns of floats use a comma as their decimal mark."""
    numbers = list(filter(_is_number, cells))
    with_comma = [cell for cell in numbers if "," in cell]
    if with_comma and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise InputError(
            f"{path}: the comma in '{with_comma[0]}' may be a decimal mark or a thousands separator. "
            "Save the numbers with a decimal point, and without thousands separators."
        )
    return len(with_comma) > sum("." in cell for cell in numbers)
