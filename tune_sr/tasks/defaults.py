"""Fill in the values that a space leaves to the task and to the model."""

from typing import Any

from tune_sr.models.settings import LEARNING_RATES
from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Key
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import without_nulls
from tune_sr.spec.training import MODELS_OPTIMIZER, Training
from tune_sr.support.json_values import Json
from tune_sr.tasks.base import Task

_LEFT_TO_THE_MODEL: Json = {"lr": None, "schedule": "constant", "warmup": 0.0}  # by configure_optimizers


def with_defaults(settings: Settings, task: Task, default_model: str) -> Settings:
    """Return the settings with every key of `model` and `training` filled in.

    A stored run's settings go through this too, and so gain the keys that have been added since.
    """

    def complete_model(section: Any, _: Key) -> Json:
        section = {"name": default_model} | without_nulls(name_shorthand(section))
        if dist.is_distribution(section["name"]) or is_code(section["name"]):
            return section
        return task.models[section["name"]].model_validate({}).model_dump(mode="json") | section

    model = dist.map_options(settings.model, (), complete_model)
    first_model = _middle(model)["name"]
    defaults = _training_defaults(task, first_model) | {"loss": task.default_loss(settings)}
    if settings.search.sampler == "grid":
        defaults["lr"] = _middle(defaults["lr"])

    def complete_training(section: Any, _: Key) -> Json:
        if name_shorthand(section.get("optimizer") or {}).get("name") == MODELS_OPTIMIZER:
            return defaults | _LEFT_TO_THE_MODEL | without_nulls(section)
        return defaults | without_nulls(section)

    training = dist.map_options(settings.training, (), complete_training)
    return settings.model_copy(update={"model": model, "training": training})


def _middle(values: Any) -> Any:
    return dist.values_at(dist.parse(values, ()), {})


def _training_defaults(task: Task, model: str) -> Json:
    """Return the default `training` section, in which only the learning rate is searched."""
    rates = task.models[model].learning_rates if model in task.models else LEARNING_RATES
    fixed = Training().model_dump(mode="json")
    return fixed | {"optimizer": "adamw", "lr": {"loguniform": list(rates)}}
