"""CSV files, as programs and spreadsheets write them. Arrow parses them; the first lines say how."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
from pyarrow import compute

from tune_sr.data.readers.base import Column, Kind, Tree
from tune_sr.data.readers.tables import Stream
from tune_sr.errors import InputError

_HEAD_BYTES = 2**18
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_MEANT_AS_NUMBER = re.compile(r"[^a-z]*\d[^a-z]*(e[+-]?\d+)?|nan", re.IGNORECASE)  # as in (1,200) or 5%
_MISSING = ["", "na", "n/a", "#n/a", "null", "none"]
_TOTALS = r"^(grand |sub)?(totals?|sum)\b"


@dataclass(frozen=True)
class _Head:
    separator: str
    lines: int  # above the first row of values
    names: list[str]
    rows: list[list[str]]  # the first few below the header


def _head(text: str, separator: str) -> _Head | None:
    """The header is the fullest row above the first one with numbers.

    Titles and units may stand beside it.
    """
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    if not rows:
        return None
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    rows = [(line, cells) for line, cells in rows if len(cells) == width]
    usual = Counter(sum(map(bool, cells)) for _, cells in reversed(rows)).most_common(1)[0][0]
    full = [n for n, (_, cells) in enumerate(rows) if 2 * sum(map(bool, cells)) > usual]
    numeric = next((n for n in full if any(map(_NUMBER.fullmatch, rows[n][1]))), len(rows))
    above = full[:1] if numeric in (full[0], len(rows)) else [n for n in full if n < numeric]
    header = max((rows[n][1] for n in above), key=lambda cells: len(set(cells) - {""}))
    return _Head(separator, rows[above[-1]][0], header, [cells for _, cells in rows[above[-1] + 1 :]])


def _numbers_in(head: _Head) -> tuple[bool, int]:
    """The right separator gives a header without numbers, and the most numbers below it."""
    has_names = len(head.names) > 1 and not all(map(_NUMBER.fullmatch, head.names))
    is_whole = not any(other in name for name in head.names for other in ";\t|" if other != head.separator)
    return has_names and is_whole, sum(bool(_NUMBER.fullmatch(cell)) for row in head.rows for cell in row)


class _Csv(Tree):
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        head = self._head = self._read_head()
        self._places = {name: place for place, name in enumerate(head.names) if name}
        repeated = [name for name, count in Counter(head.names).items() if name and count > 1]
        if repeated:
            raise InputError(f"{path}: the header has the name '{repeated[0]}' twice. Rename one column.")
        self.columns = {name: Column((), self._kind(place)) for name, place in self._places.items()}
        self._decimal_comma = self._has_decimal_comma()
        self._stream = Stream(self._batches)

    def _read_head(self) -> _Head:
        raw = self._file.read(_HEAD_BYTES)
        try:
            text = codecs.getincrementaldecoder("utf-8-sig")().decode(raw)
        except UnicodeDecodeError:
            raise InputError(f"{self._path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        text = re.sub(r"\r\n?", "\n", text)
        text = text.rpartition("\n")[0] if len(raw) == _HEAD_BYTES else text
        heads = [head for separator in _SEPARATORS if (head := _head(text, separator))]
        if not heads:
            raise InputError(f"{self._path} has no rows. Check the path.")
        head = max(heads, key=_numbers_in)
        numbered = head.names[: len(head.names) // 2 + 1] == [str(n) for n in range(len(head.names) // 2 + 1)]
        if all(_NUMBER.fullmatch(name) for name in head.names if name) and not numbered:
            raise InputError(f"{self._path} has no header. Add a first line with the columns' names.")
        return head

    def _kind(self, place: int) -> Kind:
        cells = [row[place] for row in self._head.rows if row[place].lower() not in _MISSING]
        if cells and all(cell.lower() in ("true", "false") for cell in cells):
            return "flag"
        if 2 * sum(bool(_MEANT_AS_NUMBER.fullmatch(cell)) for cell in cells) < len(cells):
            return "text"
        return "integer" if cells and all(re.fullmatch(r"[+-]?\d+", cell) for cell in cells) else "float"

    def _has_decimal_comma(self) -> bool:
        places = [self._places[name] for name, column in self.columns.items() if column.kind == "float"]
        cells = [row[place] for row in self._head.rows for place in places if _NUMBER.fullmatch(row[place])]
        with_comma = [cell for cell in cells if "," in cell]
        if with_comma and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
            raise InputError(
                f"{self._path}: the comma in '{with_comma[0]}' may be a decimal mark or a "
                "thousands separator. "
                "Save the numbers with a decimal point, and without thousands separators."
            )
        return len(with_comma) > sum("." in cell for cell in cells)

    def _batches(self) -> Iterator[Any]:
        """As trimmed texts, without the empty rows."""
        names = [str(place) for place in range(len(self._head.names))]
        self._file.seek(0)
        reader = pyarrow.csv.open_csv(
            self._file,
            pyarrow.csv.ReadOptions(skip_rows=self._head.lines, column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self._head.separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(f' "{_SEPARATORS}') else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        for batch in reader:
            cells = [compute.utf8_trim(column, ' \t\xa0"') for column in batch.columns]
            filled = reduce(compute.or_, (compute.not_equal(column, "") for column in cells))
            yield pa.record_batch(cells, names).filter(filled)

    @cached_property
    def _rows(self) -> int:
        count, last = 0, list[str]()
        try:
            for batch in self._batches():
                count += len(batch)
                last = [column[-1].as_py() for column in batch.columns] if len(batch) else last
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error):
                return 0
            raise InputError(f"{self._path}: {str(error)[:200]}. Mend or remove that row.") from None
        totals = [cell for cell in last if re.match(_TOTALS, cell, re.IGNORECASE)]
        if totals:
            raise InputError(
                f"{self._path}: its last row, with '{totals[0]}', holds totals. Remove that row."
            )
        return count

    def entries(self, column: str) -> int:
        return self._rows

    def named(self, name: str) -> str | None:
        """People who type a header do not keep to one letter case."""
        alike = [own for own in self.columns if own.lower() == name.lower()]
        return super().named(name) or (alike[0] if len(alike) == 1 else None)

    def read(self, column: str, start: int, stop: int) -> np.ndarray:
        if not self._rows:  # counting goes through the file, so it comes first
            return np.zeros(0)
        cells, kind = self._stream.rows(start, stop).column(self._places[column]), self.columns[column].kind
        if kind == "text":
            return np.array(cells.to_pylist(), str)
        missing = compute.is_in(compute.utf8_lower(cells), pa.array(_MISSING))
        numbers = compute.if_else(missing, None, cells)
        if self._decimal_comma:  # a point is then no part of a number
            numbers = compute.replace_substring(compute.replace_substring(numbers, ".", " "), ",", ".")
        for target in {"flag": ["bool"], "integer": ["int64", "float64"], "float": ["float64"]}[kind]:
            try:
                return compute.cast(numbers, target).cast("int8" if kind == "flag" else target).to_numpy()
            except pa.ArrowInvalid:
                continue
        texts = numbers.fill_null("0").to_pylist()
        wrong = next((n for n, text in enumerate(texts) if "," in text or not _NUMBER.fullmatch(text)), 0)
        raise InputError(
            f"{self._path}: column {column}, row {start + wrong + 1} below the header: "
            f"'{cells[wrong]}' is not "
            "a plain number. Save numbers without units, signs of currency or thousands separators."
        )


def open_csv(file: BinaryIO, path: str) -> dict[str, Tree]:
    return {"": _Csv(file, path)}
