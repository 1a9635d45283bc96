"""Run the rounds and their controls in order: prune, search, measure, and skip what is done."""

from collections.abc import Callable

from tune_sr.compression.weights import OutOfReach
from tune_sr.data.splitting.splits import Splits
from tune_sr.errors import SearchError
from tune_sr.spec.settings import GATE_COSTS
from tune_sr.spec.space import trial_count
from tune_sr.store.records import Goal, TrialRecord
from tune_sr.store.run import Experiment, Run, Winner, lineage
from tune_sr.study.chain.assess import Assessor
from tune_sr.study.chain.goals import Goals, NextRound
from tune_sr.study.chain.planning import Planner
from tune_sr.study.controls import CONTROLS, Comparison
from tune_sr.study.journal import Journal
from tune_sr.study.search.ledger import Ledger
from tune_sr.study.search.plan import Plan
from tune_sr.study.search.ranking import Ranking
from tune_sr.study.search.waves import Waves
from tune_sr.training.problem import Problem
from tune_sr.training.stacks.rules import StackRules


class Rounds:
    def __init__(
        self,
        problem: Problem,
        splits: Splits,
        run: Run,
        journal: Journal,
        run_trials: Callable[[Ledger], None],
    ) -> None:
        self._settings, self._run = problem.settings, run
        self._journal, self._run_trials = journal, run_trials
        self._planner = Planner(problem, splits.train, journal.note)
        self._assessor = Assessor(
            problem.settings, self._planner.models, self._planner.scorer, splits, journal.warn
        )
        self._metric = self._planner.scorer.search_metric
        self._goals = Goals(problem.settings, self._metric)
        self._stack_rules = StackRules(problem, splits.train)
        self._baseline_name = problem.task.baseline_name

    def complete(self) -> None:
        first: list[Winner] = []
        for replicate in range(self._settings.replicates):
            chain = self._chain(replicate, first)
            first = first or chain
            for number in range(1, len(chain)):
                for kind in self._settings.controls.of_round(number):
                    control = Experiment(self._run, number, replicate, kind, after=chain[number].result.trial)
                    self._winner(control, lineage(chain, number), chain[number].result.goal)

    def _chain(self, replicate: int, first: list[Winner]) -> list[Winner]:
        """Run one replicate's rounds. With `auto`, it repeats the first one's goals, to be comparable."""
        chain: list[Winner] = []
        while True:
            step = self._goals.next(chain, self._run.baseline())
            if first and self._settings.pruning.is_auto:
                step = NextRound(first[len(chain)].result.goal if len(chain) < len(first) else None)
            while step.goal and not self._add_round(replicate, chain, step.goal):
                step = self._goals.smaller_step(step.goal, chain)
            if step.goal is None:
                if step.reason:
                    self._journal.say(step.reason)
                return chain

    def _add_round(self, replicate: int, chain: list[Winner], goal: Goal) -> bool:
        """Add the next round's winner to the chain. Return False if `auto` has aimed out of reach."""
        experiment = Experiment(self._run, len(chain), replicate)
        try:
            chain.append(self._winner(experiment, lineage(chain, goal.parent), goal))
        except OutOfReach:
            if not self._settings.pruning.is_auto:
                raise
            return False
        return True

    def _winner(self, experiment: Experiment, chain: list[Winner], goal: Goal) -> Winner:
        """Return an experiment's stored winner, or search for it if it is missing or out of date."""
        winner, trials = experiment.winner(), trial_count(self._settings, experiment.round)
        if winner is None or winner.result.trials != trials or not winner.is_intact():
            if experiment.control:
                plan = CONTROLS[experiment.control](Comparison(self._planner, experiment, chain, goal))
            else:
                plan = self._planner.plan(experiment, chain, goal)
            winner = self._search(plan, chain)
        self._tidy(winner)  # also for a stored winner: the last launch may have died before this
        return winner

    def _search(self, plan: Plan, chain: list[Winner]) -> Winner:
        winner = self._assessor.winner(plan, self._best_trial(plan), chain[0] if chain else None)
        if not self._run.baseline() and (baseline := self._assessor.baseline(self._baseline_name, winner)):
            self._run.save_baseline(baseline)
        self._journal.winner_chosen(winner)
        plan.experiment.save_result(winner.result)
        self._journal.experiment_ended(winner)
        return winner

    def _ranking(self, experiment: Experiment, goal: Goal) -> Ranking:
        """Return an experiment's ranking. It applies only the limits that no later round is to meet."""
        search, pruning = self._settings.search, self._settings.pruning
        limits = search.budget
        if self._settings.rounds:
            fixed: tuple[str, ...] = (
                () if pruning.structured or experiment.round else ("parameters", "macs_dense")
            )
            fixed = GATE_COSTS if goal.lands_on_luts else fixed
            limits = {name: limit for name, limit in limits.items() if name in fixed}
        return Ranking(self._metric, search.costs, limits)

    def _best_trial(self, plan: Plan) -> TrialRecord:
        ranking = self._ranking(plan.experiment, plan.goal)
        waves = Waves(self._settings, plan, self._stack_rules)
        ledger = Ledger(self._settings, plan, ranking, self._journal, self._assessor.costs, waves)
        while ledger.has_work():
            self._run_trials(ledger)
        if record := ledger.winner():
            return record
        first = next((one for one in ledger.records.values() if not one.status.succeeded), None)
        if first is None:
            raise SearchError(
                f"no trial of {plan.experiment.title} came within {plan.goal.bops or 0:,.0f} bit operations. "
                "The widths that are not learned cost more than that: learn them too, or raise the limit."
            )
        raise SearchError(
            f"no trial of {plan.experiment.title} succeeded. The first cause, in trial {first.number} "
            f"({first.status}): {first.reason}\n{first.traceback or ''}".rstrip()
        )

    def _tidy(self, winner: Winner) -> None:
        """Delete the checkpoints that are not to be kept, and those that no record lists."""
        experiment, keeping = winner.experiment, self._settings.checkpoints
        records = experiment.trials()
        if keeping.keep == "winners" and not keeping.every_epoch:
            for record in records:
                if record.number != winner.result.trial and record.checkpoints:
                    record.checkpoints = []
                    experiment.save_trial(record)
        experiment.remove_checkpoints_except(one for record in records for one in record.checkpoints)
