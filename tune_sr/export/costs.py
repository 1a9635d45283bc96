"""The size and the latency of every round's export, measured in one place once no trial runs."""

import importlib.util
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tune_sr.data.events import flatten
from tune_sr.errors import InputError, SearchError
from tune_sr.export.compact import compacted
from tune_sr.export.formats import export
from tune_sr.export.graph import Graph, Runtime, branches_of
from tune_sr.problem import Problem, seeded, to_bytes
from tune_sr.store.records import Checkpoint
from tune_sr.store.run import Run

BATCH = 256
_MOST_CELLS = 2**24
_FEWEST_REPEATS, _MOST_REPEATS, _SECONDS = 5, 101, 0.4


def interleaved(
    runtimes: Sequence[Runtime], branches: Sequence[np.ndarray], seconds: float = _SECONDS
) -> np.ndarray:
    """Microseconds per event, as (repeats, runtimes). They take turns, so that noise hits all alike."""
    passes: list[list[float]] = []
    while len(passes) <= _FEWEST_REPEATS or (len(passes) <= _MOST_REPEATS and np.sum(passes[1:]) < seconds):
        passes.append([])
        for runtime in runtimes:
            started = time.perf_counter()
            runtime(branches)
            passes[-1].append(time.perf_counter() - started)
    return np.array(passes[1:]) * 1e6 / len(branches[0])  # the first pass warms up


def _batch(problem: Problem) -> np.ndarray:
    facts, validation = problem.facts, problem.parts["validation"]
    events = max(1, min(BATCH, _MOST_CELLS // (facts.inputs.size + facts.targets.size)))
    del problem.parts  # this is the last use of the data, and the runtimes need the room
    with seeded(problem.settings.seed):
        return flatten(validation.take(np.arange(events) % len(validation))[0]).numpy()


def measure_costs(problem: Problem, run: Run, warn: Callable[[str], None]) -> dict[str, Any]:
    winners, facts, cells = run.winners(), problem.facts, _batch(problem)
    exports: list[tuple[bytes, Runtime]] = []
    if importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
        try:
            exports = [
                (one.content, one.runtime)
                for one in (export(problem, *winner, ".onnx") for winner in winners)
            ]
        except (SearchError, InputError) as error:
            warn(f"sizes and latencies are measured in torch, since {error}")
    runtime = "onnxruntime" if exports else "torch"
    for _, result in winners[len(exports) :]:
        model = compacted(problem.load(result["config"]["model"], Checkpoint(**result["checkpoint"])).model)
        exports.append((to_bytes(dict(model.state_dict())), Graph(model, facts).run))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times = interleaved([one for _, one in exports], branches_of(cells, facts))
    finally:
        torch.set_num_threads(threads)
    measured = {}
    for (experiment, result), (content, _), own in zip(winners, exports, times.T, strict=True):
        low, middle, high = np.quantile(own, [0.25, 0.5, 0.75]).tolist()
        measured[experiment.name] = {
            "sha256": result["checkpoint"]["sha256"],
            "export_bytes": len(content),
            "export_bytes_compressed": len(zlib.compress(content)),
            "latency_us": middle,
            "latency_us_low": low,
            "latency_us_high": high,
        }
    return {"runtime": runtime, "batch": len(cells), "repeats": len(times), "experiments": measured}
