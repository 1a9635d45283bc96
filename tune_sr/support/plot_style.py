"""Give all figures one style: as wide as a journal's column, with series that differ in greyscale too."""

import importlib.util
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import offset_copy

from tune_sr.errors import InputError, suggest

WIDTH, HEIGHT = 3.4, 2.5  # inches
_LEFT, _BOTTOM, _MARGIN = 0.58, 0.42, 0.1
_LEGEND_POINTS = 7
_LONGEST_LABEL = 34  # letters along the y axis
_MOST_DECADES = 6  # that are all labelled on a logarithmic axis
_LOOK: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# These hold under any style: mplhep's sizes are for a figure that is three times as wide.
_FIXED: Any = {
    **dict.fromkeys(("font.size", "axes.labelsize", "axes.titlesize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize", "legend.fontsize"), _LEGEND_POINTS),
    **{f"{axis}tick.{kind}.size": size for axis in "xy" for kind, size in (("major", 3.5), ("minor", 2))},
    **{f"{axis}tick.{kind}.width": 0.6 for axis in "xy" for kind in ("major", "minor")},
    **{f"{axis}tick.major.pad": 3 for axis in "xy"},
    **dict.fromkeys(("axes.formatter.useoffset", "axes.formatter.use_mathtext", "legend.frameon"), False),
    **dict.fromkeys(("figure.autolayout", "figure.constrained_layout.use", "text.usetex"), False),
    "axes.linewidth": 0.7,
    "axes.labelpad": 3,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "savefig.bbox": "standard",
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "text.parse_math": False,  # users' names stay text
}
GREY = "#666666"
LINES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<", ">", "*", "h", "p")


@dataclass(frozen=True)
class Panel:
    """A named figure. Its CSV file holds `numbers`, or else whatever was drawn with a label or a `gid`."""

    name: str
    caption: str
    figure: Figure
    numbers: pd.DataFrame | None = None


def style_named(name: str) -> Any:
    """Return the style of this name for `matplotlib.style.use`: Matplotlib's, mplhep's, or a file."""
    if name.endswith(".mplstyle") or name in ("default", *matplotlib.style.available):
        return name
    own = {}
    if importlib.util.find_spec("mplhep"):
        with matplotlib.rc_context():  # importing it changes some settings
            styles = importlib.import_module("mplhep").style
        own = {
            key.lower(): value
            for key, value in vars(styles).items()
            if key[0].isupper() and isinstance(value, dict)
        }
    key = name.lower().replace(":", ".").rpartition(".")[2]
    if key not in own:
        lacking = "" if own else " Styles such as CMS and ATLAS need the extra [mplhep]."
        raise InputError(
            f"unknown style {name!r}. "
            f"{suggest(name, [*map(str.upper, own), *matplotlib.style.available])}{lacking}"
        )
    return own[key]


@contextmanager
def styled(style: str | None = None) -> Iterator[None]:
    """Apply the style during the block. Figures must be both drawn and saved inside it."""
    with matplotlib.rc_context():
        try:
            matplotlib.style.use(style_named(style) if style else _LOOK)
        except OSError:
            raise InputError(
                f"the style {style} cannot be read. Name another with --style or plots.style."
            ) from None
        matplotlib.rcParams.update(_FIXED)
        yield


def panel(
    name: str, caption: str, x: str, y: str, *, left: float = _LEFT, tall: float = HEIGHT
) -> tuple[Panel, Axes]:
    """Make a figure with a left margin of `left` inches. A layout engine would be slower than the drawing."""
    figure = Figure(figsize=(WIDTH, tall))
    if len(y) > _LONGEST_LABEL:
        y, left = textwrap.fill(y, _LONGEST_LABEL, max_lines=2), left + 0.13
    width, height = 1 - (left + 1.5 * _MARGIN) / WIDTH, 1 - (_BOTTOM + _MARGIN) / tall
    box = (left / WIDTH, _BOTTOM / tall, width, height)
    return Panel(name, caption, figure), figure.add_axes(box, xlabel=x, ylabel=y)


def with_ratio(axes: Axes, label: str) -> Axes:
    """Add a ratio plot in the lower third of the axes, and return it. It takes over the x axis."""
    left, bottom, width, height = axes.get_position().bounds
    axes.set_position((left, bottom + 0.34 * height, width, 0.66 * height))
    below = axes.figure.add_axes(
        (left, bottom, width, 0.29 * height), sharex=axes, xlabel=axes.get_xlabel(), ylabel=label
    )
    axes.set_xlabel("")
    axes.tick_params(labelbottom=False)
    return below


def set_aside(axes: Axes, bars: ErrorbarContainer, points: float) -> None:
    """Shift error bars to the right on the page, so that series do not overlap. Their data stay."""
    figure: Any = axes.figure
    for artist in bars.get_children():
        artist.set_transform(offset_copy(axes.transData, figure, x=points, units="points"))


def plain_number(value: float, _: Any = None) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def _ticks_in_a_decade(low: float, high: float) -> Sequence[int]:
    for span, steps in ((100, (1,)), (12, (1, 3)), (3, (1, 2, 5))):
        if high > span * low:
            return steps
    return range(1, 10)


def logarithmic(axes: Axes, which: str) -> None:
    """Make the axis "x" or "y" logarithmic. Call this after drawing, since the ticks suit the range."""
    getattr(axes, f"set_{which}scale")("log")
    low, high = sorted(getattr(axes, f"get_{which}lim")())
    steps = _ticks_in_a_decade(low, high)
    axis = getattr(axes, f"{which}axis")
    decades = max(1, math.ceil(math.log10(high / low) / _MOST_DECADES))  # from one label to the next
    axis.set_major_locator(LogLocator(10.0**decades, subs=[float(step) for step in steps]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(plain_number))


def legend(axes: Axes) -> None:
    """Add a legend above the axes, and make the figure taller so that the legend covers nothing."""
    handles, labels = axes.get_legend_handles_labels()
    if not handles:
        return
    labels = [label if len(label) <= 48 else f"…{label[-47:]}" for label in labels]
    figure: Any = axes.figure
    entry = (0.6 * max(map(len, labels)) + 3.4) * _LEGEND_POINTS / 72  # inches, with its handle and its gap
    columns = max(1, min(len(labels), int(WIDTH / entry)))
    before = figure.get_figheight()
    after = before + 0.03 + -(-len(labels) // columns) * 1.45 * _LEGEND_POINTS / 72
    figure.set_figheight(after)
    for one in figure.axes:
        left, bottom, width, height = one.get_position().bounds
        one.set_position((left, bottom * before / after, width, height * before / after))
    spacing = {
        "columnspacing": 1,
        "handlelength": 2,
        "handletextpad": 0.4,
        "labelspacing": 0.3,
        "borderpad": 0,
    }
    figure.legend(handles, labels, loc="upper center", ncols=columns, borderaxespad=0.4, **spacing)
