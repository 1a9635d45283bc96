"""Whether a space continues a stored run."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import reduce
from operator import getitem
from pathlib import Path

from tune_sr.data.opening import OpenData
from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import Data, Source, sample_key
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, trial_counts
from tune_sr.spec.usercode import Bundle
from tune_sr.support.json_values import Json

_FREE = (
    "data.unit",
    "resources.",
    "search.concurrency",
    "search.callbacks",
    "search.time_budget",
    "search.trial_timeout",
    "plots.style",
)
_EXTENDABLE = (
    "search.trials",
    "pruning.trials",
    "pruning.sparsity",
    "pruning.rounds",
    "pruning.amount",
    "quantization",
)


def content_digests(settings: Settings, data: OpenData) -> dict[str, str]:
    """Files and Datasets count by what they hold, so they may move."""
    digests = data.digests()
    if weights := settings.search.weights_file:
        digests["search.initial_weights"] = hashlib.sha256(Path(weights).read_bytes()).hexdigest()[:24]
    return digests


def continuing(space: Space, stored: StoredRun) -> Space:
    """A run keeps the defaults that it began with, unless the space says otherwise."""
    settings, old = space.settings, stored.settings
    for name, key, applies in (
        ("pruning", "recurrent", old.pruning.levels()),
        ("pruning", "kept_gain", old.rounds),
        ("pruning", "tolerance", old.rounds),
        ("data", "parts", old.data.parts == 1),
        ("controls", "epochs", old.controls.kinds),
    ):
        written = space.document.values.get(name)
        if applies and not (isinstance(written, dict) and written.get(key) is not None):
            section = getattr(settings, name).model_copy(update={key: getattr(getattr(old, name), key)})
            settings = settings.model_copy(update={name: section})
    data = _read_as_before(settings.data, stored)
    return replace(space, settings=settings.model_copy(update={"data": data}))


def _read_as_before(data: Data, stored: StoredRun) -> Data:
    """Keep the windows and the matched branches of a run from before format 3, which chose them otherwise."""
    values, earlier = data.model_dump(), stored.settings.data.by_split()
    for name, sample in data.by_split().items():
        own, old = reduce(getitem, sample_key(name)[1:], values), earlier.get(name)
        if old and old.targets and old.targets.hits and sample.targets and sample.targets.hits:
            own["targets"]["hits"]["whole_cells"] &= old.targets.hits.whole_cells
        if (
            sample.inputs
            and not stored.summary.grouped
            and _matches(sample.inputs, stored.summary.inputs.names)
        ):
            own["inputs"]["branch"] = list(stored.summary.inputs.names)
    return Data.model_validate(values)


def _matches(source: Source, names: Sequence[str]) -> bool:
    """Return whether a source's wildcards match all of these branches."""

    def any_matches(name: str, patterns: list[str] | None) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns or [])

    return not set(names) <= set(source.branch or names) and all(
        any_matches(name, source.branch) and not any_matches(name, source.exclude) for name in names
    )


def is_finished(stored: StoredRun, settings: Settings) -> bool:
    aims = [
        (one.search.budget, one.pruning.is_auto, one.controls, one.replicates, one.plots.style)
        for one in (stored.settings, settings)
    ]
    if stored.run.finished_trials() != trial_counts(settings) or aims[0] != aims[1]:
        return False
    return all(winner.is_intact() for winner in stored.winners)


def refuse_changes(
    stored: StoredRun, new: Settings, digests: dict[str, str], code: dict[str, Bundle]
) -> None:
    """Both sides have their defaults written out, so a key that the run's release lacked is no change."""
    old, old_digests = stored.settings, stored.header.digests
    # Before format 3, a run kept no digest of a Dataset.
    digests = {key: own for key, own in digests.items() if key in old_digests or not key.endswith(".items")}
    started = max((experiment.round for experiment in stored.run.experiments()), default=0)
    files = [key.replace("initial_weights", "initial_weights.file") for key in (*old_digests, *digests)]
    files += [key.replace(".inputs", ".samples") for key in digests if key.endswith(".inputs")]
    changes = _changed_settings(old, new, files, started)
    changes += [f"{key} (its files hold other data)" for key in differing([old_digests, digests])]
    changes += _changed_rounds(old, new, started)
    if not old.rounds and new.pruning.kept_epoch not in (0, old.pruning.kept_epoch):
        changes.append(
            "pruning.carryover (round 0 kept no checkpoint to rewind to; rewind_epoch: 0 needs none)"
        )
    changes += _changed_code(stored, code)
    if changes:
        raise InputError(
            f"{stored.run.location} holds a search that differs from this one in: {'; '.join(changes)}. "
            "Nothing was changed. Undo that to go on, or choose another --out."
        )


