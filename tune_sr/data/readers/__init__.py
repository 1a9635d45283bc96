"""One reader for each file format.

The format is told by a file's first bytes. CSV has none, and goes by its name.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from tune_sr.data.readers import arrays
from tune_sr.data.readers.base import Tree
from tune_sr.errors import InputError, require
from tune_sr.support.remote import is_url, open_url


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
def open_file(path: str) -> Iterator[dict[str, Tree]]:
    """The file's trees, by name. A format without trees has one, named ''."""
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
                from tune_sr.data.readers import tables

                trees = tables.open_parquet(file, path)
            elif path.lower().endswith((".xlsx", ".xls", ".ods")):
                raise InputError(f"{path} is a spreadsheet's own file. Save it as 'CSV UTF-8'.")
            elif magic.startswith(b"\x93NUMPY"):
                trees = arrays.open_npy(file, stack)
            elif magic.startswith(b"PK"):
                trees = arrays.open_npz(file, stack)
            elif magic.startswith(b"\x1f\x8b"):
                trees = arrays.open_gzipped_idx(file, stack)
            elif len(magic) == 8 and magic.startswith(b"\0\0") and magic[2] in arrays.IDX_TYPES:
                trees = arrays.open_idx(file, stack)
            elif magic and path.partition("?")[0].lower().endswith((".csv", ".tsv", ".txt")):
                from tune_sr.data.readers import text

                trees = text.open_csv(file, path)
            else:
                state = (
                    "is not a ROOT, HDF5, NumPy, IDX, Parquet or CSV file" if magic else "is empty (0 bytes)"
                )
                raise InputError(f"{path} {state}. Check the path, or copy the file again.")
        yield trees
