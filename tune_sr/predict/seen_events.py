"""Find the events of new files that were among a run's training or validation data."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tune_sr.data.selection.pairs import Pair, open_pairs
from tune_sr.data.splitting.draw import TRAIN, VALIDATION
from tune_sr.data.splitting.groups import grouped
from tune_sr.data.splitting.identities import Identities, identities_of
from tune_sr.data.splitting.record import UNUSED, from_arrays
from tune_sr.errors import InputError
from tune_sr.results.split import entries_by_split
from tune_sr.results.stored import StoredRun
from tune_sr.spec.data import sample_key
from tune_sr.spec.document import dotted
from tune_sr.support.archives import unpacked

_SIDES = ("inputs", "targets")


@dataclass(frozen=True)
class Seen:
    unseen: np.ndarray  # the indices of the events that may be scored
    groups: np.ndarray  # of all the new events
    trained: int
    validated: int
    is_known: bool  # whether the run's own events could be recognised at all


def seen_by(stored: StoredRun, new: Pair) -> Seen:
    """Recognise the run's events by their content and their event numbers, whatever file holds them."""
    record = stored.run.split()
    sets, uses = from_arrays(unpacked(record) if record else {})
    if not sets:
        sets, uses = _read_again(stored, new)
    groups = grouped(sets | {"new": identities_of(new, stored.settings.data, stored.task.roles)}).groups
    trained, validated = (
        np.isin(
            groups["new"], np.concatenate([groups["new"][:0], *(groups[n][uses[n] == split] for n in sets)])
        )
        for split in (TRAIN, VALIDATION)
    )
    unseen = np.flatnonzero(~(trained | validated))
    if not len(unseen):
        raise InputError(
            f"the run was trained on {trained.sum():,} of these {len(trained):,} events, and chose its "
            "winners by the rest, so none can be scored. Name files with other events."
        )
    return Seen(unseen, groups["new"], int(trained.sum()), int((validated & ~trained).sum()), "main" in sets)


def _read_again(stored: StoredRun, new: Pair) -> tuple[dict[str, Identities], dict[str, np.ndarray]]:
    """Hash the events of a run from before format 3, from its own files or from equal new ones."""
    data, roles, candidates = stored.settings.data, stored.task.roles, [new]
    with suppress(InputError, OSError):
        candidates += open_pairs(data, roles).values()
    sets, uses, entries = {}, {}, entries_by_split(stored)
    for name in data.by_split():
        wanted = [stored.header.digests.get(f"{dotted(sample_key(name))}.{side}") for side in _SIDES]
        for pair in (one for one in candidates if [one.inputs.digest, one.targets.digest] == wanted):
            kept = np.arange(len(pair.inputs)) if pair.kept is None else np.flatnonzero(pair.kept.column)
            own = identities_of(pair, data, roles)
            sets[name] = replace(own, rows=None, kept=own.examples())
            uses[name] = np.full(len(kept), UNUSED)
            for number, split in enumerate(entries):
                if name == (split if split in data.by_split() else "main"):
                    uses[name][np.isin(kept, entries[split])] = number
    return sets, uses
