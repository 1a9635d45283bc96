"""A sampler's random numbers. An event's follow from the seed and its cells, whatever its batch or file."""

import hashlib
from collections import Counter

import numpy as np


class Noise:
    """An event that comes again gets new numbers."""

    def __init__(self, seed: int, size: int) -> None:
        self._seed, self._size = seed, size
        self._seen: Counter[int] = Counter()

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        """(events, size), uniform in [0, 1), for (events, cells)."""
        noise = np.empty((len(cells), self._size), np.float32)
        for event, own in zip(np.ascontiguousarray(cells, np.float32), noise, strict=True):
            key = int.from_bytes(hashlib.sha256(event.tobytes()).digest()[:8])
            generator = np.random.default_rng(
                np.random.SeedSequence(self._seed, spawn_key=(key, self._seen[key]))
            )
            generator.random(dtype=np.float32, out=own)
            self._seen[key] += 1
        return noise
