"""The base of all settings: refuse unknown keys, and reword pydantic's errors for users."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from tune_sr.errors import suggest
from tune_sr.spec.distributions import is_distribution
from tune_sr.spec.document import MODULE, OBJECT, Key, Mistake


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_NUMBER = BeforeValidator(_not_bool)
Number = Annotated[float, _NUMBER]
Whole = Annotated[int, Field(ge=0), _NUMBER]
Count = Annotated[int, Field(gt=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Proper = Annotated[float, Field(gt=0, lt=1), _NUMBER]


def fault(key: str, message: str) -> PydanticCustomError:
    """Return an error, for a validator to raise, that points at one key of its section."""
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


def is_code(name: object) -> bool:
    """Return whether a value names users' code: file.py:callable or package.module:callable."""
    return isinstance(name, str) and re.fullmatch(r".+:[^\W\d][\w.]*", name) is not None


def is_object(name: object) -> bool:
    """Return whether a name stands for an object that a Python caller has put into the space."""
    return isinstance(name, str) and name.startswith((OBJECT, "__main__:")) and is_code(name)


def is_built_module(name: object) -> bool:
    """Return whether a name stands for a network that a Python caller has given with its weights."""
    return is_object(name) and str(name).endswith(MODULE)


def known_name(name: Any, valid: tuple[str, ...]) -> str:
    if name not in valid and not is_code(name):
        raise ValueError(f"unknown name {name!r}. {suggest(name, valid)} Or name your own: file.py:callable")
    return name


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    removed_keys: ClassVar[dict[str, str]] = {}  # each with what holds now

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        """Refuse unknown keys first, since a misspelt key also looks missing. Drop nulls, for the default."""
        if not isinstance(values, dict) or cls.model_config["extra"] == "allow":
            return values
        for name in values:
            if name in cls.removed_keys:
                raise fault(name, f"this key no longer exists, so delete it. {cls.removed_keys[name]}")
            if name not in cls.model_fields:
                raise fault(name, f"unknown key. {suggest(name, cls.model_fields)}")
        return {name: value for name, value in values.items() if value is not None}


S = TypeVar("S", bound=Section)


def validate(section: type[S], values: Any) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        found = [(_written(item, values), item) for item in error.errors()]
        inside, item = max(found, key=lambda pair: len(pair[0]))  # of a union's errors, the deepest fits best
        raise Mistake(inside, _wording(item)) from None


def _written(item: Any, values: Any) -> Key:
    """Return an error's key, without the labels that pydantic adds for the members of unions."""
    key: list[str | int] = []
    for part in item["loc"]:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and type(part) is int):
            key.append(part)
            values = values[part]
    if item["type"] == "missing":
        key.append(item["loc"][-1])
    if item["type"] == "at_key":
        key.extend(item["ctx"]["key"].split("."))
    return tuple(key)


def _wording(item: Any) -> str:
    given = item["input"]
    if item["type"] == "missing":
        return "this key is required. Add it."
    if item["type"] in ("at_key", "value_error"):
        return item["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if is_distribution(given):
        return (
            "a distribution is not allowed here. Only values under 'model' and 'training', "
            "and the widths under 'quantization', are searched."
        )
    if item["type"] == "literal_error":
        return f"unknown name {given!r}. " + suggest(given, re.findall(r"'([^']*)'", item["ctx"]["expected"]))
    if item["type"] in ("model_type", "dict_type"):
        return f"must be a mapping of keys to values, not {given!r:.60}."
    message = re.sub(r"^(Input|Value|List) should", "must", item["msg"]).split(", ")[0]
    return f"{message.removesuffix(' after validation')}, but it is {given!r:.60}."
