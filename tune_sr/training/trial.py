"""One trial's epoch loop.

Every random draw follows from the trial's seed and its position (epoch and samples), never from what the
process did before. So a checkpoint needs no random state, and a resumed trial repeats an unbroken one.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from tune_sr.compression.method import Gradients, Loop, MethodFactory, Progress
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import matrices, nonzero
from tune_sr.data.loading.batches import Loader, mirrors_of
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split, Splits
from tune_sr.models.losses import BatchLoss, PerEvent
from tune_sr.models.trained_loss import keep_trained_loss, own_losses
from tune_sr.store.records import EpochRow, Status
from tune_sr.support.generators import seed_everything
from tune_sr.support.nested import map_tensors
from tune_sr.support.seeds import derive
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.checkpoint import Checkpoint, Position
from tune_sr.training.clock import Clock
from tune_sr.training.devices import describe
from tune_sr.training.evaluation import evaluate, loss_gradients, sample_inputs
from tune_sr.training.job import Job, Report, Snapshot
from tune_sr.training.own_step import trainee_of
from tune_sr.training.parallel import ProcessGroup
from tune_sr.training.run_manager import RunManager
from tune_sr.training.schedules import make_schedule
from tune_sr.training.stepper import Stepper
from tune_sr.training.terms import totals
from tune_sr.training.trial_log import TrialLog

_CHECKS_PER_EPOCH = 10  # the losses leave the device this often, for the log and to notice divergence
_SAMPLE_EVENTS = 1024


class Diverged(Exception):
    pass


class Trial:
    def __init__(
        self,
        job: Job,
        compressed: CompressedModel,
        methods: Sequence[MethodFactory],
        scorer: Scorer,
        splits: Splits,
        loader: Loader,
        group: ProcessGroup,
    ) -> None:
        self.job, self.compressed, self.scorer = job, compressed, scorer
        self.splits, self.group = splits, group
        self.batch_size = job.training.global_batch(group.world_size)
        self.device, self._loader = loader.device, loader
        model = compressed.model.to(self.device)
        group.broadcast_state(model, self.device)
        batches = math.ceil(len(splits.train) / self.batch_size)
        self._clock = Clock(job.training.epochs, batches, group.rank, group.world_size)
        loop = Loop(self._gradients, self._sample, group, job.training.epochs * batches, scorer.code)
        self.methods = [make(compressed, loop) for make in methods]
        self.trainee = trainee_of(scorer, model, job.training, loader, self._clock).to(self.device)
        self.stepper = Stepper(self.trainee, job.training, self.methods, group, scorer.code, self._clock)
        self.manager = RunManager(f"val_{scorer.search_metric.name}", scorer.search_metric.mode)
        self.position = Position()
        self.steps_between_checks = max(1, len(splits.train) // self.batch_size // _CHECKS_PER_EPOCH)
        self._schedule, self._lr = make_schedule(job.training, scorer.code), self.stepper.optimizer.lr
        self._log = TrialLog()

    def advance(self, every_samples: int | None = None) -> Report:
        """Train to the end of the epoch, or to the next multiple of `every_samples` within it."""
        at = self.position
        events = len(self.splits.train) if self.job.training.epochs else 0  # an epoch 0 only evaluates
        stop = events
        if every_samples:
            stop = min(events, (at.samples // every_samples + 1) * every_samples)
        seed_everything(derive(self.job.seed, at.epoch, at.samples, self.group.rank))
        if not at.samples:
            self.manager.begin_epoch()
            self._log.begin_epoch()
        report = Report()
        try:
            loss = self._train_until(stop)
            if at.samples < events:
                report.snapshot = Snapshot(at.epoch * events + at.samples, loss, self._lr)
            else:
                report.row = self._end_epoch()
        except Diverged as error:
            report.status, report.reason = Status.DIVERGED, f"{error} in epoch {at.epoch + 1}"
        if self.position.epoch == self.job.training.epochs:
            report.status = Status.COMPLETE
        report.log = self._log.take()
        return report

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            model=self.compressed.state(),
            optimizer=self.stepper.optimizer.state(),
            scaler=self.stepper.scaler.state_dict(),
            compression={method.name: method.state_dict() for method in self.methods},
            position=self.position,
            manager=self.manager._state(),
        )

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore the training state. The trial must have been built with this checkpoint's model."""
        self.stepper.optimizer.load(checkpoint.optimizer)
        self.stepper.scaler.load_state_dict(checkpoint.scaler)
        for method in self.methods:
            method.load_state_dict(checkpoint.compression.get(method.name, {}))
        self.position = replace(checkpoint.position)
        self.manager._restore(checkpoint.manager)

    def _train_until(self, stop: int) -> float:
        """Train up to sample `stop` of the epoch, and return the mean loss of the last few steps."""
        started, at, events = time.perf_counter(), self.position, len(self.splits.train)
        order, generator = self._shuffled()
        flips = generator.integers(4, size=events) * self.job.training.flips & mirrors_of(self.scorer.summary)
        self.trainee.train()
        pending, checked, mean = [], at.samples, math.nan
        while at.samples < stop:
            positions = order[at.samples : at.samples + self.batch_size]
            pending.append(self._step(positions, int(flips[at.samples])))
            at.samples += len(positions)
            if len(pending) == self.steps_between_checks or at.samples >= stop:
                mean = self._track(pending, at.samples - checked)
                pending, checked = [], at.samples
        for module in (self.compressed.model, *own_losses(self.trainee)):
            self.group.broadcast_state(module, self.device)
        keep_trained_loss(self.trainee)
        for method in self.methods:
            method.end()
        at.train_seconds += time.perf_counter() - started
        return mean

    def _shuffled(self) -> tuple[np.ndarray, np.random.Generator]:
        """Return the order of this epoch's events, and the generator that has drawn it."""
        generator = np.random.default_rng(derive(self.job.seed, self.position.epoch))
        return generator.permutation(len(self.splits.train)), generator

    def progress(self, first: int, samples: int) -> Progress:
        """Return the place in the training of a step that begins at this sample of the epoch."""
        events = len(self.splits.train)
        length = self.job.training.epochs * events
        start = (self.position.epoch * events + first) / length
        return Progress(start, start + samples / length)

    def _step(self, positions: np.ndarray, flip: int) -> BatchLoss:
        progress = self.progress(self.position.samples, len(positions))
        self._clock.step = (
            self.position.epoch * self._clock.batches + self.position.samples // self.batch_size
        )
        for method in self.methods:
            method.before_step(progress)
        sums = self.stepper.step(self.splits.train, positions, self._schedule(progress), flip)
        self._lr = self.stepper.optimizer.lr
        for method in self.methods:
            method.after_step()
        return sums

    def _track(self, steps: list[BatchLoss], samples: int) -> float:
        """Report the sums of some steps over all workers, and return their mean loss."""
        loss = float(torch.stack([step.loss for step in steps]).double().sum())
        counts = [step.correct for step in steps if step.correct is not None]
        weights = [step.correct_weight for step in steps if step.correct_weight is not None]
        own_terms = totals(step.terms for step in steps if step.terms)
        sums = self.group.all_gather((loss, int(sum(counts)), float(sum(weights)), own_terms))
        losses, corrects, correct_weights, terms = zip(*sums, strict=True)
        right = [sum(corrects)] * bool(counts) + [sum(correct_weights)] * bool(weights)
        mean = self._note(samples, sum(losses), *right)
        for name, (total, events) in totals(terms).items():
            self.manager._add_term(name, total, events)
        return mean

    def _note(
        self, samples: int, loss: float, correct: float | None = None, correct_weight: float | None = None
    ) -> float:
        """Log the sums over the latest samples, add them to the epoch's, and return their mean loss."""
        mean, at = loss / samples, self.position
        self._log.step(at.epoch + 1, math.ceil(at.samples / self.batch_size), at.samples, mean, self._lr)
        if not math.isfinite(mean):
            raise Diverged(f"the training loss became {mean}")
        self.manager.track_loss(mean, samples)
        if correct is not None:
            self.manager.track_correct(correct, samples)
        if correct_weight is not None:
            self.manager._add("train", "correct_weight", correct_weight, samples)
        return mean

    def evaluate(self, model: nn.Module, split: Split) -> PerEvent:
        evaluator = self.scorer.evaluator(model, self.job.training, self._loader).to(self.device)
        return evaluate(evaluator.for_means(), split, self.batch_size, self.group)

    def _end_epoch(self) -> EpochRow:
        started, model = time.perf_counter(), self.compressed.deployed()
        metrics = self.scorer.metrics(self.evaluate(model, self.splits.validation))
        for name in ("loss", self.scorer.search_metric.name):
            if not math.isfinite(metrics[name]):
                raise Diverged(f"the validation {name} became {metrics[name]}")
        metrics |= self.trainee.logged_in_validation(
            model, self.splits.validation, self.batch_size, self.group
        )
        columns = self.manager.end_epoch(
            **{f"val_{name}": value for name, value in metrics.items()},
            lr=self._lr,
            nonzero_weights=nonzero(matrices(model).values()),
            eligible=all(method.is_complete() for method in self.methods),
            train_seconds=self.position.train_seconds,
            val_seconds=time.perf_counter() - started,
        )
        if self.job.training.epochs:
            self.stepper.optimizer.after_epoch(columns)
        self.position = Position(min(self.position.epoch + 1, self.job.training.epochs))
        row = EpochRow.model_validate(
            columns | {"epoch": self.position.epoch, "bops": self.compressed.bops()}
        )
        self._log.end_epoch(row, describe(self.device))
        return row

    def _sample(self) -> Images:
        inputs = sample_inputs(self.splits.train, _SAMPLE_EVENTS)
        return map_tensors(inputs, lambda tensor: tensor.to(self.device))

    def _gradients(self) -> Gradients:
        """Return the first worker's gradients on all: running statistics differ, but masks must not."""
        share = max(1, self.batch_size // self.group.world_size)
        seed = derive(self.job.seed, self.position.epoch, self.position.samples, "gradients")
        measured = loss_gradients(self.trainee, self.splits.train, share, seed)
        first = self.group.first({name: gradient.cpu() for name, gradient in measured.items()})
        return {name: gradient.to(self.device) for name, gradient in first.items()}
