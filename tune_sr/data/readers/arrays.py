"""Stream plain arrays whose first axis is the event: .npy, .npz and IDX files."""

import math
import struct
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

import numpy as np

from tune_sr.data.readers.base import KINDS, Column, Tree

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ONLY = "values"  # the branch name of a file that holds one unnamed array


@dataclass
class _Array:
    stream: IO[bytes]
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool = False
    _whole: np.ndarray | None = None

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self.fortran:
            return self._entries(start, stop).reshape(stop - start, *self.shape[1:])
        if self._whole is None:  # in Fortran order an event's values are spread over the whole file
            self._whole = self._entries(0, self.shape[0]).reshape(self.shape, order="F")
        return self._whole[start:stop]

    def _entries(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.stream.seek(self.offset + start * width)
        raw = self.stream.read((stop - start) * width)
        if len(raw) < (stop - start) * width:
            raise EOFError(f"the file ends in entry {start + len(raw) // width} of {self.shape[0]}")
        if stop == self.shape[0]:
            self.stream.read(1)  # reaching the end makes gzip verify its checksum
        return np.frombuffer(raw, self.dtype)


class _Arrays(Tree):
    def __init__(self, arrays: dict[str, _Array]) -> None:
        self._arrays = arrays
        self.columns = {
            name: Column.of(array.shape[1:], array.dtype)
            for name, array in arrays.items()
            if array.shape
            and array.dtype.kind in KINDS
            and (array.dtype.kind in "biuf" or len(array.shape) == 1)
        }

    def entries(self, column: str) -> int:
        return self._arrays[column].shape[0]

    def read(self, column: str, start: int, stop: int) -> np.ndarray:
        values = self._arrays[column].read(start, stop)
        return np.char.decode(values) if values.dtype.kind == "S" else values


def _npy(stream: IO[bytes]) -> _Array:
    formats = np.lib.format
    is_first_version = formats.read_magic(stream) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    return _Array(stream, stream.tell(), dtype, shape, fortran)


def open_npy(file: BinaryIO) -> dict[str, Tree]:
    return {"": _Arrays({_ONLY: _npy(file)})}


def open_npz(file: BinaryIO, stack: ExitStack) -> dict[str, Tree]:
    archive = stack.enter_context(zipfile.ZipFile(file))
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {"": _Arrays({name[:-4]: _npy(stack.enter_context(archive.open(name))) for name in members})}


def open_idx(file: Any) -> dict[str, Tree]:
    _, code, axes = struct.unpack(">HBB", file.read(4))
    shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    return {"": _Arrays({_ONLY: _Array(file, file.tell(), np.dtype(IDX_TYPES[code]), shape)})}
