"""Export a round, and check the export against the trained model before it is written."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tune_sr.errors import InputError, SearchError
from tune_sr.export import graph as graphs
from tune_sr.export.compact import compacted
from tune_sr.export.graph import Graph, Runtime, branches_of
from tune_sr.problem import Problem, from_bytes, to_bytes
from tune_sr.store.records import Checkpoint
from tune_sr.store.run import Experiment

SUFFIXES = (".onnx", ".pt2", ".pt")
TOLERANCE = 1e-3  # of an event's largest output


@dataclass(frozen=True)
class Export:
    content: bytes
    runtime: Runtime
    graph: Graph
    deviation: float


def kept_inputs(experiment: Experiment) -> np.ndarray:
    content = experiment.pictures()
    if content is None:
        raise InputError(
            f"{experiment.run.location} lacks the events of {experiment.title}. Copy the whole run."
        )
    return np.load(io.BytesIO(content))["inputs"]


def export(problem: Problem, experiment: Experiment, result: dict[str, Any], suffix: str) -> Export:
    values, facts, cells = result["config"]["model"], problem.facts, kept_inputs(experiment)
    network = problem.load(values, Checkpoint(**result["checkpoint"]))
    trained, graph = Graph(network.model, facts), Graph(compacted(network.model), facts)
    example = branches_of(np.resize(cells, (3, cells.shape[1])), facts)

    def onnx(*, traced: bool) -> tuple[bytes, Runtime]:
        content = graphs.to_onnx(graph, example, traced=traced)
        return content, graphs.onnx_runtime(content, graph)

    def program() -> tuple[bytes, Runtime]:
        content = graphs.to_program(graph, example)
        return content, graphs.program_runtime(content, graph)

    def state_dict() -> tuple[bytes, Runtime]:
        content = to_bytes(dict(network.model.state_dict()))
        return content, Graph(
            problem.restore(values, network.state() | {"model": from_bytes(content)}).model, facts
        ).run

    ways: dict[str, list[Callable[[], tuple[bytes, Runtime]]]] = {
        ".onnx": [lambda: onnx(traced=True), lambda: onnx(traced=False)],
        ".pt2": [program],
        ".pt": [state_dict],
    }
    for way in ways[suffix]:
        try:
            content, runtime = way()
            return Export(content, runtime, graph, _deviation(trained, runtime, cells))
        except InputError:
            raise
        except Exception as error:  # exporters raise errors of every type
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    raise SearchError(
        f"{experiment.title} cannot be exported as {suffix} ({cause}). A state dict (.pt) needs no tracing."
    )


def _deviation(trained: Graph, runtime: Runtime, cells: np.ndarray) -> float:
    """The largest difference, over real events, a batch of one and an empty event."""
    empty, worst = np.zeros_like(cells[:1]), 0.0
    for batch in (np.concatenate([cells, empty]), cells[:1], empty):
        branches = branches_of(batch, trained.facts)
        for wanted, found in zip(trained.run(branches), runtime(branches), strict=True):
            if found.shape != wanted.shape or (np.isfinite(found) != np.isfinite(wanted)).any():
                raise ValueError(f"its outputs differ from the trained model's for a batch of {len(batch)}")
            wanted, found = (np.nan_to_num(side).reshape(len(batch), -1) for side in (wanted, found))
            worst = max(
                worst, float((np.abs(found - wanted).max(1) / np.abs(wanted).max(1).clip(1e-6)).max())
            )
    if worst > TOLERANCE:
        raise ValueError(f"its outputs differ from the trained model's by {worst:.2g} of their size")
    return worst
