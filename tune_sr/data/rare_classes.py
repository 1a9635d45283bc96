"""Mend a random split, so that each class is in every part that it can be in."""

import numpy as np

from tune_sr.data.splits import Splits


def swaps_for_rare_classes(splits: Splits) -> list[tuple[int, int]]:
    """Pairs of events that are to change places.

    Training comes first, then validation. No split changes in size.
    """
    parts = [split for split in splits if split.events is splits.train.events and len(split)]
    indices = [part.indices.copy() for part in parts]
    codes, classes = np.unique(np.concatenate([part.all_labels() for part in parts]), return_inverse=True)
    labels = np.split(classes, np.cumsum([len(part) for part in parts])[:-1])
    counts = np.array([np.bincount(own, minlength=len(codes)) for own in labels])
    swaps = []
    for needy in range(len(parts)):
        for rare in np.flatnonzero(counts[needy] == 0):
            # A part may give up its only event of the class to one that comes before it.
            spare = counts[:, rare] - (np.arange(len(parts)) < needy)
            giver, common = int(spare.argmax()), counts[needy].argmax()
            if spare[giver] < 1 or counts[needy, common] < 2:
                continue
            here, there = (labels[needy] == common).argmax(), (labels[giver] == rare).argmax()
            swaps.append((int(indices[needy][here]), int(indices[giver][there])))
            indices[giver][there], indices[needy][here] = swaps[-1]
            labels[needy][here], labels[giver][there] = rare, common
            counts[needy, [rare, common]] += [1, -1]
            counts[giver, [rare, common]] += [-1, 1]
    return swaps
