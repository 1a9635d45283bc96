"""Event displays: the layers one below another, and the rounds side by side, zoomed to the shower."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from tune_sr.data.parts import part_names
from tune_sr.support.archives import unpacked
from tune_sr.support.plot_style import WIDTH, Panel, plain_number
from tune_sr.tasks.figures import Outcome, ReportSection
from tune_sr.tasks.super_resolution.details import copied_layers
from tune_sr.tasks.super_resolution.pictures import colour_scale, on_one_grid

_MOST_LAYERS = 4
_SHOWN = 0.95  # of the true energy, along each axis
_FEWEST_CELLS = 12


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
    sides = {"coarse": on_one_grid(outcome.summary.inputs, stored["inputs"][number], fine, part)}
    sides |= {label: on_one_grid(fine, cells, fine, part) for label, cells in fine_cells.items()}
    plots, sizes = outcome.settings.plots, np.abs(sides["truth"])
    layers = sorted(np.argsort(-sizes.sum((1, 2)), kind="stable")[:_MOST_LAYERS].tolist())
    rows, columns = zoom(sizes.sum((0, 2))), zoom(sizes.sum((0, 1)))
    # The axes are: side, layer, row, column.
    tiles = np.array([image[layers][:, rows, columns] for image in sides.values()])
    high, wide = tiles.shape[2] + 1, tiles.shape[3] + 1
    mosaic = np.pad(tiles, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan).transpose(1, 2, 0, 3)

    left, across = 0.5, WIDTH - 0.55
    down = len(layers) * across / len(sides) * np.clip(high / wide, 0.5, 1.5)
    height = down + 0.78
    figure = Figure(figsize=(WIDTH, height))
    axes = figure.add_axes((left / WIDTH, 0.56 / height, across / WIDTH, down / height))
    brightest = max(float(tiles.max()), 0)
    norm = colour_scale(plots, brightest, max(outcome.summary.faintest, 1e-4 * brightest))
    colours = colormaps[plots.colormap].with_extremes(bad="white")
    drawn = axes.imshow(
        mosaic.reshape(len(layers) * high, -1), cmap=colours, norm=norm, aspect="auto", interpolation="none"
    )
    copied = copied_layers(outcome.summary)
    names = [f"L{layer + 1}" + ("\ncopied" if layer in copied else "") for layer in layers]
    axes.set_xticks((np.arange(len(sides)) + 0.5) * wide - 1, list(sides))
    axes.set_yticks((np.arange(len(layers)) + 0.5) * high - 1, names)
    axes.tick_params(which="both", length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    bar = figure.add_axes((left / WIDTH, 0.42 / height, across / WIDTH - 0.04, 0.08 / height))
    label = f"cell energy [{outcome.settings.data.cell_unit}]"
    figure.colorbar(drawn, cax=bar, label=label, orientation="horizontal", format=FuncFormatter(plain_number))
    if plots.scale == "log":
        inside = [tick for tick in bar.get_xticks() if norm.vmin <= tick <= norm.vmax]
        bar.set_xticks([tick for tick in inside if norm(tick) > 0.08])

    side, layer, row, column = np.indices(tiles.shape).reshape(4, -1)
    numbers = {"series": np.array(list(sides))[side], "layer": np.array(layers)[layer] + 1}
    numbers |= {"row": row + rows.start, "column": column + columns.start, label: tiles.ravel()}
    caption = (
        f"Validation event {number}: rows {rows.start} to {rows.stop - 1} downwards, "
        f"and columns {columns.start} to {columns.stop - 1}."
    )
    return Panel(f"event_{number}", caption, figure, pd.DataFrame(numbers))
