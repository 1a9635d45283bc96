"""Measure a winner, once it has been chosen. Nothing measured here steers the search."""

import io
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tune_sr.compression.weights import matrices, nonzero, size, spared, to_prune
from tune_sr.data.batches import Loader
from tune_sr.data.events import flatten
from tune_sr.data.splits import Splits
from tune_sr.export.operations import multiply_accumulates
from tune_sr.models.factory import ModelFactory
from tune_sr.models.losses import PerEvent
from tune_sr.spec.settings import Settings
from tune_sr.spec.training import Training
from tune_sr.store.records import Baseline, Config, Metrics, Result, Scores, TrialRecord
from tune_sr.store.run import Winner
from tune_sr.study.plan import Plan
from tune_sr.support.generators import seeded
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.checkpoint import load_winner, read_checkpoint
from tune_sr.training.evaluation import evaluate

RESAMPLES = 1000
_KEPT_INPUTS = 8  # validation events that stay with a run, to check its exports on
_BENCH_EVENTS = 1000  # and for the test bench of a quantised winner, as far as they fit in so many cells
_BENCH_CELLS = 2**19


class _Resampled(PerEvent):
    """The events at the given indices. Only the columns that a metric asks for are copied."""

    def __init__(self, events: PerEvent, indices: np.ndarray) -> None:
        self._events, self._indices = events, indices

    def __contains__(self, name: object) -> bool:
        return name in self._events

    def __missing__(self, name: str) -> np.ndarray:
        return self.setdefault(name, self._events[name][self._indices])


@dataclass(frozen=True)
class Assessor:
    settings: Settings
    models: ModelFactory
    scorer: Scorer
    splits: Splits

    def winner(self, plan: Plan, record: TrialRecord, dense: Winner | None) -> Winner:
        """Saves the experiment's pictures too. `dense` is None for the dense round itself."""
        experiment, pruning, validation = plan.experiment, self.settings.pruning, self.splits.validation
        row = self.scorer.search_metric.best_epoch(record.epochs)
        checkpoint = record.checkpoint(row.epoch) if row else None
        assert row is not None and checkpoint is not None
        compressed = self.models.restore(
            record.config.model, read_checkpoint(experiment.run, checkpoint).model
        )
        model = compressed.deployed()
        unpruned = self.models.build(dense.result.config.model) if dense else model
        total = size(to_prune(unpruned, pruning).values())
        with seeded(self.settings.seed):
            experiment.save_pictures(self._pictures(model, with_bench=compressed.grids is not None))
            sample, _ = validation.take(next(validation.chunks(most=256)))
            scores = self._scores(model, record.config, row.val)
        macs = multiply_accumulates(model, sample)
        result = Result(
            **dict(scores),
            trial=record.number,
            epoch=row.epoch,
            trials=plan.trials,
            config=record.config,
            checkpoint=checkpoint,
            rewind_checkpoint=None if dense else record.checkpoint(pruning.kept_epoch),
            sparsity=1 - nonzero(to_prune(model, pruning).values()) / total if total else 0.0,
            nonzero_weights=nonzero(matrices(model).values()),
            parameters=size(model.parameters()),
            layers={name: (nonzero([weight]), weight.numel()) for name, weight in matrices(model).items()},
            unprunable=spared(model, pruning),
            macs_dense=macs.dense,
            macs_effective=macs.effective,
            bops=compressed.bops(),
        )
        return Winner(experiment, result)

    def baseline(self, name: str, winner: Winner) -> Baseline | None:
        """With this winner's loss."""
        config = winner.result.config
        with seeded(self.settings.seed):
            model = self.scorer.baseline_beside(load_winner(self.models, winner).model, self.splits.train)
        if model is None:
            return None
        with seeded(self.settings.seed):
            evaluator = self.scorer.evaluator(model, Training.model_validate(config.training), Loader())
            val = self.scorer.metrics(evaluate(evaluator, self.splits.validation, 8))
            return Baseline(**dict(self._scores(model, config, val)), name=name)

    def _scores(self, model: nn.Module, config: Config, val: Metrics) -> Scores:
        """With no test events, the details are from validation."""
        scorer, test, training = self.scorer, self.splits.test, Training.model_validate(config.training)
        evaluator = scorer.thorough_evaluator(model, training, Loader())
        batch_size = training.global_batch(self.settings.resources.workers)
        events = evaluate(evaluator, test if len(test) else self.splits.validation, batch_size)
        details = scorer.details(events).model_dump()
        if not len(test):
            return Scores(val=val, test={}, resampled=[], details=details)
        return Scores(
            val=val, test=scorer.metrics(events), resampled=self._bootstrap(events), details=details
        )

    def _bootstrap(self, events: PerEvent) -> list[float]:
        """Every model meets the same resamples, so that differences between them are paired."""
        generator, count, values = np.random.RandomState(0), len(self.splits.test), []
        for _ in range(RESAMPLES):
            resampled = _Resampled(events, generator.randint(count, size=count))
            values.append(float(f"{self.scorer.value(self.scorer.search_metric.name, resampled):.7g}"))
        return values

    @torch.no_grad()
    def _pictures(self, model: nn.Module, *, with_bench: bool) -> bytes:
        validation = self.splits.validation
        count = min(len(validation), max(self.settings.plots.events, _KEPT_INPUTS))
        inputs, targets = validation.take(np.arange(count))
        arrays = {"inputs": flatten(inputs).numpy().copy()} | self.scorer.pictures(model, inputs, targets)
        if with_bench:
            count = min(len(validation), _BENCH_EVENTS, max(count, _BENCH_CELLS // arrays["inputs"].shape[1]))
            arrays["bench"] = flatten(validation.take(np.arange(count))[0]).numpy()
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **arrays)
        return buffer.getvalue()
