"""The losses, metrics and baseline of super-resolution, for any model, on whole images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.layout import blocks
from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import Batch, Images, each, flatten
from tune_sr.data.loading.outputs import scored_output
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError
from tune_sr.models.losses import (
    BatchLoss,
    CellLoss,
    EventLoss,
    ModelWithLoss,
    PerEvent,
    mean_of,
    weight_column,
    weighted,
    weights_of,
)
from tune_sr.models.network import fast_path, penalty
from tune_sr.spec.training import Training
from tune_sr.support.nested import map_tensors
from tune_sr.tasks.bootstrap import draws
from tune_sr.tasks.scorer import Scorer, takes
from tune_sr.tasks.super_resolution.baseline import EvenSplit
from tune_sr.tasks.super_resolution.details import (
    LAYER_ENERGIES,
    ShowerDetails,
    copied_layers,
    incident_energy_place,
)
from tune_sr.tasks.super_resolution.physics import Physics, over_incident_energy


class ImagesWithLoss(ModelWithLoss):
    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        mean_weight: float | None,
        loss: CellLoss | EventLoss | None,
        own_metric: Callable[..., Any] | None = None,
        physics: Physics | None = None,
    ) -> None:
        super().__init__(model, loader, mean_weight)
        self.loss, self.own_metric, self.physics = loss, own_metric, physics
        self._extras: dict[str, Tensor] | None = None  # of the latest batch, if the metric takes them
        self._gives_extras = takes(own_metric, "extras")

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> Batch:
        inputs, truth, weights = self.dense_batch(split, positions)
        if self._gives_extras:
            self._extras = map_tensors(split.extras(positions), self.loader.moved)
        truth = mirrored(each(truth, Tensor.float), flip, split.events.layouts[1])
        return Batch(mirrored(inputs, flip), truth, weights)

    def _predict(self, batch: Batch) -> Images:
        predicted = scored_output(self.model, batch.inputs, is_layered=isinstance(batch.targets, list))
        found, wanted = _shapes(predicted), _shapes(batch.targets)
        if found != wanted:  # broadcasting would hide this
            raise InputError(f"the model returned {found}, but the targets have the shape {wanted}.")
        return each(predicted, Tensor.float)

    def _losses(self, batch: Batch, predicted: Images) -> Tensor:
        """Return each event's loss, or NaN for a model to which the search's loss does not apply."""
        if isinstance(self.loss, CellLoss):
            return self.loss.of(flatten(predicted).double() - flatten(batch.targets)).mean(1)
        if self.loss is None:
            return torch.full((len(flatten(predicted)),), torch.nan)
        return torch.from_numpy(self.loss.per_event(predicted, batch.targets, batch.weights))

    def forward(self, batch: Batch) -> BatchLoss:
        assert self.loss is not None
        predicted = self._predict(batch)
        residuals = flatten(predicted) - flatten(batch.targets)
        of_cells = self.loss if isinstance(self.loss, CellLoss) else CellLoss("l1")
        added = penalty(self.model, batch.inputs, residuals, of_cells)
        if isinstance(self.loss, CellLoss):
            loss, scale = weighted(self.loss.of(residuals), batch.weights), 1.0
        else:  # The penalty is brought to the unit of the user's loss.
            loss = self.loss.mean(predicted, batch.targets, batch.weights)
            scale = 1.0 if added is None else abs(loss.item()) / (residuals.abs().mean().item() or 1)
        return BatchLoss(loss if added is None else loss + scale * weighted(added[:, None], batch.weights))

    def per_event(self, batch: Batch) -> PerEvent:
        predicted = self._predict(batch)
        cells, true_cells = flatten(predicted), flatten(batch.targets)
        error, total = (part.abs().sum(1, dtype=torch.float64) for part in (cells - true_cells, true_cells))
        columns = {"loss": self._losses(batch, predicted), "error": error, "total": total}
        events = {name: column.double().cpu().numpy() for name, column in columns.items()}
        if self.own_metric:
            given = (predicted, batch.targets), {"extras": self._extras} if self._gives_extras else {}
            singly = (map_tensors(given, itemgetter(slice(n, n + 1))) for n in range(len(cells)))
            values = [self.own_metric(*arguments, **named) for arguments, named in singly]
            events["own"] = np.array([float(torch.as_tensor(value).double().mean()) for value in values])
        if self.physics:
            events |= self.physics.per_event(cells.cpu().numpy(), true_cells.cpu().numpy())
            if (place := self.physics.incident_energy) is not None:
                events |= over_incident_energy(events, flatten(batch.inputs)[:, place].cpu().numpy())
        return events | weight_column(batch.weights)


def _shapes(returned: Any) -> Any:
    """Return the shape of each tensor, or the name of the type if the output is not made of tensors."""
    parts = returned if isinstance(returned, list | tuple) else [returned]
    if not all(isinstance(part, Tensor) for part in parts):
        return type(returned).__name__
    return each(returned, lambda part: list(part.shape))


class ImageScorer(Scorer):
    tracked: tuple[str, ...] = ("misplaced_energy",)

    @property
    def _threshold(self) -> float:
        return self.settings.data.threshold or self.summary.faintest

    @cached_property
    def physics(self) -> Physics:
        summary, data = self.summary, self.settings.data
        return Physics(
            summary.targets,
            self._threshold,
            summary.brightest,
            tuple(data.periodic),
            data.radii(len(summary.targets.total.layers)),
            tuple(copied_layers(summary)),
            LAYER_ENERGIES in summary.fitted,
            incident_energy_place(summary.inputs),
        )

    def trainee(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        loss, mean_weight = self.residual_loss(training, model), self.summary.mean_weight
        if isinstance(loss, CellLoss) and mean_weight is None and (faster := fast_path(model, loss, loader)):
            return faster
        return ImagesWithLoss(model, loader, mean_weight, loss)

    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        """Use the fast path if the loss and the misplaced energy suffice. Other metrics need whole images."""
        if self.own_metric:
            loss = self.residual_loss(training, model)
            return ImagesWithLoss(model, loader, self.summary.mean_weight, loss, self.own_metric)
        if self.search_metric.name in self.observables:
            return self.thorough_evaluator(model, training, loader)
        return self.trainee(model, training, loader)

    def thorough_evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        loss, mean_weight = self.residual_loss(training, model), self.summary.mean_weight
        return ImagesWithLoss(model, loader, mean_weight, loss, self.own_metric, self.physics)

    def metric(self, name: str, events: PerEvent) -> float:
        weights = weights_of(events)
        if self.is_own(name):
            return mean_of(events["own"], weights, ~np.isnan(events["own"]))
        if name == "misplaced_energy":
            factors = 1 if weights is None else weights
            error, total = (events["error"] * factors).sum(), (events["total"] * factors).sum()
            return float(error / (2 * total)) if total > 0 else np.nan
        return self.physics.metric(name, events)

    @property
    def observables(self) -> Sequence[str]:
        return self.physics.metrics

    def resampled(self, names: Sequence[str], events: PerEvent) -> dict[str, np.ndarray]:
        quick = [name for name in names if name in self.physics.metrics and not self.is_own(name)]
        found = super().resampled([name for name in names if name not in quick], events)
        found |= self.physics.resampled(quick, events, draws(events)) if quick else {}
        return {name: found[name] for name in names}

    def details(self, events: PerEvent) -> ShowerDetails:
        return self.physics.details(events)

    def pictures(self, model: nn.Module, inputs: Images, targets: Images) -> dict[str, np.ndarray]:
        count = self.settings.plots.events
        predicted = scored_output(model, inputs, is_layered=isinstance(targets, list))
        return {"truth": flatten(targets)[:count].numpy(), "predicted": flatten(predicted)[:count].numpy()}

    def baseline(self, train: Split) -> nn.Module | None:
        return EvenSplit(self.summary) if blocks(self.summary.inputs, self.summary.targets) else None
