"""`cnn` for a few numbers from each event: strided convolutions."""

from typing import TYPE_CHECKING, Literal

from tune_sr.models.settings import Activation, ModelContext, ModelSettings, Transform
from tune_sr.spec.base import Count, Fraction

if TYPE_CHECKING:
    from tune_sr.models.network import BuiltInModel


class ConvNetSettings(ModelSettings):
    """Strided convolutions, with the layers as channels."""

    name: Literal["cnn"] = "cnn"
    width: Count = 16
    depth: Count = 3
    """Convolutions. Each halves the image, and each after the first doubles the width."""
    dropout: Fraction = 0.0
    transform: Transform = "log"
    activation: Activation = "relu"

    def build(self, context: ModelContext) -> "BuiltInModel":
        from tune_sr.models.conv.network import ConvNet

        return ConvNet(self, context)
