"""Read the inputs of every entry of a new file, chunk by chunk, whatever the run's cut."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tune_sr.data.decoding.chunks import entry_ranges, is_empty, read_values
from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.decoding.hit_lists import Dropped
from tune_sr.data.layout import Layout
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Tree
from tune_sr.data.selection.branches import select
from tune_sr.data.selection.request import Request, Selection
from tune_sr.data.storage.cache import Hits
from tune_sr.data.storage.coarsening import Coarsening
from tune_sr.errors import InputError, listing
from tune_sr.predict.new_files import holds, request_like_the_runs
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Source


@dataclass(frozen=True)
class InputChunk:
    """A range of a file's entries, which can be read only until the next chunk is asked for."""

    entries: EntryRange
    selection: Selection
    coarsening: Coarsening | None  # set if the inputs are made from the file's fine images
    conditions: np.ndarray | None  # of all the file's entries

    def read(self) -> tuple[np.ndarray, Dropped]:
        """Return the inputs as (events, cells), with NaN where missing, and the energy outside the image."""
        cells, dropped = read_values(self.entries, self.selection)
        if self.coarsening:
            cells = self.coarsening(Hits.of(cells), len(cells))
        if self.conditions is not None:
            cells = np.hstack([cells, self.conditions[self.entries.indices]])
        return cells, dropped


def input_chunks(stored: StoredRun, path: str, tree: str | None = None) -> Iterator[InputChunk]:
    """Yield the file's entries in order. A run that made its inputs from fine images takes those too."""
    summary, inputs = stored.summary, stored.settings.data.inputs
    with open_file(path, keep_empty_rows=True) as trees:
        if is_empty(trees):
            return
        holds_fine = bool(inputs and inputs.coarsen and not holds(trees, summary.inputs.image.names))
        request = request_like_the_runs(stored, "targets" if holds_fine else "inputs", path, trees, tree)
        if is_empty(trees, request.source.tree):
            return
        of_images = select(trees, request, path)
        for_conditions = _conditions_request(summary.inputs.of_conditions, path, trees, of_images)
    coarsening, conditions = None, None
    if inputs and holds_fine:
        coarsening = Coarsening(summary.inputs.image, summary.targets, inputs.noise, stored.settings.seed)
    if for_conditions:
        ranges = entry_ranges(for_conditions, keep_empty_rows=True)
        conditions = np.concatenate([read_values(*one)[0] for one in ranges])
    for entries, selection in entry_ranges(replace(request, lenient=True), keep_empty_rows=True):
        yield InputChunk(entries, selection, coarsening, conditions)


def _conditions_request(
    conditions: Layout, path: str, trees: dict[str, Tree], images: Selection
) -> Request | None:
    """Return the request for a run's conditions: from the images' tree, or another of its length."""
    if not conditions.names:
        return None
    events = trees[images.tree].entries(images.branches[0])
    for name in (images.tree, *trees):
        branches = [trees[name].named(branch) for branch in conditions.names]
        if all(branch and trees[name].entries(branch) == events for branch in branches):
            source = Source(files=[path], tree=name or None, branch=list(conditions.names))
            request = Request(source, "conditions", "the run's data.conditions", lenient=True)
            if (found := select(trees, request, path).layout).sizes != conditions.sizes:
                raise InputError(f"{path} holds {found}, but the run's conditions are {conditions}.")
            return request
    raise InputError(
        f"{path} lacks the run's conditions, {listing(conditions.names)}, which the model needs for each "
        "event. Add them to the file."
    )
