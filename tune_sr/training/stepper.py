"""One optimiser step, on one worker or on several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from tune_sr.compression.method import Method
from tune_sr.data.splits import Split
from tune_sr.models.losses import BatchLoss, ModelWithLoss
from tune_sr.spec.training import Training
from tune_sr.training.optimizer import densify_gradients, make_optimizer, set_learning_rate
from tune_sr.training.parallel import ProcessGroup


class Stepper:
    def __init__(
        self, trainee: ModelWithLoss, training: Training, methods: Sequence[Method], group: ProcessGroup
    ) -> None:
        self.trainee, self._training, self._methods, self._group = trainee, training, methods, group
        self._device = trainee.loader.device.type
        self._parallel = group.data_parallel(trainee)
        self.parameters = [parameter for parameter in trainee.model.parameters() if parameter.requires_grad]
        self.optimizer = make_optimizer(self.parameters, training)
        self.scaler = torch.amp.GradScaler(self._device, enabled=training.precision == "float16")

    def step(self, train: Split, positions: np.ndarray, lr: float, flip: int = 0) -> BatchLoss:
        """`positions` is the global batch. Returns the sums over this worker's share of it."""
        mine = positions[self._group.rank :: self._group.world_size]
        # A worker without events still takes part, with weight zero: the others wait for its gradients.
        batch = self.trainee.batch(train, mine if len(mine) else positions[:1], flip)
        precision = self._training.precision
        autocast = torch.autocast(self._device, getattr(torch, precision), enabled=precision != "float32")
        statistics = _running_statistics(self.trainee) if len(mine) < 2 else nullcontext()
        with statistics, autocast:
            loss, correct = self._parallel(batch)
        for parameter in self.parameters:
            parameter.grad = None
        weight = len(mine) * self._group.world_size / len(positions)
        self.scaler.scale(loss if weight == 1 else loss * weight).backward()
        self._update(lr)
        if correct is not None and not len(mine):
            correct = torch.zeros_like(correct)
        return BatchLoss(loss.detach() * len(mine), correct)

    def _update(self, lr: float) -> None:
        densify_gradients(self.parameters)
        if self._training.clip_norm:
            self.scaler.unscale_(self.optimizer)
            for method in self._methods:
                method.before_clipping()
            nn.utils.clip_grad_norm_(self.parameters, self._training.clip_norm)
        set_learning_rate(self.optimizer, lr)
        self.scaler.step(self.optimizer)
        self.scaler.update()


@contextmanager
def _running_statistics(model: nn.Module) -> Iterator[None]:
    """One event has no batch statistics."""
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
    for norm in norms:
        norm.eval()
    yield
    for norm in norms:
        norm.train()
