"""A run's records, each read when it is first asked for."""

from functools import cached_property
from typing import TYPE_CHECKING

from tune_sr.errors import InputError, listing
from tune_sr.store.code import UserCode
from tune_sr.store.records import Baseline, Cost, Costs, TrialRecord
from tune_sr.store.run import Experiment, Run, Winner
from tune_sr.tasks import task_named
from tune_sr.tasks.defaults import with_defaults

if TYPE_CHECKING:
    from tune_sr.models.factory import ModelFactory


class StoredRun:
    def __init__(self, run: Run) -> None:
        header = run.header()
        if header is None:
            raise InputError(
                f"{run.location} holds no run. Name the folder that `search` wrote, such as runs/space."
            )
        self.run, self.header, self.summary = run, header, header.summary
        self.task = task_named(header.space.task)
        self.settings = with_defaults(header.space, self.task, self.task.default_model(self.summary))
        self.metric = self.task.search_metric(self.settings)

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
        """This one needs torch, and runs the code that is stored in the run."""
        return self.task.model_factory(self.settings, self.summary, UserCode(self.header.code, self.run).load)

    def chain(self, replicate: int = 0) -> list[Winner]:
        """The winners of one replicate's rounds, in order."""
        rounds = [winner for winner in self.winners if not winner.experiment.control]
        return [winner for winner in rounds if winner.experiment.replicate == replicate]

    def recommended(self, replicate: int = 0) -> int:
        """The sparsest round whose validation metric is within the tolerance of the dense winner's."""
        chain, tolerance = self.chain(replicate), self.settings.pruning.tolerance
        values = {winner.experiment.round: winner.result.val[self.metric.name] for winner in chain}
        dense = chain[0].result.val[self.metric.name]
        return max(number for number in values if self.metric.is_within(tolerance, values[number], dense))

    def winner(self, number: int | None = None) -> Winner:
        """That of a round of the first replicate; by default the recommended one."""
        chain = {winner.experiment.round: winner for winner in self.chain()}
        if not chain:
            raise InputError(f"{self.run.location} has no complete round yet. Let the search finish one.")
        if number is None:
            number = self.recommended()
        if number not in chain:
            raise InputError(
                f"{self.run.location} has no round {number}. Its complete rounds are: {listing(chain)}."
            )
        return chain[number]

    def cost(self, winner: Winner) -> Cost | None:
        """None until this very checkpoint has been measured."""
        cost = self.costs.experiments.get(winner.experiment.name) if self.costs else None
        return cost if cost and cost.sha256 == winner.result.checkpoint.sha256 else None
