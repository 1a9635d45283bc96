"""`shares`: the energy-conserving network for super-resolution."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import Activation, ModelContext, ModelSettings, sharing_objection
from tune_sr.spec.base import Count, Whole

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class SharesSettings(ModelSettings):
    """Predicts how each hit coarse cell's energy is shared among its fine cells."""

    name: Literal["shares"] = "shares"
    width: Count = 64
    depth: Count = 2
    """Hidden layers."""
    radius: Annotated[Count, Field(le=8)] = 1
    """The neighbourhood reaches this many coarse cells to each side."""
    reach: Whole = 2
    """The neighbourhood reaches this many layers up and down."""
    activation: Activation = "relu"

    learning_rates = (3e-3, 3e-2)
    conserves_energy = True

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.shares.network import Shares

        return Shares(self, context)

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        return sharing_objection("shares", summary)
