"""The optimiser and the learning-rate schedulers that a model's own `configure_optimizers` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tune_sr.errors import InputError, suggest
from tune_sr.models.losses import ModelWithLoss
from tune_sr.models.trained_loss import loss_parameters
from tune_sr.spec.training import ModelsOptimizer, Training
from tune_sr.spec.usercode import Code
from tune_sr.training.clock import Clock
from tune_sr.training.lightning import Attachment
from tune_sr.training.optimizer import ScheduledOptimizer, State, make_optimizer, plain_state
from tune_sr.training.terms import TAKEN_IN_TRAINING, term_name


@dataclass(frozen=True)
class _Scheduling:
    """A scheduler with its options, which have Lightning's names and defaults."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    reduce_on_plateau: bool = False
    strict: bool = True
    name: str | None = None

    @property
    def is_monitoring(self) -> bool:
        return self.reduce_on_plateau or isinstance(self.scheduler, ReduceLROnPlateau)


class ConfiguredOptimizer(ScheduledOptimizer):
    """The groups' rates are the model's own, and its schedulers move them.

    What the space states is a factor on those rates, which is applied only while the optimiser steps.
    """

    def __init__(self, model: nn.Module, training: Training, of_step: Sequence[Tensor], clock: Clock) -> None:
        settings = training.optimizer
        assert isinstance(settings, ModelsOptimizer)
        with Attachment(model, clock)():
            optimizer, self._schedulings = _parsed(model.configure_optimizers())  # type: ignore[operator]
        first = optimizer.param_groups[0]
        rate = float(first.get("max_lr", first.get("initial_lr", first["lr"])))
        if not settings.scheduler:
            self._schedulings = []
            for group in optimizer.param_groups:
                group["lr"] = group.get("max_lr", group.get("initial_lr", group["lr"]))
        if of_step and self._schedulings:
            raise InputError(
                "your step or loss has parameters of its own, which the scheduler of the model's "
                "configure_optimizers does not know. Move them into the model, or set training.optimizer."
            )
        if of_step:
            optimizer.add_param_group({"params": list(of_step), "lr": rate, "weight_decay": 0.0})
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        super().__init__([optimizer], [*trainable, *of_step], training.lr)
        is_stated = "lr" in training.model_fields_set and rate > 0
        self._scale = settings.lr_factor * (training.lr / rate if is_stated else 1.0)
        self._full, self._clock, self._own = training.lr, clock, list[Any]()
        self.lr = rate * self._scale

    def set_learning_rate(self, lr: float) -> None:
        self._own = [group["lr"] for group in self._groups()]
        for group, own in zip(self._groups(), self._own, strict=True):
            group["lr"] = own * (self._scale * (lr / self._full))
        self.lr = float(self._groups()[0]["lr"])

    def after_step(self) -> None:
        for group, own in zip(self._groups(), self._own, strict=True):
            group["lr"] = own
        for one in self._schedulings:
            if one.interval == "step" and not (self._clock.batch + 1) % one.frequency:
                one.scheduler.step()

    def after_epoch(self, columns: Mapping[str, Any]) -> None:
        for one in self._schedulings:
            if one.interval == "epoch" and not (self._clock.epoch + 1) % one.frequency:
                one.scheduler.step(*([_monitored(str(one.monitor), columns)] if one.is_monitoring else []))

    def state(self) -> State:
        states = (one.scheduler.state_dict().items() for one in self._schedulings)
        return super().state() + [plain_state({k: v for k, v in one if not callable(v)}) for one in states]

    def load(self, state: State) -> None:
        for one, own in zip(self._schedulings, state[1:], strict=True):
            one.scheduler.load_state_dict(one.scheduler.state_dict() | own)
        super().load(state[:1])


def optimizer_of(trainee: ModelWithLoss, training: Training, code: Code, clock: Clock) -> ScheduledOptimizer:
    """Return the optimiser that the space names, which may be the model's own."""
    if isinstance(training.optimizer, ModelsOptimizer):
        return ConfiguredOptimizer(trainee.model, training, loss_parameters(trainee), clock)
    return make_optimizer(trainee.model, training, code, loss_parameters(trainee))


def _parsed(returned: Any) -> tuple[Any, list[_Scheduling]]:
    """Read any of the forms in which Lightning takes one optimiser and its schedulers."""
    is_list = isinstance(returned, list | tuple)
    if is_list and len(returned) == 1:
        return _parsed(returned[0])
    optimizers, schedulers, monitor = [returned], [], None
    if is_list and len(returned) == 2 and isinstance(returned[0], list | tuple):
        optimizers, schedulers = returned
    elif isinstance(returned, Mapping):
        optimizers, schedulers = [returned.get("optimizer")], returned.get("lr_scheduler") or []
        monitor = returned.get("monitor")
    if len(optimizers) != 1 or not hasattr(optimizers[0], "param_groups"):
        raise InputError(
            "the model's configure_optimizers must return one optimiser, alone or with its schedulers. "
            "For parts with rates of their own, give that one several parameter groups."
        )
    listed = schedulers if isinstance(schedulers, list | tuple) else [schedulers]
    return optimizers[0], [_scheduling(one, monitor) for one in listed]


def _scheduling(given: Any, monitor: str | None) -> _Scheduling:
    options: dict[str, Any] = {"monitor": monitor}
    options.update(given if isinstance(given, Mapping) else {"scheduler": given})
    fault = None
    try:
        found = _Scheduling(**options)
    except TypeError as error:
        raise InputError(
            f"the model's configure_optimizers: a scheduler's options are wrong ({error})."
        ) from None
    if found.interval not in ("step", "epoch"):
        fault = f"the interval {found.interval!r} is neither 'step' nor 'epoch'"
    elif found.is_monitoring and (found.interval == "step" or not found.monitor):
        fault = "a scheduler that reduces the rate on a plateau needs a 'monitor', and the interval 'epoch'"
    if fault:
        raise InputError(f"the model's configure_optimizers: {fault}.")
    return found


def _monitored(monitor: str, columns: Mapping[str, Any]) -> float:
    """Return the term that the model has logged under this name, or else tune_sr's own column."""
    name = monitor.removesuffix("_epoch")
    in_validation, in_training = term_name(name, "val", ()), term_name(name, "train", TAKEN_IN_TRAINING)
    candidates = (f"val_own_{in_validation}", f"val_{in_validation}", f"train_{in_training}", name)
    for column in candidates:
        if column in columns:
            return float(columns[column])
    raise InputError(
        f"the scheduler of the model's configure_optimizers monitors {monitor!r}, which is not logged. "
        f"{suggest(monitor, columns)}"
    )
