"""Settings of one trial: the `model` and `training` sections, once their distributions are drawn."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tune_sr.spec.base import Count, Fraction, NonNegative, Positive, Section, Whole, fault, known_name
from tune_sr.spec.data import name_shorthand

LOSSES = {"super_resolution": ("l1", "mse", "huber"), "classification": ("cross_entropy",)}
Activation = Literal["relu", "silu"]
Transform = Literal["log", "sqrt", "linear"]


class SharesSettings(Section):
    """Predicts how each lit coarse cell's energy is shared among its fine cells."""

    name: Literal["shares"] = "shares"
    width: Count = 64
    depth: Count = 2
    """Hidden layers."""
    radius: Annotated[Count, Field(le=8)] = 1
    """The neighbourhood reaches this many coarse cells to each side."""
    reach: Whole = 2
    """The neighbourhood reaches this many layers up and down."""
    activation: Activation = "relu"


class ResidualSettings(Section):
    """A residual convolutional network on the fine grid."""

    name: Literal["cnn"] = "cnn"
    width: Count = 16
    depth: Count = 2
    """Residual blocks."""
    activation: Activation = "relu"


class PerceptronSettings(Section):
    name: Literal["mlp"] = "mlp"
    widths: list[Count] = Field(default_factory=lambda: [128, 64])
    dropout: Fraction = 0.0
    transform: Transform = "log"
    """Applied to the cells' values ahead of the standardisation."""
    activation: Activation = "relu"


class ConvClassifierSettings(Section):
    name: Literal["cnn"] = "cnn"
    width: Count = 16
    depth: Count = 3
    """Convolutions. Each halves the image, and each after the first doubles the width."""
    dropout: Fraction = 0.0
    transform: Transform = "log"
    activation: Activation = "relu"


class UserModelSettings(Section):
    """A callable that returns an nn.Module. The other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    name: str


MODELS: dict[str, dict[str, type[Section]]] = {
    "super_resolution": {"shares": SharesSettings, "cnn": ResidualSettings},
    "classification": {"mlp": PerceptronSettings, "cnn": ConvClassifierSettings},
}


class Optimizer(Section):
    name: Literal["adam", "adamw", "sgd"]
    momentum: Fraction = 0.9
    """SGD's momentum, or Adam's first beta."""
    beta2: Fraction = 0.999
    nesterov: bool = False

    @model_validator(mode="after")
    def _applies(self) -> Self:
        if self.nesterov and (self.name != "sgd" or not self.momentum):
            raise fault("nesterov", "applies to sgd with momentum only")
        if self.name == "sgd" and "beta2" in self.model_fields_set:
            raise fault("beta2", "applies to adam and adamw only")
        return self


def _loss_name(name: str) -> str:
    return known_name(name, sum(LOSSES.values(), ()))


class Training(Section):
    epochs: Count = 12
    batch_size: Count | dict[Annotated[str, Field(pattern=r"^[1-9]\d*$")], Count] = 32
    """Events in a step, over all workers; or a mapping from the number of workers to that."""
    optimizer: Annotated[
        Optimizer,
        BeforeValidator(name_shorthand, json_schema_input_type=Optimizer | Literal["adam", "adamw", "sgd"]),
    ] = Optimizer(name="adamw")
    lr: Positive = 0.003
    weight_decay: NonNegative = 0.0
    schedule: Literal["linear", "cosine", "one_cycle", "constant"] = "linear"
    warmup: Fraction = 0.03
    """The fraction of the training over which the learning rate rises from zero."""
    clip_norm: Positive | None = None
    """Scale the gradient down to this norm where it is larger."""
    loss: Annotated[str, AfterValidator(_loss_name)] = "l1"
    huber_delta: Positive = 1.0
    flips: bool = False
    """Mirror the training images at random. Right only for a detector with that symmetry."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Mixed precision, on a GPU."""

    def global_batch(self, workers: int) -> int:
        return self.batch_size if isinstance(self.batch_size, int) else self.batch_size[str(workers)]


def training_defaults(task: str, model_name: str) -> dict[str, Any]:
    """The values of the keys that a space leaves out. The learning rate is searched."""
    rates = [3e-3, 3e-2] if model_name == "shares" else [3e-4, 1e-2]
    fixed = Training().model_dump(mode="json")
    return fixed | {"optimizer": "adamw", "loss": LOSSES[task][0], "lr": {"loguniform": rates}}


def with_numbers(config: dict[str, Any]) -> dict[str, Any]:
    """Drawn values, with the training's numbers in their own types however they were written: 1e2 epochs."""
    typed = {
        key: value
        for key, value in Training.model_validate(config["training"])
        if isinstance(value, int | float)
    }
    return config | {"training": config["training"] | typed}
