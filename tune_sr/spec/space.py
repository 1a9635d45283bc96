"""A parsed search space, and the distributions and numbers of trials of its rounds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tune_sr.spec import distributions as dist
from tune_sr.spec.base import is_code
from tune_sr.spec.document import Document, Key, Mistake
from tune_sr.spec.settings import Settings
from tune_sr.support.json_values import Json

MAX_DISTRIBUTIONS = 200


@dataclass(frozen=True)
class Space:
    settings: Settings
    document: Document

    @property
    def written(self) -> Json:
        """The values that the user wrote, with shorthands expanded and without any default."""
        return Settings.model_validate(self.document.values).model_dump(mode="json", exclude_unset=True)


class Draw(NamedTuple):
    """One draw of a section's values. `locate` maps a key within them to its key in the file."""

    values: Any
    locate: Callable[[Key], Key]


@contextmanager
def located(document: Document) -> Iterator[None]:
    """Add the file and the line to a `Mistake`."""
    try:
        yield
    except Mistake as mistake:
        raise document.error(mistake.key, str(mistake)) from None


def search_tree(settings: Settings, round_: int, epochs: int | None = None) -> Json:
    """Return the parsed sections that a round searches. Only round 0 searches the model."""
    sections = {"model": settings.model, "training": settings.training}
    if round_:
        changes = without_nulls(settings.pruning.training)
        sections = {"training": dist.map_options(settings.training, (), lambda own, _: own | changes)}
    if epochs is not None:
        sections["training"] = dist.map_options(
            sections["training"], (), lambda own, _: own | {"epochs": epochs}
        )
    if settings.quantization:
        sections["quantization"] = settings.quantization.of_round(round_)
    return {name: dist.parse(section, (name,)) for name, section in sections.items()}


def trial_count(settings: Settings, round_: int) -> int:
    given = settings.pruning.trials if round_ else settings.search.trials
    if given is not None:
        return given[round_ - 1] if isinstance(given, list) else given
    tree = search_tree(settings, round_)
    if isinstance(tree["training"], dict) and tree["training"].get("epochs") == 0:
        tree = tree | {"training": {}}  # none of its values would make a difference
    found = list(dist.walk(tree))
    everything = settings.search.sampler == "grid"
    if everything or not found or any(isinstance(d, dist.Choice) and d.grid for d in found):
        return dist.grid_size(tree, everything)
    return 4 if round_ else 8


def trial_counts(settings: Settings) -> list[int]:
    """Return the number of trials in each round."""
    return [trial_count(settings, number) for number in range(settings.rounds + 1)]


def draws(section: Any, root: Key) -> Iterator[Draw]:
    """Yield draws of a section that together reach every option and every bound."""
    tree = dist.parse(section, root)
    if sum(1 for _ in dist.walk(tree)) > MAX_DISTRIBUTIONS:
        raise Mistake(root, f"holds more than {MAX_DISTRIBUTIONS} distributions. Search fewer values.")
    for point in ({}, *dist.extremes(tree)):
        yield Draw(dist.values_at(tree, point), partial(dist.written_key, tree, point, root))


def training_draws(settings: Settings) -> Iterator[Json]:
    """Yield the middle and the corners of the training values, for round 0 and for the later rounds."""
    for number in range(min(settings.rounds, 1) + 1):
        tree = search_tree(settings, number)["training"]
        for point in ({}, *dist.extremes(tree)):
            yield dist.values_at(tree, point)


def training_sections(settings: Settings) -> dict[Key, Json]:
    return {("training",): settings.training, ("pruning", "training"): settings.pruning.training}


def without_nulls(section: Json) -> Json:
    if is_code(section.get("name")):  # None may be the argument that a user's model wants
        return section
    return {name: value for name, value in section.items() if value is not None}
