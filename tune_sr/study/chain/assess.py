"""Measure a trial's costs, and a winner's scores. Test events are scored only after the winner is chosen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tune_sr.compression.parts import deployed_parameters
from tune_sr.compression.weights import matrices, nonzero, size, spared, to_prune
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import flatten
from tune_sr.data.splitting.splits import Splits
from tune_sr.export.costs import measure_costs, multiply_accumulates, timing_batch
from tune_sr.export.targets.verilog.design import gate_costs
from tune_sr.export.trained import load_trained
from tune_sr.models.factory import ModelFactory
from tune_sr.models.trained_loss import share_trained_loss
from tune_sr.results.intervals import central
from tune_sr.results.stored import StoredRun
from tune_sr.spec.settings import COUNTED_COSTS, GATE_COSTS, Settings
from tune_sr.spec.training import Training
from tune_sr.store.records import (
    Baseline,
    CheckpointFile,
    Config,
    Interval,
    Metrics,
    Result,
    Scores,
    TrialRecord,
)
from tune_sr.store.run import Experiment, Winner
from tune_sr.study.chain.selection_bias import FEW_TRIALS, selection_bias
from tune_sr.study.checks.reloaded import verify_winner
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.support.archives import packed, unpacked
from tune_sr.support.generators import seeded
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.checkpoint import load_winner, read_checkpoint
from tune_sr.training.evaluation import evaluate

Resamples = Mapping[str, np.ndarray]  # by metric

_KEPT_INPUTS = 8  # validation events that stay with a run, to check its exports on
_BENCH_EVENTS = 1000  # those for a quantised winner's test bench, if they fit in _BENCH_CELLS
_BENCH_CELLS = 2**19


@dataclass(frozen=True)
class Assessor:
    settings: Settings
    models: ModelFactory
    scorer: Scorer
    splits: Splits
    warn: Callable[[str], None]

    def winner(self, plan: Plan, record: TrialRecord, dense: Winner | None) -> Winner:
        """Measure a winner, and save its pictures. `dense` is None for the dense round itself."""
        experiment, pruning = plan.experiment, self.settings.pruning
        row = self.scorer.search_metric.best_epoch(record.epochs)
        checkpoint = record.checkpoint(row.epoch) if row else None
        assert row is not None and checkpoint is not None
        model, counted = self._counted(experiment, record, checkpoint)
        unpruned = self.models.build(dense.result.config.model) if dense else model
        total = size(to_prune(unpruned, pruning).values())
        with seeded(self.settings.seed):
            verify_winner(Winner(experiment, counted), model, row.val, self.scorer, self.splits.validation)
        with seeded(self.settings.seed):
            experiment.save_pictures(self._pictures(model, with_bench=counted.bops is not None))
            scores, resamples = self._scores(model, record.config, row.val, dense)
        if resamples:
            experiment.save_resamples(packed(resamples))
        steering = self.settings.search.budget if pruning.is_auto and experiment.is_main else ()
        assessed = {
            "trials": plan.trials,
            "rewind_checkpoint": None if dense else record.checkpoint(pruning.kept_epoch),
            "sparsity": 1 - nonzero(to_prune(model, pruning).values()) / total if total else 0.0,
            "trained_epochs": record.trained_epochs,
            "goal": plan.goal,
            "measured": self._measured(Winner(experiment, counted), steering),
            "selection_bias": self._selection_bias(Winner(experiment, counted), dense),
        }
        gates = self._gates(model, counted, experiment.title)
        return Winner(experiment, counted.model_copy(update=dict(scores) | assessed | gates))

    def _gates(self, model: nn.Module, counted: Result, title: str | None = None) -> Metrics:
        """Return the `GATE_COSTS` if they apply. With a winner's `title`, a failure is reported."""
        quantization = self.settings.quantization
        if not (quantization and self.settings.counts_gates) or counted.bops is None:
            return {}
        try:
            return gate_costs(
                model, self.models.context.summary, self.settings.data, quantization.clock_period
            )
        except Exception as error:  # Whatever keeps a network from being counted leaves the search unharmed.
            if title:
                self.warn(f"the look-up tables of {title} are not counted: {error}")
            return {}

    def _selection_bias(self, winner: Winner, dense: Winner | None) -> float:
        """Return by how much more luck flatters the dense winner's validation score than this winner's."""
        if dense is None or winner.experiment.control or dense.result.trials <= FEW_TRIALS:
            return 0.0
        of_dense, own = (self._trial_scores(one.experiment) for one in (dense, winner))
        if len(own) >= len(of_dense):
            return 0.0
        return selection_bias(of_dense, own, self._on_resamples(winner) - self._on_resamples(dense))

    def _trial_scores(self, experiment: Experiment) -> list[float]:
        scores = map(Ranking(self.scorer.search_metric).score, experiment.trials())
        return [score for score in scores if score is not None]

    def _on_resamples(self, winner: Winner) -> np.ndarray:
        """Return a winner's score on each bootstrap resample of the validation events."""
        metric, training = self.scorer.search_metric, Training.model_validate(winner.result.config.training)
        model = load_winner(self.models, winner).deployed()
        with seeded(self.settings.seed):
            evaluator = self.scorer.evaluator(model, training, Loader())
            batch_size = training.global_batch(self.settings.resources.workers)
            events = evaluate(evaluator, self.splits.validation, batch_size)
            values = self.scorer.bootstrap(events, [metric.name])[metric.name]
        return np.array([metric.score(value) for value in values])

    def costs(
        self, experiment: Experiment, record: TrialRecord, checkpoint: CheckpointFile, names: Sequence[str]
    ) -> Metrics:
        """Return the named costs of one checkpoint."""
        model, counted = self._counted(experiment, record, checkpoint)
        if not set(names).isdisjoint(GATE_COSTS):
            counted = counted.model_copy(update=self._gates(model, counted))
        measured = self._measured(Winner(experiment, counted), names)
        return {name: counted.cost(name) for name in names} | measured

    def _counted(
        self, experiment: Experiment, record: TrialRecord, checkpoint: CheckpointFile
    ) -> tuple[nn.Module, Result]:
        """Return a checkpoint's model, and a result that holds its sizes but no scores yet."""
        state, validation = read_checkpoint(experiment.run, checkpoint).model, self.splits.validation
        compressed = self.models.restore(record.config.model, state)
        model = compressed.deployed()
        positions = validation.evenly_spaced(len(next(validation.chunks(most=256))))
        with seeded(self.settings.seed):
            macs = multiply_accumulates(model, validation.take(positions)[0])
        return model, Result(
            **dict(Scores(val={}, test={}, resampled=[], details={})),
            trial=record.number,
            epoch=checkpoint.epoch,
            trials=1,
            config=record.config,
            checkpoint=checkpoint,
            rewind_checkpoint=None,
            sparsity=0.0,
            nonzero_weights=nonzero(matrices(model).values()),
            parameters=size(deployed_parameters(model).values()),
            layers={name: (nonzero([weight]), weight.numel()) for name, weight in matrices(model).items()},
            unprunable=spared(model, self.settings.pruning),
            macs_dense=macs.dense,
            macs_effective=macs.effective,
            bops=compressed.bops(),
        )

    def _measured(self, winner: Winner, names: Iterable[str]) -> Metrics:
        """Return those of the named costs that are measured on an export: bytes and latencies."""
        wanted = [name for name in names if name not in COUNTED_COSTS]
        if not wanted:
            return {}
        cells = timing_batch(self.splits.validation, self.settings.seed)
        trained = load_trained(StoredRun(winner.experiment.run), winner, cells[:_KEPT_INPUTS])
        with_c = any(name.startswith("latency_c") for name in wanted)
        (cost,) = measure_costs([trained], cells, warn=lambda text: None, with_c=with_c).experiments.values()
        return {name: getattr(cost, name) for name in wanted}

    def baseline(self, name: str, winner: Winner) -> Baseline | None:
        """Score the task's baseline with this winner's loss function. Return None if there is none."""
        config, trained = winner.result.config, load_winner(self.models, winner).model
        with seeded(self.settings.seed):
            model = self.scorer.baseline_beside(trained, self.splits.train)
        if model is None:
            return None
        share_trained_loss(trained, model)
        with seeded(self.settings.seed):
            evaluator = self.scorer.evaluator(model, Training.model_validate(config.training), Loader())
            val = self.scorer.metrics(evaluate(evaluator, self.splits.validation, 8))
            return Baseline(**dict(self._scores(model, config, val)[0]), name=name)

    def _scores(
        self, model: nn.Module, config: Config, val: Metrics, dense: Winner | None = None
    ) -> tuple[Scores, Resamples]:
        """Return the scores and the observables' resamples. Without test events, details use validation."""
        scorer, test, training = self.scorer, self.splits.test, Training.model_validate(config.training)
        evaluator = scorer.thorough_evaluator(model, training, Loader())
        batch_size = training.global_batch(self.settings.resources.workers)
        events = evaluate(evaluator, test if len(test) else self.splits.validation, batch_size)
        details = scorer.details(events).model_dump()
        if not len(test):
            return Scores(val=val, test={}, resampled=[], details=details), {}
        (of_metric,) = scorer.bootstrap(events, [scorer.search_metric.name], most=len(test)).values()
        of_observables = scorer.bootstrap(events, scorer.observables)
        scores = Scores(
            val=val,
            test=scorer.metrics(events),
            resampled=[float(f"{value:.7g}") for value in of_metric],
            details=details,
            intervals=_intervals(of_observables, _resamples_of(dense) if dense else of_observables),
        )
        return scores, of_observables

    @torch.no_grad()
    def _pictures(self, model: nn.Module, *, with_bench: bool) -> bytes:
        validation = self.splits.validation
        count = min(len(validation), max(self.settings.plots.events, _KEPT_INPUTS))
        inputs, targets = validation.take(np.arange(count))
        arrays = {"inputs": flatten(inputs).numpy().copy()} | self.scorer.pictures(model, inputs, targets)
        if with_bench:
            count = min(len(validation), _BENCH_EVENTS, max(count, _BENCH_CELLS // arrays["inputs"].shape[1]))
            arrays["bench"] = flatten(validation.take(np.arange(count))[0]).numpy()
        return packed(arrays)


def _resamples_of(winner: Winner) -> Resamples:
    """Return a winner's stored resamples. One whose task has no observables has none."""
    content = winner.experiment.resamples()
    return unpacked(content) if content else {}


def _intervals(own: Resamples, dense: Resamples) -> dict[str, Interval]:
    found = {}
    for name, values in own.items():
        bounds = (*central(values), *central(values - dense.get(name, np.nan)))
        found[name] = Interval(**dict(zip(Interval.model_fields, bounds, strict=True)))
    return found
