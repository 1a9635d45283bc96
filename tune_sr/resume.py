"""Whether a space continues a stored run."""

import hashlib
import math
from pathlib import Path
from typing import Any

from tune_sr.data.pairs import Pair, sample_key
from tune_sr.errors import InputError
from tune_sr.spec.flat import differing, flatten
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import trial_count
from tune_sr.store.run import Run
from tune_sr.usercode import Bundle

_FREE = ("resources.", "search.concurrency")
_EXTENDABLE = ("search.trials", "pruning.trials", "pruning.sparsity", "pruning.rounds", "pruning.amount")


def content_digests(settings: Settings, pairs: dict[str, Pair]) -> dict[str, str]:
    """Files count by what they hold, so they may move."""
    digests = {
        f"{sample_key(name)}.{side}": getattr(pair, side).digest
        for name, pair in pairs.items()
        for side in ("inputs", "targets")
    }
    if weights := settings.search.initial_weights:
        digests["search.initial_weights"] = hashlib.sha256(Path(weights).read_bytes()).hexdigest()[:24]
    return digests


def extent(settings: Settings) -> list[int]:
    """The trials of each round: all that may grow."""
    return [trial_count(settings, number) for number in range(len(settings.pruning.levels()) + 1)]


def is_finished(run: Run, settings: Settings) -> bool:
    return run.note("finished") == extent(settings) and all(
        one.is_intact(result) for one, result in run.winners()
    )


def refuse_changes(
    run: Run, header: dict[str, Any], new: Settings, digests: dict[str, str], code: dict[str, Bundle]
) -> None:
    old, experiments = Settings.model_validate(header["space"]), run.experiments()
    free = (*_FREE, *_EXTENDABLE, *header["digests"], *digests)
    if not old.pruning.levels():  # a plain search may get its first pruning rounds
        free += ("pruning.", "controls.")
    before, after = (flatten(settings.model_dump(mode="json"), names=False) for settings in (old, new))
    changes = [
        f"{key} (was {before.get(key)}, is {after.get(key)})"
        for key in differing([before, after])
        if not key.startswith(free)
    ]
    changes += [f"{key} (its files hold other data)" for key in differing([header["digests"], digests])]
    changes += _shrinks(old, new, started=max((one.round for one in experiments), default=0))
    if not old.pruning.levels() and new.pruning.kept_epoch not in (0, old.pruning.kept_epoch):
        changes.append(
            "pruning.carryover (round 0 kept no checkpoint to rewind to; rewind_epoch: 0 needs none)"
        )
    edited = [
        name
        for name in code.keys() & header["code"].keys()
        if code[name].files != header["code"][name]["files"]
    ]
    # Code that has never got a trial through has produced nothing that a mended version could contradict.
    if edited and any(record.epochs for experiment in experiments for record in experiment.trials()):
        changes += [f"{name} (its code has changed; the run's copy is under code/)" for name in edited]
    if changes:
        raise InputError(
            f"{run.location} holds a search that differs from this one in: {'; '.join(changes)}. "
            "Nothing was changed. Undo that to go on, or choose another --out."
        )


def _shrinks(old: Settings, new: Settings, started: int) -> list[str]:
    """Rounds that have not started are free. The last one that has may get more trials."""
    was, now = old.pruning.levels()[:started], new.pruning.levels()
    if len(now) < len(was) or not all(map(math.isclose, was, now)):
        return [f"pruning.sparsity (was {was}, is {now}; a round that has started must stay)"]
    return [
        f"{'pruning' if number else 'search'}.trials (round {number} had {before}, and has {after}; "
        "trials can only "
        "be added, from the last started round on: pruning.trials takes a list)"
        for number, (before, after) in enumerate(zip(extent(old), extent(new), strict=False))
        if (after < before and number <= started) or (after > before and number < started)
    ]
