"""Define plain JSON values, and the base class of the typed records that are stored as JSON."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

Json = dict[str, Any]


def finite(value: Any) -> Any:
    """Replace NaN and infinity with None at any depth, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings at any depth, apart from the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _nan_if_undefined(value: Any) -> Any:
    return math.nan if finite(value) is None else value


# A measured number. One that is not finite is NaN, both before and after it has been stored.
Measured = Annotated[int | float, BeforeValidator(_nan_if_undefined)]


class Record(BaseModel):
    """An immutable record that is stored as JSON. A field that is added later needs a default."""

    model_config = ConfigDict(frozen=True, extra="forbid")
