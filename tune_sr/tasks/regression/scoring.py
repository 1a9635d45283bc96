"""A regressor's losses, metrics and baseline."""

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.parts import in_eval_mode
from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import Batch, flatten
from tune_sr.data.loading.outputs import scored_output
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.summary import DataSummary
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
from tune_sr.spec.training import Training
from tune_sr.tasks.regression.details import METRICS, RegressionDetails, ResponseBin, TargetDetails
from tune_sr.tasks.regression.scaling import Scaling
from tune_sr.tasks.scorer import ConstantModel, Scorer

_MOST_BINS, _EVENTS_IN_A_BIN = 10, 30


class RegressorWithLoss(ModelWithLoss):
    """The built-in losses get scaled targets, so that all count alike. A user's loss gets physical units."""

    def __init__(
        self, model: nn.Module, loader: Loader, summary: DataSummary, loss: CellLoss | EventLoss
    ) -> None:
        super().__init__(model, loader, summary.mean_weight)
        self.loss, self.scaling = loss, Scaling.of(summary)
        self._output_shape: torch.Size | None = None

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> Batch:
        inputs, targets, weights = self.dense_batch(split, positions)
        return Batch(mirrored(inputs, flip), flatten(targets).float(), weights)

    def batch_for_step(self, split: Split, positions: np.ndarray, flip: int = 0) -> Batch:
        """Give the targets the shape of the model's output, since a step would broadcast any other."""
        if self._output_shape is None:
            with in_eval_mode(self.model):
                self._output_shape = self._returned(self.batch(split, positions[[0, 0]])).shape[1:]
        batch = self.batch(split, positions, flip)
        return batch._replace(targets=flatten(batch.targets).reshape(-1, *self._output_shape))

    def _predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the predicted and the true values, both as (events, targets)."""
        return flatten(self._returned(batch)).float(), flatten(batch.targets)

    def _returned(self, batch: Batch) -> Tensor:
        returned, truth = scored_output(self.model, batch.inputs), flatten(batch.targets)
        if not isinstance(returned, Tensor) or not returned.ndim or flatten(returned).shape != truth.shape:
            found = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
            raise InputError(
                f"the model returned {found}. It must return {list(truth.shape)}: (events, targets)."
            )
        return returned

    def forward(self, batch: Batch) -> BatchLoss:
        predicted, truth = self._predict(batch)
        if isinstance(self.loss, EventLoss):
            return BatchLoss(self.loss.mean(predicted, truth, batch.weights))
        residual = self.scaling.scaled(predicted) - self.scaling.scaled(truth)
        return BatchLoss(weighted(self.loss.of(residual), batch.weights))

    def per_event(self, batch: Batch) -> PerEvent:
        predicted, truth = self._predict(batch)
        if isinstance(self.loss, EventLoss):
            loss = self.loss.per_event(predicted, truth, batch.weights)
        else:
            residual = self.scaling.scaled(predicted) - self.scaling.scaled(truth)
            loss = self.loss.of(residual).mean(1).double().cpu().numpy()
        events = {"loss": loss, "predicted": predicted.cpu().numpy(), "truth": truth.cpu().numpy()}
        return events | weight_column(batch.weights)


def _root_mean_square(
    values: np.ndarray, weights: np.ndarray | None, where: np.ndarray | None = None
) -> float:
    """Return NaN where negative weights take the mean below zero: a result of 0 would win the search."""
    mean = mean_of(np.square(values), weights, where)
    return float(np.sqrt(mean)) if mean >= 0 else np.nan


def measured(name: str, predicted: np.ndarray, truth: np.ndarray, weights: np.ndarray | None) -> float:
    """Compute a metric of one target. Ratio metrics leave out the events whose true value is zero."""
    predicted, truth = predicted.astype(np.float64), truth.astype(np.float64)
    if name == "mae":
        return mean_of(np.abs(predicted - truth), weights)
    if name == "rmse":
        return _root_mean_square(predicted - truth, weights)
    has_ratio = truth != 0
    ratio = predicted / np.where(has_ratio, truth, 1)
    if name == "resolution":
        return _root_mean_square(ratio - mean_of(ratio, weights, has_ratio), weights, has_ratio)
    return mean_of(ratio if name == "response" else np.abs(ratio - 1), weights, has_ratio)


def _target_details(predicted: np.ndarray, truth: np.ndarray, weights: np.ndarray | None) -> TargetDetails:
    predicted, truth = predicted.astype(np.float64), truth.astype(np.float64)
    is_relative = bool((truth > 0).all())
    values = predicted / truth if is_relative else predicted - truth
    count = int(np.clip(len(truth) // _EVENTS_IN_A_BIN, 1, _MOST_BINS))
    place = np.searchsorted(np.quantile(truth, np.arange(1, count) / count), truth, side="right")
    bins = []
    for number in np.unique(place):
        inside = place == number
        own = np.ones(inside.sum()) if weights is None else weights[inside]
        mean, effective = mean_of(values, weights, inside), float(own.sum() ** 2 / max(own @ own, 1e-300))
        spread = _root_mean_square(values - mean, weights, inside)
        bins.append(
            ResponseBin(truth=mean_of(truth, weights, inside), mean=mean, spread=spread, events=effective)
        )
    metrics = {name: measured(name, predicted, truth, weights) for name in METRICS}
    return TargetDetails(metrics=metrics, is_relative=is_relative, bins=bins)


class NumberScorer(Scorer):
    tracked = METRICS

    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        return RegressorWithLoss(model, loader, self.summary, self.residual_loss(training, model))

    def metric(self, name: str, events: PerEvent) -> float:
        """Compute the metric for each target, and return the mean."""
        predicted, truth, weights = events["predicted"], events["truth"], weights_of(events)
        if self.is_own(name):
            return self.own_value(predicted, truth, events)
        columns = zip(predicted.T, truth.T, strict=True)
        return float(np.mean([measured(name, own, true, weights) for own, true in columns]))

    def details(self, events: PerEvent) -> RegressionDetails:
        layout = self.summary.targets
        names = [
            name if size == 1 else f"{name}_{place}"
            for name, size in zip(layout.names, layout.sizes, strict=True)
            for place in range(size)
        ]
        columns = zip(names, events["predicted"].T, events["truth"].T, strict=True)
        targets = {name: _target_details(own, true, weights_of(events)) for name, own, true in columns}
        return RegressionDetails(targets=targets)

    def baseline(self, train: Split) -> nn.Module:
        return ConstantModel(torch.tensor(self.summary.fitted["baseline"]))
