"""Extract a figure's numbers from its Matplotlib artists, so that they cannot differ from what is drawn."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.patches import StepPatch

from tune_sr.support.json_values import Json
from tune_sr.support.plot_style import Panel


def numbers_of(panel: Panel) -> pd.DataFrame:
    """Return a row for each point or bin: `series`, `x`, `y`, their error bars and the axes' labels."""
    if panel.numbers is not None:
        return panel.numbers
    tables, all_axes = [], panel.figure.axes
    for axes in all_axes:
        labels = {"x_label": all_axes[-1].get_xlabel(), "y_label": " ".join(axes.get_ylabel().split())}
        for name, columns in _drawn(axes):
            if name:
                tables.append(pd.DataFrame({"series": name} | columns | labels))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["series", "x", "y"])


def _name(artist: Any) -> str | None:
    label, gid = artist.get_label(), getattr(artist, "get_gid", lambda: None)()
    return gid or (label if label and not label.startswith("_") else None)


def _drawn(axes: Axes) -> Iterator[tuple[str | None, Json]]:
    with_bars = set()
    for container in axes.containers:
        if isinstance(container, ErrorbarContainer):
            markers = container.lines[0]
            with_bars.add(markers)
            yield _name(container) or _name(markers), _points(markers) | _bars(container)
        elif isinstance(container, BarContainer):
            x, y = np.transpose([bar.get_center() for bar in container])
            value_axis = "x" if container.orientation == "horizontal" else "y"
            yield _name(container), {"x": x, "y": y} | {value_axis: container.datavalues}
    for line in axes.lines:
        if line not in with_bars and line.get_transform() == axes.transData:
            yield _name(line), _points(line)
        elif line not in with_bars:  # a horizontal or vertical line across the whole axes
            axis = "x" if line.get_transform() == axes.get_xaxis_transform() else "y"
            yield _name(line), {axis: _points(line)[axis][:1]}
    for patch in axes.patches:
        if isinstance(patch, StepPatch):
            values, edges, _ = patch.get_data()
            low, high = edges[:-1], edges[1:]
            yield _name(patch), {"x": (low + high) / 2, "y": values, "x_low": low, "x_high": high}


def _points(line: Any) -> Json:
    return {"x": np.asarray(line.get_xdata()), "y": np.asarray(line.get_ydata())}


def _bars(container: ErrorbarContainer) -> Json:
    axes = [axis for axis, has in (("x", container.has_xerr), ("y", container.has_yerr)) if has]
    found: Json = {}
    for axis, bars in zip(axes, container.lines[2], strict=True):
        ends = np.array(
            [one[:, "xy".index(axis)] if len(one) == 2 else (np.nan, np.nan) for one in bars.get_segments()]
        )
        found |= {f"{axis}_low": ends.reshape(-1, 2)[:, 0], f"{axis}_high": ends.reshape(-1, 2)[:, 1]}
    return found
