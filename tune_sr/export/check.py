"""Export a round, and check the export against the trained model before it is written."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tune_sr.errors import InputError, SearchError
from tune_sr.export.branches import Runtime
from tune_sr.export.targets import target_for
from tune_sr.export.targets.base import Written
from tune_sr.export.trained import Trained
from tune_sr.graph.nodes import UnsupportedError

TOLERANCE = 1e-3  # It is relative to an event's largest output, or to the usual size if that is larger.
_SMALLEST_SIZE = 1e-6  # It stands in for the size of an output that is zero in all events.
_ODD_SHARE = 0.05  # This share of each kind of event, rounded up, may differ if values are rounded.
_SINGLE_EVENTS = 8
_ODD_COUNT = 21  # It is more events than any vector holds, and no multiple of a vector's width.

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Export:
    written: Written
    deviation: float | None  # It is None if this machine cannot run the export.


def export(trained: Trained, kind: str, name: str = "model") -> Export:
    """Return the checked export for a key of `TARGETS`. `name` is the stem of its file's name."""
    writers = target_for(kind).writers
    for write in writers:
        try:
            written = write(trained, name)
            return Export(written, deviation(trained, written.runtime) if written.runtime else None)
        except Exception as error:  # Exporters raise errors of every type.
            if isinstance(error, InputError) and not (isinstance(error, UnsupportedError) and writers[1:]):
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    title = trained.winner.experiment.title
    raise SearchError(f"{title} cannot be exported as {kind} ({cause}). A state dict (.pt) needs no tracing.")


def deviation(trained: Trained, runtime: Runtime) -> float:
    """Return the largest difference from the trained model, relative to the size of the outputs.

    Raises ValueError if any one kind of event is beyond the tolerance.
    """
    reference = trained.reference
    by_column = trained.stored.task.roles.targets == "numbers"
    usual_outputs = reference.run(reference.branches(trained.events))
    usual = [_usual_size(_rows(output), by_column=by_column) for output in usual_outputs]
    # A library's last digit, as of a SiLU, can move a quantised value to the next step in the odd event.
    # It can likewise tip one of a sampler's draws, and with it the draws around.
    has_steps = trained.compressed.grids is not None or trained.model.noise_size
    compared = []
    for kind, differences in _differences(trained, runtime, usual).items():
        odd_ones = math.ceil(len(differences) * _ODD_SHARE) if has_steps and len(differences) > 2 else 0
        if not np.isfinite(differences).all() or (differences > TOLERANCE).sum() > odd_ones:
            raise ValueError(
                f"its outputs differ from the trained model's by {differences.max():.2g} of their size, "
                f"for {kind}"
            )
        compared += differences.tolist()
    if not compared:
        raise ValueError("the trained model has no finite outputs to compare it with")
    return max(compared)


def _differences(trained: Trained, runtime: Runtime, usual: Arrays) -> dict[str, np.ndarray]:
    """Return the events' relative differences, by the kind of event.

    Events that the model has no answer for are left out: it may take the logarithm of an empty cell.
    """
    cells, reference = trained.events, trained.reference
    empty = np.zeros_like(cells[:1])

    def compare(batch: np.ndarray, outputs: Arrays | None = None) -> np.ndarray:
        branches = reference.branches(batch)
        return _relative(outputs or reference.run(branches), runtime(branches), usual)

    together = compare(np.concatenate([cells, empty]))
    kinds = {
        "validation events": together[:-1],
        "an empty event in a batch": together[-1:],
        "batches of one event": np.concatenate([compare(event[None]) for event in cells[:_SINGLE_EVENTS]]),
        "an empty event by itself": compare(empty),
    }
    signed = np.resize(cells, (_ODD_COUNT, cells.shape[1]))
    if signed.dtype.kind == "f":
        signed[np.random.default_rng(0).random(signed.shape) < 0.3] *= -1
    outputs = None
    with suppress(Exception):  # A user's model may reject negative cells.
        outputs = reference.run(reference.branches(signed))
    if outputs:
        kinds["events with negative cells"] = compare(signed, outputs)
    return {kind: values[~np.isnan(values)] for kind, values in kinds.items()}


def _rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(len(output), -1).astype(np.float64)


def _usual_size(rows: np.ndarray, *, by_column: bool) -> np.ndarray:
    """Return the median size of an event's largest value, or of each column if each is a quantity."""
    sizes = np.abs(rows) if by_column else np.abs(rows).max(1, keepdims=True)
    nonzero = (column[np.isfinite(column) & (column > 0)] for column in sizes.T)
    return np.array([np.median(column) if len(column) else _SMALLEST_SIZE for column in nonzero])


def _relative(outputs: Arrays, exported: Sequence[np.ndarray], usual: Arrays) -> np.ndarray:
    """Return each event's largest relative difference, or NaN if the model has no finite output for it."""
    worst = np.full(len(outputs[0]), np.nan)
    for output, copy, usual_size in zip(outputs, exported, usual, strict=True):
        if copy.shape != output.shape:
            raise ValueError(f"its outputs differ from the trained model's for a batch of {len(output)}")
        defined = np.isfinite(_rows(output)).all(1)
        wanted, found = _rows(output)[defined], _rows(copy)[defined]
        size = np.abs(wanted) if len(usual_size) > 1 else np.abs(wanted).max(1, keepdims=True)
        gaps = (np.abs(found - wanted) / np.maximum(size, usual_size)).max(1)
        worst[defined] = np.fmax(worst[defined], np.where(np.isnan(gaps), np.inf, gaps))
    return worst
