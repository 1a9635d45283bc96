"""How long a trial may make no progress. Progress is a training step, or a batch that is evaluated."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_LEAST_TO_WARN, _TIMES_ITS_PEERS = 20.0, 10  # seconds; and epochs of the others
_TO_WARN_WITHOUT_PEERS = 60.0
_PAST_THE_BUDGET = 10.0
_PAST_THE_BUDGET_WITHOUT_RESULT = 30.0


@dataclass(frozen=True)
class WorkerDiagnostics:
    """What a backend has found out about a worker that does not report."""

    silent: float = 0.0  # seconds
    stack: str = ""
    printed: str = ""  # since its last report
    cause: str | None = None  # of its death

    @property
    def details(self) -> str:
        printed = f"Its last output:\n{self.printed.rstrip()}\n" if self.printed.strip() else ""
        return printed + self.stack


def until_warning(epoch_seconds: Sequence[float]) -> float:
    """`epoch_seconds` are those of the round's trials."""
    if not epoch_seconds:
        return _TO_WARN_WITHOUT_PEERS
    return max(_LEAST_TO_WARN, _TIMES_ITS_PEERS * statistics.median(epoch_seconds))


def past_the_budget(budget: float | None, *, has_result: bool) -> float:
    """A round without any result is slower to give up on one, since its steps may simply be long."""
    if budget is None:
        return math.inf
    return _PAST_THE_BUDGET if has_result else max(budget, _PAST_THE_BUDGET_WITHOUT_RESULT)
