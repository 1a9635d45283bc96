"""Recognise hits: bin each event's list of them into an image, and refuse a table with a row for each."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tune_sr.data.decoding.entry_range import EntryRange
from tune_sr.data.decoding.hit_lists import HitLists
from tune_sr.data.inference import names
from tune_sr.data.inference.profiles import Profile, profiles_of
from tune_sr.data.inference.tables import Table, relative
from tune_sr.data.inference.targets import Answers
from tune_sr.data.readers.base import Ragged
from tune_sr.data.selection.identifiers import EVENT_NUMBER
from tune_sr.data.selection.request import Request
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import HitSettings, Source
from tune_sr.support.json_values import Json

_LAYERS, _CELLS = 4, 32  # of a window in a barrel
_BOX_CELLS = 16  # along each axis of a box
_CONTAINED = 0.99  # of the energy lies in a window, along each axis
_LEAST_SHARE = 1e-3  # of the main collection's energy, for another to join its image
_MANY_HITS = 16  # in an event. Fewer are better read as a list
_FEWEST_HITS, _MANY_PARTICLES = 3, 8  # rows with one event number. Fewer may be the event's jets or leptons

_ENERGY = r"e|energy|energies|e ?dep|dep(osit)?|adc"
_FIELD = re.compile(
    rf"(?P<stem>.*?) ?\b(?:pos(?:ition)? )?(?P<field>x|y|z|{_ENERGY})(?: (?:[gmk]e ?v|[mc]m))?"
)
_OF_HITS = re.compile(r"^f?$|hit|cell|step|point|dep|shower|cal\b|calo|voxel")
_CELL_INDEX = re.compile(
    r"((hit|cell) )?(hit|cell|layer|crystal|row|col|column|i ?(x|y|z|eta|phi))( (id|index|idx))?"
)

Range = tuple[float, float]


class Collection(NamedTuple):
    """The branches with each hit's energy and position."""

    name: str
    energy: str
    xyz: list[str]
    is_edm4hep: bool


def binned_hits(table: Table, has_target: bool, remarks: list[str]) -> tuple[Json | list[Json], bool] | None:
    """Return the `hits` of the calorimeter with the most energy, if any, and whether it is EDM4hep's.

    Collections that lie in front of it or behind it, as an HCal does behind an ECal, add their layers.
    """
    collections = _collections(table, has_target)
    energies = dict.fromkeys((own.energy for own in collections), 0.0)
    counts: dict[str, list[float]] = defaultdict(list)
    for window in table.windows() if collections else ():
        for branch in energies:
            with suppress(InputError):
                lists = window.read(branch)
                assert isinstance(lists, Ragged)
                energies[branch] += float(np.nansum(lists.values, dtype=np.float64))
                counts[branch].append(lists.lengths[0].mean())
    collections = [own for own in collections if energies[own.energy] > 0]
    if has_target:
        collections = [own for own in collections if own.is_edm4hep or max(counts[own.energy]) >= _MANY_HITS]
    collections.sort(key=lambda own: (_is_cluster(own, table), -energies[own.energy]))
    alike: list[Collection] = []  # the first that can be binned, and those that may join it
    ranges: dict[str, list[Range]] = {}  # of their x, y and z
    for own in collections:
        main = alike[0] if alike else own
        is_notable = energies[own.energy] > _LEAST_SHARE * energies[main.energy]
        if is_notable and _fields(own, table) == _fields(main, table):
            profiles = list(profiles_of(table, [own.energy, *own.xyz]).values())
            if _can_be_binned(profiles):
                alike.append(own)
                ranges[own.name] = [(one.low, one.high) for one in profiles[1:]]
    return (_binned(table, alike, ranges, collections, remarks), alike[0].is_edm4hep) if alike else None


