"""Find the places where a space names users' code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tune_sr.spec.base import is_code, is_object
from tune_sr.spec.data import name_shorthand, sample_key
from tune_sr.spec.document import Key
from tune_sr.spec.functions import name_of
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import draws, training_sections
from tune_sr.spec.training import FUNCTION_KEYS
from tune_sr.support.json_values import Json, strings_in


@dataclass(frozen=True)
class Mention:
    key: Key
    name: str
    arguments: Json | None = None  # its keyword arguments, if they can be checked against its signature
    positional: tuple[str, ...] = ()  # what a function gets before them; a class is made without these


def mentions(settings: Settings) -> Iterator[Mention]:
    for draw in draws(settings.model, ("model",)):
        arguments = dict(name_shorthand(draw.values))
        name = arguments.pop("name", None)
        if is_code(name):
            yield Mention(draw.locate(("name",)), name, arguments)
    for root, section in training_sections(settings).items():
        for draw in draws(section, root):
            for key, positional in FUNCTION_KEYS.items():
                arguments = dict(name_shorthand(draw.values.get(key) or {}))
                if is_code(name := arguments.pop("name", None)):
                    inside = (key, "name") if isinstance(draw.values[key], dict) else (key,)
                    yield Mention(draw.locate(inside), name, arguments, positional)
            optimizer = name_shorthand(draw.values.get("optimizer") or {})
            if is_code(optimizer.get("name")):
                yield Mention(draw.locate(("optimizer", "name")), optimizer["name"])
    if settings.search.metric and is_code(settings.search.metric):
        yield Mention(("search", "metric"), settings.search.metric)
    if is_code(sampler := name_of(settings.search.sampler)):
        yield Mention(("search", "sampler"), sampler)
    if is_code(settings.pruning.criterion):
        yield Mention(("pruning", "criterion"), settings.pruning.criterion)
    for place, name in enumerate(settings.search.callbacks):
        yield Mention(("search", "callbacks", place), name)
    for name, sample in settings.data.by_split().items():
        if sample.dataset:
            path = (*sample_key(name), "dataset", "name")
            yield Mention(path, sample.dataset.name, sample.dataset.model_extra or {})


def object_names(values: Any) -> Iterator[str]:
    """Yield the names of Python callers' objects anywhere in these nested values."""
    return filter(is_object, strings_in(values))
