"""Event displays: the layers one below another, and the rounds side by side, zoomed to the shower.

The layers of a cylinder are drawn whole, as discs.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tune_sr.data.layout import blocks, parents
from tune_sr.data.parts import part_names
from tune_sr.support.archives import unpacked
from tune_sr.support.plot_style import WIDTH, Panel, plain_number
from tune_sr.tasks.figures import Outcome, ReportSection
from tune_sr.tasks.super_resolution.cylinder import as_disc, has_wide_range
from tune_sr.tasks.super_resolution.details import copied_layers
from tune_sr.tasks.super_resolution.pictures import colour_scale, layers_of, on_one_grid

_MOST_LAYERS = 4
_SHOWN = 0.95  # of the true energy, along each axis
_FEWEST_CELLS = 12
_DISC_PIXELS = 200


def events_section(outcome: Outcome) -> ReportSection:
    note = "A coarse cell's energy is spread evenly over its fine cells. The brightest layers are shown."
    if outcome.summary.targets.parts > 1:
        note += " Each event is shown as the sum of its parts, and then part by part."
    return ReportSection("Events", _panels(outcome), note)


def _panels(outcome: Outcome) -> Iterator[Panel]:
    contents = {one.label: outcome.pictures(one.round or 0) for one in outcome.series(baseline=False)}
    kept = {label: unpacked(content) for label, content in contents.items() if content}
    if not kept:
        return
    first = next(iter(kept.values()))
    for number in range(len(first["truth"])):
        predicted = {label: own["predicted"][number] for label, own in kept.items()}
        yield _display(outcome, first, number, predicted)
        for part, name in enumerate(part_names(outcome.summary.targets)):
            made = _display(outcome, first, number, predicted, part)
            yield replace(
                made, name=f"{made.name}_part{part + 1}", caption=f"The part {name}. {made.caption}"
            )
    content = outcome.pictures(outcome.recommended)
    stored = unpacked(content) if content else {}
    if "draws" in stored and len(stored["truth"]):
        made = _display(outcome, stored, 0, {f"draw {n + 1}": one for n, one in enumerate(stored["draws"])})
        caption = f"Several showers that round {outcome.recommended} draws for one coarse image."
        yield replace(made, name="draws", caption=f"{caption} {made.caption}")


def zoom(profile: np.ndarray) -> slice:
    """Return the range of cells along one axis that holds nearly all the energy, with a margin."""
    if not profile.any():
        return slice(0, len(profile))
    low, high = np.searchsorted(np.cumsum(profile) / profile.sum(), [(1 - _SHOWN) / 2, (1 + _SHOWN) / 2])
    length = min(len(profile), max(_FEWEST_CELLS, high - low + 3))
    start = int(np.clip((low + high + 1 - length) // 2, 0, len(profile) - length))
    return slice(start, start + length)


def _display(
    outcome: Outcome,
    stored: Mapping[str, np.ndarray],
    number: int,
    predicted: dict[str, np.ndarray],
    part: int | None = None,
) -> Panel:
    """Draw one stored event: its coarse image, each of the predictions, and the truth, or one part."""
    fine, fine_cells = outcome.summary.targets, predicted | {"truth": stored["truth"][number]}
    if outcome.settings.data.cylinder is not None:
        return _polar_display(outcome, stored["inputs"][number], fine_cells, number, part)
    sides = {"coarse": on_one_grid(outcome.summary.inputs, stored["inputs"][number], fine, part)}
    sides |= {label: on_one_grid(fine, cells, fine, part) for label, cells in fine_cells.items()}
    sizes = np.abs(sides["truth"])
    layers, rows, columns = _brightest(sizes.sum((1, 2))), zoom(sizes.sum((0, 2))), zoom(sizes.sum((0, 1)))
    shown = {label: list(image[layers][:, rows, columns]) for label, image in sides.items()}
    tiles = np.array(list(shown.values()))
    figure = _mosaic(outcome, tiles, list(sides), _layer_names(outcome, layers), gap=1)
    caption = (
        f"Validation event {number}: rows {rows.start} to {rows.stop - 1} downwards, "
        f"and columns {columns.start} to {columns.stop - 1}."
    )
    return Panel(
        f"event_{number}", caption, figure, _numbers(outcome, shown, layers, rows.start, columns.start)
    )


def _polar_display(
    outcome: Outcome, inputs: np.ndarray, fine_cells: dict[str, np.ndarray], number: int, part: int | None
) -> Panel:
    coarse, fine = outcome.summary.inputs, outcome.summary.targets
    sides = {}
    if blocks(coarse.total, fine.total):
        parent = parents(coarse.total, fine.total)[0]
        sums = np.concatenate([layer.ravel() for layer in layers_of(coarse, inputs, part)])
        sides["coarse"] = layers_of(fine.total, (sums / np.bincount(parent))[parent])
    sides |= {label: layers_of(fine, cells, part) for label, cells in fine_cells.items()}
    layers = _brightest(np.array([np.abs(layer).sum() for layer in sides["truth"]]))
    shown = {label: [images[layer][0] for layer in layers] for label, images in sides.items()}
    of_all_layers = outcome.settings.data.radii(len(fine.total.layers))
    radii, is_wide = [of_all_layers[layer] for layer in layers], any(map(has_wide_range, of_all_layers))
    discs = [
        [as_disc(*pair, _DISC_PIXELS, is_logarithmic=is_wide) for pair in zip(images, radii, strict=True)]
        for images in shown.values()
    ]
    names = [
        f"{name}\n{edges[-1]:.4g}\nmm"
        for name, edges in zip(_layer_names(outcome, layers), radii, strict=True)
    ]
    figure = _mosaic(outcome, np.array(discs), list(sides), names, gap=_DISC_PIXELS // 16)
    caption = (
        f"Validation event {number} in polar coordinates, with x to the right and y up. The radius is drawn "
        f"{'logarithmically' if is_wide else 'linearly'}, and each layer is labelled with its outer one."
    )
    return Panel(f"event_{number}", caption, figure, _numbers(outcome, shown, layers))


def _brightest(energies: np.ndarray) -> list[int]:
    return sorted(np.argsort(-energies, kind="stable")[:_MOST_LAYERS].tolist())


def _layer_names(outcome: Outcome, layers: list[int]) -> list[str]:
    copied = copied_layers(outcome.summary)
    return [f"L{layer + 1}" + ("\ncopied" if layer in copied else "") for layer in layers]


def _energy_label(outcome: Outcome) -> str:
    return f"cell energy [{outcome.settings.data.cell_unit}]"


def _numbers(
    outcome: Outcome, shown: dict[str, list[np.ndarray]], layers: list[int], top: int = 0, left: int = 0
) -> pd.DataFrame:
    """Return a row for each cell that is drawn. The images start at the row `top` and the column `left`."""
    tables = []
    for label, images in shown.items():
        for layer, image in zip(layers, images, strict=True):
            row, column = np.indices(image.shape).reshape(2, -1)
            places = {"series": label, "layer": layer + 1, "row": top + row, "column": left + column}
            tables.append(pd.DataFrame(places | {_energy_label(outcome): image.ravel()}))
    return pd.concat(tables, ignore_index=True)


def _mosaic(outcome: Outcome, tiles: np.ndarray, sides: list[str], layers: list[str], gap: int) -> Figure:
    """Draw tiles of (side, layer, row, column) on one colour scale, with `gap` pixels between them."""
    plots, high, wide = outcome.settings.plots, tiles.shape[2] + gap, tiles.shape[3] + gap
    mosaic = np.pad(tiles, ((0, 0), (0, 0), (0, gap), (0, gap)), constant_values=np.nan).transpose(1, 2, 0, 3)
    left, across = 0.5, WIDTH - 0.55
    down = len(layers) * across / len(sides) * np.clip(high / wide, 0.5, 1.5)
    height = down + 0.78
    figure = Figure(figsize=(WIDTH, height))
    axes = figure.add_axes((left / WIDTH, 0.56 / height, across / WIDTH, down / height))
    brightest = max(float(np.nanmax(tiles)), 0)
    norm = colour_scale(plots, brightest, max(outcome.summary.faintest, 1e-4 * brightest))
    colours = colormaps[plots.colormap].with_extremes(bad="white")
    drawn = axes.imshow(
        mosaic.reshape(len(layers) * high, -1), cmap=colours, norm=norm, aspect="auto", interpolation="none"
    )
    axes.set_xticks((np.arange(len(sides)) + 0.5) * wide - (gap + 1) / 2, sides)
    axes.set_yticks((np.arange(len(layers)) + 0.5) * high - (gap + 1) / 2, layers)
    axes.tick_params(which="both", length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    bar = figure.add_axes((left / WIDTH, 0.42 / height, across / WIDTH - 0.04, 0.08 / height))
    label = _energy_label(outcome)
    figure.colorbar(drawn, cax=bar, label=label, orientation="horizontal", format=FuncFormatter(plain_number))
    if plots.scale == "log":
        inside = [tick for tick in bar.get_xticks() if norm.vmin <= tick <= norm.vmax]
        bar.set_xticks([tick for tick in inside if norm(tick) > 0.08])
    return figure
