"""Read text tables, as programs and spreadsheets write them.

A table is split into its cells once. They go to a temporary file, from which any column can be read alone.
"""

import csv
import io
import mmap
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tune_sr.data.readers.base import Column, Tree, refuse_repeated
from tune_sr.data.readers.text_layout import (
    MISSING,
    NUMBER,
    PADDING,
    Row,
    TextLayout,
    find_layout,
    has_decimal_comma,
    kind_of,
)
from tune_sr.errors import InputError, is_full

_SAMPLE_CHARACTERS, _SAMPLE_LINES = 2**18, 12  # the layout is found from at least this much
_BLOCK_CELLS = 2**18
_MISSING_TEXTS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL")  # unlike "none", they name no class
_TOTALS = re.compile(r"\s*(grand |sub)?(totals?|sum)\b", re.IGNORECASE)
_PLAIN = "Save numbers without units, signs of currency or thousands separators."


def open_text(file: BinaryIO, path: str, keep_empty_rows: bool) -> dict[str, Tree]:
    """Read a whole table. With `keep_empty_rows`, a row of empty cells is an event with missing values."""
    lines = io.TextIOWrapper(file, "utf-8-sig")
    try:
        head, size = list[str](), 0
        while (size < _SAMPLE_CHARACTERS or len(head) < _SAMPLE_LINES) and (line := lines.readline()):
            head.append(line)
            size += len(line)
        layout = find_layout(head, path, keep_empty_rows)
        refuse_repeated(filter(None, layout.names), path)
        cells = _Fields(_events(chain(head, lines), layout, path, keep_empty_rows), len(layout.names))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise InputError(f"{path}: {error}. Look for a quotation mark that is never closed.") from None
    except OSError as error:
        if is_full(error):
            raise InputError(
                f"{path}: its cells do not fit in {tempfile.gettempdir()}. Set TMPDIR."
            ) from None
        raise
    finally:
        lines.detach()
    return {"": _TextTable(layout, cells, path)}


def _events(lines: Iterator[str], layout: TextLayout, path: str, keep_empty_rows: bool) -> Iterator[Row]:
    """Yield the rows below the header. Only comments and rows without any text are passed over."""
    width, separator = len(layout.names), layout.dialect.separator
    before, blank, last = 0, 0, Row()
    for line, row in layout.dialect.rows(islice(lines, layout.header_lines, None)):
        start, before = before + 1, line
        if not (row and (row[0].strip(PADDING) or "".join(row).strip(PADDING))):
            if keep_empty_rows and len(row) == width:
                yield row
            blank += keep_empty_rows and width == 1 and not row  # in one column, that is a missing value
            continue
        if layout.dialect.is_comment(row, width):
            continue
        holds_rows = line > start and any(own.count(separator) >= width - 1 for own in row if "\n" in own)
        if len(row) != width or holds_rows:
            problem = (
                "a quotation mark that is not closed" if holds_rows else f"{len(row)} cells, not {width}"
            )
            raise InputError(
                f"{path}: the row in line {layout.header_lines + start} has {problem}: "
                f"{separator.join(row)!r:.120}. Mend or remove that row."
            )
        if blank:
            yield from [[""]] * blank
        blank, last = 0, row
        yield row
    for place, cell in enumerate(last):
        if _TOTALS.match(cell) and not any(row[place] == cell for row in layout.sample[:-1]):
            raise InputError(f"{path}: its last row, with '{cell.strip()}', holds totals. Remove that row.")


