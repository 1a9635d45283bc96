"""Write TensorBoard logs from the trial records, so that a resume neither drops nor repeats an epoch.

A TensorBoard that is open reads a folder's files in the order of their names, and never goes back. So a
trial has one file that grows, and each launch gives it another, with a later name.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tune_sr.results.tables import hyperparameters
from tune_sr.store.files import StorageError
from tune_sr.store.logs import Logs
from tune_sr.store.records import EpochRow, TrialRecord
from tune_sr.store.run import Experiment, Run, Winner
from tune_sr.support.processes import scratch_folder
from tune_sr.tasks.figures import BoardImage
from tune_sr.training.job import Report

if TYPE_CHECKING:
    from tune_sr.reporting.event_file import EventFile

_TAGS = {"train_loss": "Plots/Train_Loss", "val_loss": "Plots/Val_Loss", "lr": "Plots/Learning_Rate"}
_FILE = "events.out.tfevents"


class Board:
    def __init__(self, run: Run, logs: Logs) -> None:
        self._files, self._logs = run.files.without_retries(), logs
        self._trials: dict[str, tuple[str, int]] = {}  # by folder: its growing file, and its last epoch

    def catch_up(self, experiment: Experiment, record: TrialRecord, report: Report | None = None) -> None:
        """Add the epochs that the trial's curves lack, and what else the report holds."""
        folder = f"tensorboard/{experiment.name}/trial_{record.number}"
        with self._warning_on_failure():
            name, logged = self._trials.get(folder) or self._open_segment(folder)
            rows = [row for row in record.epochs[max(logged, 0) :] if row.epoch > logged]
            if not (rows or report):
                return
            events = _new_events()
            if rows and logged < 0:
                _add_hyperparameters(events, experiment, record)
            for row in rows:
                _add_epoch(events, row)
            if report:
                _add_extras(events, report, len(record.epochs))
            self._logs.append(name, events.content)
            self._trials[folder] = name, rows[-1].epoch if rows else logged

    def _open_segment(self, folder: str) -> tuple[str, int]:
        """Return a name for this launch's event file, and the last epoch in the earlier files, or −1."""
        names = [name for name in self._files.names(folder) if name.startswith(_FILE)]
        logged = -1
        if names:
            from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

            with scratch_folder() as copy:
                for name in names:
                    self._files.download(f"{folder}/{name}", Path(copy, name))
                curves = EventAccumulator(copy, {"scalars": 0}).Reload()
            if _TAGS["lr"] in curves.Tags()["scalars"]:
                logged = max(point.step for point in curves.Scalars(_TAGS["lr"]))
        return f"{folder}/{_FILE}.segment_{len(names):04}", logged

    def add_round(self, winner: Winner, metric: str, images: Iterable[BoardImage]) -> None:
        experiment, result = winner.experiment, winner.result
        quality = {f"val_{metric}": result.val[metric], f"test_{metric}": result.test.get(metric, math.nan)}
        sizes = {"sparsity": result.sparsity, "nonzero_weights": result.nonzero_weights}
        folder = "rounds"
        if experiment.replicate:
            folder += f".replicate_{experiment.replicate}"
        if experiment.control:
            folder += f".{experiment.control}"
        events = _new_events()
        events.add_scalars("Rounds/", quality | sizes, experiment.round)
        events.add_scalars("Sparsity_per_mille/", quality, round(1000 * result.sparsity))
        for image in images:
            events.add_image(image, experiment.round)
        with self._warning_on_failure():
            self._files.write(f"tensorboard/{folder}/{_FILE}.round_{experiment.round:03}", events.content)
        self._trials.clear()

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (StorageError, OSError) as error:
            self._logs.failed(error)


def _new_events() -> "EventFile":
    from tune_sr.reporting.event_file import EventFile  # it imports torch, which a finished run does without

    return EventFile()


def _add_epoch(events: "EventFile", row: EpochRow) -> None:
    """Log an epoch's metrics. The learning rate is always among them, and so marks a logged epoch."""
    values = row.metrics() | {"lr": row.lr}
    tags = {name: _TAGS.get(name, f"Plots/{name[0].upper()}{name[1:]}") for name in values}
    events.add_scalars("", {tags[name]: value for name, value in values.items()}, row.epoch)


def _add_hyperparameters(events: "EventFile", experiment: Experiment, record: TrialRecord) -> None:
    """Log a trial's hyperparameters. `add_hparams` would fix the table's columns to those of one trial."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    values = {"round": experiment.round} | hyperparameters(record.config)
    plain = {key: value if type(value) in (int, float) else str(value) for key, value in values.items()}
    events.add(hparams_pb(plain, f"{experiment.name}/trial_{record.number}"), 0)


def _add_extras(events: "EventFile", report: Report, epoch: int) -> None:
    if snapshot := report.snapshot:
        progress = {"Train_Loss": snapshot.loss, "Learning_Rate": snapshot.lr}
        events.add_scalars("Progress/", progress, snapshot.samples)
    for tag, histogram in report.histograms.items():
        events.add_histogram(tag, histogram, epoch)
