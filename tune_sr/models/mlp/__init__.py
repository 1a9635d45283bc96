"""`mlp`: a perceptron on all cells of an event."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from tune_sr.models.settings import Activation, ModelContext, ModelSettings, Transform
from tune_sr.spec.base import Count, Fraction

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class PerceptronSettings(ModelSettings):
    """A perceptron on all cells."""

    name: Literal["mlp"] = "mlp"
    widths: list[Count] = Field(default_factory=lambda: [128, 64])
    dropout: Fraction = 0.0
    transform: Transform = "log"
    """Applied to the cells' values ahead of the standardisation."""
    standardize: Literal["auto", "each", "all"] = "auto"
    """One scale for each input, or one for all. `auto` is `each` for a table, and `all` for images."""
    activation: Activation = "relu"

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.mlp.network import Perceptron

        return Perceptron(self, context)

    @property
    def widest(self) -> int:
        return max(self.widths, default=1)

    def narrowed(self, widest: int) -> Self:
        widths = [max(1, round(width * widest / self.widest)) for width in self.widths]
        return self.model_copy(update={"widths": widths})
