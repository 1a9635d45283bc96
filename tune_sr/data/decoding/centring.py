"""Choose how a window of hits follows each shower, so that its position gives away no fine detail."""

import math
from collections.abc import Sequence

import numpy as np

from tune_sr.data.selection.request import Steps
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import HitSettings, Source, edges_of

_MOST_CELLS_IN_A_STEP = 4


def centre_steps(inputs: Source | None, targets: Source | None, key: str = "data") -> Steps:
    """Return the steps in which both sides' windows move, or none if the fine image is not centred."""
    fine = targets.collections if targets else []
    if not (inputs and targets and fine and fine[0].centre and fine[0].whole_cells):
        return ()
    if inputs.coarsen:
        widths = {name: _coarsened_widths(inputs.coarsen, fine, name, key) for name in fine[0].centre}
        return tuple((name, _step(own, name, key)) for name, own in widths.items())
    coarse = inputs.collections
    is_same_tree = (inputs.files, inputs.tree) == (targets.files, targets.tree)
    if not (is_same_tree and len(coarse) == len(fine) and all(map(_is_same_window, coarse, fine))):
        raise InputError(
            f"{key}.targets.hits.centre: a window that is centred on the fine hits tells the model where "
            f"they are. Make the inputs with {key}.inputs.coarsen, or from the same hits and window."
        )
    widths = {name: [_width(one, name, f"{key}.inputs") for one in coarse] for name in fine[0].centre}
    return tuple((name, _step(own, name, key)) for name, own in widths.items())


def _is_same_window(coarse: HitSettings, fine: HitSettings) -> bool:
    centre = fine.centre or []
    is_same = (coarse.value, coarse.xyz, set(coarse.centre or [])) == (fine.value, fine.xyz, set(centre))
    return is_same and all(coarse.edges_along(name)[0] == fine.edges_along(name)[0] for name in centre)


def _step(widths: Sequence[float], name: str, key: str) -> float:
    """Return the shortest distance that is a whole number of each collection's coarse cells."""
    for count in range(1, _MOST_CELLS_IN_A_STEP + 1):
        cells = count * max(widths) / np.array(widths)
        if np.allclose(cells, cells.round(), rtol=1e-6, atol=0):
            return count * max(widths)
    raise InputError(
        f"{key}.targets.hits: the window moves along {name} by whole coarse cells of every collection, and "
        f"theirs are {listing(f'{width:.4g}' for width in widths)} wide. Make these multiples of each other."
    )


def _coarsened_widths(coarsen: list, collections: Sequence[HitSettings], name: str, key: str) -> list[float]:
    """Return the width of each collection's coarse cells. `coarsen` has one block, or one for each layer."""
    widths, first = [], 0
    for hits in collections:
        layers = math.prod(len(edges_of(axis)) - 1 for axis in (hits.edges or [])[:-2])
        blocks = coarsen[first : first + layers] if isinstance(coarsen[0], list) else [coarsen]
        widths.append(_width(hits, name, f"{key}.targets") * _block(blocks, hits, name))
        first += layers
    return widths


def _width(hits: HitSettings, name: str, key: str) -> float:
    widths = np.diff(hits.edges_along(name))
    if not np.allclose(widths, widths.mean(), rtol=1e-6, atol=0):
        raise InputError(
            f"{key}.hits.edges: the window moves along {name} by whole coarse cells, so that its position "
            "does not tell the model the answer. Give that coordinate equal bins, or take it out of 'centre'."
        )
    return float(widths.mean())


def _block(blocks: Sequence[list[int]], hits: HitSettings, name: str) -> int:
    """Return the fewest fine cells along a coordinate that are whole coarse cells in every layer."""
    assert hits.coordinates
    axis = hits.coordinates.index(name) - len(hits.coordinates)
    return math.lcm(*(block[axis] if len(block) >= -axis else 1 for block in blocks))
