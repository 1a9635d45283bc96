"""Measure a winner, once it has been chosen. Nothing measured here steers the search."""

import io
from typing import Any

import numpy as np
import torch
from torch import nn

from tune_sr.data.events import flatten
from tune_sr.export.operations import multiply_accumulates
from tune_sr.problem import Problem, seeded
from tune_sr.pruning.weights import matrices, nonzero, prunable, size
from tune_sr.spec.trial import Training
from tune_sr.store.files import finite
from tune_sr.store.records import TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.tasks import task_of
from tune_sr.tasks.base import Rows
from tune_sr.training.devices import CPU
from tune_sr.training.evaluation import evaluate

RESAMPLES = 1000
_KEPT_INPUTS = 8  # validation events that stay with a run, to check its exports on


class _Resampled(dict[str, np.ndarray]):
    """Rows at the given indices. Only the columns that a metric asks for are copied."""

    def __init__(self, rows: Rows, indices: np.ndarray) -> None:
        self._rows, self._indices = rows, indices

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self._rows[name][self._indices])


def winner(
    problem: Problem, experiment: Experiment, record: TrialRecord, dense: dict[str, Any] | None
) -> dict[str, Any]:
    settings = problem.settings
    row = record.best(settings.metric, settings.sign)
    checkpoint = record.checkpoint(row["epoch"]) if row else None
    assert row is not None and checkpoint is not None
    rewind = None if dense else record.checkpoint(settings.pruning.kept_epoch)
    model = problem.load(record.config["model"], checkpoint).model
    weights, validation = prunable(model, settings.pruning.exclude).values(), problem.parts["validation"]
    total = problem.dense_weights(dense["config"]["model"]) if dense else size(weights)
    with seeded(settings.seed):
        experiment.save_pictures(_pictures(problem, model))
        sample = validation.take(next(validation.chunks(most=256)))[0]
        measured = _held_out(problem, model, Training.model_validate(record.config["training"]))
    return finite(
        measured
        | multiply_accumulates(model, sample)
        | {
            "trial": record.number,
            "epoch": row["epoch"],
            "config": record.config,
            "checkpoint": vars(checkpoint),
            "rewind_checkpoint": vars(rewind) if rewind else None,
            "val": {
                name.removeprefix("val_"): v
                for name, v in row.items()
                if name.startswith("val_") and name != "val_seconds"
            },
            "sparsity": 1 - nonzero(weights) / total if total else 0.0,
            "nonzero_weights": nonzero(matrices(model).values()),
            "parameters": size(model.parameters()),
            "layers": {name: [nonzero([weight]), weight.numel()] for name, weight in matrices(model).items()},
        }
    )


def baseline(problem: Problem, record: TrialRecord) -> dict[str, Any]:
    task = task_of(problem)
    if (model := task.baseline()) is None:
        return {}
    training = Training.model_validate(record.config["training"])
    with seeded(problem.settings.seed):
        rows = evaluate(task.objective(model, training, CPU), problem.parts["validation"], 8)
        return finite(
            _held_out(problem, model, training) | {"name": task.baseline_name, "val": task.metrics(rows)}
        )


def _held_out(problem: Problem, model: nn.Module, training: Training) -> dict[str, Any]:
    """The test metrics and the report's details. With no test events, those are from validation."""
    task, test = task_of(problem), problem.parts["test"]
    objective = task.objective(model, training, CPU, thorough=True)
    rows = evaluate(
        objective,
        test if len(test) else problem.parts["validation"],
        training.global_batch(problem.settings.resources.workers),
    )
    found: dict[str, Any] = {"details": task.details(rows), "test": {}, "resampled": []}
    if len(test):
        # Every model meets the same resamples, so that differences between them are paired.
        generator, metric = np.random.RandomState(0), problem.settings.metric
        draws = (_Resampled(rows, generator.randint(len(test), size=len(test))) for _ in range(RESAMPLES))
        found |= {
            "test": task.metrics(rows),
            "resampled": [float(f"{task.metric(metric, d):.7g}") for d in draws],
        }
    return found


@torch.no_grad()
def _pictures(problem: Problem, model: nn.Module) -> bytes:
    validation, drawn = problem.parts["validation"], problem.settings.plots.events
    inputs, truth = validation.take(np.arange(min(len(validation), max(drawn, _KEPT_INPUTS))))
    arrays: dict[str, Any] = {"inputs": flatten(inputs).numpy().copy()}
    if problem.settings.task == "super_resolution":
        arrays |= {
            "truth": flatten(truth)[:drawn].numpy(),
            "predicted": flatten(model(inputs))[:drawn].numpy(),
        }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()
