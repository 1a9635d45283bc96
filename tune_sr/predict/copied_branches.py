"""Copy the event number, and the branches that --keep names, beside the predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.readers.base import Ragged
from tune_sr.errors import InputError, suggest
from tune_sr.predict.new_inputs import InputChunk
from tune_sr.predict.table_writers import Columns


class CopiedBranches:
    """The branches to copy. Each keeps its type, or gets a wider one if the files differ in type."""

    def __init__(self, chunks: Iterable[InputChunk], keep: Sequence[str]) -> None:
        """Find the types from all the chunks, which are not looked at if there is nothing to copy."""
        self._dtypes: dict[str, np.dtype] = {}
        self._shapes: dict[str, tuple[int | None, ...]] = {}  # that of a list is (None,)
        names = None
        for chunk in chunks:
            number = chunk.selection.event_branch
            names = names or list(dict.fromkeys([*keep, number] if number else keep))
            if not names:
                return
            for name in names:
                if name not in keep and not chunk.entries.tree.named(name):
                    raise InputError(
                        f"{chunk.entries.path} has no event numbers named {name}, unlike the files before "
                        "it. Predict on it apart."
                    )
                self._widen(name, _read(chunk.entries, name), chunk.entries.path)

    def _widen(self, name: str, values: np.ndarray | Ragged, path: str) -> None:
        flat, shape = (values.values, (None,)) if isinstance(values, Ragged) else (values, values.shape[1:])
        is_half = flat.dtype.kind == "f" and flat.itemsize < 4
        new = np.dtype(np.float32) if is_half else flat.dtype.newbyteorder("=")
        old = self._dtypes.get(name, new)
        kinds = {old.kind, new.kind}
        if self._shapes.setdefault(name, shape) != shape or ("U" in kinds and len(kinds) > 1):
            raise InputError(f"--keep: {name} changes its type in {path}. Predict on that file apart.")
        dtype = np.result_type(old, new)
        if dtype.kind == "f" and "f" not in kinds:  # NumPy's choice for signed integers and uint64
            dtype = np.dtype(np.uint64)
        self._dtypes[name] = dtype

    def read(self, entries: EntryRange) -> Columns:
        """Return the branches' values for these entries."""
        columns: Columns = {}
        for name, dtype in self._dtypes.items():
            values = _read(entries, name)
            if isinstance(values, Ragged):
                columns[name] = replace(values, values=_converted(entries, name, values.values, dtype))
            else:
                columns[name] = _converted(entries, name, values, dtype)
        return columns


def _read(entries: EntryRange, name: str) -> np.ndarray | Ragged:
    if not entries.tree.named(name):
        raise InputError(
            f"--keep: {entries.path} has no branch '{name}'. {suggest(name, entries.tree.columns)}"
        )
    values = entries.read(name)
    if isinstance(values, Ragged) and len(values.lengths) > 1:
        raise InputError(f"--keep: {name} holds nested lists, which cannot be copied. Leave it out.")
    return values


def _converted(entries: EntryRange, name: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert the values, unless that would change one. A reader gives integers with gaps as floats."""
    is_integer = entries.tree.columns[entries.tree.named(name) or name].kind == "integer"
    converted = values.astype(dtype)
    if is_integer and dtype.kind == "f" and (np.abs(converted) >= 2**53).any():
        raise InputError(
            f"{entries.path}: {name} has integers that are too large for a double, but is stored as a float "
            "or has missing values elsewhere. Fill those in, or predict on this file apart."
        )
    if dtype.kind == "u" and (values < 0).any():
        raise InputError(
            f"{entries.path}: {name} has negative values, but is unsigned in another file. "
            "Predict on it apart."
        )
    return converted
