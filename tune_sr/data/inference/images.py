"""Tell images from other arrays, and choose those that are the inputs and the targets."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tune_sr.data.decoding.chunks import decode
from tune_sr.data.inference import challenge, names
from tune_sr.data.inference.discovery import ImageSet
from tune_sr.data.inference.profiles import profiles_of
from tune_sr.data.inference.tables import FEWEST_CELLS, Say, Table, relative
from tune_sr.data.inference.targets import MOST_NUMBERS
from tune_sr.data.layout import blocks
from tune_sr.data.selection.pairs import MIN_CORRELATION
from tune_sr.data.selection.request import Request
from tune_sr.data.selection.resemblance import compared_events, show_the_same_events
from tune_sr.errors import listing
from tune_sr.spec.data import Source
from tune_sr.support.json_values import Json

SAME_EVENTS = 0.9  # from this correlation of their totals on, two kinds of images show the same events
_USUAL = ("cell_Energy", "showers")
_MATRIX = re.compile(r"\b(cov|covariance|matrix)\b")
_MOST_COLUMNS = 32  # of a list of points
_SMALL_IMAGE = 1024  # cells
_COMPARED_EVENTS = 500


class Image(NamedTuple):
    """The branches of a table that make one image."""

    table: Table
    name: str  # of the branch, or NAME for the layers NAME_L1, NAME_L2 and so on
    branches: list[str]
    shape: tuple[int, ...]  # of the first branch


def arrays_in(table: Table, stated: Sequence[str]) -> tuple[list[Image], list[str]]:
    """Return the table's images, and its branches that hold lists of points such as (x, y, z, E).

    Images that the user has `stated` as targets are always among them.
    """
    groups = {
        name: variants
        for name, variants in table.arrays.items()
        if all(branch in table.columns for branches in variants for branch in branches)
        and table.columns[variants[0][0]].shape != (1,)
        and table.left_out.get(variants[0][0]) in (None, names.TRUTH)
        and not _MATRIX.search(names.words(name))
    }
    grids = [name for name, variants in groups.items() if len(table.columns[variants[0][0]].shape) > 1]
    usual = [name for name in _USUAL if name in groups]
    chosen = usual or grids or (list(groups) if len(groups) == 1 else [])
    chosen += [name for name in stated if name in grids and name not in chosen]
    candidates = [(name, branches) for name in chosen for branches in groups[name]]
    sample = table.sample(branches[0] for _, branches in candidates if _needs_a_look(table, branches[0]))
    arrays = {branch for variants in groups.values() for branches in variants for branch in branches}
    others = sum(name not in arrays for name in table.features) + len(groups.keys() - set(chosen))
    images, points = [], []
    for name, branches in candidates:
        values = sample.get(branches[0])
        shape = table.columns[branches[0]].shape if values is None else values.shape[1:]
        sizes = tuple(axis for axis in shape if axis)
        if len(sizes) < len(shape):
            continue
        cells = math.prod(sizes) * len(branches)
        if values is not None and _are_points(values):
            points.append(name)
        elif name in (*_USUAL, *stated) or not others or _stands_out(table, branches, cells, others):
            images.append(Image(table, name, branches, sizes))
    return images, points


def _stands_out(table: Table, branches: list[str], cells: int, others: int) -> bool:
    """Return whether an array is the tree's image, and not one more branch beside its `others`.

    A small array that `check` would refuse is no image, so that it can be left out.
    """
    if not max(FEWEST_CELLS, others) <= cells <= _SMALL_IMAGE:
        return cells > _SMALL_IMAGE
    profiles = profiles_of(table, branches).values()
    is_even = all(len(own.lengths) < 2 and len(own.item_shapes) < 2 for own in profiles)
    is_sound = all(own.is_sound and not own.is_too_precise for own in profiles)
    return is_even and is_sound and any(own.low < own.high for own in profiles)


def _needs_a_look(table: Table, branch: str) -> bool:
    shape = table.columns[branch].shape
    return None in shape or (len(shape) == 2 and min(axis or 0 for axis in shape) <= _MOST_COLUMNS)


def _are_points(values: np.ndarray) -> bool:
    """Return whether events of (items, columns) or (columns, items) list points, and are not cells of a grid.

    All of a point's columns are filled, unless it is padding, and they hold different quantities.
    """
    if values.ndim != 3:
        return False
    is_transposed = values.shape[1] < values.shape[2]
    values = np.nan_to_num(values.swapaxes(1, 2) if is_transposed else values).astype(np.float64)
    items, columns = values.shape[1:]
    filled = values[values.any(axis=2)]
    if not 3 <= columns <= _MOST_COLUMNS or not len(filled) or np.mean(filled != 0) < 0.7:
        return False
    negative, sizes = np.mean(filled < 0, axis=0), np.abs(filled).mean(axis=0)
    fractional = (filled % 1 != 0).sum(axis=0) / np.maximum((filled != 0).sum(axis=0), 1)
    differ = any(own.min() == 0 and own.max() > most for own, most in ((negative, 0.2), (fractional, 0.9)))
    is_padded = len(filled) < 0.9 * len(values) * items and bool((filled != 0).all())
    is_narrow = columns <= 5 and items >= 2 * columns
    return differ or (is_narrow and (is_padded or not is_transposed or sizes.max() > 20 * sizes.min()))


def image_set(source: Json) -> ImageSet:
    """Decode the source's first events, for the image's layout and occupancy."""
    chunk = next(decode(_request(source)))
    layout, hit_cells = chunk.selection.layout, np.count_nonzero(chunk.values) / len(chunk.values)
    return challenge.with_known_binning(ImageSet(source, layout, hit_cells))


def _request(source: Json) -> Request:
    return Request(Source(**source), "features", "data.inputs")


def read_together(images: Sequence[Image], table: Table, say: Say) -> ImageSet:
    """Return these images of one table as one source."""
    branches = [branch for image in images for branch in image.branches]
    is_short = len(images) == 1 and (images[0].name not in table.columns or branches == [images[0].name])
    found = image_set(table.source | {"branch": images[0].name if is_short else branches})
    occupancy = found.hit_cells / found.layout.size
    say(f"Images {found.layout} in {listing(map(relative, table.paths), 3)}: occupancy {occupancy:.1%}")
    return found


def sets_of(image: Image, say: Say) -> list[ImageSet]:
    """Return the image as one set, or as two if its files are upsampled inputs and their targets."""
    families: dict[str, list[str]] = defaultdict(list)
    for path in image.table.paths:
        families[re.sub(r"\d+", "", path)].append(path)
    if len(families) == 2:
        sets = [read_together([image], image.table.only(paths), say) for paths in families.values()]
        if correlation(*sets) > SAME_EVENTS:
            return sets
    return [read_together([image], image.table, say)]


def correlation(one: ImageSet, other: ImageSet) -> float:
    """Return the correlation of their events' totals, which is near 1 for two views of the same events."""
    first, second = _first_totals(one), _first_totals(other)
    first, second = first[: len(second)], second[: len(first)]
    if len(first) < 3 or not first.std() or not second.std():
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def _first_totals(images: ImageSet) -> np.ndarray:
    totals: list[float] = []
    for chunk in decode(_request(images.source)):
        totals += chunk.values.sum(axis=1).tolist()
        if len(totals) >= _COMPARED_EVENTS:
            break
    return np.array(totals)


