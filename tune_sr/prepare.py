"""From a space to a problem: everything that can be refused before Ray starts."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from tune_sr import usercode
from tune_sr.data.events import split
from tune_sr.data.facts import Facts
from tune_sr.data.layout import blocks
from tune_sr.data.pairs import Pair
from tune_sr.data.survey import survey
from tune_sr.errors import require, suggest
from tune_sr.plans import initial_state
from tune_sr.problem import Code, Problem, open_samples, seeded
from tune_sr.pruning.weights import matches, prunable
from tune_sr.spec.base import is_code
from tune_sr.spec.code import named_code
from tune_sr.spec.document import Key
from tune_sr.spec.space import Space, draws

_MODELS_TRIED = 12


def prepare(space: Space, pairs: dict[str, Pair], code: Code, facts: Facts | None = None) -> Problem:
    """`facts` are those of the run that is being resumed."""
    for key, name, arguments in named_code(space.settings):
        function = code[name]
        if arguments is not None and (wrong := usercode.unexpected_argument(function, arguments)):
            raise space.document.error((*key[:-1], wrong[0]), wrong[1])
    if facts is None:
        parts = split(open_samples(space.settings, pairs, code), space.settings.data, space.settings.seed)
        with seeded(space.settings.seed):
            facts = survey(parts, space.settings.task)
    caches = {name: (pair.inputs.key, pair.targets.key) for name, pair in pairs.items()}
    problem = Problem(space.with_defaults(facts.default_model), facts, code, caches)
    if problem.settings.task == "super_resolution":
        for values, find in draws(problem.settings.model, ("model",)):
            if objection := _unsuited(values["name"], facts):
                raise space.document.error(find(("name",)), objection)
    _check_weights_and_layers(space, problem)
    return problem


def _unsuited(name: str, facts: Facts) -> str | None:
    """Why a built-in model cannot serve this data."""
    if is_code(name):
        return None
    sides = f"the inputs {facts.inputs} and the targets {facts.targets}"
    if blocks(facts.inputs, facts.targets) is None:
        return (
            f"{name} needs each coarse cell to cover a whole number of fine cells, and {sides} do not nest. "
            "Check that the two are not swapped, or name your own model."
        )
    if name == "cnn" and len(set(facts.targets.layers)) > 1:
        return f"cnn needs fine layers of one size, not {facts.targets}. Use shares, or name your own model."
    if name == "shares" and not facts.upscales:
        return f"shares has nothing to divide: {sides} are on the same grid. Use model.name: cnn."
    if name == "shares" and not facts.conserved:
        return (
            f"shares conserves energy, but the targets do not sum to the inputs (they are off by "
            f"{facts.mismatch:.1%} of the energy). Use model.name: cnn."
        )
    return None


def _some_models(problem: Problem) -> Iterator[nn.Module]:
    for values, _ in itertools.islice(draws(problem.settings.model, ("model",)), _MODELS_TRIED):
        try:
            yield problem.build(values)
        except Exception:  # a trial that draws these values will record the error
            continue


def _check_weights_and_layers(space: Space, problem: Problem) -> None:
    pruning, state = problem.settings.pruning, initial_state(problem)
    if pruning.structured:
        require("torch_pruning", "structured", "Structured pruning")
    if not (state or pruning.levels()) or not (models := list(_some_models(problem))):
        return
    for model in models if state else []:
        _check_fit(space, ("search", "initial_weights"), model, (state or {})["model"])
    names = list(
        dict.fromkeys(name for model in models for name, _ in model.named_parameters(remove_duplicate=False))
    )
    for pattern in pruning.exclude or []:
        if not any(matches(name, pattern) for name in names):
            layers = dict.fromkeys(
                name.removesuffix(".weight") for model in models for name in prunable(model)
            )
            raise space.document.error(
                ("pruning", "exclude"), f"no layer is named '{pattern}'. {suggest(pattern, layers)}"
            )
    if pruning.levels() and not all(prunable(model, pruning.exclude) for model in models):
        raise space.document.error(
            ("pruning",), "the model has no Linear, convolution or attention weight left to prune."
        )


def _check_fit(space: Space, key: Key, model: nn.Module, weights: dict[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise space.document.error(key, f"these weights do not fit the model. {cause}") from None
