"""Assign whole groups of entries to the splits, so that each class is in every split that it can be in."""

from collections.abc import Sequence

import numpy as np

from tune_sr.data.splitting.groups import LEFT_OUT
from tune_sr.errors import InputError

TRAIN, VALIDATION, TEST = range(3)


def dealt(groups: np.ndarray, fractions: dict[int, float], seed: int) -> np.ndarray:
    """Return the split of each group. `fractions` gives the held-out splits' shares, in the order drawn."""
    sizes = np.bincount(groups[groups != LEFT_OUT])
    order = np.flatnonzero(sizes)
    order = order[np.random.default_rng(seed).permutation(len(order))]
    splits, entries, all_groups = np.full(len(sizes), TRAIN), int(sizes.sum()), len(order)
    for split, fraction in fractions.items():
        if fraction and len(order):
            wanted = max(1, round(fraction * entries))
            count = 1 + int(np.abs(np.cumsum(sizes[order]) - wanted).argmin())
            splits[order[:count]], order = split, order[count:]
    if not len(order):
        what = f"{entries} events" if all_groups == entries else f"{entries} entries of {all_groups} events"
        raise InputError(
            f"data.split: {what} leave none to train on. Add events, hold out fewer, or check data.group."
        )
    return splits


def swap(splits: np.ndarray, swaps: Sequence[tuple[int, int]]) -> None:
    """Exchange the splits of each of these pairs of groups, in place."""
    for first, second in swaps:
        splits[[first, second]] = splits[[second, first]]


def swaps_for_rare_classes(
    splits: np.ndarray, groups: np.ndarray, labels: np.ndarray
) -> list[tuple[int, int]]:
    """Return the pairs of groups that must change splits so that no split lacks a class that it could have.

    Training is served first, and then validation. `groups` and `labels` have a value for each entry.
    """
    codes, classes = np.unique(labels, return_inverse=True)
    pairs = np.sort(groups * len(codes) + classes)
    group, kind = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(codes))  # each class of each group
    splits, swaps = splits.copy(), []
    used = np.flatnonzero(np.bincount(splits[group])).tolist()

    def counted() -> np.ndarray:
        return np.bincount(splits[group] * len(codes) + kind, minlength=3 * len(codes)).reshape(3, -1)

    def spare_group(split: int, of_class: int, is_last: np.ndarray) -> int | None:
        """Return a group of this class that the split can give up without losing a whole class."""
        here = splits[group] == split
        free = np.setdiff1d(group[here & (kind == of_class)], group[here & is_last[kind]])
        return int(free[0]) if len(free) else None

    counts = counted()
    for needy in used:
        for rare in np.flatnonzero(counts[needy] == 0).tolist():
            # A split may give up its only group of the class to one that is served before it.
            spare = counts[:, rare] - (np.arange(3) < needy)
            giver = int(spare.argmax())
            if spare[giver] < 1 or counts[needy, rare]:
                continue
            given = spare_group(giver, rare, (counts[giver] == 1) & (np.arange(len(codes)) != rare))
            taken = spare_group(needy, int(counts[needy].argmax()), counts[needy] == 1)
            if given is not None and taken is not None:
                swaps.append((taken, given))
                swap(splits, swaps[-1:])
                counts = counted()
    return swaps
