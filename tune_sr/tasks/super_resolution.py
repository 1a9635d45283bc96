"""Super-resolution, for any model, on whole images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.events import Images, Part, each, flatten
from tune_sr.data.facts import Facts
from tune_sr.data.layout import blocks
from tune_sr.errors import InputError
from tune_sr.models.layers import even_split
from tune_sr.models.shares import Shares
from tune_sr.problem import Problem
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import PHYSICS_METRICS
from tune_sr.spec.trial import Training
from tune_sr.tasks.base import Objective, Rows, Task, mirrored
from tune_sr.tasks.lit import LitObjective
from tune_sr.tasks.losses import cell_loss
from tune_sr.tasks.physics import Physics


class ImageObjective(Objective):
    def __init__(
        self,
        problem: Problem,
        model: nn.Module,
        training: Training,
        device: torch.device,
        physics: Physics | None,
    ) -> None:
        super().__init__(problem, model, training, device)
        self.physics = physics
        self.loss = self.own_loss() if is_code(training.loss) else None
        metric = problem.settings.search.metric
        self.own_metric = problem.code[metric] if metric and is_code(metric) else None

    def batch(self, part: Part, positions: np.ndarray, flip: int = 0) -> tuple[Images, Images]:
        inputs, truth = self.dense_batch(part, positions)
        return mirrored(inputs, flip), mirrored(each(truth, Tensor.float), flip)

    def _predict(self, inputs: Images, truth: Images) -> Images:
        predicted = self.model(inputs)
        tensors = isinstance(predicted, Tensor) or (
            isinstance(predicted, list | tuple) and all(isinstance(part, Tensor) for part in predicted)
        )
        found = each(predicted, lambda part: list(part.shape)) if tensors else type(predicted).__name__
        if found != (wanted := each(truth, lambda part: list(part.shape))):  # broadcasting would hide this
            raise InputError(f"the model returned {found}, but the targets have the shape {wanted}.")
        return each(predicted, Tensor.float)

    def forward(self, batch: tuple[Images, Images]) -> tuple[Tensor, None]:
        predicted, truth = self._predict(*batch), batch[1]
        if self.loss is not None:
            return self.loss(predicted, truth).mean(), None
        return cell_loss(flatten(predicted) - flatten(truth), self.settings).mean(), None

    def rows(self, batch: tuple[Images, Images]) -> Rows:
        predicted, truth = self._predict(*batch), batch[1]
        cells, true_cells = flatten(predicted), flatten(truth)
        residual = cells - true_cells
        if self.loss is None:
            loss = cell_loss(residual, self.settings).mean(1)
        else:
            loss = self.loss(predicted, truth).mean().expand(len(cells))
        columns = {"loss": loss, "error": residual.abs().sum(1), "total": true_cells.abs().sum(1)}
        rows = {name: column.double().cpu().numpy() for name, column in columns.items()}
        if self.own_metric:
            events = [
                [each(side, lambda part, n=n: part[n : n + 1]) for side in (predicted, truth)]
                for n in range(len(cells))
            ]
            rows["own"] = np.array(
                [float(torch.as_tensor(self.own_metric(*pair)).double().mean()) for pair in events]
            )
        return rows | (
            self.physics.rows(cells.cpu().numpy(), true_cells.cpu().numpy()) if self.physics else {}
        )


class EvenSplit(nn.Module):
    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.coarse, self.fine = facts.inputs, facts.targets

    def forward(self, images: Images) -> Images:
        return self.fine.shaped(even_split(flatten(images).float(), self.coarse, self.fine))


class SuperResolution(Task):
    baseline_name = "even split"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        facts, data = problem.facts, problem.settings.data
        self.physics = Physics(
            facts.targets, data.threshold or facts.faintest, facts.brightest, tuple(data.periodic)
        )

    def objective(
        self, model: nn.Module, training: Training, device: torch.device, *, thorough: bool = False
    ) -> Objective:
        metric = self.problem.settings.search.metric
        physics = self.physics if thorough or metric in PHYSICS_METRICS else None
        if isinstance(model, Shares) and not (physics or is_code(metric) or is_code(training.loss)):
            return LitObjective(self.problem, model, training, device)
        return ImageObjective(self.problem, model, training, device, physics)

    def training_objective(self, model: nn.Module, training: Training, device: torch.device) -> Objective:
        if isinstance(model, Shares) and not is_code(training.loss):
            return LitObjective(self.problem, model, training, device)
        return super().training_objective(model, training, device)

    def metric_names(self) -> list[str]:
        return ["misplaced_energy"]

    def metric(self, name: str, rows: Rows) -> float:
        if name == "loss":
            return float(rows["loss"].mean())
        if name == "misplaced_energy":
            return float(rows["error"].sum() / (2 * rows["total"].sum())) if rows["total"].any() else np.nan
        if name in PHYSICS_METRICS:
            return self.physics.metric(name, rows)
        defined = rows["own"][~np.isnan(rows["own"])]
        return float(defined.mean()) if len(defined) else np.nan

    def details(self, rows: Rows) -> dict[str, Any]:
        return self.physics.summary(rows)

    def baseline(self) -> nn.Module | None:
        facts = self.problem.facts
        return EvenSplit(facts) if blocks(facts.inputs, facts.targets) else None