def _binned(
    table: Table,
    alike: list[Collection],
    ranges: Mapping[str, list[Range]],
    collections: list[Collection],
    remarks: list[str],
) -> Json | list[Json]:
    """Return the `hits` for the first of `alike` and those that are stacked on it, and say so."""
    main = alike[0]
    radii = {own.name: _radii(table, own) for own in alike} if main.is_edm4hep else {}
    if radii and radii[main.name][0] >= 0.05 * radii[main.name][1]:  # It does not lie around the beam line.
        shells = [own for own in alike if own is main or 2 * radii[own.name][0] > radii[own.name][1]]
        chosen = _stacked(shells, radii)
        hits, how = _windows(table, chosen, radii), "in r, and in eta and phi around each event's centre"
    else:
        chosen = _stacked(alike, {name: xyz[2] for name, xyz in ranges.items()})
        hits, how = _boxes(chosen, ranges), "in z, y and x"
    binned = listing((own.name for own in chosen), 10)
    remarks.append(f"The hits of {binned} are binned {how}. Set the edges to those of your cells.")
    if left_out := [own.name for own in collections if own not in chosen]:
        remarks.append(f"Other collections of hits: {listing(left_out, 10)}.")
    return hits if hits[1:] else hits[0]


def _fields(collection: Collection, table: Table) -> set[str]:
    """Return the fields of an EDM4hep collection, which tell simulated hits from digitised ones."""
    prefix = f"{collection.name}."
    return {name.removeprefix(prefix) for name in table.columns if name.startswith(prefix)}


def _stacked(collections: list[Collection], depths: Mapping[str, Range]) -> list[Collection]:
    """Return the first collection and those that overlap no earlier one in depth, from front to back."""
    chosen: list[Collection] = []
    for own in collections:
        low, high = depths[own.name]
        if all(low > depths[other.name][1] or high < depths[other.name][0] for other in chosen):
            chosen.append(own)
    return sorted(chosen, key=lambda own: depths[own.name])


def _collections(table: Table, has_target: bool) -> list[Collection]:
    lists = [name for name, column in table.columns.items() if column.shape == (None,)]
    found = []
    for name in lists:
        stem = name.removesuffix(".energy")
        xyz = [f"{stem}.position.{axis}" for axis in "xyz"]
        if stem != name and all(branch in table.columns for branch in xyz):
            found.append(Collection(stem, name, xyz, is_edm4hep=True))
    if found:
        return [own for own in found if not (has_target and _is_cluster(own, table))]
    stems: dict[str, dict[str, str]] = defaultdict(dict)
    for name in [name for name in lists if name not in table.left_out or not table.features]:
        if match := _FIELD.fullmatch(names.words(name)):
            stems[match["stem"]].setdefault(match["field"] if match["field"] in "xyz" else "energy", name)
    return [
        Collection(own["energy"], own["energy"], [own[axis] for axis in "xyz"], is_edm4hep=False)
        for stem, own in stems.items()
        if len(own) == 4 and _OF_HITS.search(stem)
    ]


def _is_cluster(collection: Collection, table: Table) -> bool:
    """Return whether these are EDM4hep's reconstructed clusters, which have energies and positions too."""
    return f"{collection.name}.iTheta" in table.columns


def _can_be_binned(profiles: list[Profile]) -> bool:
    energy, *position = profiles
    is_sound = all(own.is_sound for own in profiles)
    is_even = all(own.lengths == energy.lengths for own in position)
    return is_sound and is_even and any(own.low < own.high for own in position)


def _in_barrel(collection: Collection) -> Json:
    position = f"{collection.name}.position"
    coordinates = {"coordinates": ["r", "eta", "phi"], "centre": ["eta", "phi"]}
    return {"value": collection.energy, "position": position} | coordinates


def _sampled(table: Table, collections: list[Collection], coordinates: list[str]) -> np.ndarray:
    """Return the energies and these coordinates of some events' hits, as (1 + coordinates, hits)."""
    unbinned = [HitSettings(**_in_barrel(own), edges=[[0, 1]] * 3) for own in collections]
    request, pieces = Request(Source(files=table.paths, hits=unbinned), "features", "data.inputs"), []
    for window in table.windows():
        events = np.ones(window.stop - window.start, bool)
        lists = HitLists(EntryRange(window.tree, request, window.path, window.start, events))
        with np.errstate(invalid="ignore"):
            for one in lists.collections:
                pieces.append(
                    [np.abs(one.energies), *(one.coordinate(name, lists.centres) for name in coordinates)]
                )
    return np.concatenate(pieces, axis=1)


