"""Events as images, on one colour scale."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import Normalize, SymLogNorm

from tune_sr.data.facts import Facts
from tune_sr.spec.settings import Plots

_MOST_LAYERS = 6
_MOST_PIXELS = 256


@dataclass(frozen=True)
class Display:
    """One event. Each image has its layers side by side, with NaN between them."""

    images: dict[str, np.ndarray]  # coarse, predicted, true
    layers: list[int]  # the fine layers shown, counted from 1
    norm: Normalize


def _strip(layers: list[np.ndarray], rows: int, columns: int) -> np.ndarray:
    stretched = [
        im[np.arange(rows) * im.shape[0] // rows][:, np.arange(columns) * im.shape[1] // columns]
        for im in layers
    ]
    return np.hstack(
        [np.pad(image.astype(float), ((0, 0), (0, 1)), constant_values=np.nan) for image in stretched]
    )[:, :-1]


def colour_scale(plots: Plots, brightest: float, faintest: float) -> Normalize:
    """The logarithmic scale is linear below the faintest cell, so that 0 is a limit like any other."""
    low = 0.0 if plots.vmin is None else plots.vmin
    high = plots.vmax if plots.vmax is not None else max(brightest, low + faintest)
    return (
        SymLogNorm(faintest, linscale=0.3, vmin=low, vmax=high)
        if plots.scale == "log"
        else Normalize(low, high)
    )


def displays(content: bytes | None, facts: Facts, plots: Plots) -> list[Display]:
    arrays = dict(np.load(io.BytesIO(content))) if content else {}
    found = []
    for n in range(len(arrays.get("truth", []))):
        sides = {
            "coarse": (facts.inputs, "inputs"),
            "predicted": (facts.targets, "predicted"),
            "true": (facts.targets, "truth"),
        }
        layers = {
            side: [im[0] for im in layout.images(arrays[key][n : n + 1])]
            for side, (layout, key) in sides.items()
        }
        shown = sorted(
            np.argsort([-np.abs(layer).sum() for layer in layers["true"]], kind="stable")[
                :_MOST_LAYERS
            ].tolist()
        )
        rows, columns = (min(max(axis), _MOST_PIXELS) for axis in zip(*facts.targets.layers, strict=True))
        images = {
            side: _strip([own[k * len(own) // len(layers["true"])] for k in shown], rows, columns)
            for side, own in layers.items()
        }
        brightest = max(float(np.nanmax(image, initial=0)) for image in images.values())
        found.append(
            Display(
                images,
                [k + 1 for k in shown],
                colour_scale(plots, brightest, max(facts.faintest, 1e-6 * brightest)),
            )
        )
    return found
