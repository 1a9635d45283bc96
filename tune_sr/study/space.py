"""Load a space, and check everything that its distributions can draw against its task."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from tune_sr.data.storage.in_memory import with_arrays_as_files
from tune_sr.errors import listing, suggest
from tune_sr.models.settings import UserModelSettings, model_settings
from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code, known_name, validate
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Document, Key, Mistake, read_document
from tune_sr.spec.paths import expand
from tune_sr.spec.quantization import Widths
from tune_sr.spec.settings import EFFICIENCY, Settings
from tune_sr.spec.space import Space, draws, located, training_draws, without_nulls
from tune_sr.spec.training import Training, loss_differences
from tune_sr.support.remote import is_url
from tune_sr.tasks import task_named
from tune_sr.tasks.base import Task
from tune_sr.tasks.defaults import with_defaults

SpaceSource = str | os.PathLike[str] | Mapping[str, Any]


def load_space(source: SpaceSource, assignments: Iterable[str] = ()) -> Space:
    """Read and validate a space. `assignments` are the command line's KEY=VALUE overrides."""
    if isinstance(source, Mapping) and "data" in source:
        source = {**source, "data": with_arrays_as_files(source["data"])}
    document = read_document(source)
    for assignment in assignments:
        document.set(assignment)
    with located(document):
        settings = validate(Settings, document.values)
        with document.blaming(("task",)):
            task = task_named(settings.task)
        _check_draws(settings, task)
        task.check(settings)
        _check_metric(settings, task)
        _check_plots(settings, document)
        if "tolerance" not in settings.pruning.model_fields_set:
            pruning = settings.pruning.model_copy(update={"tolerance": task.default_tolerance(settings)})
            settings = settings.model_copy(update={"pruning": pruning})
        return Space(_with_absolute_paths(settings, document), document)


def completed(space: Space, default_model: str) -> Settings:
    """Return the settings with every default written out. The default model depends on the data."""
    task = task_named(space.settings.task)
    settings = with_defaults(space.settings, task, default_model)
    with located(space.document):
        _check_draws(settings, task)
    return settings


def _check_metric(settings: Settings, task: Task) -> None:
    search = settings.search
    if search.rate is not None and EFFICIENCY not in task.metrics:
        raise Mistake(("search", "rate"), "applies to classification only, which has a background.")
    if is_code(search.metric):
        if search.mode is None:
            raise Mistake(
                ("search", "mode"), "your own metric needs a direction. Add mode: min or mode: max."
            )
        return
    if search.metric:
        try:
            known_name(search.metric, tuple(task.metrics))
        except ValueError as error:
            raise Mistake(("search", "objectives" if search.objectives else "metric"), f"{error}.") from None
    metric = task.search_metric(settings)
    if search.mode not in (None, metric.mode):
        raise Mistake(("search", "mode"), f"{metric.name} is best at its {metric.mode}. Remove 'mode'.")
    if metric.name == "loss":
        _require_one_loss(settings, task)


def _require_one_loss(settings: Settings, task: Task) -> None:
    """Refuse to rank by the loss where its definition varies: the most lenient definition would win."""
    default = {"loss": task.default_loss(settings)}
    first, *others = (default | without_nulls(values) for values in training_draws(settings))
    for key in dict.fromkeys(key for other in others for key in loss_differences(first, other)):
        metrics = [name for name in task.metrics if name != "loss"]
        raise Mistake(
            ("search", "objectives" if settings.search.objectives else "metric"),
            f"training.{key} differs between trials or rounds, so their losses cannot be compared. "
            f"Choose a metric that is the same for all: {listing(metrics, 4)}, or your own.",
        )


def _check_draws(settings: Settings, task: Task) -> None:
    if dist.is_distribution(settings.pruning.training):
        raise Mistake(("pruning", "training"), "must be a mapping of keys. Put the distributions under them.")
    _check_section(settings, task, ("model",), settings.model, _check_model)
    _check_section(settings, task, ("training",), settings.training, _check_dense_training)
    _check_section(settings, task, ("pruning", "training"), settings.pruning.training, _check_later_training)
    if settings.quantization:
        for number in range(settings.rounds + 1):
            check = partial(_check_widths, round_=number)
            _check_section(settings, task, ("quantization",), settings.quantization.of_round(number), check)


