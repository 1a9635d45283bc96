"""Run the training code of a LightningModule, or of any model that is written like one, without Lightning."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tune_sr.errors import InputError, listing
from tune_sr.training.clock import Clock
from tune_sr.training.terms import TermLog

_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.")
# The methods that `Trainer.fit` of Lightning 1 or 2 calls, apart from the steps and configure_optimizers.
_SKIPPED = re.compile(
    r"on_(fit|train|validation|before|after|epoch|batch|pretrain|post)_\w+|on_(load|save)_checkpoint"
    r"|configure_(model|sharded_model|callbacks|gradient_clipping)|setup|teardown|prepare_data|backward"
    r"|optimizer_(step|zero_grad)|lr_scheduler_step|transfer_batch_to_device|(train|val)_dataloader"
    r"|(training|validation)_(step|epoch)_end"
)


def _own_methods(model: nn.Module) -> set[str]:
    """Return the names of the methods that the user's classes define, rather than Lightning's or torch's."""
    own = [kind for kind in type(model).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    return {name for owner in (model, *own) for name, value in vars(owner).items() if callable(value)}


def defines(model: nn.Module, method: str) -> bool:
    return method in _own_methods(model)


def refuse_skipped_hooks(model: nn.Module) -> None:
    skipped = sorted(filter(_SKIPPED.fullmatch, _own_methods(model)))
    if not getattr(model, "automatic_optimization", True):
        skipped.append("automatic_optimization = False")
    if skipped:
        raise InputError(
            f"{type(model).__name__} has {listing(skipped, 20)}, which tune_sr would skip. Of Lightning's "
            "methods, it calls training_step, validation_step and configure_optimizers. Move what is needed "
            "into those, and remove the rest. To ignore them all, set training.step: false."
        )


class _Trainer:
    """Stands in for Lightning's Trainer, from which a module reads its place in the training."""

    logger = progress_bar_callback = None
    loggers = ()
    sanity_checking, accumulate_grad_batches, max_steps = False, 1, -1

    def __init__(self, clock: Clock) -> None:
        self.current_epoch, self.global_step, self.max_epochs = clock.epoch, clock.step, clock.epochs
        self.num_training_batches = clock.batches
        self.estimated_stepping_batches = max(1, clock.epochs * clock.batches)
        self.global_rank, self.world_size, self.is_global_zero = clock.rank, clock.workers, not clock.rank

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"the model uses self.trainer.{name}, but tune_sr trains it without Lightning's Trainer. "
            f"Its self.trainer has only {listing(vars(self), 10)}."
        )


class Attachment:
    """Gives a model `self.trainer`, `self.log` and `self.log_dict` while its training code runs.

    They are taken away after each call, so that no copy, checkpoint or export of the model holds them.
    """

    def __init__(self, model: nn.Module, clock: Clock, log: TermLog | None = None) -> None:
        self._clock = clock
        self._of_lightning = [vars(module) for module in model.modules() if "_trainer" in vars(module)]
        is_alike = "_trainer" not in vars(model) and defines(model, "training_step")
        hosts = [*self._of_lightning, *[vars(model)] * is_alike] if log else []
        self._methods = [
            (host, name, getattr(log, name))
            for host in hosts
            for name in ("log", "log_dict")
            if name not in host and name not in host["_modules"]
        ]

    @contextmanager
    def __call__(self) -> Iterator[None]:
        for host in self._of_lightning:
            host["_trainer"] = _Trainer(self._clock)
        for host, name, method in self._methods:
            host[name] = method
        try:
            yield
        finally:
            for host in self._of_lightning:
                host["_trainer"] = None
            for host, name, _ in self._methods:
                del host[name]
