"""A 64-bit hash of each event's content, which does not depend on the file or the format that holds it.

Runs store these hashes, so the functions here must never change what they return.
"""

import numpy as np

_TARGET_BITS = np.uint64(8)


def mixed(values: np.ndarray) -> np.ndarray:
    """Scramble unsigned 64-bit integers, so that sums of them do not collide."""
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)
    return values ^ (values >> np.uint64(32))


def event_hashes(counts: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Hash events that are given as their nonzero cells, of which `counts` says how many each event has."""
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32, copy=False).view(np.uint32)
    terms = mixed(cells.astype(np.uint64) << np.uint64(32) | bits)
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms, dtype=np.uint64)])
    return np.diff(sums[np.concatenate([[0], np.cumsum(counts)])])


def entry_hashes(content: np.ndarray, other_side: np.ndarray) -> np.ndarray:
    """Join the hash of the side that identifies an event with a few bits of the other side's hash."""
    return content << _TARGET_BITS | other_side >> (np.uint64(64) - _TARGET_BITS)


def content_of(entries: np.ndarray) -> np.ndarray:
    """Return the part of `entry_hashes` that identifies an event. It is zero for an empty event."""
    return entries >> _TARGET_BITS
