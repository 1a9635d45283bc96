"""Save the arrays and DataFrames of a Python caller's space in the cache, named after their content.

The rest of the package then reads them like any other file.
"""

import os
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.data.storage.cache_folder import adding_to_cache, hold_for_good
from tune_sr.errors import InputError
from tune_sr.spec.data import Source
from tune_sr.spec.usercode import sha256_of

_MOST_ARRAYS = 64


def with_arrays_as_files(sample: Any, key: str = "data") -> Any:
    """Return a copy of the `data` section in which files stand in for the arrays."""
    if not isinstance(sample, Mapping):
        return sample
    _check_order(sample, key)
    changed = dict(sample)
    for name, value in sample.items():
        if name in ("validation", "test"):
            changed[name] = with_arrays_as_files(value, f"{key}.{name}")
        elif name in ("inputs", "targets", "weight"):
            changed[name] = _source(value, name, f"{key}.{name}")
        elif name == "samples" and isinstance(value, Mapping):
            changed[name] = {title: _class(own, f"{key}.samples.{title}") for title, own in value.items()}
    return changed


def _class(sample: Any, key: str) -> Any:
    is_section = isinstance(sample, Mapping) and "files" in sample
    stored = _stored(sample["files"] if is_section else sample, "inputs", key)
    return sample if stored is None else {**(sample if is_section else {}), "files": stored["files"]}


def _check_order(sample: Mapping[str, Any], key: str) -> None:
    """Refuse tables with one index in different orders. Rows are paired by position, unlike in pandas."""
    indexes = [
        sample[side].index for side in ("inputs", "targets", "weight") if hasattr(sample.get(side), "iloc")
    ]
    for other in indexes[1:]:
        if not other.equals(indexes[0]) and other.isin(indexes[0]).all() and len(other) == len(indexes[0]):
            raise InputError(
                f"{key}: its tables have the same index in different orders. Put them in one order with "
                ".loc, or drop the index if their rows belong together as they are."
            )


def _source(value: Any, side: str, key: str) -> Any:
    if isinstance(value, Mapping) and "files" in value:
        stored = _stored(value["files"], side, key)
        if stored is None:
            return value
        return ({} if "hits" in value else stored) | dict(value) | {"files": stored["files"]}
    if isinstance(value, Mapping) and value.keys() <= Source.model_fields.keys():
        return value
    return _stored(value, side, key) or value


def _stored(value: Any, side: str, key: str) -> dict[str, Any] | None:
    """Save arrays as a file, and return the source that reads it. Return None for paths and the like."""
    if hasattr(value, "to_parquet"):
        frame = value.rename(columns=str)
        if frame.columns.has_duplicates:
            raise InputError(f"{key}: two columns of the DataFrame have one name. Rename one.")
        try:
            path = _kept(lambda file: frame.to_parquet(file, index=False), ".parquet")
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"{key}: {str(error)[:200]}. Give each column one plain type.") from None
        return {"files": path, "branch": list(frame.columns)}
    if isinstance(value, Mapping) and value and all(map(_is_array, value.values())):
        arrays = {str(name): _as_numpy(part, key) for name, part in value.items()}
    elif isinstance(value, list | tuple) and value and all(getattr(part, "ndim", 0) for part in value[:2]):
        arrays = {f"{side}_{n + 1}": _as_numpy(part, key) for n, part in enumerate(value)}
    elif _is_array(value):
        name = getattr(value, "name", None)  # of a Series
        arrays = {name if isinstance(name, str) else side: _as_numpy(value, key)}
    else:
        return None
    if isinstance(value, list | tuple) and len(arrays) > _MOST_ARRAYS:
        raise InputError(f"{key}: a list stands for several inputs. Stack the events into one array.")
    return {"files": _kept(lambda file: _write_archive(file, arrays), ".npz"), "branch": list(arrays)}


def _is_array(value: Any) -> bool:
    """Return whether a value holds data. A list of different texts, or of existing paths, names files."""
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str | os.PathLike):
        return True
    if isinstance(value, list | tuple):
        return 2 * len(set(map(str, value))) < len(value) and not os.path.isfile(value[0])
    if isinstance(value, str) or not hasattr(value, "__array__"):
        return False
    first = next(iter(value), None) if np.ndim(value) == 1 else None
    return not (isinstance(first, str | os.PathLike) and os.path.isfile(first))


def _as_numpy(value: Any, key: str) -> np.ndarray:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{key}: is no regular array ({str(error)[:120]}). Pad it to one shape.") from None
    if array.dtype.hasobject and all(isinstance(item, str) for item in array.flat):
        array = array.astype(str)
    if array.dtype.hasobject or not array.ndim:
        raise InputError(f"{key}: must hold numbers, or one text, for each event, and none may be missing.")
    return array


def _write_archive(file: Any, arrays: dict[str, np.ndarray]) -> None:
    """Write an .npz file without timestamps, so that equal arrays give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.ascontiguousarray(array), allow_pickle=False)


def _kept(write: Any, suffix: str) -> str:
    with adding_to_cache() as root, tempfile.TemporaryDirectory(dir=root) as scratch:
        written = Path(scratch, "array")
        with written.open("wb") as file:
            write(file)
        path = root / "arrays" / (sha256_of(written)[:24] + suffix)
        path.parent.mkdir(exist_ok=True)
        hold_for_good(path)
        if not path.exists():
            written.replace(path)
    return str(path)
