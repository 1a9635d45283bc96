"""Draw trials in waves, and divide each wave into stacks.

A wave is drawn at once, when all earlier trials have ended. So the sampler learns between waves, and what it
draws does not depend on which stack happened to end first.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tune_sr.spec import distributions as dist
from tune_sr.spec.for_optuna import startup_trials
from tune_sr.spec.settings import AUTO, Settings
from tune_sr.store.records import TrialRecord
from tune_sr.study.search.plan import Plan, config_at
from tune_sr.study.search.sampler import drawn_at
from tune_sr.training.job import Job
from tune_sr.training.stacks.rules import StackRules

_SAMPLED_JOBS = 32  # they show how many shapes a space has


class Waves:
    def __init__(self, settings: Settings, plan: Plan, rules: StackRules) -> None:
        self._settings, self._plan, self._rules = settings, plan, rules
        self._trials = plan.trials - (plan.scout_epochs is not None)  # the last one waits for the scouts
        self._is_auto = settings.search.stack == AUTO
        self._limits: dict[str, tuple[int, int]] = {}  # the fewest and the most trials of a stack, by key

    def size(self, drawn: int, slots: int) -> int:
        """Return the size of the next wave, or 0 to draw trials one by one. `slots` jobs run at a time."""
        left = self._trials - drawn
        if left <= 0 or self._trials <= (slots if self._is_auto else 1) or not self._usual_stacks:
            return 0
        size = max(slots, len(self._usual_stacks)) * max(self._usual_stacks)
        if not self._is_auto:
            return min(size, left)
        learns = self._settings.search.sampler not in ("random", "grid") and any(dist.walk(self._plan.tree))
        if learns and self._trials >= 2 * startup_trials(self._plan.tree):
            size = min(size, math.ceil(self._trials / 2))
        even = left / math.ceil(left / size)
        return min(left, slots * math.ceil(even / slots))

    @cached_property
    def _usual_stacks(self) -> list[int]:
        """The largest stack of each shape in a sample of the space, or none if few trials share one."""
        plan, generator = self._plan, np.random.default_rng(0)
        if not self._rules.may_stack(plan.start):
            return []
        count, found = min(self._trials, _SAMPLED_JOBS), list(dist.walk(plan.tree))
        points = [{one.name: drawn_at(one, generator.random()) for one in found} for _ in range(count)]
        records = [TrialRecord(number=0, point=point, config=config_at(plan.tree, point)) for point in points]
        shared = {key: same for key, same in self._by_key(records).items() if key and len(same) > 1}
        stacked = [key for key, same in shared.items() if self._suits(key, same[0], len(same))]
        if 2 * sum(len(shared[key]) for key in stacked) < count:
            return []
        return [self._limits[key][1] for key in stacked]

    def divided(self, wave: Sequence[TrialRecord], slots: int) -> list[list[TrialRecord]]:
        """Return the wave's stacks, the largest first. The trials that are left out train alone."""
        groups = {key: same for key, same in self._by_key(wave).items() if key}
        groups = {key: same for key, same in groups.items() if self._suits(key, same[0], len(same))}
        counts = {key: math.ceil(len(same) / self._limits[key][1]) for key, same in groups.items()}
        alone = len(wave) - sum(map(len, groups.values()))
        while self._is_auto and sum(counts.values()) + alone < slots:  # so that no core is idle
            sizes = {key: len(groups[key]) // (count + 1) for key, count in counts.items()}
            divisible = [key for key, size in sizes.items() if size >= self._limits[key][0]]
            if not divisible:
                break
            counts[max(divisible, key=sizes.__getitem__)] += 1
        stacks = [
            same[len(same) * part // counts[key] : len(same) * (part + 1) // counts[key]]
            for key, same in groups.items()
            for part in range(counts[key])
        ]
        return sorted(stacks, key=len, reverse=True)

    def _job(self, record: TrialRecord) -> Job:
        return self._plan.job(record, self._settings.seed)

    def _by_key(self, records: Sequence[TrialRecord]) -> dict[str | None, list[TrialRecord]]:
        groups = defaultdict(list)
        for record in records:
            groups[self._rules.key(self._job(record))].append(record)
        return groups

    def _suits(self, key: str, example: TrialRecord, count: int) -> bool:
        """Return whether this many trials of one shape are quicker in stacks than alone."""
        if key not in self._limits:
            self._limits[key] = self._rules.limits(self._job(example), self._plan.start)
        fewest, most = self._limits[key]
        return min(count, most) >= fewest
