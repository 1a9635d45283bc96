"""Keep what a model prepares for each event in the cache on disk, for all trials, workers and later runs.

A split is prepared in shards, each when a batch first needs it. So workers share the work, and a search that
is stopped loses little of it.
"""

import hashlib
import shutil
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from tune_sr.data.splitting.splits import Split
from tune_sr.data.storage.cache import is_whole
from tune_sr.data.storage.cache_folder import cache_root, size_limit
from tune_sr.data.storage.event_rows import CachedRows, EventRows
from tune_sr.errors import SearchError
from tune_sr.support import heartbeat

SHARD_EVENTS = 4096
_MOST_SHARDS = 32  # for each flip. Each keeps a file open, so a larger split gets larger shards.
_CHUNK = 64  # events
_PROBED = 4  # events
_LEFT_FREE = 2e9  # bytes of the disk, which the run's folder may need

Prepare = Callable[[Split, np.ndarray, int], EventRows]  # It takes positions in the split, and a flip.


class PreparedEvents:
    def __init__(self, split: Split, form: Hashable) -> None:
        """The `repr` of `form` must hold all that the preparation depends on, apart from the events."""
        self._split, self._form = Split(split.events, split.indices), form  # `split` holds this object
        self._shard_events = max(SHARD_EVENTS, -(-len(split) // _MOST_SHARDS))
        self._shards: dict[tuple[int, int], CachedRows | None] = {}  # by number and flip
        self._has_room = True

    def take(self, positions: np.ndarray, flip: int, prepare: Prepare) -> EventRows:
        """Return `prepare(split, positions, flip)`. Events that the cache cannot take are prepared anew."""
        if not self._split.repeatable:
            return prepare(self._split, positions, flip)
        numbers, places = np.divmod(positions, self._shard_events)
        shards = [self._shard(number, flip, prepare) for number in numbers.tolist()]
        missing = positions[[shard is None for shard in shards]]
        fresh = iter(prepare(self._split, missing, flip).by_event() if len(missing) else [])
        pairs = zip(shards, places.tolist(), strict=True)
        return EventRows.of_events([shard[place] if shard else next(fresh) for shard, place in pairs])

    def _shard(self, number: int, flip: int, prepare: Prepare) -> CachedRows | None:
        if (number, flip) not in self._shards:
            indices = self._split.indices[number * self._shard_events :][: self._shard_events]
            with heartbeat.excused():  # this may wait for another process, and runs no user's code
                self._shards[number, flip] = self._cached(Split(self._split.events, indices), flip, prepare)
        return self._shards[number, flip]

    def _cached(self, shard: Split, flip: int, prepare: Prepare) -> CachedRows | None:
        def pieces() -> Iterator[EventRows]:
            return (prepare(shard, positions, flip) for positions in shard.chunks(most=_CHUNK))

        # With a few prepared events in the key, other code or another device does not get stale rows.
        probe = prepare(shard, np.arange(min(_PROBED, len(shard))), flip)
        digest = hashlib.sha256(repr((self._form, flip, shard.events._digests())).encode())
        for array in (shard.indices, *probe.tables):
            digest.update(array.tobytes())
        key = digest.hexdigest()[:24]
        try:
            return CachedRows(key, pieces) if is_whole(key) or self._may_add() else None
        except (SearchError, OSError) as error:  # the disk is full or read-only
            self._give_up(str(error))
            return None

    def _may_add(self) -> bool:
        if sum(shard.bytes for shard in self._shards.values() if shard) >= size_limit():
            self._give_up("they exceed TUNE_SR_CACHE_GB.")
        elif shutil.disk_usage(cache_root()).free < _LEFT_FREE:
            self._give_up(f"the disk of {cache_root()} is nearly full.")
        return self._has_room

    def _give_up(self, reason: str) -> None:
        if self._has_room:
            print(f"Training is slower, since not all prepared events can be kept in the cache: {reason}")
        self._has_room = False
