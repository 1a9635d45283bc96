"""Decode the inputs and the targets, and check that they belong to the same events."""

from dataclasses import dataclass, replace

import numpy as np

from tune_sr.data.decoding.centring import centre_steps
from tune_sr.data.decoding.chunks import NO_NUMBER, distinct_texts
from tune_sr.data.selection.conditions import cached_conditions
from tune_sr.data.selection.cuts import Branches, FileSet, reserved_branches
from tune_sr.data.selection.extras import cached_extras
from tune_sr.data.selection.request import Request, Roles, key_of_set
from tune_sr.data.selection.resemblance import compared_events, show_the_same_events
from tune_sr.data.selection.samples import open_classes
from tune_sr.data.selection.wildcards import cached_inputs
from tune_sr.data.storage.cache import Cached, cached
from tune_sr.data.storage.coarsening import cached_coarse
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Data, Sample

MIN_CORRELATION = 0.5
_ENOUGH_EVENTS = 10
_COMPARED = 100  # events


@dataclass(frozen=True)
class Pair:
    inputs: Cached
    targets: Cached
    weights: Cached | None = None
    kept: Cached | None = None  # a flag for each entry of the files, if there is a cut
    file_sets: tuple[FileSet, ...] = ()  # where the events come from, in order; empty in a worker
    conditions: Cached | None = None
    extras: Cached | None = None

    @property
    def keys(self) -> dict[str, str]:
        """Return the cache keys from which a worker rebuilds this pair, by the name of their field."""
        sides = {name: side for name, side in vars(self).items() if isinstance(side, Cached)}
        return {name: side.key for name, side in sides.items() if name != "kept"}

    @property
    def trees(self) -> dict[str, str]:
        """Return the tree that each side, and each of `data.samples`, was read from."""
        of_classes = {f"samples.{one.name}": one.tree for one in self.file_sets if one.name}
        return {"inputs": self.inputs.tree, "targets": self.targets.tree} | of_classes

    def computed(self, expression: str, key: str) -> np.ndarray:
        """Return an expression's value for each event that passes the cut."""
        return np.concatenate(
            [one.branches.weights(expression, one.kept, key).column for one in self.file_sets]
        )


def open_pairs(settings: Data, roles: Roles, seed: int) -> dict[str, Pair]:
    """Decode and check the files of `data`, `data.validation` and `data.test`. `seed` fixes their noise."""
    samples = {name: sample for name, sample in settings.by_split().items() if not sample.dataset}
    texts: set[str] = set()
    if roles.targets == "labels":  # all samples must give a text the same code
        for name, sample in samples.items():
            texts |= set(sample.samples or distinct_texts(targets_request(sample, name, roles)))
    sorted_texts = tuple(sorted(texts))
    pairs = {
        name: open_pair(sample, name, settings, roles, sorted_texts, seed) for name, sample in samples.items()
    }
    seen: dict[tuple[str, str], str] = {}
    for name, pair in pairs.items():
        if (other := seen.setdefault((pair.inputs.digest, pair.targets.digest), name)) != name:
            raise InputError(
                f"{key_of_set(name)} and {key_of_set(other)} hold the same events ({_files(pair.inputs)}), "
                f"so nothing is held out. Name other files, or remove {key_of_set(name)} to use data.split."
            )
        _refuse_other_branches(pair, name, pairs.get("main", pair))
    _refuse_shared_files(pairs)
    return pairs


def _refuse_other_branches(pair: Pair, name: str, main: Pair) -> None:
    """Refuse held-out files whose branches would reach the network in the places of other branches."""
    own, wanted = pair.inputs.layout.names, main.inputs.layout.names
    if any(branch in wanted and wanted.index(branch) != place for place, branch in enumerate(own)):
        raise InputError(
            f"{key_of_set(name)}.inputs has the branches {listing(own, 10)}, but the training data has "
            f"{listing(wanted, 10)}. List the same branches in the same order."
        )


def _refuse_shared_files(pairs: dict[str, Pair]) -> None:
    owners: dict[tuple[str, str, tuple[str, ...]], str] = {}
    for name, pair in pairs.items():
        if any(one.cut for one in pair.file_sets):  # a class's own cut may choose other events of the file
            continue
        for (path, _), tree in zip(pair.inputs.files, pair.inputs.trees, strict=True):
            if (other := owners.setdefault((path, tree, pair.inputs.layout.names), name)) != name:
                raise InputError(
                    f"{path} is in both {key_of_set(other)} and {key_of_set(name)}, so its events are not "
                    "held out. Take it out of one."
                )


def targets_request(sample: Sample, name: str, roles: Roles) -> Request:
    assert sample.targets is not None
    return Request(sample.targets, roles.targets, f"{key_of_set(name)}.targets")


def open_pair(
    sample: Sample, name: str, settings: Data, roles: Roles, texts: tuple[str, ...], seed: int
) -> Pair:
    pair = _open_sides(sample, name, settings, roles, texts, seed)
    if settings.extras:
        return replace(pair, extras=cached_extras(settings, pair.file_sets, pair.inputs))
    return pair


