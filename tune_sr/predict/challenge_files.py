"""Write predicted showers in the form that the CaloChallenge's evaluation reads.

That is an HDF5 file with `showers` as (events, voxels), and `incident_energies` as (events, 1).
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tune_sr.data.selection.identifiers import INCIDENT_ENERGIES, SHOWERS
from tune_sr.predict.new_inputs import InputChunk
from tune_sr.predict.table_writers import HDF5_ENDINGS, Columns
from tune_sr.results.stored import StoredRun


def applies(stored: StoredRun, output: Path) -> bool:
    """Return whether the output is HDF5, and the run's targets are the branch `showers` with a `shape`."""
    targets, is_showers = stored.settings.data.targets, stored.summary.targets.names == (SHOWERS,)
    is_shaped = stored.task.roles.two_grids and targets is not None and targets.shape is not None
    return output.suffix in HDF5_ENDINGS and is_showers and is_shaped


def with_incident_energies(keep: Sequence[str], chunks: Iterable[InputChunk]) -> list[str]:
    """Return the branches to copy, with the incident energies if all the input files have them."""
    are_there = all(chunk.entries.tree.named(INCIDENT_ENERGIES) for chunk in chunks)
    return [*keep, INCIDENT_ENERGIES] if are_there else list(keep)


def flattened(columns: Columns) -> Columns:
    flat = {
        name: values.reshape(len(values), -1)
        for name, values in columns.items()
        if name in (SHOWERS, f"predicted_{SHOWERS}", INCIDENT_ENERGIES) and isinstance(values, np.ndarray)
    }
    return columns | flat
