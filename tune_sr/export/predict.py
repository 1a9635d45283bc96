"""Predict on new files, chunk by chunk, into a ROOT TTree."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import uproot

from tune_sr.compression.weights import LAYERS
from tune_sr.data.cache import Hits, block_sums
from tune_sr.data.decode import CHUNK_CELLS, is_empty, read_values, spans
from tune_sr.data.hit_lists import Dropped
from tune_sr.data.layout import parents
from tune_sr.data.readers import open_file
from tune_sr.data.readers.base import Ragged
from tune_sr.data.span import Span
from tune_sr.errors import InputError, suggest
from tune_sr.export.graph import Graph
from tune_sr.export.new_files import holds, request_like_the_runs
from tune_sr.models.network import compacted
from tune_sr.models.noise import Noise
from tune_sr.results.stored import StoredRun
from tune_sr.store.files import replacing
from tune_sr.store.run import Winner
from tune_sr.training.checkpoint import load_winner

DEFAULT_TREE = "EventTree"

Columns = dict[str, Any]  # NumPy's or Awkward's arrays


@dataclass
class Tally:
    is_drawn: bool = False  # with random numbers
    events: int = 0
    undefined: int = 0  # with NaN among their inputs, and so as their predictions
    dropped: Dropped = field(default_factory=Dropped)


def predict(
    stored: StoredRun, winner: Winner, files: list[str], output: Path, keep: Sequence[str] = (), seed: int = 0
) -> Tally:
    """For every entry, whatever the run's cut. The output appears only once it is whole."""
    graph = Graph(compacted(load_winner(stored.models, winner).deployed()), stored.task, stored.summary)
    if graph.noise_size:
        _compute_in_double(graph)
    tree, types, tally = None, Columns(), Tally(is_drawn=bool(graph.noise_size))
    noise = Noise(seed, graph.noise_size)
    with replacing(output) as temporary, temporary.open("w+b") as handle, uproot.recreate(handle) as file:
        for span, number, cells in _inputs(stored, files, tally):
            copied = {name: _spectator(span, name) for name in keep}
            if number and number not in copied and (tree is None or number in types):
                copied[number] = np.asarray(span.read(number), np.int64)
            for columns in _batches(graph, noise, cells, copied, tally):
                if tree is None:
                    types = {name: _branch_type(values) for name, values in columns.items()}
                    tree = file.mktree(stored.header.trees["targets"] or DEFAULT_TREE, types)
                if columns.keys() != types.keys():
                    raise InputError(
                        f"{span.path} has no event numbers, unlike the files before it. Predict on it apart."
                    )
                if any(_branch_type(columns[name]) != types[name] for name in keep):
                    raise InputError(
                        f"--keep: a branch changes its type in {span.path}. Predict on that file apart."
                    )
                tree.extend(columns)
        if tree is None:
            raise InputError(f"--input: no events in {', '.join(files)}.")
    return tally


def _compute_in_double(graph: Graph) -> None:
    """A float's last digit depends on the batch's size, and can tip a draw. Fixed point rounds to floats."""
    for layer in graph.double().modules():
        if isinstance(layer, LAYERS):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            layer.register_forward_hook(lambda _, inputs, output: output.double())


def _batches(
    graph: Graph, noise: Noise, cells: np.ndarray, copied: Columns, tally: Tally
) -> Iterator[Columns]:
    summary = graph.summary
    step = max(1, min(1024, CHUNK_CELLS // (summary.inputs.size + summary.targets.size)))
    for start in range(0, len(cells), step):
        batch = cells[start : start + step]
        undefined = ~np.isfinite(batch).all(1)
        outputs = graph.run(graph.branches(np.where(undefined[:, None], 0, batch), noise))
        for output in outputs:
            output[undefined] = np.nan
        predicted = graph.task.predicted_branches(summary, outputs)
        columns = {
            f"predicted_{name}" if name in copied else name: _writable(own) for name, own in predicted.items()
        }
        tally.events += len(batch)
        tally.undefined += int(undefined.sum())
        yield columns | {name: values[start : start + step] for name, values in copied.items()}


def _writable(values: np.ndarray) -> Any:
    return ak.Array(values.tolist()) if values.dtype.kind == "U" else values


def _branch_type(values: Any) -> Any:
    return values.type.content if isinstance(values, ak.Array) else np.dtype((values.dtype, values.shape[1:]))


def _spectator(span: Span, name: str) -> Any:
    if not span.tree.named(name):
        raise InputError(f"--keep: {span.path} has no branch '{name}'. {suggest(name, span.tree.columns)}")
    values = span.read(name)
    if not isinstance(values, Ragged):
        return _writable(values.astype(values.dtype.newbyteorder("=")))
    if len(values.lengths) > 1:
        raise InputError(
            f"--keep: {name} holds nested lists, which cannot be written to a TTree. Leave it out."
        )
    return ak.unflatten(values.values, values.lengths[0])


def _inputs(
    stored: StoredRun, files: list[str], tally: Tally
) -> Iterator[tuple[Span, str | None, np.ndarray]]:
    """With the branch of the event numbers. A run that made its inputs from fine images takes those too."""
    summary, inputs = stored.summary, stored.settings.data.inputs
    for path in files:
        with open_file(path) as trees:
            if is_empty(trees):
                continue
            holds_fine = bool(inputs and inputs.coarsen and not holds(trees, summary.inputs.names))
            request = request_like_the_runs(stored, "targets" if holds_fine else "inputs", path, trees)
        for span, selection in spans(request):
            cells, dropped = read_values(span, selection)
            tally.dropped += dropped
            if holds_fine:
                parent = parents(summary.inputs, summary.targets)[0]
                cells = block_sums(Hits.of(cells), parent, len(cells), summary.inputs.size)
            yield span, selection.event_branch, cells
