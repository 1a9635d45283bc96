"""What each experiment searches, and the network that its trials start from."""

import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tune_sr.errors import InputError
from tune_sr.problem import Problem, from_bytes, to_bytes
from tune_sr.pruning import carryover
from tune_sr.pruning.state import Network
from tune_sr.pruning.weights import matrices, size
from tune_sr.spec.distributions import map_options, parse
from tune_sr.spec.space import model_settings, search_tree, trial_count
from tune_sr.store.records import Checkpoint
from tune_sr.store.run import Experiment
from tune_sr.training.job import Plan


@dataclass(frozen=True)
class Winner:
    experiment: Experiment
    result: dict[str, Any]

    @property
    def config(self) -> dict[str, Any]:
        return self.result["config"]

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(**self.result["checkpoint"])

    def network(self, problem: Problem) -> Network:
        return problem.load(self.config["model"], self.checkpoint)


def initial_state(problem: Problem) -> dict[str, Any] | None:
    """The user's trained weights: a state dict, by itself or under one of the usual keys."""
    if not (path := problem.settings.search.initial_weights):
        return None
    try:
        found: Any = from_bytes(Path(path).read_bytes())
    except Exception as error:
        raise InputError(
            f"search.initial_weights: {path} does not load with weights_only=True ({type(error).__name__}). "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    if not isinstance(found, dict) or not any(isinstance(value, Tensor) for value in found.values()):
        raise InputError(f"search.initial_weights: {path} holds no state dict. Save model.state_dict().")
    return {"model": found, "masks": {}, "cuts": [], "sizes": {}}


def plan_round(problem: Problem, experiment: Experiment, chain: list[Winner]) -> Plan:
    """`chain` holds the winners of the rounds before this one."""
    settings, pruning = problem.settings, problem.settings.pruning
    if not chain:
        state = initial_state(problem)
        tree = search_tree(settings, later_round=False)
        return Plan(experiment, trial_count(settings, 0), tree, start=to_bytes(state) if state else None)
    keep, last = _keep(problem, experiment.round, chain[0]), chain[-1].network(problem)
    if pruning.gradual:
        carryover.pruned(last, keep, pruning, problem.example())  # refuses a sparsity that is out of reach
        start = carryover.with_whole_masks(last, pruning)
    else:
        start = carryover.pruned(last, keep, pruning, problem.example())
    if pruning.carryover == "weight_rewind":
        start = carryover.transplanted(start, _dense_start(problem, chain[0]), problem.example())
    return _later(problem, experiment, chain[0], chain[-1], start, keep=keep if pruning.gradual else None)


def plan_control(problem: Problem, experiment: Experiment, chain: list[Winner]) -> Plan:
    """`chain` ends with the round that the control answers. The control gets that round's search."""
    settings, dense, answered, example = problem.settings, chain[0], chain[-1], problem.example()
    seed, values = experiment.seed(settings.seed, -1), dense.config["model"]
    if experiment.control == "dense_longer":
        epochs = sum(winner.config["training"]["epochs"] for winner in chain)
        longer = map_options(settings.training, (), lambda own, _: own | {"epochs": epochs})
        tree = {"model": values, "training": parse(longer, ("training",))}
        state = initial_state(problem)
        return Plan(
            experiment,
            trial_count(settings, experiment.round),
            tree,
            dense.config,
            to_bytes(state) if state else None,
        )
    if experiment.control == "narrow":
        narrow = _narrow(problem, values, answered.result["nonzero_weights"])
        return _later(problem, experiment, dense, chain[-2], None, model=narrow, trained=False)
    if experiment.control == "reinit":
        start = carryover.transplanted(answered.network(problem), problem.build(values, seed), example)
        return _later(problem, experiment, dense, chain[-2], start, trained=False)
    weights = _dense_start(problem, dense)
    if experiment.control == "one_shot":
        keep = _keep(problem, experiment.round, dense)
        pattern = carryover.pruned(dense.network(problem), keep, settings.pruning, example)
    else:
        pattern = carryover.randomised(answered.network(problem), weights, seed)
    return _later(problem, experiment, dense, chain[-2], carryover.transplanted(pattern, weights, example))


def _keep(problem: Problem, round_: int, dense: Winner) -> int:
    total = problem.dense_weights(dense.config["model"])
    return total - round(problem.settings.pruning.levels()[round_ - 1] * total)


def _later(
    problem: Problem,
    experiment: Experiment,
    dense: Winner,
    previous: Winner,
    start: Network | None,
    *,
    keep: int | None = None,
    model: dict[str, Any] | None = None,
    trained: bool = True,
) -> Plan:
    settings = problem.settings
    return Plan(
        experiment,
        trial_count(settings, experiment.round),
        {"model": model or dense.config["model"]} | search_tree(settings, later_round=True),
        first=previous.config,
        start=to_bytes(start.state()) if start else None,
        keep=keep,
        fine_tune=trained and settings.pruning.carryover == "fine_tune",
    )


def _dense_start(problem: Problem, dense: Winner) -> nn.Module:
    """The dense winner's weights: for weight_rewind, those of the stated epoch."""
    settings, values, number = problem.settings, dense.config["model"], dense.result["trial"]
    if settings.pruning.carryover != "weight_rewind":
        return dense.network(problem).model
    if settings.pruning.rewind_epoch:
        return problem.load(values, Checkpoint(**dense.result["rewind_checkpoint"])).model
    if state := initial_state(problem):
        return problem.restore(values, state).model
    return problem.build(values, dense.experiment.seed(settings.seed, number))


def _narrow(problem: Problem, values: dict[str, Any], weights: int) -> dict[str, Any]:
    """The built-in model's values, with all widths scaled to come closest to this many weights."""
    values = model_settings(problem.settings.task, values).model_dump()
    widest = max(values.get("widths") or [values.get("width", 1)])

    def scaled(width: int) -> dict[str, Any]:
        if "widths" in values:
            return values | {"widths": [max(1, round(own * width / widest)) for own in values["widths"]]}
        return values | {"width": width}

    def count(width: int) -> int:
        return size(matrices(problem.build(scaled(width))).values())

    above = 1 + bisect.bisect_left(range(1, widest), weights, key=count)
    return scaled(min({max(1, above - 1), above}, key=lambda width: abs(count(width) - weights)))
