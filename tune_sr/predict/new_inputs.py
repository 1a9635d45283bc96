"""Read the inputs of every entry of a new file, chunk by chunk, whatever the run's cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tune_sr.data.decoding.chunks import entry_ranges, is_empty, read_values
from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.decoding.hit_lists import Dropped
from tune_sr.data.layout import parents
from tune_sr.data.readers import open_file
from tune_sr.data.selection.request import Selection
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage.cache import Hits, block_sums
from tune_sr.predict.new_files import holds, request_like_the_runs
from tune_sr.results.stored import StoredRun


@dataclass(frozen=True)
class InputChunk:
    """A range of a file's entries, which can be read only until the next chunk is asked for."""

    entries: EntryRange
    selection: Selection
    summary: DataSummary
    holds_fine: bool  # whether the inputs are made by summing the file's fine images

    def read(self) -> tuple[np.ndarray, Dropped]:
        """Return the inputs as (events, cells), with NaN where missing, and the energy outside the image."""
        cells, dropped = read_values(self.entries, self.selection)
        if self.holds_fine:
            parent = parents(self.summary.inputs, self.summary.targets)[0]
            cells = block_sums(Hits.of(cells), parent, len(cells), self.summary.inputs.size)
        return cells, dropped


def input_chunks(stored: StoredRun, path: str, tree: str | None = None) -> Iterator[InputChunk]:
    """Yield the file's entries in order. A run that made its inputs from fine images takes those too."""
    summary, inputs = stored.summary, stored.settings.data.inputs
    with open_file(path, keep_empty_rows=True) as trees:
        if is_empty(trees):
            return
        holds_fine = bool(inputs and inputs.coarsen and not holds(trees, summary.inputs.names))
        request = request_like_the_runs(stored, "targets" if holds_fine else "inputs", path, trees, tree)
        if is_empty(trees, request.source.tree):
            return
    for entries, selection in entry_ranges(replace(request, lenient=True), keep_empty_rows=True):
        yield InputChunk(entries, selection, summary, holds_fine)
