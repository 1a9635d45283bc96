"""Open a stored run. Each record is read when it is first needed."""

import math
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from tune_sr.errors import InputError, listing
from tune_sr.results.recommendation import QualityBar
from tune_sr.spec.settings import COUNTED_COSTS
from tune_sr.store.migrations import redrawn_split
from tune_sr.store.records import Baseline, Cost, Costs, TrialRecord
from tune_sr.store.run import Experiment, Run, Winner
from tune_sr.store.trust import StoredCode
from tune_sr.support.archives import unpacked
from tune_sr.support.limits import excess
from tune_sr.tasks import task_named
from tune_sr.tasks.defaults import with_defaults

if TYPE_CHECKING:
    from tune_sr.models.factory import ModelFactory
    from tune_sr.tasks.scorer import Scorer


class StoredRun:
    def __init__(self, run: Run, *, trust_code: bool = False) -> None:
        header = run.header()
        if header is None:
            raise InputError(
                f"{run.location} holds no run. Name the folder that `search` wrote, such as runs/space."
            )
        self.run, self.header, self.summary = run, header, header.summary
        self.task = task_named(header.space.task)
        self.settings = with_defaults(header.space, self.task, self.task.default_model(self.summary))
        self.metric = self.task.search_metric(self.settings, self.summary)
        self.code = StoredCode(header.code, run, trust_code)

    @cached_property
    def winners(self) -> list[Winner]:
        return self.run.winners()

    @cached_property
    def trials(self) -> list[tuple[Experiment, TrialRecord]]:
        return [
            (experiment, record) for experiment in self.run.experiments() for record in experiment.trials()
        ]

    @cached_property
    def baseline(self) -> Baseline | None:
        return self.run.baseline()

    @cached_property
    def costs(self) -> Costs | None:
        return self.run.costs()

    @cached_property
    def finished(self) -> bool:
        return self.run.finished_trials() is not None

    @cached_property
    def models(self) -> "ModelFactory":
        """The factory of the run's models. It imports torch, and may run the user's stored code."""
        return self.task.model_factory(self.settings, self.summary, self.code.load)

    @cached_property
    def scorer(self) -> "Scorer":
        """The task's losses and metrics. This imports torch, and may run the user's stored code."""
        return self.task.scorer(self.settings, self.summary, self.code.load)

    def entries_by_split(self) -> dict[str, np.ndarray]:
        """Return which entries of the run's data files are in which split."""
        content = self.run.split()
        if content is None:
            return redrawn_split(self.header, self.run.location)
        flags = unpacked(content)
        return {name: np.flatnonzero(flags[name]) for name in ("train", "validation", "test")}

    def chain(self, replicate: int = 0) -> list[Winner]:
        """Return the winners of one replicate's rounds, in order."""
        rounds = [winner for winner in self.winners if not winner.experiment.control]
        return [winner for winner in rounds if winner.experiment.replicate == replicate]

    def quality_bar(self, replicate: int = 0) -> QualityBar:
        """Return the quality that a replicate's rounds must keep. Its dense round must be complete."""
        return QualityBar(self.metric, self.settings.pruning, self.chain(replicate)[0], self.baseline)

    def recommended(self, replicate: int = 0) -> int | None:
        """Return the number of the round to ship. It is None only where no round suits the budget."""
        chain, bar = self.chain(replicate), self.quality_bar(replicate)
        best = bar.best(chain, self.fits) if self.settings.search.budget else bar.sparsest(chain)
        return best.experiment.round if best else None

    def featured(self) -> Winner:
        """Return the recommended round's winner, or else the one that is least over the budget."""
        number = self.recommended()
        if number is None:
            return min((one for one in self.chain() if not self.fits(one)), key=self.excess)
        return self.chain()[number]

    def cost_named(self, winner: Winner, name: str) -> float:
        """Return one of a winner's costs as the tables show it, preferring the latest measurement."""
        cost = self.cost(winner)
        return getattr(cost, name) if cost and name not in COUNTED_COSTS else winner.result.cost(name)

    def excess(self, winner: Winner) -> float:
        return excess(self.settings.search.budget, partial(self.cost_named, winner))

    def fits(self, winner: Winner) -> bool:
        return self.excess(winner) <= 1

    def over_budget(self) -> str:
        """Return the sentences that explain why no round is recommended."""
        nearest, parts = self.featured(), []
        for name, limit in self.settings.search.budget.items():
            cost = self.cost_named(nearest, name)
            parts.append(f"{name} {'unknown' if math.isnan(cost) else f'{cost:,.7g}'} (limit {limit:,.7g})")
        so_far = "" if self.finished else " so far"
        cause = f"No round{so_far} is within the budget. The nearest"
        if self.baseline and any(map(self.fits, self.chain())):
            cause = (
                f"No round{so_far} within the budget is better than the {self.baseline.name} "
                "on validation events. The nearest over it"
            )
        return f"{cause} is round {nearest.experiment.round}, with {', '.join(parts)}."

    def winner(self, number: int | None = None, control: str | None = None) -> Winner:
        """Return the winner of a round (by default the recommended one) or its control, in replicate 0."""
        chain = {winner.experiment.round: winner for winner in self.chain()}
        if not chain:
            raise InputError(f"{self.run.location} has no complete round yet. Let the search finish one.")
        if number is None:
            number = self.recommended()
        if number is None:
            raise InputError(f"{self.over_budget()} Name a round to use it all the same.")
        if number not in chain:
            raise InputError(
                f"{self.run.location} has no round {number}. Its complete rounds are: {listing(chain)}."
            )
        own = [one for one in self.winners if (one.experiment.replicate, one.experiment.round) == (0, number)]
        controls = {one.experiment.control: one for one in own}
        if control not in controls:
            raise InputError(
                f"round {number} has no control '{control}'. Its controls are: "
                f"{listing(filter(None, controls))}. "
                "Add it to the space, and run the search again."
            )
        return controls[control]

    def cost(self, winner: Winner) -> Cost | None:
        """Return the measured size and latency of a winner's checkpoint, or None until it is measured."""
        cost = self.costs.experiments.get(winner.experiment.name) if self.costs else None
        return cost if cost and cost.sha256 == winner.result.checkpoint.sha256 else None
