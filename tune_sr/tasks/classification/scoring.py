"""A classifier's loss, metrics and baseline."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tune_sr.compression.parts import in_eval_mode
from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.calling import call, with_batch_axis
from tune_sr.data.loading.events import Batch, Images, flatten
from tune_sr.data.loading.outputs import first_output, scored_output
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError, suggest
from tune_sr.models.losses import (
    BatchLoss,
    EventLoss,
    ModelWithLoss,
    PerEvent,
    mean_of,
    weight_column,
    weights_of,
)
from tune_sr.spec.training import Training
from tune_sr.tasks.bootstrap import draws
from tune_sr.tasks.classification.classes import signal_classes
from tune_sr.tasks.classification.details import ClassDetails
from tune_sr.tasks.classification.roc import Roc, log_odds
from tune_sr.tasks.scorer import ConstantModel, Scorer

_RANKING = ("roc_auc", "rejection")
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "Clone")


class _LabelledBatch(NamedTuple):
    inputs: Images
    labels: Tensor  # class indices
    weights: Tensor | None


class ClassifierWithLoss(ModelWithLoss):
    def __init__(
        self,
        model: nn.Module,
        loader: Loader,
        summary: DataSummary,
        own_loss: Callable[..., Tensor] | None,
        class_weights: np.ndarray | None,
    ) -> None:
        super().__init__(model, loader, summary.mean_weight)
        self.codes = torch.tensor(summary.classes, device=loader.device)
        self.is_own = own_loss is not None
        self.loss = EventLoss(cross_entropy if own_loss is None else own_loss)
        self.factors = None if class_weights is None else loader.moved(torch.tensor(class_weights).float())
        self._has_training_heads: bool | None = None

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> _LabelledBatch:
        inputs, codes, weights = self.dense_batch(split, positions)
        labels = torch.searchsorted(self.codes, flatten(codes)[:, 0].long())
        return _LabelledBatch(mirrored(inputs, flip), labels, weights)

    def batch_for_step(self, split: Split, positions: np.ndarray, flip: int = 0) -> Batch:
        batch = self.batch(split, positions, flip)
        return Batch(batch.inputs, batch.labels, self._training_weights(batch))

    def _training_weights(self, batch: _LabelledBatch) -> Tensor | None:
        if self.factors is None:
            return batch.weights
        return self.factors[batch.labels] * (1 if batch.weights is None else batch.weights)

    def _takes_whole(self, whole: Any, inputs: Images) -> bool:
        """Return whether the user's loss gets a whole tuple: one that the model returns in training alone."""
        if not (self.is_own and isinstance(whole, tuple)):
            return False
        if self._has_training_heads is None:
            with in_eval_mode(self.model):
                self._has_training_heads = isinstance(call(self.model, inputs), Tensor)
        return self._has_training_heads

    def _checked(self, returned: Any, batch: _LabelledBatch) -> Tensor:
        events, classes = len(batch.labels), len(self.codes)
        allowed = [(events, classes), (events, 1), (events,)] if classes == 2 else [(events, classes)]
        if not isinstance(returned, Tensor) or returned.shape not in allowed:
            found = list(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
            raise InputError(
                f"the model returned {found}. It must return logits of {[events, classes]}: "
                "(events, classes)."
            )
        return returned if returned.dtype == torch.float64 else returned.float()

    def _for_loss(self, returned: Tensor, batch: _LabelledBatch) -> tuple[Tensor, Tensor]:
        """Return the loss's arguments. A user's loss gets a single logit as BCEWithLogitsLoss expects it."""
        returned = returned.float() if self.is_own else returned
        if self.is_own and is_one_logit(returned):
            return returned, batch.labels.to(returned).view_as(returned)
        return logits_of(returned), batch.labels

    def forward(self, batch: _LabelledBatch) -> BatchLoss:
        whole = call(self.model, batch.inputs)
        returned = self._checked(with_batch_axis(first_output(whole), batch.inputs), batch)
        output, target = self._for_loss(returned, batch)
        output = whole if self._takes_whole(whole, batch.inputs) else output
        loss = self.loss.mean(output, target, self._training_weights(batch))
        is_right = logits_of(returned).argmax(1) == batch.labels
        correct_weight = None if batch.weights is None else (batch.weights * is_right).sum()
        return BatchLoss(loss, is_right.sum(), correct_weight)

    def per_event(self, batch: _LabelledBatch) -> PerEvent:
        returned = self._checked(scored_output(self.model, batch.inputs), batch)
        factors = None if self.factors is None else self.factors[batch.labels]
        weights = batch.weights if factors is None else factors
        loss = self.loss.per_event(*self._for_loss(returned, batch), weights)
        events = {
            "loss": loss if factors is None else loss * factors.cpu().numpy(),
            "label": batch.labels.cpu().numpy(),
            "logits": logits_of(returned).cpu().numpy(),
        }
        events["is_right"] = events["logits"].argmax(1) == events["label"]
        if is_one_logit(returned):
            events["one_logit"] = returned.cpu().numpy()
        return events | weight_column(batch.weights)


def is_one_logit(returned: Tensor) -> bool:
    return returned.ndim == 1 or bool(returned.shape[1] == 1)


def logits_of(returned: Tensor) -> Tensor:
    """Return one logit for each class. A single logit is the second class's, and the first gets zero."""
    if not is_one_logit(returned):
        return returned
    column = returned.reshape(-1, 1)
    return torch.cat([torch.zeros_like(column), column], dim=1)


def _rocs(events: PerEvent, classes: Sequence[int]) -> dict[int, Roc]:
    """Rank the events for each of these classes against the rest, if it has both members and others."""
    scores, weights = log_odds(events["logits"]), weights_of(events)
    members = ((index, events["label"] == index) for index in classes)
    return {
        index: Roc(scores[:, index], own, weights) for index, own in members if own.any() and not own.all()
    }


class ClassScorer(Scorer):
    tracked: tuple[str, ...] = ("accuracy", "correct", "roc_auc")

    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        factors = self._class_factors(training)
        return ClassifierWithLoss(model, loader, self.summary, self.own_loss(training, model), factors)

    def _class_factors(self, training: Training) -> np.ndarray | None:
        """Return the class weights of the loss, scaled to a mean of 1 over the training events."""
        given, names = training.class_weights, [str(name) for name in self.summary.class_names]
        if given is None:
            return None
        if "class_shares" not in self.summary.fitted:
            raise InputError("training.class_weights: this run did not count its classes. Start a new one.")
        shares = np.array(self.summary.fitted["class_shares"])
        if given == "balanced":
            factors = np.divide(1, shares, out=np.zeros(len(shares)), where=shares > 0)
        else:
            for name in given.keys() - set(names):
                raise InputError(
                    f"training.class_weights: there is no class '{name}'. {suggest(name, names)}"
                )
            factors = np.array([given.get(name, 1.0) for name in names])
        if not factors @ shares > 0:
            raise InputError("training.class_weights: no training event is left with a weight. Raise one.")
        return factors / (factors @ shares)

    def metric(self, name: str, events: PerEvent) -> float:
        weights = weights_of(events)
        if self.is_own(name):
            returned = events["one_logit" if "one_logit" in events else "logits"]
            labels = events["label"].reshape(returned.shape) if "one_logit" in events else events["label"]
            return self.own_value(returned, labels, events)
        if name in _RANKING:
            return self._ranking_metric(name, events)(1)
        hits = events["is_right"]
        return int(hits.sum()) if name == "correct" else mean_of(hits, weights)

    @property
    def _signals(self) -> list[int]:
        return signal_classes(self.summary, self.settings.search.rejection)

    def _ranking_metric(self, name: str, events: PerEvent) -> Callable[[np.ndarray | int], float]:
        """Return `roc_auc` or `rejection` as a function of how often each event is counted."""
        classes, efficiency = len(self.summary.classes), self.settings.search.rejection.efficiency
        every = range(classes) if classes > 2 else [1]  # two classes have the same area
        rocs = _rocs(events, every if name == "roc_auc" else self._signals).values()

        def mean_area(counts: np.ndarray | int) -> float:
            areas = np.array([roc.auc(counts) for roc in rocs])
            return mean_of(areas, None, np.isfinite(areas))

        def mean_rejection(counts: np.ndarray | int) -> float:
            logarithms = np.log([roc.rejection(efficiency, counts)[0] for roc in rocs])
            return float(np.exp(mean_of(logarithms, None, np.isfinite(logarithms))))

        return mean_area if name == "roc_auc" else mean_rejection

    def resampled(self, names: Sequence[str], events: PerEvent) -> dict[str, np.ndarray]:
        found = super().resampled([name for name in names if name not in _RANKING], events)
        for name in set(names) & set(_RANKING):
            metric, count = self._ranking_metric(name, events), len(events["label"])
            found[name] = np.array([metric(np.bincount(drawn, minlength=count)) for drawn in draws(events)])
        return found

    def all_metrics(self) -> list[str]:
        return [name for name in dict.fromkeys([*super().all_metrics(), "rejection"]) if name != "correct"]

    def details(self, events: PerEvent) -> ClassDetails:
        classes, weights = len(self.summary.classes), weights_of(events)
        confusion: np.ndarray = np.bincount(
            events["label"] * classes + events["logits"].argmax(1), weights, classes**2
        )
        rocs, efficiency = _rocs(events, range(classes)), self.settings.search.rejection.efficiency
        is_limit = any(rocs[index].rejection(efficiency)[1] for index in self._signals if index in rocs)
        return ClassDetails(
            confusion=(confusion.reshape(classes, classes) * (self.summary.mean_weight or 1)).tolist(),
            roc={str(index): roc.curve() for index, roc in rocs.items()},
            rejection=self.metric("rejection", events),
            rejection_is_limit=is_limit and self.search_metric.name == "rejection",
        )

    def baseline(self, train: Split) -> ConstantModel:
        """Return a model that predicts the training class shares. An absent class gets half an event."""
        if "class_shares" in self.summary.fitted:
            counts = np.array(self.summary.fitted["class_shares"]) * self.summary.events["train"]
        else:
            codes, mean_weight = self.summary.classes, self.summary.mean_weight
            weights = None if mean_weight is None else train.all_weights() / mean_weight
            counts = np.bincount(np.searchsorted(codes, train.all_labels()), weights, len(codes))
        counts = np.where(counts > 0, counts, min(0.5, counts.max(initial=0) / 2))
        return ConstantModel(torch.tensor(counts).log().float())

    @torch.no_grad()
    def baseline_beside(self, model: nn.Module, train: Split) -> nn.Module:
        prior, returned = self.baseline(train), scored_output(model, train.take(np.zeros(2, int))[0])
        if is_one_logit(returned):
            prior.output = (prior.output[1] - prior.output[0]).reshape(returned.shape[1:])
        return prior

    @torch.enable_grad()
    def examine(self, model: nn.Module, inputs: Images) -> None:
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        returned = scored_output(model, inputs)
        last = getattr(returned, "grad_fn", None)
        while last is not None and last.name().startswith(_RESHAPING):
            last = last.next_functions[0][0]
        operation = "" if last is None else last.name()
        if operation.startswith("Sigmoid") and is_one_logit(returned):
            raise InputError(
                "the model ends in a sigmoid, but must return the logit. Remove the sigmoid, and use "
                "BCEWithLogitsLoss in place of BCELoss. "
                "Predictions and exports are probabilities all the same."
            )
        if operation.startswith(("Sigmoid", "Softmax")):
            raise InputError(
                "the model returns probabilities, but must return logits. Remove its last activation, or "
                "use LogSoftmax in place of Softmax. Predictions and exports are probabilities all the same."
            )
