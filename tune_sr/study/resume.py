"""Decide whether a space may resume or extend a stored run, and with which settings."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tune_sr.data.opening import OpenData
from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import Pruning, Settings
from tune_sr.spec.space import Space, trial_counts
from tune_sr.spec.usercode import Bundle, sha256_of
from tune_sr.study.space import completed
from tune_sr.support.json_values import Json

# A resume may change the first keys freely, and the second in rounds that have not started.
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
    """Return a digest of each data source and of the initial weights, so that their files may move."""
    digests = data.digests()
    if weights := settings.search.weights_file:
        digests["search.initial_weights"] = sha256_of(Path(weights))[:24]
    return digests


def continuing(space: Space, stored: StoredRun) -> Space:
    """Return the space with the run's recorded values wherever the user has changed nothing.

    A default that has changed since the run began is then no difference, and the run's data, model and
    trials stay comparable. Keys that a resume may change take today's defaults.
    """
    if space.settings.task != stored.settings.task:
        return space
    free = (*_free_keys(stored.settings, space.settings), *_default_thresholds(stored))

    def merged(key: str, new: Any, old: Any, written: Any, was_written: Any) -> Any:
        if key.startswith(free) or key.endswith((".files.", ".file.")):
            return new
        is_mapping = isinstance(new, dict) and isinstance(old, dict)
        if written == was_written and (not is_mapping or key.startswith(("model.", "training."))):
            return old
        if not is_mapping:
            return new
        return new | {
            name: merged(f"{key}{name}.", new[name], old[name], _at(written, name), _at(was_written, name))
            for name in new.keys() & old.keys()
        }

    today = completed(space, stored.task.default_model(stored.summary)).model_dump(mode="json")
    values = merged("", today, stored.settings.model_dump(mode="json"), space.written, stored.header.written)
    try:
        return space if values == today else replace(space, settings=Settings.model_validate(values))
    except ValidationError:  # the user's changes contradict the run's values, and refuse_changes names them
        return space


def _at(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else None


def _default_thresholds(stored: StoredRun) -> dict[str, float]:
    """Return today's defaults for the thresholds of the recommendation that the run's space left out.

    There are none if the thresholds decide which rounds are trained, since the rounds so far followed them.
    """
    pruning, written = stored.settings.pruning, stored.header.written.get("pruning", {})
    if pruning.is_auto or pruning.stop_outside_tolerance:
        return {}
    defaults = {"tolerance": stored.task.default_tolerance(stored.settings), "kept_gain": Pruning().kept_gain}
    return {f"pruning.{key}": value for key, value in defaults.items() if key not in written}


def is_finished(stored: StoredRun, settings: Settings) -> bool:
    """Return whether the run already holds all that these settings ask for."""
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
    """Raise InputError, naming each difference, unless the new settings, data and code continue the run."""
    old, old_digests = stored.settings, stored.header.digests
    # A Dataset can only be compared if the run has a digest of it.
    digests = {key: own for key, own in digests.items() if key in old_digests or not key.endswith(".items")}
    started = max((experiment.round for experiment in stored.run.experiments()), default=0)
    files = [key.replace("initial_weights", "initial_weights.file") for key in (*old_digests, *digests)]
    files += [key.replace(".inputs", ".samples") for key in digests if key.endswith(".inputs")]
    changes = _changed_settings(stored, new, files, started)
    changes += [f"{key} (its files hold other data)" for key in differing([old_digests, digests])]
    changes += _changed_rounds(old, new, started)
    if not old.rounds and new.pruning.kept_epoch not in (0, old.pruning.kept_epoch):
        changes.append(
            "pruning.carryover (round 0 kept no checkpoint to rewind to; rewind_epoch: 0 needs none)"
        )
    periods = {one.quantization.clock_period for one in (old, new) if one.quantization}
    if len(periods) > 1 and any(winner.result.latency_cycles for winner in stored.winners):
        changes.append(
            "quantization.clock_period (latency_cycles counts its cycles; export takes --clock-period)"
        )
    changes += _changed_code(stored, code)
    if changes:
        raise InputError(
            f"{stored.run.location} holds a search that differs from this one in: {'; '.join(changes)}. "
            "Nothing was changed. Undo that to go on, or choose another --out."
        )


def _free_keys(old: Settings, new: Settings) -> tuple[str, ...]:
    """Return the prefixes of the keys that may differ from the run's. _changed_rounds checks the rounds."""
    free: tuple[str, ...] = (*_FREE, *_EXTENDABLE)
    if new.replicates >= old.replicates:
        free += ("replicates",)
    if not old.controls.kinds or _has_all_controls(new, old):
        free += ("controls.",)
    if not old.rounds:  # a plain search may get its first pruning rounds
        free += ("pruning.",)
    return free


def _changed_settings(stored: StoredRun, new: Settings, files: list[str], started: int) -> list[str]:
    """Describe each setting that may not change but has. `files` are the keys compared by their content."""
    old = stored.settings
    before, after = (flatten(settings.model_dump(mode="json"), names=False) for settings in (old, new))
    free = (*_free_keys(old, new), *files)
    free += tuple(key for key, default in _default_thresholds(stored).items() if after[key] == default)
    if not (old.pruning.is_auto and started):  # no round has been steered by the budget yet
        free += ("search.budget",)
    keys = [key for key in differing([before, after]) if not key.startswith(free)]
    return [f"{key} (was {before.get(key)}, is {after.get(key)})" for key in keys]


def _has_all_controls(new: Settings, old: Settings) -> bool:
    rounds = old.controls.rounds or range(1, old.rounds + 1)
    kept = not new.controls.rounds or set(rounds) <= set(new.controls.rounds)
    return kept and set(old.controls.kinds) <= set(new.controls.kinds)


def _changed_rounds(old: Settings, new: Settings, started: int) -> list[str]:
    """Describe the changes to rounds that have started. Only the last of them may get more trials."""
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
    """Describe each piece of the user's code that has been edited since the run stored it."""
    old, callbacks = stored.header.code, stored.settings.search.callbacks
    edited = [
        name for name in code if name in old and name not in callbacks and _differ(old[name], code[name])
    ]
    # Until a trial has finished an epoch, there is no result that mended code could contradict.
    if not edited or not any(record.epochs for _, record in stored.trials):
        return []
    return [f"{name} (its code has changed; the run's copy is under code/)" for name in edited]


def _differ(old: Bundle, new: Bundle) -> bool:
    """Return whether code has changed. An object may pickle to other bytes, so its fingerprint decides."""
    return new.files != old.files and (not old.fingerprint or new.fingerprint != old.fingerprint)
