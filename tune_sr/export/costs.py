"""Measure the size and the latency of every round's export, in one process once no trial runs."""

import importlib.util
import os
import re
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import nn

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images, flatten
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError, SearchError
from tune_sr.export.check import deviation, export
from tune_sr.export.targets.base import Written
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.compiler import NO_COMPILER, find_compiler
from tune_sr.export.targets.c.library import Library, build
from tune_sr.export.targets.torch_program import smallest_module
from tune_sr.export.timing import Batch, TimedJob, c_job, one_by_one, runtime_job, taking_turns
from tune_sr.export.trained import Trained, load_trained
from tune_sr.graph.capture import capture
from tune_sr.graph.nodes import UnsupportedError
from tune_sr.graph.passes.count import Macs, count_macs
from tune_sr.results.stored import StoredRun
from tune_sr.store.records import Cost, Costs
from tune_sr.support.generators import seeded
from tune_sr.training.checkpoint import to_bytes

BATCH = 256
_MOST_CELLS = 2**24
_MOST_C_WEIGHTS = 2_000_000
_SINGLE_EVENTS = 16
_SECONDS = 0.5
_AT_A_TIME = 7
_TORCH = "torch"


def multiply_accumulates(model: nn.Module, inputs: Images) -> Macs:
    """Return the multiply-accumulates that the model spends on its weights, as the mean over these events."""
    return count_macs(capture(partial(call, model), inputs))


