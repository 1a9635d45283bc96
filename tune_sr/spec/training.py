"""Settings of the `training` section, once its distributions are drawn."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from tune_sr.errors import suggest
from tune_sr.spec.base import Count, Fraction, NonNegative, Positive, Section, Whole, fault, is_code
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.functions import OwnOrNamed, among, lone_name, name_of
from tune_sr.support.json_values import Json

BuiltInOptimizer = Literal["adam", "adamw", "sgd"]
# The keys that may name a user's function, with what that is called with ahead of its own arguments.
FUNCTION_KEYS = {"loss": ("output", "target"), "step": ("model", "batch"), "schedule": ("fraction",)}
LOSS_KEYS = ("loss", "class_weights", "huber_delta")  # the keys that define the validation loss
# The names that stand for the model's own methods, as a LightningModule has them.
MODELS_STEP, MODELS_OPTIMIZER = "training_step", "configure_optimizers"


class Optimizer(Section):
    name: BuiltInOptimizer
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


class UserOptimizer(Section):
    """Any optimiser, such as torch.optim:RMSprop or your own. The other keys are its keyword arguments."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not is_code(self.name):
            advice = suggest(self.name, get_args(BuiltInOptimizer))
            raise fault(
                "name", f"unknown name {self.name!r}. {advice} Or name any, as in torch.optim:RMSprop"
            )
        if "lr" in (self.model_extra or {}):
            raise fault("lr", "the schedule sets it. Move it to training.lr")
        return self


class ModelsOptimizer(Section):
    """What the model's own configure_optimizers returns. It is the default for a model that has one."""

    name: Literal["configure_optimizers"]
    lr_factor: Positive = 1.0
    """A factor on its learning rates."""
    scheduler: bool = True
    """Whether its schedulers are used."""


def _optimizer_kind(value: Any) -> str:
    name = value.get("name") if isinstance(value, dict) else getattr(value, "name", None)
    if name == MODELS_OPTIMIZER:
        return "models"
    return "user" if isinstance(name, str) and name not in get_args(BuiltInOptimizer) else "built_in"


class Training(Section):
    epochs: Whole = 12
    """0 leaves the weights as they are."""
    batch_size: Count | dict[Annotated[str, Field(pattern=r"^[1-9]\d*$")], Count] = 32
    """Events in a step, over all workers; or a mapping from the number of workers to that."""
    optimizer: Annotated[
        Annotated[Optimizer, Tag("built_in")]
        | Annotated[UserOptimizer, Tag("user")]
        | Annotated[ModelsOptimizer, Tag("models")],
        Discriminator(_optimizer_kind),
        BeforeValidator(
            name_shorthand, json_schema_input_type=Optimizer | UserOptimizer | ModelsOptimizer | str
        ),
    ] = Optimizer(name="adamw")
    lr: Positive = 0.003
    weight_decay: NonNegative = 0.0
    l1: NonNegative = 0.0
    """Add this factor times the sum of the weights' absolute values to the loss that is minimised."""
    schedule: Annotated[OwnOrNamed, among("linear", "cosine", "one_cycle", "constant")] = "linear"
    """linear, cosine, one_cycle or constant; or file.py:callable, from the fraction done to a factor."""
    warmup: Fraction = 0.03
    """The fraction of the training over which the learning rate rises from zero."""
    clip_norm: Positive | None = None
    """Scale the gradient down to this norm where it is larger."""
    loss: OwnOrNamed | None = None
    """One of the task's losses, by default its first; or file.py:callable, which may have arguments."""
    step: Annotated[OwnOrNamed, among(MODELS_STEP)] | Literal[False] | None = None
    """Your own step(model, batch). The default is the model's training_step, if any; false ignores that."""
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    """A factor on the loss of each class, by its code or name. `balanced` makes all classes count alike."""
    huber_delta: Positive = 1.0
    flips: bool = False
    """Mirror the training images at random, along those axes in which the events are symmetric."""
    precision: Literal["float32", "tf32", "bfloat16", "float16"] = "float32"
    """On a GPU: TF32 in matrix products and convolutions, or mixed precision."""

    @model_validator(mode="after")
    def _leaves_decay_to_the_model(self) -> Self:
        if isinstance(self.optimizer, ModelsOptimizer) and self.weight_decay:
            raise fault(
                "weight_decay",
                "the model's configure_optimizers sets it. Remove it, or set training.optimizer",
            )
        return self

    def fine_tuned(self, factor: float) -> "Training":
        """Return these settings with a constant learning rate, at a multiple of theirs."""
        changes: dict[str, Any] = {"lr": self.lr * factor}
        if isinstance(own := self.optimizer, ModelsOptimizer):
            slow = ModelsOptimizer(name=own.name, lr_factor=own.lr_factor * factor, scheduler=False)
            changes = {"optimizer": slow}
        return self.model_copy(update=changes | {"schedule": "constant"})

    @property
    def loss_name(self) -> str | None:
        return None if self.loss is None else name_of(self.loss)

    @property
    def has_own_loss(self) -> bool:
        return is_code(self.loss_name)

    def global_batch(self, workers: int) -> int:
        return self.batch_size if isinstance(self.batch_size, int) else self.batch_size[str(workers)]


def with_numbers(values: Json) -> Json:
    """Return drawn training values with each number in its declared type, so that 1e2 epochs is 100."""
    training = Training.model_validate(values)
    numbers = {key: value for key, value in training if isinstance(value, int | float)}
    if isinstance(training.optimizer, ModelsOptimizer) and values.get("lr") is None:
        del numbers["lr"]  # the rate is the model's own
    return values | numbers


def loss_definition(values: Json) -> Json:
    """Return those of a drawn `training` section's values that define the validation loss."""
    found = {key: lone_name(values.get(key, Training.model_fields[key].default)) for key in LOSS_KEYS}
    return found if found["loss"] == "huber" else found | {"huber_delta": None}


def loss_differences(one: Json, other: Json) -> list[str]:
    first, second = loss_definition(one), loss_definition(other)
    return [key for key in LOSS_KEYS if first[key] != second[key]]


def same_loss(one: Json, other: Json) -> bool:
    return not loss_differences(one, other)
