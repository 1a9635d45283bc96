"""Decide which axes `training.flips` may mirror: those along which the events are symmetric."""

import re
from dataclasses import replace

import numpy as np

from tune_sr.data.layout import Layout
from tune_sr.data.loading.batches import COLUMNS, ROWS, mirrors_of
from tune_sr.data.loading.events import flatten
from tune_sr.data.selection.request import Roles
from tune_sr.data.selection.shapes import padded_length
from tune_sr.data.splitting.splits import Split
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.data import Data, HitSettings, edges_of
from tune_sr.spec.document import Key
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, draws, training_sections

_AXES = {ROWS: -2, COLUMNS: -1}
_RADIUS = re.compile(r"(.*[^a-z])?(r|rho)|.*(radius|radial|depth|layer).*|(?-i:.*[a-z]R(ho)?)", re.IGNORECASE)
_FEWEST_EVENTS, _MOST_EVENTS, _MOST_CELLS = 100, 2000, 2**26  # in the sample that is tested
_ROUNDING = 1e-5
_MOST_NUMBERS = 100  # of an event's targets and single numbers, to test for a link to the mirror's sign
_SIGNIFICANT = 5.5  # standard deviations; thousands of differences are tested


def with_mirrors(summary: DataSummary, train: Split, data: Data, roles: Roles) -> DataSummary:
    """Add the axes that may be mirrored to the summary, where `data.batches.mirrors_of` finds them."""
    axes = set() if _not_an_image(summary.inputs, data) else {ROWS, COLUMNS}
    if data.cylinder is not None:
        axes.discard(COLUMNS)
    for source in (data.inputs, data.targets):
        for hits in source.collections if source else []:
            axes = {axis for axis in axes if not _is_one_sided(hits, _AXES[axis])}
    if axes:
        events = _MOST_CELLS // (summary.inputs.size + summary.targets.size)
        axes -= _asymmetric(train.sample(min(max(events, _FEWEST_EVENTS), _MOST_EVENTS)), summary, roles)
    return replace(summary, fitted=summary.fitted | {"mirrors": [sum(axes)]})


def check_flips(space: Space, summary: DataSummary) -> None:
    """Refuse `training.flips` for inputs that are not images."""
    key, branch = _flips_key(space.settings), _not_an_image(summary.inputs, space.settings.data)
    if key and branch:
        raise space.document.error(
            key,
            f"mirrors images, and the input {branch} is not one. Remove 'flips', "
            "or give a flat image its `shape`.",
        )


def flip_notes(settings: Settings, summary: DataSummary) -> list[str]:
    """Say which axes `training.flips` leaves alone."""
    kept = [name for axis, name in ((ROWS, "rows"), (COLUMNS, "columns")) if not mirrors_of(summary) & axis]
    if not (kept and _flips_key(settings)):
        return []
    return [
        f"training.flips does not mirror the {' or the '.join(kept)}: in a mirror, the training events "
        "or their targets would look different, as they do along a radius."
    ]


def _flips_key(settings: Settings) -> Key | None:
    for key, section in training_sections(settings).items():
        for draw in draws(section, key):
            if draw.values.get("flips"):
                return draw.locate(("flips",))
    return None


def _not_an_image(inputs: Layout, data: Data) -> str | None:
    """Return a branch that a mirror would scramble, if any. Single numbers beside images are allowed."""
    inputs = inputs.image
    for name, shape, size in zip(inputs.names, inputs.shapes, inputs.sizes, strict=True):
        if size > 1 and (len(shape) < 2 or (data.inputs and padded_length(data.inputs, name))):
            return name
    return inputs.names[0] if inputs.is_table else None


def _is_one_sided(hits: HitSettings, axis: int) -> bool:
    """Return whether this axis of a hit list's image is a radius or a depth, or has lopsided bins."""
    names = hits.indices or hits.coordinates or []
    if len(names) < 2:
        return False
    widths = np.diff(edges_of(hits.edges[axis])) if hits.edges else np.ones(1)
    return bool(_RADIUS.fullmatch(names[axis])) or not np.allclose(widths, widths[::-1], rtol=1e-2, atol=0)


