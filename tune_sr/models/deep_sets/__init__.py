"""`deep_sets`: a network for lists of particles, whose order and padding do not matter."""

from typing import TYPE_CHECKING, Literal

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.settings import Activation, ModelContext, ModelSettings, Transform
from tune_sr.spec.base import Count

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class DeepSetsSettings(ModelSettings):
    """One perceptron for every particle, a sum over the particles, and a perceptron on that sum."""

    name: Literal["deep_sets"] = "deep_sets"
    width: Count = 32
    depth: Count = 2
    """Layers that each particle passes."""
    context: bool = True
    """Each of those layers but the first also sees the sum over all particles of the layer before it."""
    batch_norm: bool | Literal["auto"] = "auto"
    """Batch normalisation after each layer that reads a sum. `auto` has it for classes only."""
    transform: Transform = "log"
    """Applied to each input ahead of the standardisation."""
    activation: Activation = "relu"

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.deep_sets.network import DeepSets

        # A sum varies little between events, so a classifier learns far quicker from normalised ones. But the
        # noise of a batch's statistics costs a regression its precision.
        batch_norm = bool(context.summary.classes) if self.batch_norm == "auto" else self.batch_norm
        return DeepSets(self.model_copy(update={"batch_norm": batch_norm}), context)

    @classmethod
    def objection(cls, summary: DataSummary) -> str | None:
        if sets_of(summary):
            return None
        return (
            f"deep_sets needs lists of particles, and the inputs {summary.inputs} have none. "
            "Add some to data.inputs.branch, or use model.name: mlp."
        )


def sets_of(summary: DataSummary) -> list[list[str]]:
    """Return the branches of each set of particles.

    If no list varies in length, the inputs were padded before they were stored. Then the arrays whose first
    axes have the same length are a set.
    """
    if summary.sets:
        return summary.sets
    by_length: dict[int, list[str]] = {}
    for name, shape, size in zip(
        summary.inputs.names, summary.inputs.shapes, summary.inputs.sizes, strict=True
    ):
        if size > 1:
            by_length.setdefault(shape[0], []).append(name)
    return list(by_length.values())
