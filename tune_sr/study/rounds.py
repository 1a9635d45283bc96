"""The sequence of rounds: prune, search, measure, and skip what is done."""

from collections.abc import Callable

from tune_sr.data.splits import Splits
from tune_sr.errors import SearchError
from tune_sr.spec.space import trial_count
from tune_sr.store.records import TrialRecord
from tune_sr.store.run import Experiment, Run, Winner
from tune_sr.study.assess import Assessor
from tune_sr.study.journal import Journal
from tune_sr.study.ledger import Ledger
from tune_sr.study.plan import Plan
from tune_sr.study.planning import Planner
from tune_sr.study.ranking import Ranking
from tune_sr.training.problem import Problem


class Rounds:
    def __init__(
        self,
        problem: Problem,
        splits: Splits,
        run: Run,
        journal: Journal,
        run_trials: Callable[[Ledger], None],
    ) -> None:
        self._settings, self._run, self._journal, self._run_trials = (
            problem.settings,
            run,
            journal,
            run_trials,
        )
        models, scorer = problem.models, problem.scorer
        self._planner = Planner(problem.settings, models, scorer, splits.train, journal.note)
        self._assessor = Assessor(problem.settings, models, scorer, splits)
        self._metric = scorer.search_metric
        self._baseline_name = problem.task.baseline_name

    def complete(self) -> None:
        for replicate in range(self._settings.replicates):
            chain = self._chain(replicate)
            for number in range(1, len(chain)):
                for kind in self._settings.controls.of_round(number):
                    control = Experiment(self._run, number, replicate, kind, after=chain[number].result.trial)
                    self._winner(control, chain[: number + 1])

    def _chain(self, replicate: int) -> list[Winner]:
        pruning, metric = self._settings.pruning, self._metric
        chain: list[Winner] = []
        for number in range(self._settings.rounds + 1):
            chain.append(self._winner(Experiment(self._run, number, replicate), chain))
            dense, last = chain[0].result.val[metric.name], chain[-1].result.val[metric.name]
            if pruning.stop_outside_tolerance and not metric.is_within(pruning.tolerance, last, dense):
                self._journal.say(f"Round {number} is outside the tolerance, so pruning ends here.")
                break
        return chain

    def _winner(self, experiment: Experiment, chain: list[Winner]) -> Winner:
        winner = experiment.winner()
        if winner is None or not self._stands(winner):
            winner = self._search(experiment, chain)
        self._tidy(winner)  # also for an old one: the last launch may have died before it did
        return winner

    def _stands(self, winner: Winner) -> bool:
        wanted = trial_count(self._settings, winner.experiment.round)
        return winner.result.trials == wanted and winner.is_intact()

    def _search(self, experiment: Experiment, chain: list[Winner]) -> Winner:
        plan = self._planner.plan(experiment, chain)
        record = self._best_trial(plan)
        winner = self._assessor.winner(plan, record, chain[0] if chain else None)
        if self._run.baseline() is None:
            baseline = self._assessor.baseline(self._baseline_name, winner)
            if baseline:
                self._run.save_baseline(baseline)
        self._journal.winner_chosen(winner)
        experiment.save_result(winner.result)
        self._journal.experiment_ended(winner)
        return winner

    def _best_trial(self, plan: Plan) -> TrialRecord:
        ledger = Ledger(self._settings, plan, Ranking(self._metric), self._journal)
        while ledger.has_work():
            self._run_trials(ledger)
        if record := ledger.winner():
            return record
        first = next(one for one in ledger.records.values() if not one.status.succeeded)
        raise SearchError(
            f"no trial of {plan.experiment.title} succeeded. The first cause, in trial {first.number} "
            f"({first.status}): {first.reason}\n{first.traceback or ''}".rstrip()
        )

    def _tidy(self, winner: Winner) -> None:
        """Remove the checkpoints that are not to be kept, and those that never got on record."""
        experiment, keeping = winner.experiment, self._settings.checkpoints
        records = experiment.trials()
        if keeping.keep == "winners" and not keeping.every_epoch:
            for record in records:
                if record.number != winner.result.trial and record.checkpoints:
                    record.checkpoints = []
                    experiment.save_trial(record)
        experiment.remove_checkpoints_except(one for record in records for one in record.checkpoints)
