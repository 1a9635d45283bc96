"""Settings that name a function or a class, alone or with keyword arguments beside the name."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, model_validator

from tune_sr.spec.base import Section, fault, is_code, known_name
from tune_sr.support.json_values import Json


class UserFunction(Section):
    """Your own code, named as file.py:callable. The other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="after")
    def _names_code(self) -> Self:
        if self.arguments and not is_code(self.name):
            raise fault(
                next(iter(self.arguments)),
                f"{self.name!r} takes no arguments here. Only your own file.py:callable does",
            )
        return self

    @property
    def arguments(self) -> Json:
        return self.model_extra or {}


def lone_name(value: Any) -> Any:
    """Return `{name: x}` as `x`, so that the two spellings are one setting."""
    return value["name"] if isinstance(value, dict) and value.keys() == {"name"} else value


OwnOrNamed = Annotated[str | UserFunction, BeforeValidator(lone_name)]


def among(*built_in: str) -> AfterValidator:
    """Return a validator that refuses a name which is neither built in nor the user's code."""
    return AfterValidator(
        lambda setting: known_name(setting, built_in) if isinstance(setting, str) else setting
    )


def name_of(setting: str | UserFunction) -> str:
    return setting if isinstance(setting, str) else setting.name


def arguments_of(setting: str | UserFunction) -> Json:
    return {} if isinstance(setting, str) else setting.arguments
