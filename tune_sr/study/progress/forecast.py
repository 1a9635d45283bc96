"""Estimate the time that is left for the running experiment and for the whole search."""

import math
import time
from collections.abc import Collection, Sequence
from statistics import median
from typing import NamedTuple

from tune_sr.spec.settings import Settings
from tune_sr.store.records import TrialRecord
from tune_sr.study.progress.pace import Pace
from tune_sr.study.progress.workload import Place, Workload, workloads


class TimeLeft(NamedTuple):
    experiment: float  # seconds
    search: float  # with `sparsity: auto`, the time of one further round


class Forecast:
    def __init__(self, settings: Settings, complete: Collection[Place]) -> None:
        self._settings = settings
        self._all = dict(workloads(settings))
        self._ahead = {place: one for place, one in self._all.items() if place not in complete}
        self.pace = self._earlier_pace = Pace(self._all[0, 0, None])
        self._started = self._spent = 0.0
        self._pauses: list[
            float
        ] = []  # the seconds from one experiment's last report to the next one's first

    def begin(self, place: Place, workload: Workload, records: Sequence[TrialRecord], now: float) -> None:
        """Move on to an experiment, which has these trials from earlier launches."""
        if (pause := self._latest_pause) is not None:
            self._pauses.append(pause)
        self._ahead.pop(place, None)
        self._earlier_pace = self.pace if self.pace.is_known else self._earlier_pace
        self.pace = Pace(workload, {record.number for record in records})
        self._started, self._spent = now, max((record.clock for record in records), default=0.0)

    @property
    def _latest_pause(self) -> float | None:
        pause = self.pace.first_report - self._earlier_pace.last_report
        return None if math.isnan(pause) else pause

    def time_left(self, records: Sequence[TrialRecord], now: float) -> TimeLeft | None:
        """Return the estimate, or None until the trials have shown their pace."""
        if not self.pace.is_known:
            return None
        budget, pace = self._settings.search.time_budget or math.inf, self.pace
        unspent = max(0.0, budget - self._spent - (now - pace.first_report))
        own = min(unspent, pace.seconds_for(pace.workload, records, now))
        pause = median([*self._pauses, self._latest_pause or pace.first_report - self._started])
        is_auto = self._settings.pruning.is_auto
        ahead = [self._all[0, 1, None]] if is_auto else list(self._ahead.values())
        later = sum(pause + min(budget, pace.seconds_for(one, [], now)) for one in ahead)
        return TimeLeft(own, later if is_auto else own + later + pause)  # the last pause is for the report

    def in_words(self, left: TimeLeft) -> str:
        start = f"time left: about {duration(left.experiment)} for the round"
        if self._settings.pruning.is_auto:
            return f"{start}, and {duration(left.search)} for each further round of the search"
        end = time.strftime(" (until %a %H:%M)", time.localtime(time.time() + left.search))
        return f"{start}, {duration(left.search)} for the search{end * (left.search > 3600)}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