def _changed_settings(old: Settings, new: Settings, files: list[str], started: int) -> list[str]:
    """`files` are the keys that count by their content."""
    free = (*_FREE, *_EXTENDABLE, *files)
    if not (old.pruning.is_auto and started):  # it has chosen no step yet
        free += ("search.budget",)
    if new.replicates >= old.replicates:
        free += ("replicates",)
    if not old.controls.kinds:
        free += ("controls.",)
    elif _has_all_controls(new, old):
        free += ("controls.kinds", "controls.rounds")
    if not old.rounds:  # a plain search may get its first pruning rounds
        free += ("pruning.", "controls.")
    before, after = (flatten(settings.model_dump(mode="json"), names=False) for settings in (old, new))
    keys = [key for key in differing([before, after]) if not key.startswith(free)]
    return [f"{key} (was {before.get(key)}, is {after.get(key)})" for key in keys]


def _has_all_controls(new: Settings, old: Settings) -> bool:
    rounds = old.controls.rounds or range(1, old.rounds + 1)
    kept = not new.controls.rounds or set(rounds) <= set(new.controls.rounds)
    return kept and set(old.controls.kinds) <= set(new.controls.kinds)


def _changed_rounds(old: Settings, new: Settings, started: int) -> list[str]:
    """Rounds that have not started are free. The last one that has may get more trials."""
    if started and old.pruning.is_auto != new.pruning.is_auto:
        return [
            f"pruning.sparsity (was {old.pruning.sparsity}, "
            f"is {new.pruning.sparsity}; a round that has started must stay)"
        ]
    was, now = ([one.sparsity_of(n + 1) for n in range(one.rounds)] for one in (old, new))
    was = was[:started]
    if (len(now) < len(was) and any(was)) or not all(map(math.isclose, was, now)):
        return [f"pruning.sparsity (was {was}, is {now}; a round that has started must stay)"]
    changes = []
    for number in range(started + 1):
        widths = [_quantization_of(settings, number) for settings in (old, new)]
        if widths[0] != widths[1]:
            return [
                f"quantization (round {number} had {widths[0]}, "
                f"and has {widths[1]}; a round that has started must stay)"
            ]
    for number, (before, after) in enumerate(zip(trial_counts(old), trial_counts(new), strict=False)):
        lost_trials = after < before and number <= started
        gained_too_late = after > before and number < started
        if lost_trials or gained_too_late:
            key = "pruning.trials" if number else "search.trials"
            changes.append(
                f"{key} (round {number} had {before}, and has {after}; trials can only be added, from the "
                "last started round on: pruning.trials takes a list)"
            )
    return changes


def _quantization_of(settings: Settings, round_: int) -> Json | None:
    if settings.quantization is None or round_ > settings.rounds:
        return None
    limit = settings.bops_of(round_)
    return settings.quantization.of_round(round_) | ({"bops": limit} if limit else {})


def _changed_code(stored: StoredRun, code: dict[str, Bundle]) -> list[str]:
    old = stored.header.code
    edited = [name for name in code if name in old and code[name].files != old[name].files]
    # The same object may pickle to other bytes.
    edited = [
        name
        for name in edited
        if not old[name].fingerprint or code[name].fingerprint != old[name].fingerprint
    ]
    edited = [name for name in edited if name not in stored.settings.search.callbacks]
    # Code that has never got a trial through has produced nothing that a mended version could contradict.
    if not edited or not any(record.epochs for _, record in stored.trials):
        return []
    return [f"{name} (its code has changed; the run's copy is under code/)" for name in edited]
