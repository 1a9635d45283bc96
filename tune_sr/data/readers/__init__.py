"""Open a data file with the reader of its format.

The format is recognised by the file's first bytes. A text table has no such signature, so its name decides.
"""

import bz2
import functools
import gzip
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from tune_sr.data.readers import arrays
from tune_sr.data.readers.base import Tree
from tune_sr.data.readers.recent import remembered
from tune_sr.errors import InputError, require
from tune_sr.support.remote import is_url, open_url

_TEXT_ENDINGS = (".csv", ".tsv", ".txt", ".dat", ".data", ".tab")
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Name the place at which a file turns out to be damaged. The libraries raise errors of every type."""
    try:
        yield
    except (InputError, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{where}: cannot be read ({cause}). If it is damaged or cut off, copy it again."
        ) from None


def _is_hdf5(magic: bytes, path: str) -> bool:
    return magic.startswith(b"\x89HDF") or (bool(magic) and path.endswith((".h5", ".hdf5")))


def _hdf5() -> ModuleType:
    require("h5py", "hdf5", "Reading HDF5")
    from tune_sr.data.readers import hdf5

    return hdf5


def linked_files(path: str) -> list[str]:
    """Return the other files whose contents are read as this file's. Only a local HDF5 file can have any."""
    if is_url(path):
        return []
    with reading(path), open(path, "rb") as file:
        return _hdf5().linked_files(file, path) if _is_hdf5(file.read(8), path) else []


@contextmanager
def open_file(path: str, keep_empty_rows: bool = False) -> Iterator[dict[str, Tree]]:
    """Yield the file's trees by name. A format without trees has one, named ''.

    In a text table, a row of empty cells may be a spreadsheet's spacing or an event whose values are all
    missing. It is passed over, unless each row must keep its place: then `keep_empty_rows` makes it an event.
    """
    with ExitStack() as stack:
        with reading(path):
            file = stack.enter_context(open_url(path) if is_url(path) else open(path, "rb"))  # noqa: SIM115
            magic = file.read(8)
            file.seek(0)
            if magic.startswith(b"root"):
                from tune_sr.data.readers import root  # uproot is slow to import

                trees = root.open_trees(file, path, stack)
            elif _is_hdf5(magic, path):
                trees = _hdf5().open_trees(file, path, stack)
            elif magic.startswith(b"PAR1"):
                from tune_sr.data.readers import parquet

                trees = {"": parquet.ParquetTree(file, path)}
            elif path.lower().endswith((".xlsx", ".xls", ".ods")):
                raise InputError(f"{path} is a spreadsheet's own file. Save it as 'CSV UTF-8'.")
            elif magic.startswith(b"\x93NUMPY"):
                trees = arrays.open_npy(file)
            elif magic.startswith(b"PK"):
                trees = arrays.open_npz(file, stack)
            else:
                trees = _open_stream(file, path, magic, keep_empty_rows, stack)
        yield trees


def _open_stream(
    file: Any, path: str, magic: bytes, keep_empty_rows: bool, stack: ExitStack
) -> dict[str, Tree]:
    """Open one of the formats that may be compressed as a whole: IDX, or a text table."""
    name = path.partition("?")[0].lower() if is_url(path) else path.lower()
    unpack = next((own for start, own in _COMPRESSIONS.items() if magic.startswith(start)), None)
    if unpack:
        file, name = stack.enter_context(unpack(file)), re.sub(r"\.(gz|bz2|xz)$", "", name)
        magic = file.read(8)
        file.seek(0)
    if len(magic) == 8 and magic.startswith(b"\0\0") and magic[2] in arrays.IDX_TYPES:
        return arrays.open_idx(file)
    if not magic:
        raise InputError(f"{path} is empty (0 bytes). Check the path, or copy the file again.")
    if not name.endswith(_TEXT_ENDINGS):
        advice = "Unpack it first" if unpack else "Check the path, or copy the file again"
        raise InputError(
            f"{path} is not a ROOT, HDF5, NumPy, IDX, Parquet or CSV file. {advice}. "
            f"A text table's name ends in one of {', '.join(_TEXT_ENDINGS)}."
        )
    from tune_sr.data.readers import text

    read = functools.partial(text.open_text, file, path, keep_empty_rows)
    return read() if is_url(path) else remembered(path, read, keep_empty_rows)
