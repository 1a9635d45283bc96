"""Compare the rounds of two runs that were scored on the same test events, resample by resample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tune_sr.results import comparison
from tune_sr.results.intervals import central, paired_columns
from tune_sr.results.overview import in_words, with_interval
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Winner

NOTE = (
    "Brackets are 95% bootstrap intervals over the shared test events, paired. They leave out the luck of "
    "one training, which replicates show."
)


@dataclass(frozen=True)
class Pairing:
    """A run beside the earlier one that it is compared with."""

    name: str
    stored: StoredRun
    reference_name: str
    reference: StoredRun

    @property
    def column(self) -> str:
        return f"test_{self.stored.metric.name}_diff_to_run"

    def _difference(self, own: Winner, other: Winner) -> pd.Series:
        return pd.Series(paired_columns(self.column, self.stored.metric.name, own.result, other.result))

    def by_round(self) -> pd.DataFrame:
        """Return a row for each round that both runs have: this run's metric minus the reference's."""
        pairs = zip(self.stored.chain(), self.reference.chain(), strict=False)
        return pd.DataFrame([self._difference(*pair) for pair in pairs]).assign(
            reference_run=self.reference_name
        )

    def _recommended(self) -> tuple[Winner, Winner] | None:
        if self.stored.recommended() is None or self.reference.recommended() is None:
            return None
        return self.stored.winner(), self.reference.winner()

    def table(self) -> pd.DataFrame:
        """Return the differences as strings, for equal round numbers and then for the recommended rounds."""
        pairs = [
            (str(n), pair)
            for n, pair in enumerate(zip(self.stored.chain(), self.reference.chain(), strict=False))
        ]
        if (best := self._recommended()) and best[0].experiment.round != best[1].experiment.round:
            pairs.append((f"{best[0].experiment.round}* - {best[1].experiment.round}*", best))
        lines = [
            {
                "round": label,
                f"nonzero weights, {self.name}": f"{own.result.nonzero_weights:,}",
                f"nonzero weights, {self.reference_name}": f"{other.result.nonzero_weights:,}",
                f"test_{self.stored.metric.name}, difference": with_interval(
                    self._difference(own, other), self.column, "+"
                ),
            }
            for label, (own, other) in pairs
        ]
        return pd.DataFrame(lines)

    @property
    def title(self) -> str:
        events = self.stored.summary.events["test"]
        return f"{self.name} minus {self.reference_name}, on the same {events:,} test events"

    def verdict(self) -> str:
        """Say whether this run's recommended round is significantly better or worse than the reference's."""
        if (best := self._recommended()) is None:
            return "One of these runs recommends no round."
        metric = self.stored.metric
        own, other = (np.array([metric.score(value) for value in one.result.resampled]) for one in best)
        low, high = central(own - other)
        if np.isnan(low):
            return "The test events are too few to compare the recommended rounds."
        relation = (
            "better than" if high < 0 else "worse than" if low > 0 else "not significantly different from"
        )
        rounds = [one.experiment.round for one in best]
        return (
            f"In {in_words(f'test_{metric.name}')}, the recommended round of {self.name} ({rounds[0]}) is "
            f"{relation} that of {self.reference_name} ({rounds[1]}): "
            f"{with_interval(self._difference(*best), self.column, '+')}."
        )


def pairings(runs: Sequence[StoredRun]) -> Iterator[Pairing]:
    """Pair each run with the first of the earlier ones that has the same metric on the same test events."""
    named = [(name, one) for name, one in zip(comparison.names(runs), runs, strict=True) if one.chain()]
    for place, (name, stored) in enumerate(named):
        for other_name, other in named[:place]:
            if comparison.can_be_paired(stored, other):
                yield Pairing(name, stored, other_name, other)
                break
