"""A classifier's loss, metrics and baseline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tune_sr.data.batches import Loader, mirrored
from tune_sr.data.events import Images, flatten
from tune_sr.data.splits import Split
from tune_sr.errors import InputError
from tune_sr.models.losses import BatchLoss, ModelWithLoss, PerEvent
from tune_sr.spec.training import Training
from tune_sr.tasks.classification.details import ClassDetails, RocCurve
from tune_sr.tasks.scorer import Scorer


class _Batch(NamedTuple):
    inputs: Images
    labels: Tensor  # class indices


class ClassifierWithLoss(ModelWithLoss):
    def __init__(
        self, model: nn.Module, loader: Loader, classes: list[int], loss: Callable[..., Tensor]
    ) -> None:
        super().__init__(model, loader)
        self.codes = torch.tensor(classes, device=loader.device)
        self.loss = loss

    def batch(self, split: Split, positions: np.ndarray, flip: int = 0) -> _Batch:
        inputs, codes = self.loader.batch(split, positions)
        return _Batch(mirrored(inputs, flip), torch.searchsorted(self.codes, flatten(codes)[:, 0].long()))

    def _logits(self, batch: _Batch) -> Tensor:
        logits = self.model(batch.inputs)
        wanted = (len(batch.labels), len(self.codes))
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"the model returned {found}. It must return logits of {list(wanted)}: (events, classes)."
            )
        return logits.float()

    def forward(self, batch: _Batch) -> BatchLoss:
        logits = self._logits(batch)
        return BatchLoss(self.loss(logits, batch.labels).mean(), (logits.argmax(1) == batch.labels).sum())

    def per_event(self, batch: _Batch) -> PerEvent:
        logits = self._logits(batch)
        loss = np.full(len(logits), float(self.loss(logits, batch.labels).mean()))
        return {"loss": loss, "label": batch.labels.cpu().numpy(), "logits": logits.cpu().numpy()}


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative. A tie counts half."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(negatives) * len(positives)))


def _against_the_rest(events: PerEvent) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each class that has both members and others: its scores, and who is a member."""
    scores = torch.from_numpy(events["logits"]).double().log_softmax(1).numpy()
    members = {index: events["label"] == index for index in np.unique(events["label"]).tolist()}
    return {index: (scores[:, index], member) for index, member in members.items() if not member.all()}


class _Prior(nn.Module):
    def __init__(self, counts: np.ndarray) -> None:
        super().__init__()
        self.logits = torch.tensor(counts + 0.5).log().float()

    def forward(self, images: Images) -> Tensor:
        return self.logits.expand(len(flatten(images)), -1)


def _roc_curve(scores: np.ndarray, member: np.ndarray) -> RocCurve:
    """With more points at low false positive rates."""
    quantiles = 1 - np.linspace(0, 1, 41) ** 2
    cuts = np.unique(np.quantile(scores[~member], quantiles, method="lower"))[::-1]

    def passing(who: np.ndarray) -> list[float]:
        return [0.0, *(scores[who][:, None] >= cuts).mean(0).round(5).tolist(), 1.0]

    return RocCurve(false=passing(~member), true=passing(member), auc=roc_auc(scores, member))


class ClassScorer(Scorer):
    tracked = ("accuracy", "correct", "roc_auc")

    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        own = self.own_loss(training)
        return ClassifierWithLoss(model, loader, self.summary.classes, cross_entropy if own is None else own)

    def metric(self, name: str, events: PerEvent) -> float:
        if self.own_metric and self.is_own(name):
            value = self.own_metric(torch.from_numpy(events["logits"]), torch.from_numpy(events["label"]))
            return float(torch.as_tensor(value).double().mean())
        if name == "roc_auc":
            areas = [roc_auc(*pair) for pair in _against_the_rest(events).values()]
            return float(np.mean(areas)) if areas else np.nan
        hits = events["logits"].argmax(1) == events["label"]
        return int(hits.sum()) if name == "correct" else float(hits.mean())

    def details(self, events: PerEvent) -> ClassDetails:
        classes = len(self.summary.classes)
        confusion = np.bincount(events["label"] * classes + events["logits"].argmax(1), minlength=classes**2)
        curves = {str(index): _roc_curve(*pair) for index, pair in _against_the_rest(events).items()}
        return ClassDetails(confusion=confusion.reshape(classes, classes).tolist(), roc=curves)

    def baseline(self, train: Split) -> nn.Module:
        codes = self.summary.classes
        labels = np.concatenate([train.labels(positions) for positions in train.chunks()])
        return _Prior(np.bincount(np.searchsorted(codes, labels), minlength=len(codes)))
