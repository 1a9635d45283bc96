"""Find the branches of `data.conditions`: the numbers that a model sees beside the coarse image."""

from collections.abc import Sequence

from tune_sr.data.selection.cuts import Branches
from tune_sr.data.selection.request import Request
from tune_sr.data.storage.cache import Cached, cached
from tune_sr.errors import InputError, listing

KEY = "data.conditions"
_MOST_NUMBERS = 64  # in an event


def cached_conditions(
    names: Sequence[str], branches: Branches, kept: Cached | None, images: Sequence[Cached]
) -> Cached:
    """Return the conditions of the events that pass the cut. `images` are their inputs and their targets."""
    if repeated := [name for name in names if any(name in side.layout.names for side in images)]:
        raise InputError(f"{KEY}: {listing(repeated)} is among the inputs or the targets. Take it out.")
    source = branches.holding(names, KEY).model_copy(update={"branch": list(names)})
    conditions = cached(Request(source, "conditions", KEY), kept)
    if conditions.layout.size > _MOST_NUMBERS:
        raise InputError(
            f"{KEY}: {conditions.layout} has {conditions.layout.size:,} numbers in an event, over the limit "
            f"of {_MOST_NUMBERS}. Name a few numbers, such as the incident energy and angle."
        )
    if len(conditions) != len(images[0]):
        raise InputError(f"{KEY}: there are {len(conditions)} entries for {len(images[0])} events.")
    return conditions
