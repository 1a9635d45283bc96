"""`cnn` for super-resolution: for inputs that are on the fine grid already."""

from typing import TYPE_CHECKING, Literal

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import Activation, ModelContext, ModelSettings, nesting_objection
from tune_sr.spec.base import Count

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class ResidualSettings(ModelSettings):
    """A residual convolutional network on the fine grid."""

    name: Literal["cnn"] = "cnn"
    width: Count = 16
    depth: Count = 2
    """Residual blocks."""
    activation: Activation = "relu"

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.residual.network import Residual

        return Residual(self, context)

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        if not_nested := nesting_objection("cnn", summary):
            return not_nested
        if len(set(summary.targets.layers)) > 1:
            return (
                f"cnn needs fine layers of one size, not {summary.targets}. "
                "Use shares, or name your own model."
            )
        return None
