"""Classification. Models, losses and metrics see class indices; users' codes come back in predictions."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tune_sr.data.events import Images, Part, flatten
from tune_sr.errors import InputError
from tune_sr.problem import Problem
from tune_sr.spec.base import is_code
from tune_sr.spec.trial import Training
from tune_sr.tasks.base import Objective, Rows, Task, mirrored


class _Batch(NamedTuple):
    inputs: Images
    labels: Tensor


class LabelObjective(Objective):
    def __init__(self, problem: Problem, model: nn.Module, training: Training, device: torch.device) -> None:
        super().__init__(problem, model, training, device)
        self.codes = torch.tensor(problem.facts.classes, device=device)
        self.loss = self.own_loss() if is_code(training.loss) else cross_entropy

    def batch(self, part: Part, positions: np.ndarray, flip: int = 0) -> _Batch:
        inputs, codes = self.dense_batch(part, positions)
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

    def forward(self, batch: _Batch) -> tuple[Tensor, Tensor]:
        logits = self._logits(batch)
        return self.loss(logits, batch.labels).mean(), (logits.argmax(1) == batch.labels).sum()

    def rows(self, batch: _Batch) -> Rows:
        logits = self._logits(batch)
        loss = np.full(len(logits), float(self.loss(logits, batch.labels).mean()))
        return {"loss": loss, "label": batch.labels.cpu().numpy(), "logits": logits.cpu().numpy()}


def roc_auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative. A tie counts half."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    below = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(below / (2 * len(negatives) * len(positives)))


def _against_the_rest(rows: Rows) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each class that has both members and others: its scores, and who is a member."""
    scores = torch.from_numpy(rows["logits"]).double().log_softmax(1).numpy()
    members = {index: rows["label"] == index for index in np.unique(rows["label"]).tolist()}
    return {index: (scores[:, index], member) for index, member in members.items() if not member.all()}


class _Prior(nn.Module):
    def __init__(self, counts: np.ndarray) -> None:
        super().__init__()
        self.logits = torch.tensor(counts + 0.5).log().float()

    def forward(self, images: Images) -> Tensor:
        return self.logits.expand(len(flatten(images)), -1)


class Classification(Task):
    baseline_name = "most frequent class"

    def objective(
        self, model: nn.Module, training: Training, device: torch.device, *, thorough: bool = False
    ) -> Objective:
        return LabelObjective(self.problem, model, training, device)

    @cached_property
    def _own_metric(self) -> Any:
        name = self.problem.settings.search.metric
        return self.problem.code[name] if name and is_code(name) else None

    def metric_names(self) -> list[str]:
        return ["accuracy", "correct", "roc_auc"]

    def metric(self, name: str, rows: Rows) -> float:
        if self._own_metric and name == self.problem.settings.metric:
            value = self._own_metric(torch.from_numpy(rows["logits"]), torch.from_numpy(rows["label"]))
            return float(torch.as_tensor(value).double().mean())
        if name == "roc_auc":
            areas = [roc_auc(*pair) for pair in _against_the_rest(rows).values()]
            return float(np.mean(areas)) if areas else np.nan
        if name == "loss":
            return float(rows["loss"].mean())
        hits = rows["logits"].argmax(1) == rows["label"]
        return int(hits.sum()) if name == "correct" else float(hits.mean())

    def details(self, rows: Rows) -> dict[str, Any]:
        classes = len(self.problem.facts.classes)
        confusion = np.bincount(rows["label"] * classes + rows["logits"].argmax(1), minlength=classes**2)
        curves = {}
        for index, (scores, member) in _against_the_rest(rows).items():
            cuts = np.unique(np.quantile(scores[~member], 1 - np.linspace(0, 1, 41) ** 2, method="lower"))[
                ::-1
            ]
            rates = [
                [0.0, *(scores[who][:, None] >= cuts).mean(0).round(5).tolist(), 1.0]
                for who in (~member, member)
            ]
            curves[str(index)] = {"false": rates[0], "true": rates[1], "auc": roc_auc(scores, member)}
        return {"confusion": confusion.reshape(classes, classes).tolist(), "roc": curves}

    def baseline(self) -> nn.Module:
        train, codes = self.problem.parts["train"], self.problem.facts.classes
        labels = np.concatenate([train.labels(positions) for positions in train.chunks()])
        return _Prior(np.bincount(np.searchsorted(codes, labels), minlength=len(codes)))
