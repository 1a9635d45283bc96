"""Predict on new files, chunk by chunk, into a ROOT TTree."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import uproot
from torch import nn

from tune_sr.data.cache import Hits, block_sums
from tune_sr.data.decode import CHUNK_CELLS, Chunk, decode, is_empty
from tune_sr.data.layout import parents
from tune_sr.data.readers import open_file
from tune_sr.data.select import Request, Role
from tune_sr.errors import InputError
from tune_sr.export.compact import compacted
from tune_sr.export.graph import Graph, branches_of
from tune_sr.problem import Problem
from tune_sr.spec.data import Source
from tune_sr.store.files import replacing

DEFAULT_TREE = "EventTree"


def predict(problem: Problem, model: nn.Module, files: list[str], output: Path, trees: dict[str, str]) -> int:
    """Returns the number of events. The output appears only once it is whole."""
    facts, events = problem.facts, 0
    graph = Graph(compacted(model), facts)
    step = max(1, min(1024, CHUNK_CELLS // (facts.inputs.size + facts.targets.size)))
    tree, names = None, dict[str, np.dtype]()
    with replacing(output) as temporary, temporary.open("w+b") as handle, uproot.recreate(handle) as file:
        for chunk, cells in _inputs(problem, files, trees):
            for start in range(0, len(cells), step):
                columns = _columns(graph, cells[start : start + step].astype(facts.input_dtype, copy=False))
                number = chunk.selection.event_branch
                if number and chunk.numbers is not None and (tree is None or number in names):
                    columns.setdefault(number, chunk.numbers[start : start + step])
                if tree is None:
                    names = {
                        name: np.dtype((column.dtype, column.shape[1:])) for name, column in columns.items()
                    }
                    tree = file.mktree(trees["targets"] or DEFAULT_TREE, names)
                if columns.keys() != names.keys():
                    raise InputError(
                        f"{chunk.path} has no event numbers, unlike the files before it. Predict on it apart."
                    )
                tree.extend(columns)
            events += len(cells)
    return events


def _columns(graph: Graph, cells: np.ndarray) -> dict[str, np.ndarray]:
    facts, outputs = graph.facts, graph.run(branches_of(cells, graph.facts))
    if not facts.classes:
        return dict(zip(facts.targets.names, outputs, strict=True))
    return {
        facts.targets.names[0]: np.array(facts.classes)[outputs[0].argmax(1)],
        "probabilities": outputs[0],
    }


def _inputs(problem: Problem, files: list[str], trees: dict[str, str]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Files are read as the run's own were. A run that made its inputs from fine images takes those too."""
    facts, data, found = problem.facts, problem.settings.data, False
    for path in files:
        with open_file(path) as present:
            branches = {name for tree in present.values() for name in tree.columns if tree.entries(name)}
            if is_empty(present):
                continue
        summed = bool(data.inputs and data.inputs.coarsen and not branches.issuperset(facts.inputs.names))
        side, layout = ("targets", facts.targets) if summed else ("inputs", facts.inputs)
        hits = getattr(getattr(data, side), "hits", None)
        named = branches.issuperset(layout.names) or (len(branches) > 1 and not data.dataset)
        source = Source(
            files=[path],
            tree=trees[side] if trees[side] in present and trees[side] else None,
            branch=list(layout.names) if named and not hits else None,
            shape=[list(shape) for shape in layout.shapes],
            hits=hits,
        )
        role: Role = "features" if facts.classes else "fine" if summed else "coarse"
        for chunk in decode(Request(source, role, f"the run's data.{side}")):
            cells, found = chunk.values, True
            if summed:
                cells = block_sums(
                    Hits.of(cells), parents(facts.inputs, facts.targets)[0], len(cells), facts.inputs.size
                )
            yield chunk, cells
    if not found:
        raise InputError(f"--input: no events in {', '.join(files)}.")
