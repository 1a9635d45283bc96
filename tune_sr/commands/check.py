"""`check`: everything that a search does before Ray starts, and a few training steps."""

import time
from argparse import Namespace
from typing import Any

import numpy as np
import psutil
import torch

from tune_sr.data.events import Part
from tune_sr.data.pairs import open_pairs
from tune_sr.errors import printable
from tune_sr.plans import plan_round
from tune_sr.prepare import prepare
from tune_sr.problem import Code, Problem
from tune_sr.pruning.weights import prunable, size
from tune_sr.results.monitor import describe_data
from tune_sr.resume import extent
from tune_sr.spec import distributions as dist
from tune_sr.spec.code import find_code
from tune_sr.spec.space import load_space, search_tree
from tune_sr.spec.trial import with_numbers
from tune_sr.store.run import Experiment, Run
from tune_sr.training.devices import claim
from tune_sr.training.evaluation import evaluate
from tune_sr.training.job import Job
from tune_sr.training.trial import Trial

_STEPS = 5
_SECONDS_PER_EXPERIMENT = 6  # starting its workers, and measuring its winner


def main(arguments: Namespace) -> None:
    space = load_space(arguments.space, arguments.set)
    bundles = find_code(space)
    problem = prepare(space, open_pairs(space.settings), Code(bundles))
    print(printable("\n".join(describe_data(problem.facts))), flush=True)
    settings = problem.settings
    plan = plan_round(problem, Experiment(Run("."), 0), [])  # nothing is written to it
    config = with_numbers(dist.values_at(plan.tree, {}))
    gpus = settings.resources.gpus if torch.backends.cuda.is_built() else 0
    local = settings.resources.model_copy(update={"gpus": gpus and gpus * torch.cuda.is_available()})
    batch = config["training"]["batch_size"]
    config["training"]["batch_size"] = batch if isinstance(batch, int) else batch[str(local.workers)]
    trial = Trial(problem, plan, Job(0, config, settings.seed), claim(local))
    epoch, loss = _time_an_epoch(problem, trial)
    model = trial.network.model
    weights = size(prunable(model, settings.pruning.exclude).values())
    print(
        printable(
            f"Model:   {config['model']['name']}, {size(model.parameters()):,} parameters, {weights:,} "
            "prunable weights"
        )
    )
    print(
        f"Step:    it trains, with a loss of {loss:.4g}; an epoch takes about {epoch:.2g} s on {trial.device}"
    )
    _estimate(problem, config, epoch)
    print("The space is ready for `search`.")


def _time_an_epoch(problem: Problem, trial: Trial) -> tuple[float, float]:
    train, validation, batch = problem.parts["train"], problem.parts["validation"], trial.batch_size
    trial.train_part = Part(train.events, train.indices[:batch])
    positions = np.arange(len(trial.train_part))
    times: list[float] = []
    trial.objective.train()
    while len(times) < _STEPS and sum(times) < 5:
        started = time.perf_counter()
        loss = float(trial.step(positions)[0]) / len(positions)
        times.append(time.perf_counter() - started)
        trial.optimizer.lr = 0.0  # the further steps are for the clock alone
    few = Part(validation.events, validation.indices[:batch])
    trial.task.metrics(evaluate(trial.judge, few, batch))
    events = len(train) + len(validation) / 3  # a forward pass is a third of a step
    return float(np.median(times[1:] or times)) * events / len(positions), loss


def _estimate(problem: Problem, config: dict[str, Any], epoch: float) -> None:
    settings, counts = problem.settings, extent(problem.settings)
    later = with_numbers(dist.values_at(search_tree(settings, later_round=True), {}))["training"]["epochs"]
    lengths = [config["training"]["epochs"], *[later] * (len(counts) - 1)]
    experiments = list(zip(counts, lengths, strict=True))
    for number in settings.controls.rounds or range(1, len(counts)):
        experiments += [
            (counts[number], sum(lengths[: number + 1]) if kind == "dense_longer" else later)
            for kind in settings.controls.kinds
        ]
    experiments *= settings.replicates
    cores = (
        len(psutil.Process().cpu_affinity())
        if hasattr(psutil.Process, "cpu_affinity")
        else psutil.cpu_count()
    )
    room = max(1, int(cores / settings.resources.cpus / settings.resources.workers))
    at_once, budget = min(room, settings.search.concurrency or room), settings.search.time_budget or np.inf
    seconds = sum(
        min(budget, -(-trials // at_once) * epochs * epoch) + _SECONDS_PER_EXPERIMENT
        for trials, epochs in experiments
    )
    duration = (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )
    print(
        f"Search:  {sum(trials for trials, _ in experiments)} trials in {len(counts)} "
        f"round{'s' * (len(counts) > 1)}"
    )
    print(f"Time:    an estimated {duration} on this machine, {at_once} at a time, before early stopping")