def _open_sides(
    sample: Sample, name: str, settings: Data, roles: Roles, texts: tuple[str, ...], seed: int
) -> Pair:
    key = key_of_set(name)
    if settings.conditions and not roles.two_grids:
        raise InputError("data.conditions: applies to super-resolution only. List them among the inputs.")
    if sample.samples:
        return Pair(*open_classes(sample, key, settings, roles, texts))
    assert sample.inputs is not None
    coarsen, weight = sample.inputs.coarsen, settings.weight_of(sample)
    if coarsen and not roles.two_grids:
        raise InputError(f"{key}.inputs.coarsen: applies to super-resolution only. Name the inputs' files.")
    steps = centre_steps(sample.inputs, sample.targets, key) if roles.two_grids else ()
    for_inputs = Request(sample.inputs, roles.inputs, f"{key}.inputs", centre_steps=steps)
    for_targets = replace(targets_request(sample, name, roles), texts=texts, centre_steps=steps)
    branches = Branches([for_targets] if coarsen else [for_inputs, for_targets])
    kept = branches.passing({"data.cut": settings.cut})
    targets = cached(for_targets, kept)
    if coarsen:
        inputs = cached_coarse(targets, sample.inputs, settings, seed)
    else:
        for_inputs = replace(for_inputs, reserved=reserved_branches(branches, weight, settings, key))
        inputs = cached_inputs([(for_inputs, kept)])
        _check_sides(inputs, targets, key, settings, roles)
    file_sets = (FileSet(key, for_inputs, for_targets, branches, kept),)
    pair = Pair(inputs, targets, None, kept, file_sets)
    if names := settings.conditions:
        pair = replace(pair, conditions=cached_conditions(names, branches, kept, (inputs, targets)))
    if not weight:
        return pair
    if sample.weight is None and not isinstance(weight, str):
        raise InputError(
            f"{key}.weight: the training events have weights. Give these theirs, or write false."
        )
    weights = branches.weights(weight, kept, f"{key}.weight")
    if len(weights) != len(inputs):
        raise InputError(f"{key}.weight: there are {len(weights)} weights for {len(inputs)} events.")
    return replace(pair, weights=weights)


def _check_sides(inputs: Cached, targets: Cached, key: str, settings: Data, roles: Roles) -> None:
    both = (
        f"{_files(inputs)} (branch {inputs.layout.names[0]}) and {_files(targets)} (branch "
        f"{targets.layout.names[0]})"
    )
    if len(inputs) != len(targets):
        raise InputError(
            f"{both} differ in their numbers of events: {len(inputs)} inputs, {len(targets)} targets. "
            "Name files that hold the same events."
        )
    if inputs.digest == targets.digest:
        raise InputError(
            f"{both} hold the same images. Name the coarse ones with {key}.inputs.files or .branch, "
            f"or make them with {key}.inputs.coarsen."
        )
    _check_numbers(inputs, targets)
    if roles.two_grids and settings.check_alignment:
        _check_totals(inputs, targets, both)
    if not roles.two_grids:
        _check_not_given_away(inputs, targets, key)


def _check_not_given_away(inputs: Cached, targets: Cached, key: str) -> None:
    same_tree = (inputs.files, inputs.tree) == (targets.files, targets.tree)
    for name in (*targets.layout.names, *targets.layout.texts):
        if name in inputs.layout.names and (same_tree or _hold_the_same(name, inputs, targets)):
            raise InputError(
                f"{key}.inputs: the target {name} is among the inputs. Take it out, or name it in "
                f"{key}.inputs.exclude."
            )


def _hold_the_same(branch: str, inputs: Cached, targets: Cached) -> bool:
    """Return whether both sides have the same values in a branch, as a DataFrame and its column do."""
    if branch not in targets.layout.names:
        return False
    first = np.arange(min(len(inputs), _COMPARED))
    one, other = (
        side.layout.branches(side.dense(first))[side.layout.names.index(branch)] for side in (inputs, targets)
    )
    return np.array_equal(one.ravel(), other.ravel())


def _files(side: Cached) -> str:
    return listing((path for path, _ in side.files), most=3)


def _check_numbers(inputs: Cached, targets: Cached) -> None:
    if inputs.numbers is None or targets.numbers is None:
        return
    is_numbered = (inputs.numbers != NO_NUMBER) & (targets.numbers != NO_NUMBER)
    wrong = is_numbered & (inputs.numbers != targets.numbers)
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(
            f"the event numbers disagree: {inputs.locate(index)}, has {inputs.event_branch} = "
            f"{inputs.numbers[index]}, but {targets.locate(index)}, has {targets.event_branch} = "
            f"{targets.numbers[index]}. Put both sides in the same order."
        )


def _check_totals(inputs: Cached, targets: Cached, both: str) -> None:
    """Refuse uncorrelated energy sums, unless the images agree.

    Each file is tested too, since one could hide among many.
    """
    ranges = [(0, len(inputs))]
    for side in (inputs, targets):
        ends = np.cumsum([events for _, events in side.files]).tolist()
        ranges += [(a, b) for a, b in zip([0, *ends], ends, strict=False) if b - a >= 2 * _ENOUGH_EVENTS]
    for start, stop in ranges:
        x, y = inputs.totals[start:stop], targets.totals[start:stop]
        constant = any(totals.std() <= 1e-4 * np.abs(totals).mean() for totals in (x, y))
        if stop - start < _ENOUGH_EVENTS or constant:
            continue
        if (correlation := np.corrcoef(x, y)[0, 1]) >= MIN_CORRELATION:
            continue
        some = compared_events(start, stop, targets.layout)
        if not show_the_same_events(inputs.dense(some), inputs.layout, targets.dense(some), targets.layout):
            raise InputError(
                f"{both}: the events' totals are uncorrelated (r = {correlation:.2f} over {stop - start} "
                f"events from {inputs.locate(start)}), so the two sides seem to be in different orders. "
                "Put them in the same order, or set data.check_alignment: false if they are."
            )
