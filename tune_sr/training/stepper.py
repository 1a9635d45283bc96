"""One optimiser step, on one worker or on several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.method import Method
from tune_sr.compression.weights import matrices
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError
from tune_sr.models.losses import BatchLoss, ModelWithLoss
from tune_sr.spec.training import Training
from tune_sr.spec.usercode import Code
from tune_sr.support import heartbeat
from tune_sr.support.nested import map_tensors
from tune_sr.training.clock import Clock
from tune_sr.training.configured import optimizer_of
from tune_sr.training.parallel import ProcessGroup

_MIXED = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Stepper:
    def __init__(
        self,
        trainee: ModelWithLoss,
        training: Training,
        methods: Sequence[Method],
        group: ProcessGroup,
        code: Code,
        clock: Clock | None = None,
    ) -> None:
        self.trainee, self._training, self._methods, self._group = trainee, training, methods, group
        self._device = trainee.loader.device.type
        self._parallel = group.data_parallel(trainee)
        self.optimizer = optimizer_of(trainee, training, code, clock or Clock())
        self._penalised = [one for one in matrices(trainee.model).values() if one.requires_grad]
        self.scaler = torch.amp.GradScaler(self._device, enabled=training.precision == "float16")
        if self.optimizer.needs_closure and (group.world_size > 1 or self.scaler.is_enabled()):
            raise InputError(
                "training.optimizer: one that re-evaluates the loss needs one worker, and no float16."
            )

    def step(self, train: Split, positions: np.ndarray, lr: float, flip: int = 0) -> BatchLoss:
        """Train on the global batch `positions`, and return the sums over this worker's share of it."""
        heartbeat.beat()
        mine = positions[self._group.rank :: self._group.world_size]
        # A worker without events still takes part, with weight zero: the others wait for its gradients.
        batch = self.trainee.batch(train, mine if len(mine) else positions[:1], flip)
        weight = len(mine) * self._group.world_size / len(positions)
        passes: list[BatchLoss] = []

        def closure() -> Tensor:
            passes.append(self.backward(batch, len(mine), weight))
            return passes[-1].loss + self._penalty() if self.optimizer.needs_closure else passes[-1].loss

        self.optimizer.set_learning_rate(lr)
        if self.optimizer.needs_closure:
            self.optimizer.parts[0].step(closure)
        else:
            closure()
            self.optimizer.step(self.scaler)
            self.scaler.update()
        self.optimizer.after_step()
        sums = passes[0]._replace(loss=passes[0].loss * len(mine))
        return sums if len(mine) else map_tensors(sums, torch.zeros_like)

    def backward(self, batch: Any, events: int, weight: float) -> BatchLoss:
        """Compute the loss, and leave the gradients masked and clipped for the optimiser."""
        precision, parameters = self._training.precision, self.optimizer.parameters
        autocast = torch.autocast(self._device, _MIXED.get(precision), enabled=precision in _MIXED)
        statistics = running_statistics(self.trainee) if events < 2 else nullcontext()
        with statistics, autocast:
            loss, *counts = self._parallel(batch)
        for parameter in parameters:
            parameter.grad = None
        self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        self.optimizer.densify_gradients()
        if self._training.l1:
            self._add_penalty_gradients()
        if self._training.clip_norm or self.optimizer.couples_weights:
            for method in self._methods:
                method.before_clipping()
        if self._training.clip_norm:
            for part in self.optimizer.parts:
                self.scaler.unscale_(part)
            nn.utils.clip_grad_norm_(parameters, self._training.clip_norm)
        return BatchLoss(loss.detach(), *counts)

    @torch.no_grad()
    def _penalty(self) -> Tensor | float:
        """Return the L1 penalty. The reported losses leave it out, so that trials can be compared."""
        return self._training.l1 * sum(weight.abs().sum() for weight in self._penalised)

    @torch.no_grad()
    def _add_penalty_gradients(self) -> None:
        """Add the gradient of `_penalty` by hand, which is quicker than through autograd."""
        factor = self._training.l1 * self.scaler.get_scale()
        for weight in self._penalised:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.add_(weight.sgn(), alpha=factor)


@contextmanager
def running_statistics(model: nn.Module) -> Iterator[None]:
    """Make batch normalisation use its running statistics, since one event has no batch statistics."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()