def fineness(images: ImageSet) -> tuple[int, bool, bool, float]:
    """Return a sort key that puts inputs before their targets."""
    file_words = names.words(Path(images.source["files"][0]).stem).split()
    is_truth = bool(re.search(r"true|truth|target|clean|fine", images.layout.names[0], re.IGNORECASE))
    return images.layout.size, is_truth, "lr" not in file_words, images.hit_cells


def with_stated_target(images: Sequence[Image], stated: Sequence[str], say: Say) -> list[ImageSet]:
    """Return the images that `--target` names, after their coarse images if there are any.

    The list is empty if it names something else.
    """
    images = [image for image in images if len(image.shape) > 1 or image.shape[0] > MOST_NUMBERS]
    if len(stated) == 1:
        named = [own for image in images if image.name == stated[0] for own in sets_of(image, say)]
    else:
        by_table: dict[Table, dict[str, Image]] = defaultdict(dict)
        for image in images:
            by_table[image.table][image.name] = image
        whole = [(table, own) for table, own in by_table.items() if set(stated) <= own.keys()]
        named = [read_together([own[name] for name in stated], table, say) for table, own in whole]
    if not named:
        return []
    *coarser, fine = sorted(named, key=fineness)
    if coarser and len(stated) == 1:
        return [coarser[0], fine]
    others = [own for image in images if image.name not in stated for own in sets_of(image, say)]
    for other in sorted(others, key=fineness):
        is_elsewhere = other.source["files"] != fine.source["files"]
        if is_elsewhere or (blocks(other.layout, fine.layout) and _belong_together(other, fine)):
            return [other, fine]
    return [fine]


def _belong_together(coarse: ImageSet, fine: ImageSet) -> bool:
    if correlation(coarse, fine) >= MIN_CORRELATION:
        return True
    inputs, targets = (next(decode(_request(side.source))).values for side in (coarse, fine))
    some = compared_events(0, min(len(inputs), len(targets)), fine.layout)
    return show_the_same_events(inputs[some], coarse.layout, targets[some], fine.layout)