def timing_batch(validation: Split, seed: int) -> np.ndarray:
    """Return the validation inputs that are timed, as (events, cells), from all over the files."""
    cells = sum(layout.size for layout in validation.events.layouts)
    events = max(1, min(BATCH, _MOST_CELLS // cells))
    with seeded(seed):
        return flatten(validation.take(validation.evenly_spaced(events))[0]).numpy()


def costs_of_run(
    stored: StoredRun, cells: np.ndarray, warn: Callable[[str], None], *, with_onnx: bool = True
) -> Costs:
    """Measure the winners in small groups, to bound the memory. The first is in each, and sets its clock."""
    first, *others = stored.winners
    costs: Costs | None = None
    for start in range(0, max(1, len(others)), _AT_A_TIME):
        networks = [load_trained(stored, one) for one in (first, *others[start : start + _AT_A_TIME])]
        group = measure_costs(networks, cells, warn, with_onnx=with_onnx)
        if costs and group.runtime != costs.runtime:
            return costs_of_run(stored, cells, warn, with_onnx=False)
        with_onnx = group.runtime != _TORCH
        costs = _joined(costs, group, first.experiment.name) if costs else group
    assert costs is not None
    return costs


def _joined(costs: Costs, group: Costs, shared: str) -> Costs:
    before, now = costs.experiments[shared].model_dump(), group.experiments[shared].model_dump()
    medians = {name: re.sub("_(low|high)$", "", name) for name in now if name.startswith("latency")}
    factors = {name: float(np.nan_to_num(before[of] / now[of], nan=1)) for name, of in medians.items()}
    experiments = dict(costs.experiments)
    for name, cost in group.experiments.items():
        scaled = {column: factor * getattr(cost, column) for column, factor in factors.items()}
        experiments.setdefault(name, cost.model_copy(update=scaled))
    repeats, why_no_c = min(costs.repeats, group.repeats), costs.why_no_c or group.why_no_c
    return costs.model_copy(update={"repeats": repeats, "experiments": experiments, "why_no_c": why_no_c})


def measure_costs(
    networks: list[Trained],
    cells: np.ndarray,
    warn: Callable[[str], None],
    *,
    with_c: bool = True,
    with_onnx: bool = True,
) -> Costs:
    """Measure these networks in turns, on the cells of `timing_batch`."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as compilers:
        builds = _CBuilds(networks if with_c else [], compilers)  # They go on beside the other exports.
        in_onnx = _in_onnx(networks, warn) if with_onnx else []
        exports = in_onnx or [_in_torch(trained) for trained in networks]
        libraries = builds.checked()
    jobs = _jobs(exports, libraries, networks[0].model.branches(cells))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times = taking_turns(list(jobs.values()), _SECONDS)
    finally:
        torch.set_num_threads(threads)
    latencies: list[dict[str, float]] = [{} for _ in networks]
    for (number, column), own in zip(jobs, times.T, strict=True):
        low, middle, high = np.quantile(own, [0.25, 0.5, 0.75]).tolist()
        latencies[number] |= {column: middle, f"{column}_low": low, f"{column}_high": high}
    measured = {}
    for trained, written, own_latencies in zip(networks, exports, latencies, strict=True):
        measured[trained.winner.experiment.name] = Cost(
            sha256=trained.winner.result.checkpoint.sha256,
            export_bytes=len(written.content),
            export_bytes_compressed=len(zlib.compress(written.content)),
            **own_latencies,
        )
    return Costs(
        runtime="onnxruntime" if in_onnx else _TORCH,
        batch=len(cells),
        repeats=len(times),
        experiments=measured,
        why_no_c=builds.why_not,
    )


def _jobs(
    exports: list[Written], libraries: dict[int, Library], batch: Batch
) -> dict[tuple[int, str], TimedJob]:
    """Return the jobs to time, by the winner's place and the column that each fills."""
    singles, jobs = one_by_one(batch, _SINGLE_EVENTS), {}
    for number, written in enumerate(exports):
        assert written.runtime is not None
        jobs[number, "latency_us"] = runtime_job(written.runtime, [batch])
        jobs[number, "latency_single_us"] = runtime_job(written.runtime, singles)
    outputs: list[np.ndarray] = []
    for number, library in libraries.items():
        outputs = outputs or library.new_outputs(len(batch[0]))
        jobs[number, "latency_c_us"] = c_job(library, [batch], outputs)
        jobs[number, "latency_c_single_us"] = c_job(library, singles, outputs)
    return jobs


class _CBuilds:
    """The winners' C exports. Whatever keeps one from being timed leaves the search unharmed."""

    def __init__(self, networks: list[Trained], compilers: ThreadPoolExecutor) -> None:
        self._networks = networks
        self._builds: dict[int, Future[Library]] = {}
        compiler = find_compiler()
        self.why_not = None if compiler else NO_COMPILER
        if compiler is None:
            return
        for number, trained in enumerate(networks):
            if trained.winner.result.nonzero_weights > _MOST_C_WEIGHTS:
                self.why_not = f"a network with over {_MOST_C_WEIGHTS:,} weights takes too long to compile"
                continue
            try:
                self._builds[number] = compilers.submit(build, sources_of(trained), compiler)
            except Exception as error:  # Recording runs the user's code.
                self._note(error)

    def checked(self) -> dict[int, Library]:
        """Return the libraries that compute what their models do, by the winner's place."""
        libraries = {}
        for number, future in self._builds.items():
            try:
                deviation(self._networks[number], future.result())
                libraries[number] = future.result()
            except (SearchError, ValueError) as error:
                self._note(error)
        return libraries

    def _note(self, error: Exception) -> None:
        if isinstance(error, UnsupportedError):
            self.why_not = f"the model uses {error.what}, which C export does not support"
        else:
            self.why_not = f"the C export failed ({' '.join(str(error).split())[:300]})"


def _in_onnx(networks: list[Trained], warn: Callable[[str], None]) -> list[Written]:
    """Return the ONNX exports of all the networks, or none if one of them fails."""
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime")):
        return []
    try:
        return [export(trained, ".onnx").written for trained in networks]
    except (SearchError, InputError) as error:
        warn(f"sizes and latencies are measured in torch, since {error}")
        return []


def _in_torch(trained: Trained) -> Written:
    module = smallest_module(trained)
    run = torch.no_grad()(lambda branches: module(*map(torch.tensor, branches)))
    return Written(to_bytes(dict(module.state_dict())), run)
