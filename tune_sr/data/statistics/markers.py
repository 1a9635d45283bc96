"""Find markers: values such as -999 or the largest float, which stand for a missing measurement."""

import math

import numpy as np

_MOST_ON_A_SIDE = 3  # different markers below the measurements, and as many above
_CONTINUOUS = 20  # distinct values, from which on a quantity is taken for a measurement rather than a code
_INTEGER_LIMITS = [2**bits - less for bits in (15, 16, 31, 32, 63, 64) for less in (0, 1)]
_NINES = [
    *(10**digits - 1 for digits in range(2, 13)),
    *((10**digits - 1) / 10**decimals for digits in range(3, 8) for decimals in range(1, digits - 1)),
]
_USUAL = np.array(
    [
        *(sign * size for size in (*_NINES, *_INTEGER_LIMITS) for sign in (-1, 1)),
        *(-(10.0**power) for power in range(1, 30)),
        -9,
    ],
    np.float32,
)
_HUGE = 1e29


def looks_like_marker(values: np.ndarray) -> np.ndarray:
    """Flag the values that people choose as markers: nines, -1000 and its like, and the limits of types."""
    return np.isin(values.astype(np.float32), _USUAL) | (np.abs(values) >= _HUGE)


def find_markers(distinct: np.ndarray, counts: np.ndarray, *, certain: bool = False) -> np.ndarray:
    """Flag the markers among a quantity's sorted distinct values, which occur `counts` times.

    A marker lies beyond a wide gap at either end. Its share of the events does not matter, since the gap is
    compared with the spread of the distinct values. A value that does not look like a marker needs a wider
    gap, and with `certain` one that no honest quantity has.
    """
    values, flags = distinct.astype(np.float64), np.zeros(len(distinct), bool)
    start, stop = _usual_at_the_start(values), len(values) - _usual_at_the_start(values[::-1])
    if start < stop:
        above = _markers_at_the_end(values[start:], counts[start:], stop - start, certain)
        below = _markers_at_the_end(-values[:stop][::-1], counts[:stop][::-1], stop - start, certain)
        flags[:below] = flags[len(flags) - above :] = True
    return flags


def _usual_at_the_start(values: np.ndarray) -> int:
    return int(looks_like_marker(values[:_MOST_ON_A_SIDE]).cumprod().sum())


def _markers_at_the_end(rising: np.ndarray, counts: np.ndarray, plain: int, certain: bool) -> int:
    """Count the markers at the upper end. All but the first `plain` values look like markers."""
    if plain > 2 and _stands_apart(rising[:plain], counts[plain - 1], certain):
        return len(rising) - plain + 1
    width = _central_width(rising[:plain]) or abs(rising[0])
    gaps = np.diff(rising[plain - 1 :]) > 2 * width
    return len(gaps) - int(gaps.argmax()) if gaps.any() else 0


def _stands_apart(rising: np.ndarray, count: int, certain: bool) -> bool:
    """Return whether the last value, which occurs `count` times, is too far out to be a measurement."""
    last, others = rising[-1], rising[:-1]
    gap, width, is_continuous = last - others[-1], others[-1] - others[0], len(others) >= _CONTINUOUS
    if certain:
        return bool(last and gap > (100 if is_continuous and count > 1 else 10_000) * width)
    if is_continuous and count > 1:
        return gap > (2 if last else 10) * _central_width(others)  # zero is often a measurement
    return gap > (100 if len(others) > 3 else 10_000) * width


def _central_width(rising: np.ndarray) -> float:
    tail = math.floor(0.05 * len(rising))
    return rising[-1 - tail] - rising[tail]


def marker_among_targets(values: np.ndarray) -> float | None:
    """Return a value that is beyond doubt a marker, if there is one.

    It may lie close to the measurements or among them, as -999 does among energies or momenta in MeV.
    """
    distinct, counts = np.unique(values, return_counts=True)
    flags = find_markers(distinct, counts, certain=True)
    if (~flags).sum() < 2:  # with no measurements beside it, a round number such as -1000 is a value too
        flags &= ~np.isin(distinct, -(10.0 ** np.arange(1, 10)))
    usual = looks_like_marker(distinct) & (np.abs(distinct) >= 99)
    if (~usual).sum() >= _CONTINUOUS:
        is_unrounded = (counts[~usual] == 1).mean() > 0.9
        flags |= usual & (counts >= 10 * counts[~usual].mean()) & is_unrounded
        is_repeated_minus_one = distinct[0] == -1 and counts[0] > 1 and is_unrounded
        flags[0] |= distinct[1] >= 0 > distinct[0] and (usual[0] or is_repeated_minus_one)
    return float(distinct[flags][counts[flags].argmax()]) if flags.any() else None


def cut_without_marker(name: str, marker: float) -> str:
    """Write a cut that removes the marker, whether the file stores it as a float or as a double."""
    if marker.is_integer() and abs(marker) < 2**24:
        return f"{name} != {marker:.0f}"
    return f"abs({name} / {marker:.7g} - 1) > 1e-6"
