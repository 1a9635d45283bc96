"""Convert events to images that share one colour scale."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize, SymLogNorm

from tune_sr.data.layout import Layout
from tune_sr.data.parts import part_names
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.settings import Plots
from tune_sr.support.archives import unpacked
from tune_sr.tasks.figures import BoardImage
from tune_sr.tasks.super_resolution.peaks import projected

_MOST_LAYERS = 6
_MOST_PIXELS = 256


@dataclass(frozen=True)
class EventDisplay:
    """The images of one event. Each has its layers side by side, with NaN between them."""

    images: dict[str, np.ndarray]  # coarse, predicted and true, and the last two for each part
    layers: list[int]  # the fine layers shown, counted from 1
    norm: Normalize


def _strip(layers: list[np.ndarray], rows: int, columns: int) -> np.ndarray:
    """Stretch the layers to one size, and put them side by side with a column of NaN between them."""
    strip = np.full((rows, len(layers), columns + 1), np.nan)
    for place, layer in enumerate(layers):
        down, across = np.arange(rows) * len(layer) // rows, np.arange(columns) * layer.shape[1] // columns
        strip[:, place, :-1] = layer[down][:, across]
    return strip.reshape(rows, -1)[:, :-1]


def layers_of(layout: Layout, cells: np.ndarray, part: int | None = None) -> list[np.ndarray]:
    """Return each layer of one event as (1, rows, columns): of one part if it has any, or of their sum."""
    parts = cells[: layout.image.size].reshape(layout.parts, -1)
    return layout.total.images((parts.sum(0) if part is None or layout.parts == 1 else parts[part])[None])


def on_one_grid(layout: Layout, cells: np.ndarray, fine: Layout, part: int | None = None) -> np.ndarray:
    """Return one event as (fine layers, rows, columns) of the finest grid.

    A cell's parts are summed unless one is chosen, and a larger cell's energy is spread evenly.
    """
    layers, count = layers_of(layout, cells, part), len(fine.total.layers)
    finest = np.zeros((1, *(max(axis) for axis in zip(*fine.layers, strict=True))), np.float32)
    spread = [projected([finest, layer])[0][: finest.shape[1], : finest.shape[2]] for layer in layers]
    return np.array([spread[k * len(layers) // count] for k in range(count)]) * min(1, len(layers) / count)


def colour_scale(plots: Plots, brightest: float, faintest: float) -> Normalize:
    """Return the colour scale. A logarithmic one is linear below `faintest`, so that it can start at 0."""
    low = 0.0 if plots.vmin is None else plots.vmin
    high = plots.vmax if plots.vmax is not None else max(brightest, low + faintest)
    if plots.scale == "log":
        return SymLogNorm(faintest, linscale=0.3, vmin=low, vmax=high)
    return Normalize(low, high)


def displays(content: bytes | None, summary: DataSummary, plots: Plots) -> list[EventDisplay]:
    """Return the displays of a round's first validation events, whose stored arrays are in `content`."""
    if not content:
        return []
    arrays, found = unpacked(content), []
    rows, columns = (min(max(axis), _MOST_PIXELS) for axis in zip(*summary.targets.layers, strict=True))
    for coarse, predicted, truth in zip(arrays["inputs"], arrays["predicted"], arrays["truth"], strict=False):
        sides = {
            "coarse": layers_of(summary.inputs, coarse),
            "predicted": layers_of(summary.targets, predicted),
            "true": layers_of(summary.targets, truth),
        }
        for part, name in enumerate(part_names(summary.targets)):
            sides[f"predicted_{name}"] = layers_of(summary.targets, predicted, part)
            sides[f"true_{name}"] = layers_of(summary.targets, truth, part)
        energies = np.array([np.abs(layer).sum() for layer in sides["true"]])
        shown = sorted(np.argsort(-energies, kind="stable")[:_MOST_LAYERS].tolist())
        images = {
            side: _strip([layers[k * len(layers) // len(energies)][0] for k in shown], rows, columns)
            for side, layers in sides.items()
        }
        brightest = max(float(np.nanmax(image, initial=0)) for image in images.values())
        norm = colour_scale(plots, brightest, max(summary.faintest, 1e-6 * brightest))
        found.append(EventDisplay(images, [k + 1 for k in shown], norm))
    return found


def board_images(content: bytes | None, summary: DataSummary, plots: Plots) -> list[BoardImage]:
    colours = colormaps[plots.colormap].with_extremes(bad="white")
    found = []
    for number, display in enumerate(displays(content, summary, plots)):
        norm = display.norm
        scale = f"Layers {display.layers}; {plots.scale} scale from {norm.vmin:g} to {norm.vmax:g}."
        for side, image in display.images.items():
            pixels = colours(norm(np.ma.masked_invalid(image)), bytes=True)[..., :3]
            found.append(BoardImage(f"Event_{number}/{side}", pixels.repeat(2, 0).repeat(2, 1), scale))
    return found
