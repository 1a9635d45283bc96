"""Load a space and validate everything that its distributions can draw."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tune_sr.errors import InputError, suggest
from tune_sr.spec import distributions as dist
from tune_sr.spec.base import Section, is_code, known_name, validate
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Document, Key, Mistake, read_document
from tune_sr.spec.paths import expand
from tune_sr.spec.settings import Settings
from tune_sr.spec.trial import LOSSES, MODELS, Training, UserModelSettings, training_defaults

MAX_DISTRIBUTIONS = 200
SpaceSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Space:
    settings: Settings
    document: Document

    def with_defaults(self, default_model: str) -> Settings:
        """The settings with every default written out. Which model is the default depends on the data."""
        settings = self.settings

        def complete_model(section: Any, _: Key) -> Any:
            section = {"name": default_model} | _without_nulls(name_shorthand(section))
            if dist.is_distribution(section["name"]) or is_code(section["name"]):
                return section
            return MODELS[settings.task][section["name"]]().model_dump(mode="json") | section

        model = dist.map_options(settings.model, (), complete_model)
        first = dist.values_at(dist.parse(model, ()), {})["name"]
        defaults = training_defaults(settings.task, first)
        if settings.search.sampler == "grid":
            defaults["lr"] = dist.values_at(dist.parse(defaults["lr"], ()), {})
        training = dist.map_options(settings.training, (), lambda own, _: defaults | _without_nulls(own))
        complete = settings.model_copy(update={"model": model, "training": training})
        with _located(self.document):
            _check_draws(complete)
        return complete


def load_space(source: SpaceSource, assignments: Iterable[str] = ()) -> Space:
    document = read_document(source)
    for assignment in assignments:
        document.set(assignment)
    with _located(document):
        settings = validate(Settings, document.values)
        _check_draws(settings)
        _check_colormap(settings)
        settings = _with_absolute_paths(settings, document)
    return Space(settings, document)


def search_tree(settings: Settings, *, later_round: bool) -> dict[str, Any]:
    """What a round searches: everything in round 0, the training values after it."""
    if not later_round:
        return {name: dist.parse(getattr(settings, name), (name,)) for name in ("model", "training")}
    replaced = dist.map_options(
        settings.training, (), lambda own, _: own | _without_nulls(settings.pruning.training)
    )
    return {"training": dist.parse(replaced, ("training",))}


def trial_count(settings: Settings, round_: int) -> int:
    given = settings.pruning.trials if round_ else settings.search.trials
    if given is not None:
        return given[round_ - 1] if isinstance(given, list) else given
    tree = search_tree(settings, later_round=round_ > 0)
    found = list(dist.walk(tree))
    everything = settings.search.sampler == "grid"
    if everything or not found or any(isinstance(d, dist.Choice) and d.grid for d in found):
        return dist.grid_size(tree, everything)
    return 4 if round_ else 8


def model_settings(task: str, values: Any) -> Section:
    values = name_shorthand(values)
    if not isinstance(values, dict):
        raise Mistake((), "must be a mapping of keys to values, or a model's name.")
    name = values.get("name")
    if name is None:
        name = next(iter(MODELS[task]))
    try:
        known_name(name, tuple(MODELS[task]))
    except ValueError as error:
        raise Mistake(("name",), f"{error}.") from None
    return validate(MODELS[task].get(name, UserModelSettings), values)


def draws(section: Any, root: Key) -> Iterator[tuple[Any, Any]]:
    """Plain values that between them reach every option and bound, each with a function that finds a key."""
    tree = dist.parse(section, root)
    if sum(1 for _ in dist.walk(tree)) > MAX_DISTRIBUTIONS:
        raise Mistake(root, f"holds more than {MAX_DISTRIBUTIONS} distributions. Search fewer values.")
    for point in ({}, *dist.extremes(tree)):
        yield dist.values_at(tree, point), lambda inside, at=point: dist.written_key(tree, at, root, inside)


@contextmanager
def _located(document: Document) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        raise document.error(mistake.key, str(mistake)) from None


def _without_nulls(section: dict[str, Any]) -> dict[str, Any]:
    keeps_nulls = is_code(section.get("name"))  # None may be the argument that a user's model wants
    return {name: value for name, value in section.items() if value is not None or keeps_nulls}


def _check_draws(settings: Settings) -> None:
    if dist.is_distribution(settings.pruning.training):
        raise Mistake(("pruning", "training"), "must be a mapping of keys. Put the distributions under them.")
    sections: list[tuple[Key, Any]] = [
        (("model",), settings.model),
        (("training",), settings.training),
        (("pruning", "training"), settings.pruning.training),
    ]
    for root, section in sections:
        for values, find in draws(section, root):
            try:
                if root == ("model",):
                    _check_model(settings, values)
                else:
                    _check_training(settings, values, dense=root == ("training",))
            except Mistake as mistake:
                raise Mistake(find(mistake.key), str(mistake)) from None
        for found in dist.walk(dist.parse(section, root)):
            if settings.search.sampler == "grid" and isinstance(found, dist.Range) and not found.step:
                raise Mistake(found.key, "the grid sampler needs listed values. Use 'grid' or 'int' here.")


def _check_model(settings: Settings, values: Any) -> None:
    if (
        isinstance(model_settings(settings.task, values), UserModelSettings)
        and "narrow" in settings.controls.kinds
    ):
        raise Mistake(("name",), "the control 'narrow' needs a built-in model. Remove it from 'controls'.")


def _check_training(settings: Settings, values: Any, *, dense: bool) -> None:
    training = validate(Training, values)
    given, losses, workers = training.model_fields_set, LOSSES[settings.task], settings.resources.workers
    if "loss" in given and training.loss not in losses and not is_code(training.loss):
        raise Mistake(("loss",), f"not a loss for {settings.task}. Choose from: {', '.join(losses)}.")
    if isinstance(training.batch_size, dict) and str(workers) not in training.batch_size:
        raise Mistake(("batch_size",), f"has no size for resources.workers = {workers}. Add one.")
    pruning = settings.pruning
    if dense and training.epochs < pruning.kept_epoch:
        raise Mistake(("epochs",), f"ends before pruning.rewind_epoch ({pruning.rewind_epoch}). Lower that.")


def _check_colormap(settings: Settings) -> None:
    if "colormap" in settings.plots.model_fields_set:
        from matplotlib import colormaps

        if (name := settings.plots.colormap) not in colormaps:
            raise Mistake(("plots", "colormap"), f"unknown colour map. {suggest(name, colormaps)}")


def _with_absolute_paths(settings: Settings, document: Document) -> Settings:
    values = settings.model_dump(mode="json")

    def files(patterns: list[str], key: Key) -> list[str]:
        try:
            return expand(patterns, document.folder(key))
        except InputError as error:
            raise Mistake(key, str(error)) from None

    for name in settings.data.samples():
        key: Key = ("data",) if name == "main" else ("data", name)
        sample = values["data"] if name == "main" else values["data"][name]
        for side in ("inputs", "targets"):
            if sample[side] and sample[side]["files"]:
                sample[side]["files"] = files(sample[side]["files"], (*key, side, "files"))
    if weights := settings.search.initial_weights:
        values["search"]["initial_weights"] = files([weights], ("search", "initial_weights"))[0]
    return Settings.model_validate(values)
