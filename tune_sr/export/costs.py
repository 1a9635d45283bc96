"""The size and the latency of every round's export, measured in one place once no trial runs."""

import importlib.util
import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tune_sr.data.events import flatten
from tune_sr.data.splits import Split
from tune_sr.errors import InputError, SearchError
from tune_sr.export.checked import export
from tune_sr.export.formats.base import Written
from tune_sr.export.graph import Runtime
from tune_sr.export.trained import Trained, load_trained
from tune_sr.results.stored import StoredRun
from tune_sr.store.records import Cost, Costs
from tune_sr.support.generators import seeded
from tune_sr.training.checkpoint import to_bytes

BATCH = 256
_MOST_CELLS = 2**24
_FEWEST_REPEATS, _MOST_REPEATS, _SECONDS = 5, 101, 0.4


def interleaved(
    runtimes: Sequence[Runtime], branches: Sequence[np.ndarray], seconds: float = _SECONDS
) -> np.ndarray:
    """Microseconds per event, as (repeats, runtimes). They take turns, so that noise hits all alike."""

    def one_pass() -> list[float]:
        times = []
        for runtime in runtimes:
            started = time.perf_counter()
            runtime(branches)
            times.append(time.perf_counter() - started)
        return times

    one_pass()  # to warm up
    passes = [one_pass() for _ in range(_FEWEST_REPEATS)]
    while len(passes) < _MOST_REPEATS and np.sum(passes) < seconds:
        passes.append(one_pass())
    return np.array(passes) * 1e6 / len(branches[0])


def timing_batch(validation: Split, seed: int) -> np.ndarray:
    """(events, cells)."""
    cells = sum(layout.size for layout in validation.events.layouts)
    events = max(1, min(BATCH, _MOST_CELLS // cells))
    with seeded(seed):
        return flatten(validation.take(np.arange(events) % len(validation))[0]).numpy()


def measure_costs(stored: StoredRun, cells: np.ndarray, warn: Callable[[str], None]) -> Costs:
    """`cells` comes from `timing_batch`."""
    networks = [load_trained(stored, winner) for winner in stored.winners]
    in_onnx = _in_onnx(networks, warn)
    exports = in_onnx or [_in_torch(trained) for trained in networks]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times = interleaved([written.runtime for written in exports], networks[0].graph.branches(cells))
    finally:
        torch.set_num_threads(threads)
    measured = {}
    for winner, written, own in zip(stored.winners, exports, times.T, strict=True):
        low, middle, high = np.quantile(own, [0.25, 0.5, 0.75]).tolist()
        measured[winner.experiment.name] = Cost(
            sha256=winner.result.checkpoint.sha256,
            export_bytes=len(written.content),
            export_bytes_compressed=len(zlib.compress(written.content)),
            latency_us=middle,
            latency_us_low=low,
            latency_us_high=high,
        )
    runtime = "onnxruntime" if in_onnx else "torch"
    return Costs(runtime=runtime, batch=len(cells), repeats=len(times), experiments=measured)


def _in_onnx(networks: list[Trained], warn: Callable[[str], None]) -> list[Written]:
    """All of them, or none."""
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
        return []
    try:
        return [export(trained, ".onnx").written for trained in networks]
    except (SearchError, InputError) as error:
        warn(f"sizes and latencies are measured in torch, since {error}")
        return []


def _in_torch(trained: Trained) -> Written:
    return Written(to_bytes(dict(trained.graph.model.state_dict())), trained.graph.run)
