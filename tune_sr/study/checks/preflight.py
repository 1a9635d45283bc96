"""Try out round 0's starting network, to find faults that would otherwise show only after training."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from tune_sr.compression import carryover
from tune_sr.compression.criteria import weight_scores
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import matrices, nonzero, size, spared, to_prune
from tune_sr.data.loading.batches import Loader
from tune_sr.data.splitting.splits import Splits
from tune_sr.errors import InputError
from tune_sr.export.targets.hls4ml.strategies import about_large_layers
from tune_sr.results.overview import unprunable_caution
from tune_sr.spec.base import is_code
from tune_sr.spec.functions import UserFunction
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import training_draws
from tune_sr.spec.training import Training, UserOptimizer
from tune_sr.store.records import Config, Goal
from tune_sr.store.run import Experiment, Run
from tune_sr.study.chain.planning import Planner
from tune_sr.study.checks.flips import flip_notes
from tune_sr.study.checks.own_code import check_own_code
from tune_sr.study.checks.own_step import check_own_step
from tune_sr.study.checks.sampling import check_sampler
from tune_sr.study.search.plan import config_at
from tune_sr.training.job import Start
from tune_sr.training.optimizer import make_optimizer
from tune_sr.training.problem import Problem
from tune_sr.training.schedules import check_schedule

_FEWEST_HELD_OUT = 30  # events
_MANY_ZEROS = 0.1  # of the prunable weights


@dataclass
class Preflight:
    """The outcome of trying the trial in the middle of the space."""

    start: Start
    config: Config
    warnings: list[str] = field(default_factory=list)
    first_cut: CompressedModel | None = None


def preflight(problem: Problem, splits: Splits, *, is_first_launch: bool = True) -> Preflight:
    """Run the checks and collect their warnings. Raise InputError for what could not be trained or cut."""
    settings, pruning, notes = problem.settings, problem.settings.pruning, list[str]()
    planner = Planner(problem, splits.train, notes.append)
    plan = planner.plan(Experiment(Run("."), 0), [], Goal())  # nothing is written to it
    found = Preflight(plan.start, config_at(plan.tree, {}), _about_data(problem, splits))
    found.warnings += _about_gpus(problem) + _about_unsafe_models(problem)
    found.warnings += check_sampler(settings, problem.code.load)
    if problem.safe_draws == 0:
        return found
    state = plan.start.state
    try:
        fresh = planner.models.build(found.config.model, settings.seed)
        dense = CompressedModel.restore(fresh, state) if state else CompressedModel(fresh)
    except Exception:  # a trial that draws these values will record the error
        return found
    _check_training(problem, fresh)
    found.warnings += _zeros(dense, settings)
    if settings.quantization and settings.quantization.target == "hls4ml":
        found.warnings += about_large_layers({name: one.numel() for name, one in matrices(fresh).items()})
    if pruning.levels():
        found.warnings += unprunable_caution(spared(fresh, pruning), size(matrices(fresh).values()))
    if not is_first_launch:
        return found
    try:
        problem.models.try_out(dense.model)
    except Exception:  # its trials will report that, with their tracebacks
        return found
    problem.scorer.examine(problem.models.build(found.config.model).eval(), problem.models.example())
    check_own_code(problem, splits, found.config, _trainings(settings), state)
    found.warnings += check_own_step(problem, splits, found.config.model)
    if pruning.levels() and is_code(pruning.criterion):  # so that it fails now, if it is to fail
        gradients = partial(planner.probe(found.config, "").gradients, dense.model)
        weight_scores(dense.model, pruning, gradients, problem.code.load)
    if pruning.levels() and pruning.structured and not pruning.is_auto:
        found.first_cut = _cut(planner, dense, found.config, 1)
        found.warnings += notes
        found.warnings += _last_cut(planner, dense, found.config)
    return found


@contextmanager
def preparing_batches(problem: Problem, splits: Splits, config: Config) -> Iterator[None]:
    """Prepare the batches on a thread while the backend starts. The trials will report any error."""
    shared = problem.sharing(splits)
    with ThreadPoolExecutor(1) as thread:
        with suppress(Exception):
            training = Training.model_validate(config.training)
            is_built_in = config.model["name"] in problem.task.models
            if is_built_in and shared.train.repeatable and not problem.settings.resources.gpus:
                trainee = problem.scorer.trainee(problem.models.build(config.model), training, Loader())
                for split in (shared.train, shared.validation):
                    thread.submit(trainee.prepare_for_others, split)
        yield


def _about_data(problem: Problem, splits: Splits) -> list[str]:
    found = problem.task.cautions(problem.summary) + flip_notes(problem.settings, problem.summary)
    for name, harm in (("validation", "to choose a winner by"), ("test", "for its scores to mean much")):
        if 0 < (count := problem.summary.events[name]) < _FEWEST_HELD_OUT:
            found.append(
                f"the {name} split has {count} event{'s' * (count > 1)}, too few {harm}. "
                f"Add events, or raise data.split.{name}."
            )
    found += dict.fromkeys(split.events._passed_over for split in splits if split.events._passed_over)
    return found


def _about_gpus(problem: Problem) -> list[str]:
    resources = problem.settings.resources
    if resources.gpus <= 1:
        return []
    rest = "are left to your code" if problem.code.bundles else "are not taken"
    return [
        f"resources.gpus is {resources.gpus:g}, but a worker trains on one GPU, and the others {rest}. "
        f"To train on all, set gpus: 1 and workers: {resources.gpus * resources.workers:g}."
    ]


def _about_unsafe_models(problem: Problem) -> list[str]:
    if problem.safe_draws is None:
        return []
    return [
        "with some values of the space, the model hangs or ends its process when it is built or first run. "
        "So not all of its checks were made. Its trials will say more, "
        "and search.trial_timeout ends those that hang."
    ]


def _trainings(settings: Settings) -> Iterator[Training]:
    return map(Training.model_validate, training_draws(settings))


def _check_training(problem: Problem, model: nn.Module) -> None:
    """Refuse wrong class weights, schedules or arguments, which would fail every trial that draws them."""
    for training in _trainings(problem.settings):
        check_schedule(training, problem.code.load)
        if isinstance(training.loss, UserFunction):
            try:
                problem.scorer.own_loss(training, model)
            except (ValueError, TypeError, AssertionError) as error:
                raise InputError(f"training.loss: {training.loss.name} raises {error!r}.") from None
        if training.class_weights is not None:
            problem.scorer.evaluator(model, training, Loader())
        if isinstance(training.optimizer, UserOptimizer):
            try:
                make_optimizer(model, training, problem.code.load)
            except (ValueError, TypeError) as error:
                raise InputError(f"training.optimizer: {training.optimizer.name} raises {error!r}.") from None


def _cut(planner: Planner, dense: CompressedModel, config: Config, round_: int) -> CompressedModel:
    keep = planner.weights_to_keep(planner.settings.sparsity_of(round_), config)
    probe = planner.probe(config, "structured pruning")
    return carryover.pruned(dense, keep, planner.settings.pruning, probe)


def _last_cut(planner: Planner, dense: CompressedModel, config: Config) -> list[str]:
    last = len(planner.settings.pruning.levels())
    try:
        if last > 1:
            _cut(planner, dense, config, last)
    except InputError as error:
        return [f"round {last} will be out of reach. {error}"]
    return []


def _zeros(dense: CompressedModel, settings: Settings) -> list[str]:
    """Warn of zeros in the initial weights. An all-zero layer does not count: it is meant to grow."""
    pruning = settings.pruning
    weights = to_prune(dense.model, pruning).values()
    partly = [weight for weight in weights if weight.any()]
    sparsity = (size(partly) - nonzero(partly)) / max(size(weights), 1)
    if not dense.masks and sparsity >= _MANY_ZEROS:
        return [
            f"{sparsity:.0%} of the initial weights are zeros, which training will fill in again. "
            "To keep them, set search.initial_weights.keep_zeros: true."
        ]
    levels = [] if pruning.structured or pruning.is_auto else pruning.levels()
    if dense.masks and levels and levels[0] < sparsity:
        return [f"the initial weights are {sparsity:.1%} sparse already, so round 1 has none to remove."]
    return []
