"""Find the events of new files that were among a run's training or validation data."""

from dataclasses import dataclass

import numpy as np

from tune_sr.data.selection.pairs import Pair
from tune_sr.data.splitting.draw import TRAIN, VALIDATION
from tune_sr.data.splitting.groups import grouped
from tune_sr.data.splitting.identities import from_arrays, identities_of
from tune_sr.errors import InputError
from tune_sr.results.stored import StoredRun
from tune_sr.store.migrations import rehashed_events
from tune_sr.support.archives import unpacked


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
        sets, uses = rehashed_events(stored.header, stored.task.roles, stored.entries_by_split(), new)
    groups = grouped(sets | {"new": identities_of(new, stored.settings.data, stored.task.roles)}).groups
    trained, validated = np.zeros((2, len(groups["new"])), bool)
    for name in sets:
        trained |= np.isin(groups["new"], groups[name][uses[name] == TRAIN])
        validated |= np.isin(groups["new"], groups[name][uses[name] == VALIDATION])
    unseen = np.flatnonzero(~(trained | validated))
    if not len(unseen):
        raise InputError(
            f"the run was trained on {trained.sum():,} of these {len(trained):,} events, and chose its "
            "winners by the rest, so none can be scored. Name files with other events."
        )
    return Seen(unseen, groups["new"], int(trained.sum()), int((validated & ~trained).sum()), "main" in sets)
