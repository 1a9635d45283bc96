"""Export a round, and check the export against the trained model before it is written."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tune_sr.errors import InputError, SearchError
from tune_sr.export.formats import format_for
from tune_sr.export.formats.base import Written
from tune_sr.export.graph import Runtime
from tune_sr.export.trained import Trained

TOLERANCE = 1e-3  # of an event's largest output
_ODD_COUNT = 21  # more events than any vector holds, and no multiple of its width

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Export:
    written: Written
    deviation: float | None  # None if this machine cannot run it


def export(trained: Trained, kind: str, name: str = "model") -> Export:
    """`kind` is that of `format_for`, and `name` the stem of the file that it is meant for."""
    for write in format_for(kind).writers:
        try:
            written = write(trained, name)
            return Export(written, deviation(trained, written.runtime) if written.runtime else None)
        except InputError:
            raise
        except Exception as error:  # exporters raise errors of every type
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    title = trained.winner.experiment.title
    raise SearchError(f"{title} cannot be exported as {kind} ({cause}). A state dict (.pt) needs no tracing.")


def deviation(trained: Trained, runtime: Runtime) -> float:
    """The largest difference from the trained model. Raises ValueError if that is beyond the tolerance."""
    differences = []
    for branches, outputs in _references(trained):
        events = len(branches[0])
        for wanted, found in zip(outputs, runtime(branches), strict=True):
            if found.shape != wanted.shape:
                raise ValueError(f"its outputs differ from the trained model's for a batch of {events}")
            differences += _relative(wanted.reshape(events, -1), found.reshape(events, -1))
    if not differences:
        raise ValueError("the trained model has no finite outputs to compare it with")
    worst = float(np.max(differences))
    # A library's last digit, as of a SiLU, can move a quantised value to the next step in the odd event.
    # It can likewise tip one of a sampler's draws, and with it the draws around.
    has_steps = trained.compressed.grids is not None or trained.graph.noise_size
    nearly_all = np.quantile(differences, 0.95, method="lower") if has_steps else worst
    if not nearly_all <= TOLERANCE:
        raise ValueError(f"its outputs differ from the trained model's by {worst:.2g} of their size")
    return worst


def _references(trained: Trained) -> Iterator[tuple[Arrays, Arrays]]:
    """Inputs, and the trained model's outputs for them."""
    cells, reference = trained.events, trained.reference
    empty = np.zeros_like(cells[:1])
    for batch in (np.concatenate([cells, empty]), cells[:1], empty):
        branches = reference.branches(batch)
        yield branches, reference.run(branches)
    signed = np.resize(cells, (_ODD_COUNT, cells.shape[1]))
    if signed.dtype.kind == "f":
        signed[np.random.default_rng(0).random(signed.shape) < 0.3] *= -1
    branches = reference.branches(signed)
    try:
        outputs = reference.run(branches)
    except Exception:  # a user's model may reject negative cells
        return
    yield branches, outputs


def _relative(wanted: np.ndarray, found: np.ndarray) -> list[float]:
    """For each event that the model has an answer for. It may take the logarithm of an empty cell."""
    defined = np.isfinite(wanted).all(1)
    wanted, found = wanted[defined], found[defined]
    return (np.abs(found - wanted).max(1) / np.abs(wanted).max(1).clip(1e-6)).tolist()
