"""Notice doubles and large integers whose differences are lost in float32, which networks compute in."""

import numpy as np

_SAMPLED_EVENTS, _FEWEST_EVENTS, _MOST_COLUMNS = 1000, 16, 1024
_SIGNIFICANT_BITS = 40  # of a double's 53. The rest may be the rounding noise of a computed constant


def loses_differences(values: np.ndarray, *, is_target: bool = False) -> bool:
    """Return whether float32 merges too many distinct values in some column of (events, ...).

    An input may lose up to half of its distinct values. A target sets the scores, and may lose a tenth.
    """
    if values.dtype.itemsize < 4 or values.dtype.str[1:] == "f4" or len(values) < _FEWEST_EVENTS:
        return False
    sample = values[:: -(-len(values) // _SAMPLED_EVENTS)]
    sample = sample.reshape(len(sample), -1)
    sample = sample[:, :: max(1, sample.shape[1] // _MOST_COLUMNS)]
    if sample.dtype.kind == "f":
        mantissa, exponent = np.frexp(np.where((np.abs(sample) > 1e-30) & (np.abs(sample) < 1e38), sample, 0))
        sample = np.ldexp(np.round(mantissa * 2.0**_SIGNIFICANT_BITS), exponent - _SIGNIFICANT_BITS)
    sample = np.sort(sample, axis=0)
    before, after = (1 + (one[1:] != one[:-1]).sum(0) for one in (sample, sample.astype(np.float32)))
    return bool((after <= (0.9 if is_target else 0.5) * before).any())
