"""Make coarse images by summing the cells of fine ones, with noise if the space asks for it."""

from collections.abc import Iterator

import numpy as np

from tune_sr.data.decoding.chunks import CHUNK_CELLS, Chunk
from tune_sr.data.layout import Layout, coarsened, parents
from tune_sr.data.parts import with_parts_to_coarsen
from tune_sr.data.selection.request import Selection
from tune_sr.data.storage.cache import Cached, Hits, block_sums, cached_chunks
from tune_sr.errors import InputError
from tune_sr.spec.data import Data, Source


class Coarsening:
    """Sums fine cells into coarse ones, and adds Gaussian noise.

    An event's noise follows from the seed and its fine image, so it is the same in any file and chunk.
    """

    def __init__(self, coarse: Layout, fine: Layout, noise: float | list[float] | None, seed: int) -> None:
        if isinstance(noise, list) and len(noise) != len(coarse.layers):
            raise InputError(
                f"data.inputs.noise has {len(noise)} values, but the coarse image {coarse} has "
                f"{len(coarse.layers)} layers. Give one value for all layers, or one for each."
            )
        self._parent, self._seed = parents(coarse, fine)[0], seed
        self._widths = coarse.of_each_cell(np.broadcast_to(noise or 0, len(coarse.layers))).astype(np.float32)

    def __call__(self, fine: Hits, events: int) -> np.ndarray:
        """Return the coarse images as (events, cells)."""
        cells = block_sums(fine, self._parent, events, len(self._widths)).astype(np.float32)
        if self._widths.any():
            for event, content in zip(cells, fine.hashes(events).tolist(), strict=True):
                generator = np.random.default_rng([self._seed, content])
                event += self._widths * generator.standard_normal(len(event), np.float32)
        return cells


def cached_coarse(fine: Cached, inputs: Source, data: Data, seed: int) -> Cached:
    """Cache the coarse images that `inputs.coarsen` and `inputs.noise` make of the fine ones."""
    assert inputs.coarsen
    fine_layout = with_parts_to_coarsen(fine.layout, inputs.coarsen, data)
    layout = coarsened(fine_layout, inputs.coarsen, on_cylinder=data.cylinder is not None)

    def chunks() -> Iterator[Chunk]:
        coarsening = Coarsening(layout, fine_layout, inputs.noise, seed)
        step, done = max(1, CHUNK_CELLS // fine.layout.size), 0
        for path, events in fine.files:
            for start in range(done, done + events, step):
                indices = np.arange(start, min(start + step, done + events))
                cells = coarsening(fine.hits(indices), len(indices))
                yield Chunk(path, Selection(fine.tree, layout), cells, None)
            done += events

    noise = (inputs.noise, seed) if inputs.noise else ()
    return cached_chunks((fine.key, inputs.coarsen, fine_layout.parts, *noise), chunks)
