"""Read a user's Dataset once, to learn what it holds and whether its items change from read to read."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tune_sr.data.decoding.chunks import as_event_numbers
from tune_sr.data.loading.datasets import DatasetEvents
from tune_sr.data.loading.events import Batch, flatten
from tune_sr.data.selection.request import Roles
from tune_sr.data.splitting.event_numbers import EventNumbers, identifying, stated_numbers
from tune_sr.data.splitting.hashes import entry_hashes
from tune_sr.data.splitting.identities import Identities
from tune_sr.data.splitting.splits import Split, open_dataset
from tune_sr.data.storage.cache import Hits
from tune_sr.spec.data import Data, Sample
from tune_sr.spec.usercode import Code, sha256_of
from tune_sr.support.generators import seeded

_READ_TWICE = 512  # items


@dataclass(frozen=True)
class Scan:
    identities: Identities
    digest: str
    is_augmented: bool
    is_reproducible: bool  # whether it holds the same items each time it is made


def scan_datasets(settings: Data, roles: Roles, seed: int, code: Code) -> dict[str, Scan]:
    """Scan the Dataset of each split that has one."""
    samples = settings.by_split().items()
    return {name: _scan(sample, settings, roles, seed, code) for name, sample in samples if sample.dataset}


def _scan(sample: Sample, settings: Data, roles: Roles, seed: int, code: Code) -> Scan:
    assert sample.dataset is not None
    earlier = open_dataset(sample, settings, seed, code)
    of_earlier = _read(Split(earlier, np.arange(len(earlier))).sample(_READ_TWICE), 0)[0]
    del earlier  # it may hold all its events in memory
    events = open_dataset(sample, settings, seed, code)
    whole = Split(events, np.arange(len(events)))
    first, again, other = (_read(whole.sample(_READ_TWICE), state)[0] for state in (0, 0, 1))
    hashes, numbers = _read(whole, 0)
    # A generator of the Dataset's own ignores the seed. Then the files that it is given stand for its items.
    is_repeatable = (first == again).all(1)
    digest = hashlib.sha256(hashes[is_repeatable].astype("<u8").tobytes())
    for path in () if is_repeatable.all() else _files_among(sample.dataset.model_extra):
        digest.update(sha256_of(path).encode())
    side = int(roles.two_grids)

    def rows(indices: np.ndarray) -> np.ndarray:
        with seeded(0):
            return flatten(whole.take(indices)[side]).float().numpy()

    identities = Identities(
        entry_hashes(hashes[side], hashes[1 - side]),
        _event_numbers(events.group_key, numbers, is_stated=bool(settings.group)),
        events.layouts[side].size,
        rows,
    )
    is_augmented = not is_repeatable.all() or bool((first != other).any())
    is_reproducible = np.array_equal(of_earlier[is_repeatable], first[is_repeatable])
    return Scan(identities, digest.hexdigest()[:24], is_augmented, is_reproducible)


def _read(split: Split, seed: int) -> tuple[np.ndarray, list[Any]]:
    """Return the hashes of each item's inputs, targets and weight as three rows, and its event number."""
    assert isinstance(split.events, DatasetEvents)
    hashes, numbers = [], []
    with seeded(seed):
        for positions in split.chunks():
            batch, own = split.events.batch_with_groups(split.indices[positions])
            hashes.append(_hashes(batch, len(positions)))
            numbers += own
    return np.concatenate(hashes, axis=1), numbers


def _hashes(batch: Batch, count: int) -> np.ndarray:
    parts = (
        np.ones((count, 1)) if part is None else flatten(part).detach().float().numpy() for part in batch
    )
    return np.stack([Hits.of(part).hashes(count) for part in parts])


def _event_numbers(key: str | None, numbers: list[Any], *, is_stated: bool) -> EventNumbers | None:
    if key is None:
        return None
    values = np.array(numbers)
    if is_stated:
        return EventNumbers(key, stated_numbers(values), is_global=True)
    return identifying(key, as_event_numbers(values))


def _files_among(arguments: Any) -> Iterator[Path]:
    if isinstance(arguments, dict | list):
        for value in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _files_among(value)
    elif isinstance(arguments, str) and os.path.isfile(arguments):
        yield Path(arguments)