def _radii(table: Table, collection: Collection) -> Range:
    radii = _sampled(table, [collection], ["r"])[1]
    return radii.min(), radii.max()


def _windows(table: Table, collections: list[Collection], radii: Mapping[str, Range]) -> list[Json]:
    """Return the layers of each collection, in one window that follows the showers in a barrel."""
    energies, *angles = _sampled(table, collections, ["eta", "phi"])
    window = []
    for angle, most in zip(angles, (math.inf, math.pi), strict=True):
        reach = np.quantile(np.abs(angle), _CONTAINED, weights=energies, method="inverted_cdf")
        reach = min(float(f"{max(1.1 * reach, 1e-3):.2g}"), most)
        window.append({"low": -reach, "high": reach, "bins": _CELLS})
    found = []
    for own in collections:
        low, high = map(math.floor, radii[own.name])
        edges = [{"low": low, "high": high + 1, "bins": _LAYERS}, *map(dict, window)]
        found.append(_in_barrel(own) | {"edges": edges, "outside": "drop"})
    return found


def _boxes(collections: list[Collection], ranges: Mapping[str, list[Range]]) -> list[Json]:
    """Return a grid for each collection that holds all its hits. The grids differ only in z."""
    found = []
    for own in collections:
        y, x = (np.array([ranges[one.name][axis] for one in collections]) for axis in (1, 0))
        edges = [_bins(*ranges[own.name][2]), _bins(y.min(), y.max()), _bins(x.min(), x.max())]
        found.append({"value": own.energy, "coordinates": own.xyz[::-1], "edges": edges, "outside": "drop"})
    return found


def _bins(low: float, high: float) -> Json:
    digits = 2 - math.floor(math.log10(high - low or 1))
    low, high = round(float(low) - 10**-digits, digits), round(float(high) + 10**-digits, digits)
    return {"low": low, "high": high, "bins": _BOX_CELLS}


def rows_of_hits(table: Table, answers: Answers | None) -> InputError | None:
    """Return the refusal of a table whose rows are hits or particles, unless each has its own answer."""
    scalars = [name for name, column in table.columns.items() if column.is_scalar and column.kind != "text"]
    event = next(filter(EVENT_NUMBER.fullmatch, scalars), None)
    spelt = [names.words(name) for name in scalars if name != event]
    matches = [match for name in spelt if (match := _FIELD.fullmatch(name))]
    fields = {match["field"] for match in matches if _OF_HITS.search(match["stem"])}
    is_hit = len(fields) + sum(1 for name in spelt if _CELL_INDEX.fullmatch(name)) >= 2
    is_particle = {"eta", "phi"} <= {name.rpartition(" ")[2] for name in spelt}
    is_flat = all(table.columns[name].is_scalar for name in table.features)
    if event is None or not is_flat or not (is_hit or is_particle):
        return None
    numbers = table.whole(event)
    assert numbers is not None
    is_same_event = numbers[1:, 0] == numbers[:-1, 0]
    events = len(numbers) - int(is_same_event.sum())
    if events <= len(table.parts) or len(numbers) < events * (_FEWEST_HITS if is_hit else _MANY_PARTICLES):
        return None
    if answers and answers.table is table:
        values = answers.classes[:, None] if answers.numbers is None else answers.numbers
        if (values[1:] != values[:-1])[is_same_event].any():
            return None
    kind = "hit" if is_hit else "particle"
    return InputError(
        f"{relative(table.paths[0])} has a row for each {kind}, not for each event: about "
        f"{len(numbers) / events:.0f} rows share each value of {event}. Save one row for each event, with "
        f"its {kind}s as lists, as pandas' groupby({event!r}).agg(list) makes them. "
        f"To predict something for each {kind} instead, name a --target that varies within an event."
    )
