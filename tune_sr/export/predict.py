"""Predict on new files, chunk by chunk, into a ROOT TTree."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import uproot

from tune_sr.data.cache import Hits, block_sums
from tune_sr.data.decode import CHUNK_CELLS, Chunk, decode, is_empty
from tune_sr.data.layout import parents
from tune_sr.data.readers import open_file
from tune_sr.data.select import Request
from tune_sr.errors import InputError
from tune_sr.export.graph import Graph
from tune_sr.models.network import compacted
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Source
from tune_sr.store.files import replacing
from tune_sr.store.run import Winner
from tune_sr.training.checkpoint import load_winner

DEFAULT_TREE = "EventTree"


def predict(stored: StoredRun, winner: Winner, files: list[str], output: Path) -> int:
    """Returns the number of events. The output appears only once it is whole."""
    summary, events = stored.summary, 0
    graph = Graph(compacted(load_winner(stored.models, winner).model), stored.task, summary)
    step = max(1, min(1024, CHUNK_CELLS // (summary.inputs.size + summary.targets.size)))
    tree, types = None, dict[str, np.dtype]()
    with replacing(output) as temporary, temporary.open("w+b") as handle, uproot.recreate(handle) as file:
        for chunk, cells in _inputs(stored, files):
            for start in range(0, len(cells), step):
                batch = cells[start : start + step].astype(summary.input_dtype, copy=False)
                columns = stored.task.predicted_branches(summary, graph.run(graph.branches(batch)))
                number = chunk.selection.event_branch
                if number and chunk.numbers is not None and (tree is None or number in types):
                    columns.setdefault(number, chunk.numbers[start : start + step])
                if tree is None:
                    types = {name: np.dtype((one.dtype, one.shape[1:])) for name, one in columns.items()}
                    tree = file.mktree(stored.header.trees["targets"] or DEFAULT_TREE, types)
                if columns.keys() != types.keys():
                    raise InputError(
                        f"{chunk.path} has no event numbers, unlike the files before it. Predict on it apart."
                    )
                tree.extend(columns)
            events += len(cells)
        if tree is None:
            raise InputError(f"--input: no events in {', '.join(files)}.")
    return events


def _inputs(stored: StoredRun, files: list[str]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Files are read as the run's own were. A run that made its inputs from fine images takes those too."""
    summary, inputs = stored.summary, stored.settings.data.inputs
    for path in files:
        with open_file(path) as trees:
            if is_empty(trees):
                continue
            branches = {name for tree in trees.values() for name in tree.columns if tree.entries(name)}
        holds_fine = bool(inputs and inputs.coarsen and not branches.issuperset(summary.inputs.names))
        request = _request(stored, "targets" if holds_fine else "inputs", path, set(trees), branches)
        for chunk in decode(request):
            cells = chunk.values
            if holds_fine:
                parent = parents(summary.inputs, summary.targets)[0]
                cells = block_sums(Hits.of(cells), parent, len(cells), summary.inputs.size)
            yield chunk, cells


def _request(stored: StoredRun, side: str, path: str, trees: set[str], branches: set[str]) -> Request:
    data, layout, tree = stored.settings.data, getattr(stored.summary, side), stored.header.trees[side]
    hits = getattr(getattr(data, side), "hits", None)
    is_named = branches.issuperset(layout.names) or (len(branches) > 1 and not data.dataset)
    source = Source(
        files=[path],
        tree=tree if tree and tree in trees else None,
        branch=list(layout.names) if is_named and not hits else None,
        shape=[list(shape) for shape in layout.shapes],
        hits=hits,
    )
    return Request(source, getattr(stored.task.roles, side), f"the run's data.{side}")