def _check_section(
    settings: Settings, task: Task, root: Key, section: Any, check: Callable[[Settings, Task, Any], object]
) -> None:
    for draw in draws(section, root):
        try:
            check(settings, task, draw.values)
        except Mistake as mistake:
            raise Mistake(draw.locate(mistake.key), str(mistake)) from None
    for found in dist.walk(dist.parse(section, root)):
        if settings.search.sampler == "grid" and isinstance(found, dist.Range) and not found.step:
            raise Mistake(found.key, "the grid sampler needs listed values. Use 'grid' or 'int' here.")


def _check_model(settings: Settings, task: Task, values: Any) -> None:
    model = model_settings(task.models, values)
    if isinstance(model, UserModelSettings) and "narrow" in settings.controls.kinds:
        raise Mistake(("name",), "the control 'narrow' needs a built-in model. Remove it from 'controls'.")


def _check_widths(settings: Settings, task: Task, values: Any, round_: int) -> None:
    if not validate(Widths, values).is_learned and settings.bops_of(round_):
        raise Mistake(
            ("bops",),
            f"needs widths that can come down, and round {round_} has none. Set bits: learned, "
            "or write null for that round.",
        )


def _check_training(settings: Settings, task: Task, values: Any) -> Training:
    training, workers = validate(Training, values), settings.resources.workers
    if training.loss is not None and training.loss not in task.losses and not training.has_own_loss:
        advice = f"{suggest(training.loss, task.losses)} Or name your own: file.py:callable."
        raise Mistake(("loss",), f"{training.loss!r} is not a loss for {settings.task}. {advice}")
    if training.class_weights is not None and task.roles.targets != "labels":
        raise Mistake(("class_weights",), "applies to classification only. Remove it.")
    if settings.quantization and training.precision != "float32":
        raise Mistake(("precision",), "fixed point is trained in float32. Remove it, or 'quantization'.")
    if isinstance(training.batch_size, dict) and str(workers) not in training.batch_size:
        raise Mistake(("batch_size",), f"has no size for resources.workers = {workers}. Add one.")
    return training


def _check_dense_training(settings: Settings, task: Task, values: Any) -> None:
    pruning, epochs = settings.pruning, _check_training(settings, task, values).epochs
    if epochs < pruning.kept_epoch:
        raise Mistake(("epochs",), f"ends before pruning.rewind_epoch ({pruning.rewind_epoch}). Lower that.")
    if epochs:
        return
    is_own = all(is_code(name_shorthand(one.values).get("name")) for one in draws(settings.model, ("model",)))
    if not (is_own or settings.search.weights_file):
        raise Mistake(
            ("epochs",), "0 needs trained weights. Add search.initial_weights, or train for longer."
        )
    if pruning.gradual and pruning.training.get("epochs") is None:
        raise Mistake(("epochs",), "pruning.gradual needs epochs to prune in. Set pruning.training.epochs.")


def _check_later_training(settings: Settings, task: Task, values: Any) -> None:
    if not _check_training(settings, task, values).epochs and settings.pruning.gradual:
        raise Mistake(("epochs",), "pruning.gradual needs epochs to prune in. Give 1 or more.")


def _check_plots(settings: Settings, document: Document) -> None:
    if settings.plots.style:
        from tune_sr.support.plot_style import style_named

        with document.blaming(("plots", "style")):
            style_named(settings.plots.style)
    if "colormap" in settings.plots.model_fields_set:
        from matplotlib import colormaps

        if (name := settings.plots.colormap) not in colormaps:
            raise Mistake(("plots", "colormap"), f"unknown colour map. {suggest(name, colormaps)}")


def _with_absolute_paths(settings: Settings, document: Document) -> Settings:
    values = settings.model_dump(mode="json")

    def files(patterns: list[str], key: Key) -> list[str]:
        with document.blaming(key):
            return expand(patterns, document.folder(key))

    for key, patterns in settings.data.file_lists():
        section: Any = values
        for name in key[:-1]:
            section = section[name]
        section["files"] = files(patterns, key)
    if (style := settings.plots.style) and style.endswith(".mplstyle"):
        values["plots"]["style"] = files([style], ("plots", "style"))[0]
    if weights := settings.search.weights_file:
        if is_url(weights):
            raise Mistake(("search", "initial_weights"), "must be a local file. Download it first.")
        values["search"]["initial_weights"]["file"] = files([weights], ("search", "initial_weights"))[0]
    return Settings.model_validate(values)
