"""Build an export, and call it."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.export.targets.c.compiler import BuildError, Compiler, native_flags, run_compiler
from tune_sr.export.targets.c.sources import Sources
from tune_sr.support.processes import scratch_folder


def _pointers(arrays: Sequence[np.ndarray]) -> Any:
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    vars(pointers)["arrays"] = arrays  # The arrays must live as long as their addresses.
    return pointers


def noise_of_seed(seed: int, size: int) -> np.ndarray:
    """Return the noise with which NAME_draw draws: the top 24 bits of the generator SplitMix64's outputs."""

    def mixed(z: np.ndarray) -> np.ndarray:
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        return z ^ (z >> 31)

    steps = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed(mixed(np.array([seed], np.uint64)) + steps) >> 40).astype(np.float32) / 2**24


class Library:
    """A built export, which can be called as a Runtime."""

    def __init__(self, path: Path, sources: Sources) -> None:
        self._loaded = ctypes.CDLL(str(path))
        self._name, self._lists_cells, self._draws = sources.name, sources.lists_cells, sources.draws
        self._inputs, self._outputs = sources.description.inputs, sources.description.outputs

    def new_outputs(self, events: int) -> list[np.ndarray]:
        """Return output arrays that are filled with NaN, so that whatever a call fails to write shows."""
        return [np.full((events, *port.shape), np.nan, np.float32) for port in self._outputs]

    def new_list(self) -> tuple[np.ndarray, np.ndarray]:
        """Return arrays with room for the cells and the energies of any event."""
        size = sum(port.size for port in self._outputs)
        return np.zeros(size, np.uint32), np.zeros(size, np.float32)

    def bind(self, branches: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Callable[[], object]:
        """Return a call of the export on these arrays, with all of Python's work done beforehand."""
        function = self._loaded[f"{self._name}_predict"]
        function.restype = None
        events = ctypes.c_size_t(len(branches[0]))
        return functools.partial(function, self._input_pointers(branches), _pointers(outputs), events)

    def bind_list(
        self, branches: Sequence[np.ndarray], cells: np.ndarray, energies: np.ndarray, seed: int = 0
    ) -> Callable[[], int]:
        """Return a call that lists one event's nonzero fine cells in the arrays of a `new_list`.

        An export that draws takes the seed, and ignores the noise among the branches.
        """
        function = self._loaded[f"{self._name}_{'draw' if self._draws else 'predict_lit'}"]
        function.restype = ctypes.c_size_t
        lists = cells.ctypes.data_as(ctypes.c_void_p), energies.ctypes.data_as(ctypes.c_void_p)
        room, seeds = ctypes.c_size_t(len(cells)), [ctypes.c_uint64(seed)] * self._draws
        return functools.partial(function, self._input_pointers(branches), *seeds, *lists, room)

    def __call__(self, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute the outputs, and check that the first event's list of cells equals its image."""
        outputs = self.new_outputs(len(branches[0]))
        self.bind(branches, outputs)()
        if self._lists_cells or self._draws:
            event, images = [branch[:1] for branch in branches], outputs
            if self._draws:
                event[-1], images = noise_of_seed(0, event[-1].size)[None], self.new_outputs(1)
                self.bind(event, images)()
            image = np.concatenate([output[0].ravel() for output in images])
            if not np.array_equal(self._image_from_list(event), image, equal_nan=True):
                raise ValueError("its list of hit cells differs from its image")
        return outputs

    def _image_from_list(self, branches: Sequence[np.ndarray]) -> np.ndarray:
        cells, energies = self.new_list()
        length = self.bind_list(branches, cells, energies)()
        return np.bincount(cells[:length], energies[:length], minlength=len(cells))

    def _input_pointers(self, branches: Sequence[np.ndarray]) -> Any:
        shapes = [(len(branches[0]), *port.shape) for port in self._inputs]
        if [branch.shape for branch in branches] != shapes:
            raise ValueError(f"the inputs must have the shapes {shapes}")
        return _pointers([np.ascontiguousarray(branch, np.float32) for branch in branches])


def build(sources: Sources, compiler: Compiler, flags: Sequence[str] | None = None) -> Library:
    """Build the export, by default for this processor. The header is included, so that it is checked too."""
    flags = native_flags(compiler) if flags is None else flags
    with scratch_folder() as folder:
        source, header, built = (Path(folder, f"export{suffix}") for suffix in (".c", ".h", ".so"))
        source.write_text(sources.source)
        header.write_text(sources.header)
        files = ["-include", str(header), str(source), "-o", str(built)]
        try:
            run_compiler(compiler, [*flags, "-shared", "-fPIC", *files, "-lm"])
            return Library(built, sources)
        except OSError as error:
            raise BuildError(f"what {compiler[0]} builds cannot be run here: {error}") from None
