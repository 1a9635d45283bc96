"""The settings of built-in models, and the checks of whether a model suits the data."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import ConfigDict

from tune_sr.data.layout import blocks
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.base import Section, known_name, validate
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Mistake

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel

Activation = Literal["relu", "silu"]
Transform = Literal["log", "sqrt", "linear", "robust"]
LEARNING_RATES = (3e-4, 1e-2)  # searched where a space gives none


@dataclass(frozen=True)
class ModelContext:
    """The data and the task that a model is built for."""

    summary: DataSummary
    periodic: Sequence[str]
    outputs: int  # how many numbers the model returns for an event


class ModelSettings(Section):
    """The `model` section of a built-in model, once its distributions are drawn."""

    name: str
    learning_rates: ClassVar[tuple[float, float]] = LEARNING_RATES
    conserves_energy: ClassVar[bool] = False
    is_sampler: ClassVar[bool] = False  # whether it builds a `network.Sampler`

    @abstractmethod
    def build(self, context: ModelContext) -> "BuiltInModel": ...

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        """Return the reason why this model cannot be used on this data, or None if it can."""
        return None

    @property
    def widest(self) -> int:
        """The width that the control `narrow` lowers."""
        return self.model_dump()["width"]

    def narrowed(self, widest: int) -> Self:
        return self.model_copy(update={"width": widest})


class UserModelSettings(Section):
    """A callable that returns an nn.Module. The other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    name: str


BuiltIns = Mapping[str, type[ModelSettings]]  # by name


def model_settings(built_ins: BuiltIns, values: Any) -> ModelSettings | UserModelSettings:
    """Validate a drawn `model` section. Without a name, it describes the first built-in model."""
    values = name_shorthand(values)
    if not isinstance(values, dict):
        raise Mistake((), "must be a mapping of keys to values, or a model's name.")
    name = next(iter(built_ins)) if values.get("name") is None else values["name"]
    try:
        known_name(name, tuple(built_ins))
    except ValueError as error:
        raise Mistake(("name",), f"{error}.") from None
    return validate(built_ins[name], values) if name in built_ins else validate(UserModelSettings, values)


def nesting_objection(name: str, summary: DataSummary) -> str | None:
    """Return an error message unless each coarse cell covers a whole number of fine cells."""
    if blocks(summary.inputs, summary.targets) is not None:
        return None
    return (
        f"{name} needs each coarse cell to cover a whole number of fine cells, and the inputs "
        f"{summary.inputs} and the targets {summary.targets} do not nest. "
        "Check that the two are not swapped, or name your own model."
    )


def sharing_objection(name: str, summary: DataSummary) -> str | None:
    """Return an error message unless each coarse cell can be divided into fine cells."""
    if not_nested := nesting_objection(name, summary):
        return not_nested
    if summary.targets.size == summary.inputs.image.size:
        return (
            f"{name} has nothing to divide: the inputs {summary.inputs} and the targets "
            f"{summary.targets} are on the same grid. Use model.name: cnn."
        )
    return None
