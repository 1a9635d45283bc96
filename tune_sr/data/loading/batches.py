"""Load batches onto a device. A split that fits there stays from trial to trial."""

import hashlib
import tempfile
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tune_sr.data.layout import Layout
from tune_sr.data.loading.events import Batch, Images, each, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.support import heartbeat
from tune_sr.support.locks import exclusively
from tune_sr.support.nested import map_tensors, tensors_in

CPU = torch.device("cpu")
RESIDENT_BYTES = 512 * 2**20  # on a CPU: the most that one split's prepared batches may take
_MOST_SHARED = 3  # the most forms of one split that are shared through the disk
ROWS, COLUMNS = 1, 2  # the bits of a flip

T = TypeVar("T")


@dataclass(frozen=True)
class Loader:
    device: torch.device = CPU
    gpu_share: float = 1.0  # of the GPU's memory

    def fits(self, split: Split, bytes_per_event: float) -> bool:
        """Return whether a split's prepared batches may stay on the device."""
        if self.device.type == "cuda":
            room = self.gpu_share * torch.cuda.mem_get_info(self.device)[0] / 4
        else:
            room = RESIDENT_BYTES
        return split.repeatable and len(split) * bytes_per_event <= room

    def resident(self, split: Split, form: Hashable, prepare: Callable[[Split], T]) -> T:
        """Return `prepare(split)`, and cache it under `form`. A split caches one form at a time."""
        key = (form, self.device)
        if key not in split.resident:
            split.resident.clear()
            with heartbeat.excused():  # this may wait for another process, and runs no user's code
                split.resident[key] = prepare(split)
        return split.resident[key]

    def batch(self, split: Split, positions: np.ndarray) -> Batch:
        """Return the events at these positions as dense tensors on the device."""
        whole = self.resident(split, "dense", self._whole)
        if whole is None:
            return map_tensors(split.batch(positions), self.moved)
        index = self.moved(torch.from_numpy(positions))
        return map_tensors(whole, lambda tensor: tensor.index_select(0, index))

    def _whole(self, split: Split) -> Batch | None:
        if not self.fits(split, 4 * sum(layout.size for layout in split.events.layouts)):
            return None
        whole = None
        for positions in split.chunks():  # so that the host never holds more than a piece for the device
            piece = map_tensors(split.batch(positions), self.moved)
            whole = whole or map_tensors(piece, lambda part: part.new_empty(len(split), *part.shape[1:]))
            for tensor, part in zip(tensors_in(whole), tensors_in(piece), strict=True):
                tensor[positions[0] : positions[-1] + 1] = part
        return whole

    def moved(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device. Pinning it first lets the copy overlap with the GPU's work."""
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def empty(self, *shape: int) -> Tensor:
        """Allocate float32. On a CPU, NumPy's huge pages make the tensor twice as quick to fill."""
        if self.device == CPU:
            return torch.from_numpy(np.empty(shape, np.float32))
        return torch.empty(shape, device=self.device)

    def shared(self, split: Split, form: Hashable, prepare: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Return `prepare()`. On CPUs, one process calls it and the node's others map the result."""
        if split.shared is None or self.device != CPU:
            return prepare()
        folder = split.shared / hashlib.sha256(repr(form).encode()).hexdigest()[:16]
        with ExitStack() as stack:
            with suppress(OSError):  # on a full disk each prepares its own
                stack.enter_context(exclusively(folder))
            if not folder.is_dir():
                tensors = prepare()
                if len(list(split.shared.glob("*/"))) < _MOST_SHARED:
                    _share(tensors, folder)
                return tensors
        return [torch.from_numpy(np.load(path, mmap_mode="c")) for path in sorted(folder.iterdir())]


def _share(tensors: list[Tensor], folder: Path) -> None:
    with (
        suppress(OSError),
        tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as draft,
    ):
        for place, tensor in enumerate(tensors):
            np.save(f"{draft}/{place:04}.npy", tensor.numpy())
        Path(draft).rename(folder)


def mirrors_of(summary: DataSummary) -> int:
    """Return the bits of the axes that a run may mirror."""
    return int(summary.fitted["mirrors"][0])


def mirrored(images: Images, flip: int, layout: Layout | None = None) -> Images:
    """Mirror the rows, the columns or both, as the bits of `flip` say.

    Lists of numbers stay as they are, unless their `layout` says that they hold layers.
    """
    if flip and layout and layout.planes:
        return flatten(mirrored(layout.images(images), flip))

    def mirror(tensor: Tensor) -> Tensor:
        axes = ((ROWS, -2), (COLUMNS, -1))
        return tensor.flip([axis for bit, axis in axes if flip & bit and tensor.ndim > 2])

    return each(images, mirror) if flip else images
