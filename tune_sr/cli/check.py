"""Run `check`: do everything that a search does before Ray starts, and try a few training steps."""

import math
import time
from argparse import Namespace
from dataclasses import replace

import numpy as np
import psutil
import torch

from tune_sr.compression.parts import deployed_parameters
from tune_sr.compression.weights import size, to_prune
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Splits
from tune_sr.errors import printable
from tune_sr.spec.distributions import values_at
from tune_sr.spec.settings import Resources, Settings
from tune_sr.spec.space import search_tree, trial_counts
from tune_sr.spec.training import Training
from tune_sr.store.code import UserCode, find_code
from tune_sr.store.records import Config
from tune_sr.study.checks.preflight import preflight
from tune_sr.study.checks.prepare import prepare
from tune_sr.study.journal import describe_data
from tune_sr.study.opening import open_data
from tune_sr.study.space import load_space
from tune_sr.training.devices import claim
from tune_sr.training.job import Job, Start
from tune_sr.training.problem import Problem
from tune_sr.training.trial import Trial
from tune_sr.training.worker import WorkerData, begin_trial

_STEPS = 5
_SECONDS_PER_EXPERIMENT = 6  # starting its workers, and measuring its winner


def main(arguments: Namespace) -> None:
    space = load_space(arguments.space, arguments.set)
    code = UserCode(find_code(space))
    data = open_data(space, code)
    problem, splits = prepare(space, data, code)
    lines = data.cutflow(splits) + describe_data(problem.task, problem.summary)
    print(printable("\n".join(lines)), flush=True)
    tried = preflight(problem, splits)
    trial = _trial(problem, splits, tried.start, tried.config)
    epoch, loss = _time_an_epoch(trial, splits)
    model = trial.compressed.model
    weights = size(to_prune(model, problem.settings.pruning).values())
    sizes = f"{size(deployed_parameters(model).values()):,} parameters, {weights:,} prunable weights"
    print(printable(f"Model:   {trial.job.model['name']}, {sizes}"))
    print(
        f"Step:    it trains, with a loss of {loss:.4g}; an epoch takes about {epoch:.2g} s on {trial.device}"
    )
    if tried.first_cut:
        smaller = _trial(problem, splits, replace(tried.start, state=tried.first_cut.state()), tried.config)
        _time_an_epoch(smaller, splits)
        left = size(to_prune(smaller.compressed.model, problem.settings.pruning).values())
        print(f"Units:   the first cut leaves {left:,} weights, computes what it should, and trains")
    _estimate(problem.settings, trial.job.training.epochs, epoch)
    for warning in tried.warnings:
        print(printable(f"Warning: {warning}"))
    print("The space is ready for `search`.")


def _trial(problem: Problem, splits: Splits, start: Start, config: Config) -> Trial:
    """Set up a trial with one worker on this machine."""
    settings = problem.settings
    training = Training.model_validate(config.training)
    training = training.model_copy(update={"batch_size": training.global_batch(settings.resources.workers)})
    job = Job(0, config.model, training, settings.seed, widths=config.widths)
    node = WorkerData(splits, Loader(claim(_resources_here(settings.resources))))
    return begin_trial(problem, node, start, job)


def _resources_here(resources: Resources) -> Resources:
    if resources.gpus and torch.backends.cuda.is_built() and torch.cuda.is_available():
        return resources
    return resources.model_copy(update={"gpus": 0})


def _time_an_epoch(trial: Trial, splits: Splits) -> tuple[float, float]:
    """Return the estimated seconds of an epoch, and the loss of a training step."""
    batch = splits.train.first(trial.batch_size)
    positions, lr = np.arange(len(batch)), trial.job.training.lr
    times: list[float] = []
    trial.trainee.train()
    while len(times) < _STEPS and sum(times) < 5:
        started = time.perf_counter()
        loss = float(trial.stepper.step(batch, positions, lr).loss) / len(batch)
        times.append(time.perf_counter() - started)
        lr = 0.0  # the further steps are only timed, and must not change the weights
    trial.scorer.metrics(
        trial.evaluate(trial.compressed.deployed(), splits.validation.first(trial.batch_size))
    )
    events = len(splits.train) + len(splits.validation) / 3  # a forward pass is a third of a step
    return float(np.median(times[1:] or times)) * events / len(batch), loss


def _estimate(settings: Settings, dense_epochs: int, epoch_seconds: float) -> None:
    counts, scout_epochs = trial_counts(settings), settings.pruning.scout_epochs
    later = Training.model_validate(values_at(search_tree(settings, 1), {})["training"]).epochs
    experiments = [(counts[0], dense_epochs)]  # the trials and the epochs of each
    for number in range(1, len(counts)):
        scouts = counts[number] - 1 if scout_epochs else 0
        experiments += [(counts[number] - scouts, later)] + ([(scouts, scout_epochs)] if scout_epochs else [])
        for kind in settings.controls.of_round(number):
            epochs = dense_epochs + number * later if kind == "dense_longer" else later
            experiments.append((counts[number], epochs))
    experiments *= settings.replicates
    at_once, budget = _trials_at_once(settings), settings.search.time_budget or math.inf
    seconds = 0.0
    for trials, epochs in experiments:
        waves = math.ceil(trials / at_once)
        seconds += min(budget, waves * epochs * epoch_seconds) + _SECONDS_PER_EXPERIMENT
    rounds = "1 round" if len(counts) == 1 else f"{len(counts)} rounds"
    further = ", and as many further rounds as sparsity: auto needs" if settings.pruning.is_auto else ""
    print(f"Search:  {sum(trials for trials, _ in experiments)} trials in {rounds}{further}")
    duration = _duration(seconds)
    print(f"Time:    an estimated {duration} on this machine, {at_once} at a time, before early stopping")


def _trials_at_once(settings: Settings) -> int:
    has_affinity = hasattr(psutil.Process, "cpu_affinity")
    cores = len(psutil.Process().cpu_affinity()) if has_affinity else psutil.cpu_count()
    room = max(1, int(cores / settings.resources.cpus / settings.resources.workers))
    return min(room, settings.search.concurrency or room)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
