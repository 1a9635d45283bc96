"""Tell whether two sets of files hold the same events with values that are similar, but not equal."""

import numpy as np

from tune_sr.data.decoding.chunks import NO_NUMBER
from tune_sr.data.splitting.hashes import content_of
from tune_sr.data.splitting.identities import Identities

_SIGNIFICANT = 4.5  # standard deviations
_NEARBY = 16  # entries, in the order of their event numbers
_SEARCHED, _PROBES = 50_000, 200  # entries
_NEAR = 0.3  # a near copy is within this fraction of the distance to the second nearest entry


def numbers_tie(earlier: Identities, later: Identities) -> bool:
    """Return whether entries with equal event numbers resemble each other, as the jets of one collision do.

    If they do not, each set counts its own events. Each entry is compared with the other set's entry of its
    number, and with one of a nearby number and, where there is one, the same target.
    """
    examples = earlier.examples()
    if not (examples and earlier.numbers and later.numbers and later.rows):
        return False
    order = np.argsort(later.numbers.values, kind="stable")
    numbers, wanted = later.numbers.values[order], earlier.numbers.values[examples.entries]
    places = np.searchsorted(numbers, wanted).clip(max=len(order) - 1)
    is_copy = content_of(later.hashes[order[places]]) == content_of(earlier.hashes[examples.entries])
    is_paired = (numbers[places] == wanted) & (wanted != NO_NUMBER) & ~is_copy
    if not is_paired.any():
        return False
    siblings = order[places[is_paired]]
    nearby = order[
        (np.searchsorted(numbers, wanted[is_paired], "right")[:, None] + np.arange(_NEARBY)) % len(order)
    ]
    same_target = later.hashes[nearby].astype(np.uint8) == later.hashes[siblings, None].astype(np.uint8)
    strangers = nearby[np.arange(len(nearby)), same_target.argmax(1)]
    own = examples.values[is_paired].astype(np.float64)
    to_sibling, to_stranger = (
        np.abs(later.values(one, examples.cells) - own) for one in (siblings, strangers)
    )
    signs = np.nan_to_num(np.sign(to_stranger - to_sibling))
    votes = np.column_stack([signs, signs.sum(1)])  # of each cell, and of all together
    return bool((votes.sum(0) > _SIGNIFICANT * np.sqrt(np.square(votes).sum(0))).any())


def holds_near_copies(train: Identities, used: np.ndarray, held_out: Identities) -> bool:
    """Return whether many held-out entries are training entries with slightly other values.

    Such an entry is far closer to one training entry than to any other. Training entries that are compared
    with each other show how often that happens by chance. `used` flags the training entries.
    """
    examples, generator = held_out.examples(), np.random.RandomState(0)
    searched = generator.permutation(np.flatnonzero(used))[: min(_SEARCHED, max(2000, 2**26 // train.cells))]
    if examples is None or len(searched) < _PROBES // 2 or train.cells != held_out.cells:
        return False
    known = train.values(np.sort(searched), examples.cells).astype(np.float64)
    centre = np.median(known, axis=0)
    spread = np.maximum(np.quantile(np.abs(known - centre), 0.8, axis=0), 1e-30)
    known, probes = (np.tanh((one - centre) / spread / 4) for one in (known, examples.values[:_PROBES]))
    known = np.unique(known, axis=0)
    if len(known) < _PROBES // 2:
        return False

    def near_share(rows: np.ndarray) -> float:
        distances = np.square(rows).sum(1)[:, None] + np.square(known).sum(1) - 2 * rows @ known.T
        nearest = np.sort(np.partition(distances, 2, axis=1)[:, :3], axis=1)
        is_equal = np.abs(rows - known[distances.argmin(1)]).max(1) == 0  # as a training entry is to itself
        first, second = np.where(is_equal, nearest[:, 1:].T, nearest[:, :2].T)
        return float(np.mean(first < _NEAR**2 * second))

    by_chance = near_share(known[generator.randint(len(known), size=_PROBES)])
    return near_share(probes) > 2 * by_chance + max(0.15, 10 / len(probes))