def _asymmetric(sample: Split, summary: DataSummary, roles: Roles) -> set[int]:
    """Return the axes along which the events differ from their mirror images, by a sign test.

    Under a symmetry, a quantity that the mirror negates has a random sign, whatever the event's class,
    targets and single numbers are. A position, an angle or a charge that changes with the mirror shows as a
    link between such a number and that sign.
    """
    inputs, numbers = summary.inputs, []
    differences: dict[int, list[np.ndarray]] = {axis: [] for axis in _AXES}
    is_single = np.repeat(np.array(inputs.sizes) == 1, inputs.sizes)
    is_single[inputs.image.size :] = True  # the conditions
    for positions in sample.chunks(most=256):
        cells, targets = (flatten(side).numpy() for side in sample.take(positions))
        images = summary.targets.images(targets) if roles.two_grids else inputs.images(cells)
        images = [image for image in images if image[0].size > 1] or images
        for axis, found in differences.items():
            turned = [image.swapaxes(1, _AXES[axis]) for image in images]
            found.append(np.sign(np.hstack([_profile_differences(turned), _odd_moments(turned)])))
        if roles.targets == "labels":
            targets = targets[:, :1] == np.array(summary.classes)
        own = np.hstack([targets[:, :0] if roles.two_grids else targets, cells[:, is_single]])
        numbers.append(own[:, :: 1 + own.shape[1] // _MOST_NUMBERS].astype(float))
    factors = _factors(np.concatenate(numbers))
    lopsided = set()
    for axis, found in differences.items():
        signs = np.concatenate(found)
        if (np.abs(factors.T @ signs) > _SIGNIFICANT * np.sqrt(np.square(factors).T @ np.abs(signs))).any():
            lopsided.add(axis)
    return lopsided


def _profile_differences(images: list[np.ndarray]) -> np.ndarray:
    """Return each row's energy minus its mirror row's, as (events, rows). Layers of one size are summed."""
    profiles: dict[int, np.ndarray] = {}
    for image in images:
        profiles[image.shape[1]] = profiles.get(image.shape[1], 0) + image.sum(2, np.float64)
    found = []
    for rows, profile in profiles.items():
        first, second = profile[:, : rows // 2], profile[:, ::-1][:, : rows // 2]
        found.append(np.where(np.isclose(first, second, rtol=_ROUNDING, atol=0), 0, first - second))
    return np.hstack(found)


def _odd_moments(images: list[np.ndarray]) -> np.ndarray:
    """Return the moments whose sign a mirror of the rows turns, as (events, moments).

    They are the centre, its product with the columns' centre, the tilt, the drift with depth, and the skew.
    """
    sums = np.zeros((2, len(images[0]), 4, 4))  # by the powers of the depth, the row and the column
    for layer, image in enumerate(images):
        rows, columns = (np.vander((2 * np.arange(n) + 1) / n - 1, 4, True) for n in image.shape[1:])
        sums += np.multiply.outer([1, layer / len(images)], rows.T @ np.abs(image) @ columns)
    plain, deep = sums / np.maximum(sums[0, :, :1, :1], np.finfo(float).tiny)
    row, column = plain[:, 1, 0], plain[:, 0, 1]
    tilt, drift = plain[:, 1, 1] - row * column, deep[:, 1, 0] - row * deep[:, 0, 0]
    skew = plain[:, 3, 0] - 3 * row * plain[:, 2, 0] + 2 * row**3
    moments = np.column_stack([row, row * column, tilt, drift, skew])
    return np.where(np.abs(moments) > _ROUNDING**2, moments, 0)


def _factors(numbers: np.ndarray) -> np.ndarray:
    """Return a column of ones, and for each number a flag for each of its quartiles and for its halves."""
    quartiles = np.quantile(numbers, [0.25, 0.5, 0.75], axis=0) if numbers.size else np.zeros((3, 0))
    above = [numbers > edge for edge in quartiles]
    flags = [~above[0], above[0] & ~above[1], above[1] & ~above[2], above[2], 2 * above[1] - 1]
    return np.hstack([np.ones((len(numbers), 1)), *flags])
