"""Settings of the `training` section, once its distributions are drawn."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tune_sr.spec.base import Count, Fraction, NonNegative, Positive, Section, fault
from tune_sr.spec.data import name_shorthand
from tune_sr.support.json_values import Json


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
    loss: str | None = None
    """One of the task's losses, by default its first; or file.py:callable."""
    huber_delta: Positive = 1.0
    flips: bool = False
    """Mirror the training images at random. Right only for a detector with that symmetry."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """Mixed precision, on a GPU."""

    def global_batch(self, workers: int) -> int:
        return self.batch_size if isinstance(self.batch_size, int) else self.batch_size[str(workers)]


def with_numbers(values: Json) -> Json:
    """Drawn training values, with the numbers in their own types however they were written: 1e2 epochs."""
    training = Training.model_validate(values)
    return values | {key: value for key, value in training if isinstance(value, int | float)}
