"""The places where a space names users' code."""

from collections.abc import Iterator
from typing import Any

from tune_sr import usercode
from tune_sr.errors import InputError
from tune_sr.spec.base import is_code
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Key
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, draws


def named_code(settings: Settings) -> Iterator[tuple[Key, str, dict[str, Any] | None]]:
    """Each name with its key, and the keyword arguments if it is called with those alone."""
    for values, find in draws(settings.model, ("model",)):
        arguments = dict(name_shorthand(values))
        if is_code(name := arguments.pop("name", None)):
            yield find(("name",)), name, arguments
    for section, root in (
        (settings.training, ("training",)),
        (settings.pruning.training, ("pruning", "training")),
    ):
        for values, find in draws(section, root):
            if is_code(values.get("loss")):
                yield find(("loss",)), values["loss"], None
    if settings.search.metric and is_code(settings.search.metric):
        yield ("search", "metric"), settings.search.metric, None
    for name, sample in settings.data.samples().items():
        if sample.dataset:
            key = ("data", "dataset", "name") if name == "main" else ("data", name, "dataset", "name")
            yield key, sample.dataset.name, sample.dataset.model_extra or {}


def find_code(space: Space) -> dict[str, usercode.Bundle]:
    bundles = {}
    for key, name, _ in named_code(space.settings):
        if name not in bundles:
            try:
                bundles[name] = usercode.find(name, space.document.folder(key))
            except InputError as error:
                raise space.document.error(key, str(error)) from None
    return bundles
