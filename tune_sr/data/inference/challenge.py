"""Give the flat showers of the CaloChallenge their layers, from its binning file or from their size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tune_sr.data.inference.discovery import ImageSet, smallest_factor
from tune_sr.data.inference.tables import Table, relative
from tune_sr.data.layout import Layout
from tune_sr.data.readers.binning import BinnedLayer, Binning, read_binnings, voxels_of
from tune_sr.data.selection.identifiers import INCIDENT_ENERGIES, SHOWERS
from tune_sr.errors import InputError, listing
from tune_sr.support.json_values import Json


class _KnownSet(NamedTuple):
    shape: tuple[int, int, int]  # layers, angles and rings
    coarsen: list[int]


# Data sets 2 and 3, by their number of voxels. They divide one cylinder evenly.
_KNOWN = {6480: _KnownSet((45, 16, 9), [5, 2, 1]), 40500: _KnownSet((45, 50, 18), [5, 2, 2])}
_KNOWN_RADIUS = 41.85  # mm
_OF_SET_1 = {368: "photons", 533: "pions"}


def with_known_binning(images: ImageSet) -> ImageSet:
    """Return the images with their layers if they are those of data set 2 or 3, and else as they are."""
    layout = images.layout
    if layout.names != (SHOWERS,) or len(layout.shapes[0]) > 1 or layout.size not in _KNOWN:
        return images
    layers, angles, rings = _KNOWN[layout.size].shape
    radii = tuple(np.linspace(0, _KNOWN_RADIUS, rings + 1).round(9).tolist())
    return _binned(images, (BinnedLayer(radii, angles),) * layers)


def refuse_without_binning(tables: Sequence[Table]) -> None:
    """Ask for the binning file if these are the showers of data set 1, and there is nothing else to learn."""
    for table in tables:
        shape = table.columns[SHOWERS].shape if set(table.columns) == {SHOWERS, INCIDENT_ENERGIES} else ()
        if len(shape) == 1 and shape[0] in _OF_SET_1:
            raise InputError(
                f"{SHOWERS} is a flat list of {shape[0]} voxels, as in the CaloChallenge's data set 1. "
                f"Name its binning file too, such as binning_dataset_1_{_OF_SET_1[shape[0]]}.xml. "
                f"Or choose --target {INCIDENT_ENERGIES} --task regression."
            )


def showers_in(tables: Sequence[Table], stated: Sequence[str]) -> tuple[Table, str]:
    """Return the table and the branch that a binning file describes. `stated` are the user's targets."""
    branch = stated[0] if stated else SHOWERS
    holding = [table for table in tables if branch in table.columns]
    paths = listing((relative(path) for table in tables for path in table.paths), 3)
    if any(branch in table.unusable for table in tables) or len(holding) > 1:
        raise InputError(f"{paths}: {branch} differs between files or groups. Name those of one calorimeter.")
    if not holding:
        raise InputError(f"{paths}: there is no data set '{branch}'. Name the voxels with --target BRANCH.")
    if stated[1:] or holding[0].columns[branch].is_scalar:
        raise InputError(
            "with a binning file, the target is the one branch of voxels. To predict "
            f"{listing(stated or [branch])}, leave the binning file out."
        )
    return holding[0], branch


def with_binning_file(images: ImageSet, table: Table, path: str, remarks: list[str]) -> ImageSet:
    """Return the images with the layers that the XML file gives them."""
    binnings, layout = read_binnings(path), images.layout
    fitting = [binning for binning in binnings if voxels_of(binning) == layout.size]
    if not fitting:
        counts = " or ".join(dict.fromkeys(f"{voxels_of(binning):,}" for binning in binnings[:5]))
        raise InputError(
            f"{relative(path)} describes {counts} voxels, but {layout.names[0]} in "
            f"{relative(table.paths[0])} has {layout.size:,}. Name the binning file of this data set."
        )
    if fitting[1:]:
        raise InputError(
            f"{relative(path)} has {len(fitting)} different binnings of {layout.size:,} voxels. "
            "Keep only that of these showers' particle in the file."
        )
    ids = [layer.name for layer in fitting[0]]
    is_counted = ids == list(map(str, range(len(ids))))
    remarks.append(
        f"The layers L1 to L{len(ids)} are {f'0 to {ids[-1]}' if is_counted else listing(ids, 24)} of "
        f"{relative(path)}. Their rows are angles, and their columns are the rings in `cylinder`."
    )
    binned = _binned(images, fitting[0])
    if INCIDENT_ENERGIES in table.columns:
        return replace(binned, further=binned.further | {"conditions": [INCIDENT_ENERGIES]})
    return binned


def _binned(images: ImageSet, binning: Binning) -> ImageSet:
    names, planes = images.layout.names, tuple(layer.shape for layer in binning)
    shape: list[Any] = [list(plane) for plane in planes]
    layout = Layout(names, ((images.layout.size,),), planes=planes)
    if len(set(planes)) == 1:
        shape = [len(planes), *planes[0]]
        layout = Layout(names, (tuple(shape),))
    edges = [[int(edge) if edge.is_integer() else edge for edge in layer.radii] for layer in binning]
    further: Json = {"periodic": ["rows"], "cylinder": edges[0] if len(set(binning)) == 1 else edges}
    source = images.source | {"shape": shape}
    return replace(images, source=source, layout=layout, coarsen=_block(layout), further=further)


def _block(fine: Layout) -> list[Any]:
    """Return the usual block of data set 2 or 3, or else two rings and the fewest angles that divide."""
    if (known := _KNOWN.get(fine.size)) and fine.shapes == (known.shape,):
        return known.coarsen
    angles = [rows for rows, _ in fine.layers]
    factors = {smallest_factor([rows]) for rows in angles} - {1}
    return (
        [[smallest_factor([rows]), 2] for rows in angles]
        if len(factors) > 1
        else [max(factors, default=1), 2]
    )
