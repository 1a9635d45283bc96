"""`splits`: the network that draws a random shower, and conserves its energy."""

from typing import TYPE_CHECKING, Literal

from tune_sr.data.layout import parts_per_cell
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import Activation, ModelContext, ModelSettings, sharing_objection
from tune_sr.spec.base import Count

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class SplitsSettings(ModelSettings):
    """Halves each nonzero cell repeatedly, and samples how its energy is divided each time."""

    name: Literal["splits"] = "splits"
    width: Count = 48
    depth: Count = 3
    """Hidden layers."""
    activation: Activation = "silu"

    learning_rates = (3e-3, 2e-2)
    conserves_energy = True
    is_sampler = True

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.splits.network import SplitsNetwork

        return SplitsNetwork(self, context)

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        if not_shared := sharing_objection("splits", summary):
            return not_shared
        if not summary.conserved:
            return (
                "splits conserves energy, but the targets do not sum to the inputs (they are off by "
                f"{summary.mismatch:.1%} of the energy). Use model.name: shares, or inputs without noise."
            )
        if parts_per_cell(summary.inputs, summary.targets) > 1:
            return (
                f"splits cannot divide a cell's energy among the targets {summary.targets}. "
                "Use model.name: shares, or name one image as the target."
            )
        (lowest,) = summary.fitted["lowest"]
        if lowest < 0:
            return (
                f"splits draws no negative energies, and the targets go down to {lowest:.3g}. "
                "Use targets without noise, or model.name: shares."
            )
        return None
