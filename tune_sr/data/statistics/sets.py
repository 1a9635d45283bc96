"""Find the sets among the inputs: the lists that describe the same particles, such as pt, eta and phi."""

from collections import defaultdict

import numpy as np

from tune_sr.data.readers import open_file, reading
from tune_sr.data.readers.base import Ragged
from tune_sr.data.storage.cache import Cached

_PIECES = 6  # The lengths are compared in this many pieces, which are spread over the files and within them.
_ENTRIES = 1000  # in a piece


def find_sets(inputs: Cached) -> list[list[str]]:
    """Group the padded lists whose lengths agree in each event.

    The padded values cannot show this, since a real value may equal the padding, so the files are read. A
    list that always has the same length, such as the energy in each layer, is ordered, and in no set.
    """
    shapes = dict(zip(inputs.layout.names, inputs.layout.shapes, strict=True))
    sets = defaultdict(list)
    for name, lengths in _sampled_lengths(inputs).items():
        if np.ptp(lengths) or not lengths.any():
            sets[shapes[name][0], lengths.tobytes()].append(name)
    return list(sets.values())


def _sampled_lengths(inputs: Cached) -> dict[str, np.ndarray]:
    """Return the lengths of each list in some of the entries."""
    lengths = defaultdict(list)
    files = _spread(len(inputs.files) - 1, _PIECES)
    for path, tree_name in ((inputs.files[place][0], inputs.trees[place]) for place in files):
        with open_file(path) as trees, reading(path):
            tree = trees[tree_name]
            for name in inputs.layout.names:
                column = tree.named(name) or name
                if tree.columns[column].shape[:1] != (None,):
                    continue
                entries = tree.entries(column)
                for piece in _spread((entries - 1) // _ENTRIES, _PIECES // len(files)):
                    lists = tree.read(column, piece * _ENTRIES, min(entries, (piece + 1) * _ENTRIES))
                    assert isinstance(lists, Ragged)
                    lengths[name].append(lists.lengths[0].astype(np.int64))
    return {name: np.concatenate(pieces) for name, pieces in lengths.items()}


def _spread(last: int, most: int) -> list[int]:
    """Return at most this many numbers, evenly spread from 0 to `last`."""
    return np.unique(np.linspace(0, last, most).round().astype(int)).tolist()
