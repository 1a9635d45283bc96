"""Inputs and targets side by side, and the checks that they belong together."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.cache import Cached, cached, cached_coarse
from tune_sr.data.select import Request, Roles
from tune_sr.errors import InputError, listing
from tune_sr.spec.data import Data, Sample, sample_key
from tune_sr.spec.document import dotted

MIN_CORRELATION = 0.5
_ENOUGH_EVENTS = 10


@dataclass(frozen=True)
class Pair:
    inputs: Cached
    targets: Cached


def open_pairs(settings: Data, roles: Roles) -> dict[str, Pair]:
    """Decode and check the files of `data`, `data.validation` and `data.test`."""
    samples = settings.samples().items()
    pairs = {name: _open(sample, name, settings, roles) for name, sample in samples if not sample.dataset}
    seen: dict[str, str] = {}
    for name, pair in pairs.items():
        if (other := seen.setdefault(pair.inputs.digest, name)) != name:
            raise InputError(
                f"{_key(name)} and {_key(other)} hold the same events "
                f"({_files(pair.inputs)}), so "
                f"nothing is held out. Name other files, or remove {_key(name)} to use data.split."
            )
    owners: dict[tuple[str, str, tuple[str, ...]], str] = {}
    for name, pair in pairs.items():
        for path, _ in pair.inputs.files:
            if (other := owners.setdefault((path, pair.inputs.tree, pair.inputs.layout.names), name)) != name:
                raise InputError(
                    f"{path} is in both {_key(other)} and {_key(name)}, so its events are not "
                    "held out. Take it out of one."
                )
    return pairs


def _key(name: str) -> str:
    return dotted(sample_key(name))


def _open(sample: Sample, name: str, settings: Data, roles: Roles) -> Pair:
    assert sample.inputs is not None and sample.targets is not None
    key = _key(name)
    if sample.inputs.coarsen and not roles.two_grids:
        raise InputError(f"{key}.inputs.coarsen: applies to super-resolution only. Name the inputs' files.")
    targets = cached(Request(sample.targets, roles.targets, f"{key}.targets"))
    if sample.inputs.coarsen:
        return Pair(cached_coarse(targets, sample.inputs.coarsen), targets)
    inputs = cached(Request(sample.inputs, roles.inputs, f"{key}.inputs"))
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
    return Pair(inputs, targets)


def _files(side: Cached) -> str:
    return listing((path for path, _ in side.files), most=3)


def _check_numbers(inputs: Cached, targets: Cached) -> None:
    if inputs.numbers is None or targets.numbers is None:
        return
    wrong = inputs.numbers != targets.numbers
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(
            f"the event numbers disagree: {inputs.locate(index)}, has {inputs.event_branch} = "
            f"{inputs.numbers[index]}, but {targets.locate(index)}, has {targets.event_branch} = "
            f"{targets.numbers[index]}. Put both sides in the same order."
        )


def _check_totals(inputs: Cached, targets: Cached, both: str) -> None:
    """Over all events, and file by file: one misplaced file among many would hide in the whole."""
    spans = [(0, len(inputs))]
    for side in (inputs, targets):
        ends = np.cumsum([events for _, events in side.files]).tolist()
        spans += [(a, b) for a, b in zip([0, *ends], ends, strict=False) if b - a >= 2 * _ENOUGH_EVENTS]
    for start, stop in spans:
        x, y = inputs.totals[start:stop], targets.totals[start:stop]
        constant = any(totals.std() <= 1e-4 * np.abs(totals).mean() for totals in (x, y))
        if stop - start < _ENOUGH_EVENTS or constant:
            continue
        if (correlation := np.corrcoef(x, y)[0, 1]) < MIN_CORRELATION:
            raise InputError(
                f"{both}: "
                f"the events' totals are uncorrelated (r = {correlation:.2f} over {stop - start} events "
                f"from {inputs.locate(start)}), so the two sides seem to be in different orders. "
                "Put them in the same order, or set data.check_alignment: false if they are."
            )
