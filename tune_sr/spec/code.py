"""The places where a space names users' code."""

from collections.abc import Iterator
from dataclasses import dataclass

from tune_sr.errors import InputError
from tune_sr.spec import usercode
from tune_sr.spec.base import is_code
from tune_sr.spec.data import name_shorthand, sample_key
from tune_sr.spec.document import Key
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import Space, draws, training_sections
from tune_sr.support.json_values import Json


@dataclass(frozen=True)
class Mention:
    key: Key
    name: str
    arguments: Json | None = None  # its keyword arguments, if it is called with those alone


def mentions(settings: Settings) -> Iterator[Mention]:
    for draw in draws(settings.model, ("model",)):
        arguments = dict(name_shorthand(draw.values))
        name = arguments.pop("name", None)
        if is_code(name):
            yield Mention(draw.locate(("name",)), name, arguments)
    for root, section in training_sections(settings).items():
        for draw in draws(section, root):
            if is_code(draw.values.get("loss")):
                yield Mention(draw.locate(("loss",)), draw.values["loss"])
            optimizer = name_shorthand(draw.values.get("optimizer") or {})
            if is_code(optimizer.get("name")):
                yield Mention(draw.locate(("optimizer", "name")), optimizer["name"])
    if settings.search.metric and is_code(settings.search.metric):
        yield Mention(("search", "metric"), settings.search.metric)
    for name, sample in settings.data.samples().items():
        if sample.dataset:
            key = (*sample_key(name), "dataset", "name")
            yield Mention(key, sample.dataset.name, sample.dataset.model_extra or {})


def find_code(space: Space) -> dict[str, usercode.Bundle]:
    bundles = {}
    for mention in mentions(space.settings):
        if mention.name in bundles:
            continue
        try:
            bundles[mention.name] = usercode.find(mention.name, space.document.folder(mention.key))
        except InputError as error:
            raise space.document.error(mention.key, str(error)) from None
    return bundles
