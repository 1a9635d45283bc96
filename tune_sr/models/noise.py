"""Random numbers for generative models. They depend on the seed and the event, not on its batch or file."""

import hashlib
from collections import Counter

import numpy as np


class Noise:
    """A source of random numbers for each event. An event that is seen again gets new numbers."""

    def __init__(self, seed: int, size: int) -> None:
        self._seed, self._size = seed, size
        self._seen: Counter[int] = Counter()

    def __call__(self, cells: np.ndarray) -> np.ndarray:
        """Return uniform numbers in [0, 1) as (events, size), for inputs of (events, cells)."""
        noise = np.empty((len(cells), self._size), np.float32)
        for event, own in zip(np.ascontiguousarray(cells, np.float32), noise, strict=True):
            key = int.from_bytes(hashlib.sha256(event.tobytes()).digest()[:8])
            seed = np.random.SeedSequence(self._seed, spawn_key=(key, self._seen[key]))
            np.random.default_rng(seed).random(dtype=np.float32, out=own)
            self._seen[key] += 1
        return noise
