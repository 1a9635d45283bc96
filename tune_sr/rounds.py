"""The sequence of rounds: prune, search, measure, and skip what is done."""

from collections.abc import Callable
from dataclasses import dataclass

from tune_sr import assess
from tune_sr.errors import SearchError
from tune_sr.plans import Winner, plan_control, plan_round
from tune_sr.problem import Problem
from tune_sr.results import board
from tune_sr.results.monitor import Monitor
from tune_sr.spec.space import trial_count
from tune_sr.store.run import Experiment, Run
from tune_sr.tuning.ledger import Ledger


@dataclass(frozen=True)
class Rounds:
    problem: Problem
    run: Run
    monitor: Monitor
    # Runs some or all of a ledger's trials, and is called until none is left.
    run_trials: Callable[[Ledger], None]

    def complete(self) -> None:
        settings = self.problem.settings
        for replicate in range(settings.replicates):
            chain = self._chain(replicate)
            for number in range(1, len(chain)):
                for kind in (
                    settings.controls.kinds if number in (settings.controls.rounds or [number]) else []
                ):
                    control = Experiment(self.run, number, replicate, kind, chain[number].result["trial"])
                    self._winner(control, chain[: number + 1])

    def _chain(self, replicate: int) -> list[Winner]:
        settings = self.problem.settings
        chain: list[Winner] = []
        for number in range(len(settings.pruning.levels()) + 1):
            chain.append(self._winner(Experiment(self.run, number, replicate), chain))
            dense, last = (winner.result["val"][settings.metric] for winner in (chain[0], chain[-1]))
            if settings.pruning.stop_outside_tolerance and not settings.within_tolerance(last, dense):
                self.monitor.say(f"Round {number} is outside the tolerance, so pruning ends here.")
                break
        return chain

    def _winner(self, experiment: Experiment, chain: list[Winner]) -> Winner:
        settings = self.problem.settings
        result = experiment.result()
        if (
            result
            and result["trials"] == trial_count(settings, experiment.round)
            and experiment.is_intact(result)
        ):
            self._tidy(experiment, result["trial"])  # the last launch may have died before it did
            return Winner(experiment, result)
        plan = (plan_control if experiment.control else plan_round)(self.problem, experiment, chain)
        ledger = Ledger(settings, plan, self.monitor)
        while ledger.has_work():
            self.run_trials(ledger)
        record = ledger.winner()
        if record is None:
            causes = [one for one in ledger.records.values() if not one.succeeded]
            raise SearchError(
                f"no trial of {experiment.title} succeeded. The first cause, in trial {causes[0].number} "
                f"({causes[0].status}): {causes[0].reason}\n{causes[0].traceback or ''}".rstrip()
            )
        result = assess.winner(self.problem, experiment, record, chain[0].result if chain else None) | {
            "trials": plan.trials
        }
        if self.run.note("baseline") is None:
            self.run.save_note("baseline", assess.baseline(self.problem, record))
        # First: a complete round is not visited again.
        board.add_round(experiment, result, settings, self.problem.facts)
        experiment.save_result(result)
        self.monitor.experiment_ended(experiment, result)
        self._tidy(experiment, record.number)
        return Winner(experiment, result)

    def _tidy(self, experiment: Experiment, winner: int) -> None:
        keeping, records = self.problem.settings.checkpoints, experiment.trials()
        for record in records if keeping.keep == "winners" and not keeping.every_epoch else []:
            if record.number != winner and record.checkpoints:
                record.checkpoints = []
                experiment.save_trial(record)
        experiment.remove_checkpoints_except(one for record in records for one in record.checkpoints)
