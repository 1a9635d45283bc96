"""The look that all figures share. Each is one small panel, so that a page can flow them at any width."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

_STYLE: Any = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "legend.fontsize": 7.5,
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # users' names stay text
    "text.usetex": False,
}
GREY = "#666666"


@dataclass(frozen=True)
class Panel:
    name: str
    caption: str
    figure: Figure
    wide: bool = False


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this."""
    with matplotlib.rc_context(_STYLE):
        yield


def panel(name: str, caption: str, x: str, y: str, *, left: float = 0.17) -> tuple[Panel, Axes]:
    figure = Figure(figsize=(4.6, 3.3))
    # A layout engine is slower than the drawing.
    axes = figure.add_axes((left, 0.15, 0.96 - left, 0.81), xlabel=x, ylabel=y)
    return Panel(name, caption, figure), axes


def plain_number(value: float, _: Any = None) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _ticks_in_a_decade(low: float, high: float) -> Sequence[int]:
    for span, steps in ((300, (1,)), (30, (1, 3)), (5, (1, 2, 5))):
        if high > span * low:
            return steps
    return range(1, 10)


def logarithmic(axes: Axes, which: str) -> None:
    """Call it once the data is drawn: the ticks depend on its range."""
    getattr(axes, f"set_{which}scale")("log")
    low, high = sorted(getattr(axes, f"get_{which}lim")())
    steps = _ticks_in_a_decade(low, high)
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=[float(step) for step in steps]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(plain_number))


def round_colour(number: int, rounds: int) -> Any:
    return matplotlib.colormaps["plasma"](0.85 * number / max(1, rounds - 1))


def legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        axes.legend(handles, labels, ncols=1 + len(handles) // 7)
