"""Collect the numbers that a user's step logs beside its loss, and average them over the events."""

import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tune_sr.errors import InputError

# By name: the sum of a term over the events, and the number of those events.
Sums = dict[str, Tensor]
Totals = dict[str, tuple[float, float]]

TAKEN_IN_TRAINING = ("loss", "seconds")  # train_loss and train_seconds are columns already


def is_scalar(value: object) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.reshape(-1).shape == (1,)
    return isinstance(value, Real | np.bool_)


def term_name(logged: str, split: str, taken: Collection[str]) -> str:
    """Return what follows `train_` or `val_` in a term's column. A name that is taken gets `own_` ahead."""
    name = re.sub(rf"^{split}[_/](?=.)", "", logged)
    return f"own_{name}" if name in taken else name


class TermLog:
    """Takes what a step logs. Its `log` and `log_dict` have the arguments of a LightningModule's."""

    def __init__(self, split: str, taken: Collection[str]) -> None:
        self._split, self._taken = split, taken
        self._sums: Sums = {}
        self._metrics: dict[str, tuple[Any, int]] = {}  # those of torchmetrics, with their events
        self._logged_loss: object = None
        self.events = 1  # of the present batch

    def log(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", **options: Any) -> None:
        events, column = options.get("batch_size") or self.events, self.name_of(name)
        if hasattr(value, "compute") and hasattr(value, "reset"):
            self._metrics[column] = value, events + self._metrics.get(column, (None, 0))[1]
        elif reduce_fx in ("mean", "avg", torch.mean):
            self._add(column, value, events)
            self._logged_loss = value if column == self.name_of("loss") else self._logged_loss
        else:
            raise InputError(
                f"self.log({name!r}, reduce_fx={reduce_fx!r}): the tables hold each term's mean over an "
                "epoch. Remove reduce_fx."
            )

    def log_dict(self, dictionary: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, **options)

    def name_of(self, logged: object) -> str:
        return term_name(str(logged), self._split, self._taken)

    def _add(self, column: str, value: Any, events: int) -> None:
        if not is_scalar(value):
            found = (
                f"of shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            )
            raise InputError(f"the step's term {column!r} is {found}. It must be one number: take its mean.")
        number = value.detach().float() if isinstance(value, Tensor) else torch.tensor(value).float()
        pair = torch.cat([number.reshape(1), number.new_ones(1)]) * events
        self._sums[column] = self._sums[column].to(pair.device) + pair if column in self._sums else pair

    def take(self, loss: Tensor | None = None) -> Sums:
        """Return the sums since the last call. A torchmetrics object is computed now, and then reset.

        If `loss` itself was logged under that name, it is left out, since it has its column already.
        """
        if loss is not None and self._logged_loss is loss:
            del self._sums[self.name_of("loss")]
        self._logged_loss = None
        for column, (metric, events) in self._metrics.items():
            self._add(column, metric.compute(), events)
        for metric, _ in self._metrics.values():
            metric.reset()
        sums, self._sums, self._metrics = self._sums, {}, {}
        return sums


def totals(parts: Iterable[Mapping[str, Any]]) -> Totals:
    """Add up the sums of several steps, or the totals of several workers."""
    found: Totals = {}
    for part in parts:
        for name, (total, events) in part.items():
            before = found.get(name, (0.0, 0.0))
            found[name] = before[0] + float(total), before[1] + float(events)
    return found
