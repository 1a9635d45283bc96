"""Notice doubles and large integers whose differences are lost in float32, which networks compute in."""

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)
_SAMPLED_EVENTS, _FEWEST_EVENTS, _MOST_COLUMNS = 1000, 16, 1024
_FEW_LEVELS = 32
_SMALLEST = 1e-30  # smaller values count as zero, so a branch with no larger ones has lost everything
_SIGNIFICANT_BITS = 40  # of a double's 53. The rest may be the rounding noise of a computed constant


def loses_differences(values: np.ndarray, *, is_target: bool = False) -> bool:
    """Return whether float32 merges too many distinct values in some column of (events, ...).

    A target sets the scores, and may lose under a tenth of its distinct values. An input may lose half, or
    more as long as over 32 are left.
    """
    if values.dtype.itemsize < 4 or values.dtype.str[1:] == "f4" or len(values) < _FEWEST_EVENTS:
        return False
    sample = values[:: -(-len(values) // _SAMPLED_EVENTS)]
    sample = sample.reshape(len(sample), -1)
    sample = sample[:, :: max(1, sample.shape[1] // _MOST_COLUMNS)]
    if sample.dtype.kind == "f":
        sizes = np.abs(np.nan_to_num(sample))
        if 0 < sizes.max() < _SMALLEST:
            return True
        mantissa, exponent = np.frexp(np.where((sizes > _SMALLEST) & (sizes < 1e38), sample, 0))
        sample = np.ldexp(np.round(mantissa * 2.0**_SIGNIFICANT_BITS), exponent - _SIGNIFICANT_BITS)
    sample = np.sort(sample, axis=0)
    before, after = (1 + (one[1:] != one[:-1]).sum(0) for one in (sample, sample.astype(np.float32)))
    return bool((after <= (0.9 * before if is_target else np.minimum(0.5 * before, _FEW_LEVELS))).any())
