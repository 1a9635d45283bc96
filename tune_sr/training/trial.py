"""One trial's epoch loop.

Every random draw follows from the trial's seed and its position (epoch and samples), never from what the
process did before. So a checkpoint needs no random state, and a resumed trial repeats an unbroken one.
"""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.models.classifiers import Perceptron
from tune_sr.problem import Problem, from_bytes, seed_everything, seeded, to_bytes
from tune_sr.pruning.masks import Enforcer, Masks, gradual_keep, magnitude_masks
from tune_sr.pruning.state import Network
from tune_sr.pruning.weights import matrices, nonzero, prunable
from tune_sr.seeds import derive
from tune_sr.spec.trial import Training
from tune_sr.tasks import task_of
from tune_sr.training.devices import CPU, Team, describe
from tune_sr.training.evaluation import ALONE, evaluate
from tune_sr.training.job import Job, Plan, Report
from tune_sr.training.optimizer import FusedOptimizer, rate
from tune_sr.training.run_manager import RunManager

_CHECKS_PER_EPOCH = 10  # the losses leave the device this often, for the log and to notice divergence
_PRUNINGS_PER_RAMP = 50


class Diverged(Exception):
    pass


class Trial:
    def __init__(
        self, problem: Problem, plan: Plan, job: Job, device: torch.device = CPU, team: Team = ALONE
    ) -> None:
        self.problem, self.plan, self.job, self.device, self.team = problem, plan, job, device, team
        settings = problem.settings
        self.training = training = Training.model_validate(job.config["training"])
        if plan.fine_tune:
            slow = training.lr * settings.pruning.fine_tune_factor
            self.training = training = training.model_copy(update={"lr": slow, "schedule": "constant"})
        self.train_part, self.batch_size = problem.parts["train"], training.global_batch(team.size)
        state = problem.state(job.resume) if job.resume else from_bytes(plan.start) if plan.start else None
        fresh = problem.build(job.config["model"], job.seed)
        self.network = Network.restore(fresh, state) if state else Network(fresh)
        if isinstance(self.network.model, Perceptron):
            with seeded(settings.seed):  # a Dataset may draw its events
                self.network.model.fit_centre(self.train_part)
        model = self.network.model.to(device)
        self.task = task_of(problem)
        self.objective = self.task.training_objective(model, training, device).to(device)
        self.judge = self.task.objective(model, training, device).to(device)
        self.parallel = team.parallel(self.objective)
        self.optimizer = FusedOptimizer(model.parameters(), training)
        self.scaler = torch.amp.GradScaler(device.type, enabled=training.precision == "float16")
        self.use_masks(self.network.masks)
        self.manager = RunManager(f"val_{settings.metric}", settings.mode)
        self.epoch, self.samples, self.train_seconds = 0, 0, 0.0
        self.ramp_from = self._alive()
        self._lines: list[str] = []
        if job.resume and state:
            self._restore(state)

    def use_masks(self, masks: Masks) -> None:
        model, self.network.masks = self.network.model, masks
        self.enforcer = Enforcer(model, masks)
        self.enforcer.weights()
        if masks and isinstance(model, Perceptron):
            model.train_under(masks, self.device == CPU and self.training.precision == "float32")

    def advance(self) -> Report:
        """Train to the end of the epoch or to the next snapshot, and save a checkpoint."""
        every, events = self.problem.settings.checkpoints.every_samples, len(self.train_part)
        stop = min(events, (self.samples // every + 1) * every) if every else events
        report = Report()
        seed_everything(derive(self.job.seed, self.epoch, self.samples, self.team.rank))
        if not self.samples:
            self.manager.begin_epoch()
            self._lines.append(f"\n{'epoch':>6} {'step':>7} {'samples':>9} {'loss':>12} {'lr':>10}")
        try:
            loss = self._train_until(stop)
            if self.samples < events:
                report.progress = {
                    "samples": self.epoch * events + self.samples,
                    "loss": loss,
                    "lr": self.optimizer.lr,
                }
            else:
                report.histograms = self._histograms() if self.problem.settings.plots.histograms else {}
                report.row = self._end_epoch()
        except Diverged as error:
            report.status, report.reason = "diverged", f"{error} in epoch {self.epoch + 1}"
        else:
            report.status = "complete" if self.epoch == self.training.epochs else "running"
            if self.team.rank == 0:
                content = to_bytes(self._state())
                report.checkpoint = self.plan.experiment.save_checkpoint(
                    self.job.number, self.epoch, self.samples, content
                )
        report.log, self._lines = "".join(f"{line}\n" for line in self._lines), []
        return report

    def step(self, positions: np.ndarray, flip: int = 0) -> tuple[Tensor, Tensor | None]:
        """One optimiser step on a global batch. Returns this worker's summed loss and its correct count."""
        mine = positions[self.team.rank :: self.team.size]
        # A worker without events still takes part, with weight zero: the others wait for its gradients.
        batch = self.objective.batch(self.train_part, mine if len(mine) else positions[:1], flip)
        norms = (
            [
                m
                for m in self.objective.modules()
                if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training
            ]
            if len(mine) < 2
            else []
        )
        for norm in norms:  # one event has no batch statistics
            norm.eval()
        precision = self.training.precision
        with torch.autocast(self.device.type, getattr(torch, precision), enabled=precision != "float32"):
            loss, correct = self.parallel(batch)
        for norm in norms:
            norm.train()
        self.optimizer.zero_grad()
        weight = len(mine) * self.team.size / len(positions)
        self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        optimizer: Any = self.optimizer
        if self.training.clip_norm:
            self.scaler.unscale_(optimizer)
            self.enforcer.gradients()
            nn.utils.clip_grad_norm_(self.network.model.parameters(), self.training.clip_norm)
        self.scaler.step(optimizer)
        self.scaler.update()
        self.enforcer.weights()
        return loss.detach() * len(mine), correct if correct is None else correct * bool(len(mine))

    def _train_until(self, stop: int) -> float:
        started, events = time.perf_counter(), len(self.train_part)
        generator = np.random.default_rng(derive(self.job.seed, self.epoch))
        order, flips = generator.permutation(events), generator.integers(4, size=events) * self.training.flips
        length, check_every = (
            self.training.epochs * events,
            max(1, events // self.batch_size // _CHECKS_PER_EPOCH),
        )
        self.objective.train()
        pending, checked, mean = [], self.samples, math.nan
        while self.samples < stop:
            positions = order[self.samples : self.samples + self.batch_size]
            progress, stride = (self.epoch * events + self.samples) / length, len(positions) / length
            self.optimizer.lr = rate(self.training, progress, stride)
            if self.plan.keep is not None:
                self._prune_gradually(self.plan.keep, progress, stride)
            pending.append(self.step(positions, int(flips[self.samples])))
            self.samples += len(positions)
            if len(pending) == check_every or self.samples >= stop:
                mean = self._track(pending, self.samples - checked)
                pending, checked = [], self.samples
        self.train_seconds += time.perf_counter() - started
        return mean

    def _track(self, steps: list[tuple[Tensor, Tensor | None]], samples: int) -> float:
        loss = float(torch.stack([loss for loss, _ in steps]).double().sum())
        counts = [correct for _, correct in steps if correct is not None]
        losses, corrects = zip(*self.team.gather((loss, int(sum(counts)))), strict=True)
        mean, step = sum(losses) / samples, math.ceil(self.samples / self.batch_size)
        self._lines.append(
            f"{self.epoch + 1:>6} {step:>7} {self.samples:>9} {mean:>12.6g} {self.optimizer.lr:>10.3g}"
        )
        if not math.isfinite(mean):
            raise Diverged(f"the training loss became {mean}")
        self.manager.track_loss(mean, samples)
        if counts:
            self.manager.track_correct(sum(corrects), samples)
        return mean

    def _alive(self) -> int:
        return sum(int(mask.sum()) for mask in self.network.masks.values())

    def _prune_gradually(self, keep: int, progress: float, stride: float) -> None:
        pruning = self.problem.settings.pruning
        before, after = (
            min(_PRUNINGS_PER_RAMP, int(at / pruning.gradual * _PRUNINGS_PER_RAMP + 1e-6))
            for at in (progress, progress + stride)
        )
        if after > before:
            weights = prunable(self.network.model, pruning.exclude)
            left = gradual_keep(self.ramp_from, keep, after / _PRUNINGS_PER_RAMP)
            self.use_masks(magnitude_masks(weights, self.network.masks, left, pruning.method))

    def _end_epoch(self) -> dict[str, Any]:
        started, model = time.perf_counter(), self.network.model
        self.team.agree_on_buffers(model)
        rows = evaluate(self.judge, self.problem.parts["validation"], self.batch_size, self.team)
        metrics = self.task.metrics(rows)
        for name in ("loss", self.problem.settings.metric):
            if not math.isfinite(metrics[name]):
                raise Diverged(f"the validation {name} became {metrics[name]}")
        row = self.manager.end_epoch(
            **{f"val_{name}": value for name, value in metrics.items()},
            lr=self.optimizer.lr,
            nonzero_weights=nonzero(matrices(model).values()),
            eligible=self.plan.keep is None or self._alive() <= self.plan.keep,
            train_seconds=self.train_seconds,
            val_seconds=time.perf_counter() - started,
        )
        self.epoch, self.samples, self.train_seconds = self.epoch + 1, 0, 0.0
        widths = {name: max(len(name), 10) for name in row}
        self._lines.append("\n" + " ".join(f"{name:>{width}}" for name, width in widths.items()))
        self._lines.append(" ".join(f"{row[name]:>{width}.6g}" for name, width in widths.items()))
        self._lines.append(describe(self.device))
        return row

    def _histograms(self) -> dict[str, tuple[list[int], list[float]]]:
        found = {}
        for name, parameter in self.network.model.named_parameters():
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and tensor.isfinite().all():
                    counts, edges = np.histogram(tensor.detach().double().cpu().numpy(), bins=40)
                    found[f"{kind}/{name}"] = (counts.tolist(), edges.tolist())
        return found

    def _state(self) -> dict[str, Any]:
        with torch.no_grad():
            for name in self.network.masks:
                # Masking leaves −0.0, which compresses badly.
                self.network.model.get_parameter(name).add_(0.0)
        position = {name: getattr(self, name) for name in ("epoch", "samples", "train_seconds", "ramp_from")}
        tools = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        return self.network.state() | tools | {"position": position, "manager": self.manager._state()}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state["position"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        self.manager._restore(state["manager"])
