"""Batches on a device. Where a whole split fits, it stays there from trial to trial."""

import hashlib
import tempfile
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from tune_sr.data.events import Batch, Images, each
from tune_sr.data.splits import Split
from tune_sr.support.nested import map_tensors

CPU = torch.device("cpu")
RESIDENT_BYTES = 512 * 2**20  # on a CPU: the most that one split's prepared batches may take
_MOST_SHARED = 3  # forms of one split on disk

T = TypeVar("T")


@dataclass(frozen=True)
class Loader:
    device: torch.device = CPU
    gpu_share: float = 1.0  # of the GPU's memory

    def fits(self, split: Split, bytes_per_event: float) -> bool:
        """Whether a split's prepared batches may stay on the device."""
        if self.device.type == "cuda":
            room = self.gpu_share * torch.cuda.mem_get_info(self.device)[0] / 4
        else:
            room = RESIDENT_BYTES
        return split.repeatable and len(split) * bytes_per_event <= room

    def resident(self, split: Split, form: Hashable, prepare: Callable[[Split], T]) -> T:
        """What `prepare` makes of the split, made once. A split keeps one form at a time."""
        key = (form, self.device)
        if key not in split.resident:
            split.resident.clear()
            split.resident[key] = prepare(split)
        return split.resident[key]

    def batch(self, split: Split, positions: np.ndarray) -> Batch:
        """These events, as dense tensors."""
        whole = self.resident(split, "dense", self._whole)
        if whole is None:
            return self._moved(split.batch(positions))
        index = torch.from_numpy(positions).to(self.device)
        return map_tensors(whole, lambda tensor: tensor.index_select(0, index))

    def _whole(self, split: Split) -> Batch | None:
        if not self.fits(split, 4 * sum(layout.size for layout in split.events.layouts)):
            return None
        return self._moved(split.batch(np.arange(len(split))))

    def _moved(self, batch: Batch) -> Batch:
        return map_tensors(batch, lambda tensor: tensor.to(self.device))


def shared_arrays(split: Split, form: Hashable, prepare: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    """What `prepare` gives.

    Where the split has a shared folder, one process prepares and the others map it.
    """
    if split.shared is None:
        return prepare()
    folder = split.shared / hashlib.sha256(repr(form).encode()).hexdigest()[:16]
    with ExitStack() as stack:
        with suppress(OSError):  # on a full disk each prepares its own
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
        if not folder.is_dir():
            arrays = prepare()
            if len(list(split.shared.glob("*/"))) < _MOST_SHARED:
                _share(arrays, folder)
            return arrays
    return [np.load(path, mmap_mode="c") for path in sorted(folder.iterdir())]


def _share(arrays: list[np.ndarray], folder: Path) -> None:
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as draft,
    ):
        for place, array in enumerate(arrays):
            np.save(f"{draft}/{place:04}.npy", array)
        Path(draft).rename(folder)


def mirrored(images: Images, flip: int) -> Images:
    """Bit 0 of `flip` mirrors the rows, and bit 1 the columns."""

    def mirror(tensor: Tensor) -> Tensor:
        return tensor.flip([axis for bit, axis in ((1, -2), (2, -1)) if flip & bit and tensor.ndim > -axis])

    return each(images, mirror) if flip else images
