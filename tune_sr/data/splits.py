"""The training, validation and test events."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tune_sr.data import cache
from tune_sr.data.cache import Hits
from tune_sr.data.datasets import DatasetEvents
from tune_sr.data.decode import CHUNK_CELLS
from tune_sr.data.events import Batch, Events, FileEvents, Images
from tune_sr.data.pairs import Pair
from tune_sr.data.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.spec.data import Data
from tune_sr.spec.usercode import Code, with_objects
from tune_sr.support import pulse
from tune_sr.support.generators import seeded


@dataclass(eq=False)
class Split:
    """The training, validation or test events. Positions count within the split."""

    events: Events
    indices: np.ndarray
    resident: dict[Hashable, Any] = field(default_factory=dict)  # prepared batches, kept from trial to trial
    shared: Path | None = None  # a folder through which a launch's workers pass such batches on

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def repeatable(self) -> bool:
        """False for a user's Dataset, which may augment an event anew each time."""
        return isinstance(self.events, FileEvents)

    @property
    def groups(self) -> np.ndarray | None:
        """Return a number for each entry, which those of one collision share. None if each stands alone."""
        groups = self.events._groups
        return None if groups is None else groups[self.indices]

    def take(self, positions: np.ndarray) -> tuple[Images, Images]:
        return self.events._take(self.indices[positions])

    def batch(self, positions: np.ndarray) -> Batch:
        return self.events._batch(self.indices[positions])

    @property
    def is_weighted(self) -> bool:
        return self.events._is_weighted

    def weights(self, positions: np.ndarray) -> np.ndarray:
        """Ones, if the events have none."""
        return self.events._weights(self.indices[positions])

    def all_labels(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *map(self.labels, self.chunks(most=2**16))])

    def all_weights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(self.weights, self.chunks(most=2**16))])

    def hits(self, positions: np.ndarray) -> tuple[Hits, Hits]:
        return self.events._hits(self.indices[positions])

    def labels(self, positions: np.ndarray) -> np.ndarray:
        return self.events._labels(self.indices[positions])

    def first(self, events: int) -> "Split":
        return Split(self.events, self.indices[:events])

    def sample(self, events: int) -> "Split":
        """At most this many of its events, the same ones each time."""
        return Split(self.events, np.random.default_rng(0).permutation(self.indices)[:events])

    def chunks(self, most: int = 1024) -> Iterator[np.ndarray]:
        """All positions, in pieces whose dense images take little memory."""
        step = min(most, max(1, CHUNK_CELLS // sum(layout.size for layout in self.events.layouts)))
        for start in range(0, len(self), step):
            pulse.beat()
            yield np.arange(start, min(start + step, len(self)))


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split

    @property
    def digest(self) -> str:
        chosen = [split.indices.astype("<i8").tobytes() for split in self]
        return hashlib.sha256(b"|".join(chosen)).hexdigest()[:16]

    def swapped(self, swaps: Sequence[tuple[int, int]]) -> "Splits":
        """With each of these pairs of the main sample's events changing places."""
        if not swaps:
            return self
        changed = []
        for split in self:
            indices = split.indices.copy()
            if split.events is self.train.events:
                for first, second in swaps:
                    is_first, is_second = indices == first, indices == second
                    indices[is_first], indices[is_second] = second, first
            changed.append(Split(split.events, np.sort(indices)))
        return Splits(*changed)


def open_samples(settings: Data, seed: int, pairs: dict[str, Pair], code: Code) -> dict[str, Events]:
    samples: dict[str, Events] = {}
    for name, sample in settings.samples().items():
        if own := sample.dataset:
            make = code(own.name)
            with seeded(seed):  # a Dataset that draws its events must be the same in every process
                is_made = hasattr(make, "__getitem__") and not isinstance(make, type)
                dataset = make if is_made else make(**with_objects(own.model_extra or {}, code))
                samples[name] = DatasetEvents(dataset, own.name, settings, settings.weight_of(sample))
        else:
            samples[name] = FileEvents(pairs[name])
    return samples


def draw_splits(samples: dict[str, Events], settings: Data, seed: int) -> Splits:
    """The test events are drawn first, so that the validation fraction cannot change them."""
    main = samples["main"]
    order = np.random.default_rng(seed).permutation(len(main))
    held_out = {}
    for name in ("test", "validation"):
        if name in samples:
            if [a.shapes for a in samples[name].layouts] != [a.shapes for a in main.layouts]:
                found, wanted = (" and ".join(map(str, events.layouts)) for events in (samples[name], main))
                raise InputError(f"data.{name} holds {found}, but the training data holds {wanted}.")
            held_out[name] = Split(samples[name], np.arange(len(samples[name])))
        else:
            fraction = getattr(settings.split, name)
            count = max(1, round(fraction * len(main))) if fraction else 0
            held_out[name] = Split(main, np.sort(order[:count]))
            order = order[count:]
    if not len(order):
        raise InputError(
            f"data.split: {len(main)} events leave none to train on. Add events, or hold out fewer."
        )
    return Splits(Split(main, np.sort(order)), held_out["validation"], held_out["test"])


@dataclass(frozen=True)
class SplitSource:
    """How any process of a search opens the splits. It is small, and holds no events itself."""

    settings: Data
    seed: int
    code: Code
    cache_keys: dict[str, tuple[str, ...]]  # of each sample's `Pair`
    fetch: Callable[[str, Path], None] | None = None  # fills a cache entry that this node lacks

    def open(self, summary: DataSummary | None = None) -> Splits:
        """`summary` is that of a run which has started, and holds it to its splits."""
        pairs = {name: Pair(*map(self._cached, keys)) for name, keys in self.cache_keys.items()}
        samples = open_samples(self.settings, self.seed, pairs, self.code)
        splits = draw_splits(samples, self.settings, self.seed)
        splits = splits.swapped(summary.swaps) if summary else splits
        if summary and splits.digest != summary.split_digest:
            raise InputError(
                "the events or their split differ from those that the run started with. "
                "Restore the data and NumPy's version on every node, or choose another --out."
            )
        return splits

    def _cached(self, key: str) -> cache.Cached:
        if self.fetch is None:
            return cache.Cached(key)
        return cache.ensure(key, functools.partial(self.fetch, key))
