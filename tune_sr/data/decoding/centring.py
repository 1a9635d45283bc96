"""Choose how a window of hits follows each shower, so that its position gives away no fine detail."""

import math

import numpy as np

from tune_sr.data.selection.request import Steps
from tune_sr.errors import InputError
from tune_sr.spec.data import HitSettings, Source


def centre_steps(inputs: Source | None, targets: Source | None, key: str = "data") -> Steps:
    """Return the steps in which both sides' windows move, or none if the fine image is not centred."""
    fine = targets.hits if targets else None
    if not (inputs and fine and fine.centre and fine.whole_cells):
        return ()
    if inputs.coarsen:
        return tuple(
            (name, _width(fine, name, f"{key}.targets") * _block(inputs.coarsen, fine, name))
            for name in fine.centre
        )
    coarse = inputs.hits
    assert targets is not None
    if not (
        coarse
        and (inputs.files, inputs.tree, coarse.value) == (targets.files, targets.tree, fine.value)
        and (coarse.xyz, set(coarse.centre or [])) == (fine.xyz, set(fine.centre))
        and all(coarse.edges_along(name)[0] == fine.edges_along(name)[0] for name in fine.centre)
    ):
        raise InputError(
            f"{key}.targets.hits.centre: a window that is centred on the fine hits tells the model where "
            f"they are. Make the inputs with {key}.inputs.coarsen, or from the same hits and window."
        )
    return tuple((name, _width(coarse, name, f"{key}.inputs")) for name in fine.centre)


def _width(hits: HitSettings, name: str, key: str) -> float:
    widths = np.diff(hits.edges_along(name))
    if not np.allclose(widths, widths.mean(), rtol=1e-6, atol=0):
        raise InputError(
            f"{key}.hits.edges: the window moves along {name} by whole coarse cells, so that its position "
            "does not tell the model the answer. Give that coordinate equal bins, or take it out of 'centre'."
        )
    return float(widths.mean())


def _block(coarsen: list, hits: HitSettings, name: str) -> int:
    """Return the fewest fine cells along a coordinate that are whole coarse cells in every layer."""
    assert hits.coordinates
    axis = hits.coordinates.index(name) - len(hits.coordinates)
    blocks = coarsen if isinstance(coarsen[0], list) else [coarsen]
    return math.lcm(*(block[axis] if len(block) >= -axis else 1 for block in blocks))