class _Fields:
    """A table's cells as texts, in blocks of rows. Within a block, each column's cells lie together."""

    def __init__(self, rows: Iterator[Row], width: int) -> None:
        self._step, self.rows = max(64, _BLOCK_CELLS // width), 0
        schema = pa.schema({"cell": pa.string()})
        with tempfile.TemporaryFile() as spool:
            with pa.ipc.new_file(spool, schema) as writer:
                while cells := list(chain.from_iterable(islice(rows, self._step))):
                    by_column = np.arange(len(cells)).reshape(-1, width).T.ravel()
                    trimmed = compute.utf8_trim(pa.array(cells, pa.string()), PADDING)
                    writer.write_batch(pa.record_batch([trimmed.take(by_column)], schema=schema))
                    self.rows += len(cells) // width
            spool.flush()
            mapped = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)
        self._blocks = pa.ipc.open_file(pa.py_buffer(mapped)).read_all().column(0).chunks

    def column(self, place: int, start: int, stop: int) -> Any:
        """Return these rows of one column, as an Arrow array."""
        parts = []
        for first in range(start - start % self._step, stop, self._step):
            rows = min(self._step, self.rows - first)
            low, high = max(start - first, 0), min(stop - first, rows)
            parts.append(self._blocks[first // self._step].slice(place * rows + low, high - low))
        return pa.concat_arrays(parts) if parts else pa.array([], pa.string())


class _TextTable(Tree):
    def __init__(self, layout: TextLayout, cells: _Fields, path: str) -> None:
        self._cells, self._path = cells, path
        self._places = {name: place for place, name in enumerate(layout.names) if name}
        samples = {name: [row[place] for row in layout.sample] for name, place in self._places.items()}
        kinds = {name: kind_of(sample) for name, sample in samples.items()}
        self.columns = {name: Column((), kind) for name, (kind, _) in kinds.items()}
        self.unreadable = {
            name: f"holds '{example}', which is not a plain number. {_PLAIN}"
            for name, (_, example) in kinds.items()
            if example
        }
        floats = (samples[name] for name, (kind, _) in kinds.items() if kind == "float")
        self._decimal_comma = has_decimal_comma(chain.from_iterable(floats), path)
        self._types: dict[str, str] = {}
        self._missing = pa.array(MISSING)

    def entries(self, column: str) -> int:
        return self._cells.rows

    def named(self, name: str) -> str | None:
        """Return the column of this name in any letter case, with or without the # of a comment."""
        if name in self.columns:
            return name
        alike = [own for own in self.columns if own.lower().lstrip("# ") == name.lower().lstrip("# ")]
        return alike[0] if len(alike) == 1 else None

    def read(self, column: str, start: int, stop: int) -> np.ndarray:
        cells, kind = self._cells.column(self._places[column], start, stop), self.columns[column].kind
        if kind == "text":
            texts = np.array(cells.to_pylist(), str)
            return np.where(np.isin(texts, _MISSING_TEXTS), "", texts)
        with suppress(pa.ArrowInvalid):
            return self._numbers(cells, self._type(column)).to_numpy(zero_copy_only=False)
        for row, cell in enumerate(cells.to_pylist(), start + 1):
            is_plain = NUMBER.fullmatch(cell) and ("." if self._decimal_comma else ",") not in cell
            is_valid = cell.lower() in ("true", "false", "0", "1") if kind == "flag" else is_plain
            if not (is_valid or cell.lower() in MISSING):
                raise InputError(
                    f"{self._path}: column {column}, row {row} below the header: '{cell}' is not "
                    + ("true or false." if kind == "flag" else f"a plain number. {_PLAIN}")
                )
        raise ValueError("it holds whole numbers over 2**53 beside missing values, or unusual digits")

    def _type(self, column: str) -> str:
        """Return the one type that holds all of a column, so that every range of it is read alike."""
        kind = self.columns[column].kind
        if kind == "float":
            return "float64"
        if column not in self._types:
            self._types[column] = "float64" if kind == "integer" else "bool"
            cells = self._cells.column(self._places[column], 0, self._cells.rows)
            for target in ("int64", "uint64") if kind == "integer" else ():
                with suppress(pa.ArrowInvalid):
                    has_gaps = self._numbers(cells, target).null_count
                    self._types[column] = f"{target} float64" if has_gaps else target
                    break
        return self._types[column]

    def _numbers(self, cells: Any, types: str) -> Any:
        """Cast texts to each of these types in turn. Arrow refuses a cast that would round a whole number."""
        numbers = compute.if_else(compute.is_in(compute.utf8_lower(cells), self._missing), None, cells)
        if self._decimal_comma:  # a point is then no part of a number
            numbers = compute.replace_substring(compute.replace_substring(numbers, ".", " "), ",", ".")
        for target in types.split():
            numbers = numbers.cast(target)
        return numbers.cast("int8") if types == "bool" else numbers
