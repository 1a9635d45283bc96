"""Export a round, and check the export against the trained model before it is written."""

from dataclasses import dataclass

import numpy as np

from tune_sr.errors import InputError, SearchError
from tune_sr.export.formats import format_for
from tune_sr.export.formats.base import Written
from tune_sr.export.graph import Runtime
from tune_sr.export.trained import Trained

TOLERANCE = 1e-3  # of an event's largest output


@dataclass(frozen=True)
class Export:
    written: Written
    deviation: float


def export(trained: Trained, suffix: str) -> Export:
    for write in format_for(suffix).writers:
        try:
            written = write(trained)
            return Export(written, _deviation(trained, written.runtime))
        except InputError:
            raise
        except Exception as error:  # exporters raise errors of every type
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    title = trained.winner.experiment.title
    raise SearchError(
        f"{title} cannot be exported as {suffix} ({cause}). A state dict (.pt) needs no tracing."
    )


def _deviation(trained: Trained, runtime: Runtime) -> float:
    """The largest difference, over real events, a batch of one and an empty event."""
    cells, reference = trained.events, trained.reference
    empty, worst = np.zeros_like(cells[:1]), 0.0
    for batch in (np.concatenate([cells, empty]), cells[:1], empty):
        branches = reference.branches(batch)
        for wanted, found in zip(reference.run(branches), runtime(branches), strict=True):
            if found.shape != wanted.shape or (np.isfinite(found) != np.isfinite(wanted)).any():
                raise ValueError(f"its outputs differ from the trained model's for a batch of {len(batch)}")
            wanted, found = (np.nan_to_num(side).reshape(len(batch), -1) for side in (wanted, found))
            relative = np.abs(found - wanted).max(1) / np.abs(wanted).max(1).clip(1e-6)
            worst = max(worst, float(relative.max()))
    if worst > TOLERANCE:
        raise ValueError(f"its outputs differ from the trained model's by {worst:.2g} of their size")
    return worst
