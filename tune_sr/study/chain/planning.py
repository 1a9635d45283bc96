"""Plan each round from its chain: the winners that it descends from, with the dense one first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import nn

from tune_sr.compression import carryover
from tune_sr.compression.carryover import KEEP_MASKS, Probe
from tune_sr.compression.fixed_point.training import BudgetUsed
from tune_sr.compression.method import Gradients, MethodFactory
from tune_sr.compression.state import CompressedModel, ModelState
from tune_sr.compression.structured.wiring import TRAINING_STEP
from tune_sr.compression.weights import size, to_prune
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError
from tune_sr.export.targets.verilog.design import padded_lists, share_of_luts
from tune_sr.spec.base import is_code
from tune_sr.spec.functions import name_of
from tune_sr.spec.space import search_tree, trial_count
from tune_sr.spec.training import Training
from tune_sr.store.records import Config, Goal
from tune_sr.store.run import Experiment, Winner
from tune_sr.study.chain.initial_weights import initial_state
from tune_sr.study.search.own_sampler import OwnSampler
from tune_sr.study.search.plan import Plan
from tune_sr.support.json_values import Json
from tune_sr.support.seeds import derive
from tune_sr.training.checkpoint import load_winner, read_checkpoint
from tune_sr.training.evaluation import loss_gradients, sample_inputs
from tune_sr.training.job import Start
from tune_sr.training.own_step import distinct_steps, sample_batch, trainee_of
from tune_sr.training.problem import Problem

_CHECKED_EVENTS = 16  # on which a cut is checked


class Planner:
    def __init__(self, problem: Problem, train: Split, note: Callable[[str], None]) -> None:
        """`note` receives what the log should say about a cut."""
        self.settings, self.models, self.scorer = problem.settings, problem.models, problem.scorer
        self._train, self._note, self._safe_draws = train, note, problem.safe_draws
        if self.settings.pruning.structured and distinct_steps(self.settings):
            self.models = replace(self.models, finish=partial(self._show_steps, self.models.finish))

    def _show_steps(self, finish: Callable[[nn.Module], object] | None, model: nn.Module) -> None:
        """Finish a newly built model, and let structured pruning run the user's steps on any copy of it."""

        def steps_of(copy: nn.Module) -> Callable[[], object]:
            steps = [
                (trainee_of(self.scorer, copy, one, Loader()), one) for one in distinct_steps(self.settings)
            ]
            loads = [(trainee, partial(sample_batch, trainee, self._train, one)) for trainee, one in steps]
            for _, load in loads:  # the first batch may run the model, which the probing must not see
                load()
            return lambda: [trainee(load()) for trainee, load in loads]

        if finish:
            finish(model)
        vars(model)[TRAINING_STEP] = steps_of

    def plan(self, experiment: Experiment, chain: list[Winner], goal: Goal) -> Plan:
        """Plan the dense round if the chain is empty, and else a round that prunes its last winner."""
        if not chain:
            trials, tree = trial_count(self.settings, 0), search_tree(self.settings, 0)
            return Plan(self.first_start(experiment), trials, tree, sampler=self._sampler(experiment, tree))
        dense, last, pruning = chain[0], chain[-1], self.settings.pruning
        start, methods = load_winner(self.models, last), KEEP_MASKS
        if goal.sparsity > last.result.goal.sparsity:  # otherwise the round reduces only the bit widths
            keep = self.weights_to_keep(goal.sparsity, dense.result.config)
            probe = self.probe(last.result.config, experiment.title)
            start, methods = carryover.next_round(start, keep, pruning, probe)
        if pruning.carryover == "weight_rewind":
            start = carryover.transplanted(start, self.dense_weights(dense), self.models.example())
        return self.search_after(last, experiment, goal, dense.result.config.model, start, None, methods)

    def search_after(
        self,
        previous: Winner,
        experiment: Experiment,
        goal: Goal,
        model: Json,
        start: CompressedModel | None,
        epochs: int | None,
        methods: tuple[MethodFactory, ...] = KEEP_MASKS,
    ) -> Plan:
        """Plan a search with a fixed model, which tries the previous winner's hyperparameters first."""
        pruning = self.settings.pruning
        tree = {"model": model} | search_tree(self.settings, experiment.round, epochs)
        return Plan(
            Start(experiment, start.state() if start else None, methods, goal.bops, self._budget_used(goal)),
            trial_count(self.settings, experiment.round),
            tree,
            first=previous.result.config,
            fine_tune_factor=pruning.fine_tune_factor if pruning.carryover == "fine_tune" else None,
            scout_epochs=pruning.scout_epochs,
            goal=goal,
            sampler=self._sampler(experiment, tree),
        )

    def _budget_used(self, goal: Goal) -> BudgetUsed | None:
        """Return the measure by which training lands on a budget in look-up tables, if there is no other."""
        budget, summary = self.settings.search.budget, self.models.context.summary
        if not goal.lands_on_luts or set(budget) != {"luts"}:
            return None
        return partial(share_of_luts, summary, padded_lists(summary, self.settings.data), budget["luts"])

    def _sampler(self, experiment: Experiment, tree: Json) -> OwnSampler | None:
        search, seed = self.settings.search, derive(experiment.seed(self.settings.seed, 0), "sampler")
        if not is_code(name_of(search.sampler)):
            return None
        return OwnSampler(search.sampler, self.scorer.code, tree, seed, 1 + len(search.costs))

    def first_start(self, experiment: Experiment) -> Start:
        """Return the dense round's start: fresh weights, or `search.initial_weights`."""
        state = self._initial_state()
        return Start(experiment, state, KEEP_MASKS if state and state.masks else ())

    def _initial_state(self) -> ModelState | None:
        settings = self.settings.search.initial_weights
        if settings and self._safe_draws == 0:
            raise InputError(
                "the model hangs or ends its process when it is built or first run, so "
                "search.initial_weights cannot be loaded. A search without them shows the cause."
            )
        model = next(self.models.some(self.settings.model, self._safe_draws), None) if settings else None
        return None if model is None else initial_state(settings, model)

    def weights_to_keep(self, sparsity: float, dense: Config) -> int:
        pruning = self.settings.pruning
        total = size(to_prune(self.models.build(dense.model), pruning).values())
        return total - round(sparsity * total)

    def probe(self, config: Config, title: str) -> Probe:
        """Return the events and the gradients with which pruning scores weights and checks a cut."""
        training = Training.model_validate(config.training)
        workers = self.settings.resources.workers

        def gradients(model: nn.Module) -> Gradients:
            trainee = trainee_of(self.scorer, model, training, Loader()).eval()
            return loss_gradients(trainee, self._train, max(1, training.global_batch(workers) // workers))

        events = sample_inputs(self._train, _CHECKED_EVENTS, self.settings.seed)
        return Probe(events, gradients, lambda text: self._note(f"{title}: {text}"), self.scorer.code)

    def dense_weights(self, dense: Winner) -> nn.Module:
        """Return the dense winner's model. For weight_rewind, it has the weights of the rewind epoch."""
        result, values = dense.result, dense.result.config.model
        if self.settings.pruning.carryover != "weight_rewind":
            return load_winner(self.models, dense).model
        if self.settings.pruning.rewind_epoch:
            assert result.rewind_checkpoint is not None
            checkpoint = read_checkpoint(dense.experiment.run, result.rewind_checkpoint)
            return self.models.restore(values, checkpoint.model).model
        fresh = self.models.build(values, dense.experiment.seed(self.settings.seed, result.trial))
        state = self._initial_state()
        return CompressedModel.restore(fresh, state).model if state else fresh
