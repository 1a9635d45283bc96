"""ROC curves, their areas, rejections and efficiencies, for weighted events with tied scores."""

import numpy as np

from tune_sr.tasks.classification.details import RocCurve

_POINTS = 41  # of a stored curve, along each of its two axes
_ROUNDING = 1e-12  # so that 7 of 10 events count as an efficiency of 0.7


def log_odds(logits: np.ndarray) -> np.ndarray:
    """Return each class's log odds against the rest, from (events, classes) logits.

    They order events as the probabilities do, but do not round to equal values where those come near 1.
    """
    logits = logits.astype(np.float64)
    if logits.shape[1] == 2:
        return logits - logits[:, ::-1]
    with np.errstate(invalid="ignore", divide="ignore"):
        shifted = logits - logits.max(1, keepdims=True)
        is_top = np.arange(logits.shape[1]) == shifted.argmax(1)[:, None]
        # Sorted, so that the same logits in another order give the very same sum.
        rest = np.logaddexp.reduce(np.sort(np.where(is_top, -np.inf, shifted)), axis=1, keepdims=True)
        return np.where(shifted == 0, -rest, shifted - np.log1p(np.exp(rest) - np.exp(shifted)))


class Roc:
    """The ROC curve of one class against the rest. Events are sorted once, so resamples take linear time.

    `counts` says how often a resample holds each event. Every result is NaN if a score is, or if the
    weights of the signal or of the background do not sum to more than zero.
    """

    def __init__(self, scores: np.ndarray, is_signal: np.ndarray, weights: np.ndarray | None = None) -> None:
        distinct, levels = np.unique(-scores, return_inverse=True)
        self._bins, self._size = 2 * levels + is_signal, 2 * len(distinct)
        self._weights = np.ones(len(scores)) if weights is None else weights
        self._has_nan = bool(np.isnan(distinct).any())

    def _passing(self, amounts: np.ndarray) -> np.ndarray:
        """Sum the amounts above each cut, from the tightest on. Row 0 is the background, row 1 the signal."""
        by_level = np.bincount(self._bins + 2, amounts, self._size + 2)
        return by_level.reshape(-1, 2).cumsum(0).T

    def _is_defined(self, false: np.ndarray, true: np.ndarray) -> bool:
        return bool(false[-1] > 0 and true[-1] > 0) and not self._has_nan

    def auc(self, counts: np.ndarray | int = 1) -> float:
        """Return the chance that a signal event outscores a background event. A tie counts half."""
        false, true = self._passing(self._weights * counts)
        if not self._is_defined(false, true):
            return np.nan
        missed = np.diff(false) @ (2 * true[-1] - true[1:] - true[:-1])  # exactly 0 for a perfect ranking
        return float(1 - missed / (2 * false[-1] * true[-1]))

    def rejection(self, efficiency: float, counts: np.ndarray | int = 1) -> tuple[float, bool]:
        """Return the background rejection at this signal efficiency, and whether it is only a lower limit.

        The rejection is one over the fraction of the background that passes. Events with equal scores pass in
        part. If less than half a background event passes, half an event is assumed, which gives a lower
        limit. That event has the mean weight of those that pass, or else the weight of the next one.
        """
        false, true = self._passing(self._weights * counts)
        if not self._is_defined(false, true):
            return np.nan, False
        wanted = efficiency * true[-1]
        end = int(np.argmax(true >= wanted * (1 - _ROUNDING)))
        sizes, events = (
            self._passing(one * counts)[0] for one in (np.abs(self._weights), self._weights != 0)
        )
        passing, size, count = (
            np.interp(wanted, true[end - 1 : end + 1], sums[end - 1 : end + 1])
            for sums in (false, sizes, events)
        )
        first = np.argmax(events > 0)
        half_event = (size / count if count else sizes[first] / events[first]) / 2
        return float(false[-1] / max(passing, half_event)), bool(passing < half_event)

    def efficiency(self, rate: float, counts: np.ndarray | int = 1) -> float:
        """Return the share of the signal that passes where this share of the background does.

        Events with equal scores pass in part, as under a prescale. With negative weights, the background
        may come back below the rate at looser cuts, which are not considered.
        """
        false, true = self._passing(self._weights * counts)
        if not self._is_defined(false, true):
            return np.nan
        end = self._first_beyond(rate, false)
        return float(
            np.interp(rate * false[-1], false[end - 1 : end + 1], true[end - 1 : end + 1]) / true[-1]
        )

    def background_passing(self, rate: float) -> float:
        """Return the effective number of background events that pass the cut of `efficiency`."""
        false, squares = self._passing(self._weights)[0], self._passing(self._weights**2)[0]
        end, wanted = self._first_beyond(rate, false), rate * false[-1]
        return float(wanted**2 / np.interp(wanted, false[end - 1 : end + 1], squares[end - 1 : end + 1]))

    @staticmethod
    def _first_beyond(rate: float, false: np.ndarray) -> int:
        return int(np.argmax(false > min(rate * (1 + _ROUNDING), 1 - _ROUNDING) * false[-1]))

    def curve(self) -> RocCurve:
        """Return exact points of the curve, spaced evenly in efficiency and in the log of the background."""
        false, true = self._passing(self._weights)
        if not self._is_defined(false, true):
            return RocCurve(false=[], true=[], auc=np.nan)
        signal, background = self._passing(np.abs(self._weights))[1], self._passing(self._weights != 0)[0]
        by_signal = np.searchsorted(signal, np.linspace(0, signal[-1], _POINTS))
        by_background = np.searchsorted(background, np.geomspace(1, background[-1], _POINTS).round())
        cuts = np.unique([*by_signal, *by_background, len(true) - 1])
        rates = ([float(f"{rate:.7g}") for rate in sums[cuts] / sums[-1]] for sums in (false, true))
        return RocCurve(false=next(rates), true=next(rates), auc=self.auc())
