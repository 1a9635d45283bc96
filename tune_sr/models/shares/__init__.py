"""`shares`: the network that divides each hit coarse cell's energy among its fine cells."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from tune_sr.data.statistics.calibration import has_estimated_layers
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import Activation, ModelContext, ModelSettings, sharing_objection
from tune_sr.spec.base import Count, NonNegative, Whole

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
    threshold: NonNegative | None = None
    """For noisy inputs: a cell is computed from this many times its layer's noise on. Fitted by default."""
    energy_weight: NonNegative = 1.0
    """For inputs that are no exact sums: the weight of the hits' and events' energies in training."""

    learning_rates = (3e-3, 3e-2)
    conserves_energy = True

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.shares.network import Shares

        return Shares(self, context)

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        if not_shared := sharing_objection("shares", summary):
            return not_shared
        if not (summary.conserved or has_estimated_layers(summary)):
            return "shares needs the inputs' noise, which this run has not measured. Choose another --out."
        return None
