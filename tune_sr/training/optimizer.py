"""Optimisers, made from the `training` section: torch's own, or the user's."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.errors import InputError, suggest
from tune_sr.spec import training as spec
from tune_sr.spec.usercode import Code, with_objects

State = list[dict[str, Any]]


class ScheduledOptimizer:
    """Wraps one or more of torch's optimisers. The schedule scales each group's own learning rate."""

    # If one weight's gradient may move another weight, pruned weights' gradients must be zeroed first.
    couples_weights = True

    def __init__(self, parts: Sequence[Any], parameters: Sequence[Tensor], lr: float) -> None:
        self.parts, self.parameters = parts, parameters
        self.lr = lr  # of the latest step
        self._factors = [float(group["lr"]) / lr for group in self._groups()]
        closure = inspect.signature(parts[0].step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty  # as LBFGS does

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def set_learning_rate(self, lr: float) -> None:
        self.lr = lr
        for group, factor in zip(self._groups(), self._factors, strict=True):
            group["lr"] = lr * factor

    def densify_gradients(self) -> None:
        """Make an embedding's sparse gradient dense, since clipping and most optimisers refuse it."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

    def step(self, scaler: torch.amp.GradScaler) -> None:
        for part in self.parts:
            if isinstance(part, torch.optim.SparseAdam):
                _sparsify_gradients(self.parameters)
            scaler.step(part)

    def after_step(self) -> None:
        """Called once the weights are updated."""

    def after_epoch(self, columns: Mapping[str, Any]) -> None:
        """Called with the row of an epoch that has been trained and validated."""

    def state(self) -> State:
        return [plain_state(part.state_dict()) for part in self.parts]

    def load(self, state: State) -> None:
        for part, own in zip(self.parts, state, strict=True):
            part.load_state_dict(own)


class _BuiltIn(ScheduledOptimizer):
    """A built-in optimiser. Its state is saved by parameter, and so does not depend on their grouping."""

    couples_weights = False

    def state(self) -> State:
        return [dict(self.parts[0].state.get(parameter, {})) for parameter in self.parameters]

    def load(self, state: State) -> None:
        saved = dict(zip(self.parameters, state, strict=True))
        grouped = [parameter for group in self._groups() for parameter in group["params"]]
        by_index = {index: saved[parameter] for index, parameter in enumerate(grouped) if saved[parameter]}
        self.parts[0].load_state_dict(self.parts[0].state_dict() | {"state": by_index})


def make_optimizer(
    model: nn.Module, training: spec.Training, code: Code, of_loss: Sequence[nn.Parameter] = ()
) -> ScheduledOptimizer:
    """Return an optimiser of the model's trainable parameters, and of the loss's own."""
    parameters = [*(parameter for parameter in model.parameters() if parameter.requires_grad), *of_loss]
    if not parameters and not training.epochs:
        parameters = [nn.Parameter(torch.zeros(1))]  # torch refuses none, and no step will be taken
    settings = training.optimizer
    if isinstance(settings, spec.Optimizer):
        return _BuiltIn([_built_in(parameters, of_loss, settings, training)], parameters, training.lr)
    assert isinstance(settings, spec.UserOptimizer)
    make = code(settings.name)
    arguments = _arguments(make, settings, training, code)
    if make is getattr(torch.optim, "Muon", None):  # it is for matrices, and leaves the rest to AdamW
        rest = [parameter for parameter in parameters if parameter.ndim != 2]
        parts: list[Any] = [make([parameter for parameter in parameters if parameter.ndim == 2], **arguments)]
        parts += [torch.optim.AdamW(rest, training.lr, weight_decay=training.weight_decay)] if rest else []
        return ScheduledOptimizer(parts, parameters, training.lr)
    takes_model = next(iter(inspect.signature(make).parameters), None) == "model"
    made = make(model if takes_model else parameters, **arguments)
    if not hasattr(made, "param_groups"):
        raise InputError(f"{settings.name} returned {type(made).__name__}. It must return an optimiser.")
    if takes_model and of_loss:
        made.add_param_group({"params": list(of_loss), "lr": training.lr, "weight_decay": 0.0})
    return ScheduledOptimizer([made], parameters, training.lr)


def _built_in(
    parameters: Sequence[Tensor], of_loss: Sequence[Tensor], settings: spec.Optimizer, training: spec.Training
) -> Any:
    """Make torch's optimiser. The loss's parameters, which end `parameters`, get no weight decay.

    Fused kernels walk a tensor's memory in order, so only contiguous real parameters get them.
    """
    groups: list[dict[str, Any]] = []
    of_model = parameters[: len(parameters) - len(of_loss)]
    for fused in (True, False):
        members = [parameter for parameter in of_model if _can_be_fused(parameter) == fused]
        if members:
            groups.append({"params": members, "fused": fused})
    if of_loss:
        groups.append({"params": list(of_loss), "fused": False, "weight_decay": 0.0})
    lr, decay = training.lr, training.weight_decay
    if settings.name != "sgd":
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        return kind(groups, lr, (settings.momentum, settings.beta2), weight_decay=decay)
    optimizer = torch.optim.SGD(groups, lr, settings.momentum, weight_decay=decay, nesterov=settings.nesterov)
    # The fused kernel cannot start one parameter's momentum later than the others'. Zero is the same.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _can_be_fused(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.is_contiguous()


def _arguments(
    make: Callable[..., Any], settings: spec.UserOptimizer, training: spec.Training, code: Code
) -> dict[str, Any]:
    """Return the keyword arguments of a user's optimiser. `training` gives the rate and the decay."""
    declared = inspect.signature(make).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())
    own = with_objects(settings.model_extra or {}, code)
    if "weight_decay" in own and training.weight_decay:
        raise InputError("training.optimizer.weight_decay: training.weight_decay is set too. Keep one.")
    arguments: dict[str, Any] = {"lr": training.lr}
    if training.weight_decay or "weight_decay" in declared:
        arguments["weight_decay"] = training.weight_decay
    arguments |= {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
    for name in arguments:
        if name not in declared and not takes_any:
            key = f"training.optimizer.{name}" if name in own else f"training.{name}"
            raise InputError(
                f"{key}: {settings.name} takes no such argument. {suggest(name, list(declared)[1:])}"
            )
    return arguments


def _sparsify_gradients(parameters: Sequence[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse()


def plain_state(value: Any) -> Any:
    """Convert an optimiser's state to the types that a checkpoint can be read back with."""
    if isinstance(value, dict):
        return {key: plain_state(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain_state, value))
    if isinstance(value, Tensor) or type(value) in (int, float, bool, str, type(None), torch.dtype):
        return value
    if getattr(value, "shape", None) == ():  # a NumPy number
        return value.item()
    raise InputError(
        f"training.optimizer: its state holds a {type(value).__name__}, which a checkpoint cannot keep. "
        "Use tensors, numbers, lists and dicts."
    )
