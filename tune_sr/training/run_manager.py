"""Collect a training loop's metrics into one row for each epoch."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

_SPLITS = ("train", "val")
_TERM, _TERM_EVENTS = "sum of ", "events of "  # start the keys of a step's terms among the sums

Row = dict[str, Any]  # its columns are the caller's to choose


class ManagerState(TypedDict):
    sums: dict[str, float] | None
    seconds: float


class RunManager:
    """Turns the batches of a training loop into one row for each epoch.

    Means are weighted by sample, so batches may have any sizes. `metric` is the column by which the best
    epoch is chosen, and `mode` says whether its "min" or its "max" is best. `report`, if given, is called
    with each epoch's row: `ray.tune.report` fits, and so does `print`.
    """

    def __init__(
        self, metric: str = "val_loss", mode: str = "min", report: Callable[[Row], object] | None = None
    ) -> None:
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        self._metric, self._sign, self._report = metric, 1 if mode == "min" else -1, report
        self.begin_run()

    def begin_run(self, params: Mapping[str, Any] | None = None) -> None:
        """Forget the last run, and start the clock. `params` become columns of every row."""
        self._params = dict(params or {})
        self._rows: list[Row] = []
        self._sums: dict[str, float] | None = None
        self._run_start, self._run_end = time.perf_counter(), math.inf
        self._epoch_start = self._run_start

    def begin_epoch(self) -> None:
        self._sums, self._epoch_start = {}, time.perf_counter()

    def track_loss(self, loss: Any, samples: int, split: str = "train") -> None:
        """Add a batch's mean loss, a number or a tensor, to the split "train" or "val"."""
        self._add(split, "loss", float(loss.detach() if hasattr(loss, "detach") else loss) * samples, samples)

    def track_correct(self, correct: Any, samples: int, split: str = "train") -> None:
        """Add the number of a batch's samples that were classified correctly."""
        self._add(split, "correct", int(correct), samples)

    def end_epoch(self, **values: Any) -> Row:
        """Close the epoch, and report and return its row. `values` are further columns."""
        sums = self._open_sums()
        row = self._params | {"epoch": len(self._rows) + 1}
        for split in _SPLITS:
            if samples := sums.get(f"{split}_loss_samples"):
                row[f"{split}_loss"] = sums[f"{split}_loss"] / samples
            if samples := sums.get(f"{split}_correct_samples"):
                row[f"{split}_correct"] = sums[f"{split}_correct"]
                row[f"{split}_accuracy"] = sums[f"{split}_correct"] / samples
            if samples := sums.get(f"{split}_correct_weight_samples"):  # the weights have the mean 1
                row[f"{split}_accuracy"] = sums[f"{split}_correct_weight"] / samples
        for name in (key.removeprefix(_TERM) for key in sums if key.startswith(_TERM)):
            row[f"train_{name}"] = sums[f"{_TERM}{name}"] / sums[f"{_TERM_EVENTS}{name}"]
        row |= {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
        row["epoch_seconds"] = time.perf_counter() - self._epoch_start
        self._rows.append(row)
        self._sums = None
        if self._report:
            self._report(dict(row))
        return dict(row)

    def end_run(self) -> list[Row]:
        """Stop the clock, and return the rows, ready for `pandas.DataFrame`."""
        self._run_end = time.perf_counter()
        return [dict(row) for row in self._rows]

    @property
    def last(self) -> Row | None:
        return dict(self._rows[-1]) if self._rows else None

    @property
    def best(self) -> Row | None:
        """The row with the best finite value of the metric; the earliest of equals."""
        if self._rows and not any(self._metric in row for row in self._rows):
            raise KeyError(
                f"no epoch has the metric {self._metric!r}; the columns are {list(self._rows[-1])}"
            )
        rows = [dict(row) for row in self._rows if row.get(self._metric) is not None]
        finite = [row for row in rows if math.isfinite(row[self._metric])]
        return min(finite, key=lambda row: self._sign * row[self._metric], default=None)

    @property
    def run_seconds(self) -> float:
        return min(time.perf_counter(), self._run_end) - self._run_start

    def _open_sums(self) -> dict[str, float]:
        if self._sums is None:
            raise RuntimeError("call begin_epoch() first")
        return self._sums

    def _add(self, split: str, name: str, total: float, samples: int) -> None:
        if split not in _SPLITS:
            raise ValueError(f"split must be 'train' or 'val', not {split!r}")
        sums = self._open_sums()
        for key, amount in ((f"{split}_{name}", total), (f"{split}_{name}_samples", int(samples))):
            sums[key] = sums.get(key, 0) + (amount if samples else 0)

    def _add_term(self, name: str, total: float, events: float) -> None:
        sums = self._open_sums()
        for key, amount in ((f"{_TERM}{name}", total), (f"{_TERM_EVENTS}{name}", events)) if events else ():
            sums[key] = sums.get(key, 0) + amount

    def _state(self) -> ManagerState:
        """Return the plain values with which `_restore` resumes an epoch. Rows are stored elsewhere."""
        return {"sums": self._sums, "seconds": time.perf_counter() - self._epoch_start}

    def _restore(self, state: ManagerState) -> None:
        self._sums = state["sums"]
        self._epoch_start = time.perf_counter() - state["seconds"]
