"""Draw the training, validation and test splits, and reopen them in any process."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tune_sr.data.decoding.chunks import CHUNK_CELLS
from tune_sr.data.loading.datasets import DatasetEvents
from tune_sr.data.loading.events import Batch, Events, FileEvents, Images
from tune_sr.data.selection.pairs import Pair
from tune_sr.data.splitting import draw
from tune_sr.data.splitting.groups import LEFT_OUT
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.data.storage import cache
from tune_sr.data.storage.cache import Hits
from tune_sr.errors import InputError
from tune_sr.spec.data import Data, Sample
from tune_sr.spec.usercode import Code, with_objects
from tune_sr.support import heartbeat
from tune_sr.support.generators import seeded

GROUPS = "groups"
_CHANGED = (
    "the events or their split differ from those that the run started with. "
    "Restore the data and NumPy's version on every node, or choose another --out."
)


@dataclass(eq=False)
class Split:
    """The training, validation or test events. Positions count within the split."""

    events: Events
    indices: np.ndarray
    resident: dict[Hashable, Any] = field(default_factory=dict)  # prepared batches, kept from trial to trial
    shared: Path | None = None  # a folder through which a launch's workers pass such batches on
    sample_seed: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def repeatable(self) -> bool:
        """Return whether every read gives the same values. A user's Dataset may augment its events."""
        return isinstance(self.events, FileEvents)

    @property
    def groups(self) -> np.ndarray | None:
        """Return a number for each entry, which those of one collision share. None if each stands alone."""
        groups = self.events._groups
        return None if groups is None else groups[self.indices]

    def take(self, positions: np.ndarray) -> tuple[Images, Images]:
        return self.batch(positions)[:2]

    def batch(self, positions: np.ndarray) -> Batch:
        return self.events._batch(self.indices[positions])

    @property
    def is_weighted(self) -> bool:
        return self.events._is_weighted

    def weights(self, positions: np.ndarray) -> np.ndarray:
        """Return the events' weights, or ones if they have none."""
        return self.events._weights(self.indices[positions])

    def all_labels(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *map(self.labels, self.chunks(most=2**16))])

    def all_weights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(self.weights, self.chunks(most=2**16))])

    def hits(self, positions: np.ndarray) -> tuple[Hits, Hits]:
        """Return the nonzero cells of the inputs, without their conditions, and of the targets."""
        return self.events._hits(self.indices[positions])

    def cells_and_hits(self, positions: np.ndarray) -> tuple[np.ndarray, Hits]:
        """Return what `hits` does, but the inputs as (events, cells), which is quicker for noisy ones."""
        return self.events._cells_and_hits(self.indices[positions])

    def conditions(self, positions: np.ndarray) -> np.ndarray:
        """Return the numbers of `data.conditions` as (events, numbers)."""
        return self.events._conditions(self.indices[positions])

    def extras(self, positions: np.ndarray) -> dict[str, Tensor]:
        """Return the values of `data.extras` by name, as float32 or int64."""
        return self.events._extras(self.indices[positions])

    def labels(self, positions: np.ndarray) -> np.ndarray:
        return self.events._labels(self.indices[positions])

    def first(self, events: int) -> "Split":
        return Split(self.events, self.indices[:events], sample_seed=self.sample_seed)

    def evenly_spaced(self, events: int) -> np.ndarray:
        """Return this many positions from all over the split, whose files may be sorted. Some may repeat."""
        return np.arange(events) * max(events, len(self)) // events % len(self)

    def sample(self, events: int) -> "Split":
        """Return a random sample of at most this many events, which is the same each time."""
        shuffled = np.random.default_rng(self.sample_seed).permutation(self.indices)
        return Split(self.events, shuffled[:events], sample_seed=self.sample_seed)

    def chunks(self, most: int = 1024) -> Iterator[np.ndarray]:
        """Yield all positions, in pieces that are small enough to hold as dense images."""
        step = min(most, max(1, CHUNK_CELLS // sum(layout.size for layout in self.events.layouts)))
        for start in range(0, len(self), step):
            heartbeat.beat()
            yield np.arange(start, min(start + step, len(self)))


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split

    @property
    def digest(self) -> str:
        chosen = [split.indices.astype("<i8").tobytes() for split in self]
        return hashlib.sha256(b"|".join(chosen)).hexdigest()[:16]


def open_dataset(sample: Sample, settings: Data, seed: int, code: Code) -> DatasetEvents:
    own = sample.dataset
    assert own is not None
    make = code(own.name)
    with seeded(seed):  # a Dataset that draws its events must be the same in every process
        is_made = hasattr(make, "__getitem__") and not isinstance(make, type)
        dataset = make if is_made else make(**with_objects(own.model_extra or {}, code))
        return DatasetEvents(dataset, own.name, settings, settings.weight_of(sample))


def open_samples(settings: Data, seed: int, pairs: dict[str, Pair], code: Code) -> dict[str, Events]:
    return {
        name: open_dataset(sample, settings, seed, code) if sample.dataset else FileEvents(pairs[name])
        for name, sample in settings.by_split().items()
    }


def deal(main: Events, settings: Data, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's group and each group's split.

    The test events are drawn first, so that the validation fraction cannot change them.
    """
    groups = np.arange(len(main)) if main._groups is None else main._groups
    fractions = {
        draw.TEST: 0 if settings.test else settings.split.test,
        draw.VALIDATION: 0 if settings.validation else settings.split.validation,
    }
    return groups, draw.dealt(groups, fractions, seed)


def draw_splits(
    samples: dict[str, Events], settings: Data, seed: int, swaps: Sequence[tuple[int, int]], sample_seed: int
) -> Splits:
    main = samples["main"]
    groups, of_groups = deal(main, settings, seed)
    draw.swap(of_groups, swaps)
    of_entries = np.where(groups == LEFT_OUT, LEFT_OUT, of_groups[groups])
    splits = []
    for number, name in enumerate(Splits._fields):
        own = samples.get(name)
        if own is None:
            splits.append(Split(main, np.flatnonzero(of_entries == number), sample_seed=sample_seed))
            continue
        if [(a.shapes, a.planes) for a in own.layouts] != [(a.shapes, a.planes) for a in main.layouts]:
            found, wanted = (" and ".join(map(str, events.layouts)) for events in (own, main))
            raise InputError(f"data.{name} holds {found}, but the training data holds {wanted}.")
        is_used = np.ones(len(own), bool) if own._groups is None else own._groups != LEFT_OUT
        splits.append(Split(own, np.flatnonzero(is_used), sample_seed=sample_seed))
    return Splits(*splits)


@dataclass(frozen=True)
class SplitSource:
    """A small recipe, without any events, from which each process of a search opens the splits."""

    settings: Data
    seed: int
    code: Code
    cache_keys: dict[str, dict[str, str]]  # each set's `Pair.keys`, and the groups' key under GROUPS
    fetch: Callable[[str, Path], None] | None = None  # fills a cache entry that this node lacks

    def samples(self) -> dict[str, Events]:
        keys = dict(self.cache_keys)
        groups = [np.array(self._cached(key).column) for key in keys.pop(GROUPS, {}).values()]
        pairs = {name: self._pair(own) for name, own in keys.items()}
        samples = open_samples(self.settings, self.seed, pairs, self.code)
        for column in groups:
            ends = np.cumsum([len(events) for events in samples.values()])
            if ends[-1] != len(column):
                raise InputError(_CHANGED)
            for events, own in zip(samples.values(), np.split(column, ends[:-1]), strict=True):
                events._groups = own
        return samples

    def open(self, summary: DataSummary) -> Splits:
        """Return the splits of a run that has started, which must be those that it started with."""
        seed = self.seed if summary.split_seed is None else summary.split_seed
        splits = draw_splits(self.samples(), self.settings, seed, summary.swaps, summary.sample_seed)
        if splits.digest != summary.split_digest:
            raise InputError(_CHANGED)
        return splits

    def _pair(self, keys: dict[str, str]) -> Pair:
        sides: dict[str, Any] = {name: self._cached(key) for name, key in keys.items()}
        return Pair(**sides)

    def _cached(self, key: str) -> cache.Cached:
        if self.fetch is None:
            return cache.Cached(key)
        return cache.ensure(key, functools.partial(self.fetch, key))
