"""The base classes of the built-in networks. The functions here serve users' models too."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tune_sr.compression.layers import CompressionAware, only_layers_are_changed
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.models.layers import Preparation
from tune_sr.models.losses import CellLoss, ModelWithLoss
from tune_sr.models.program import CellProgram
from tune_sr.models.walk_program import WalkProgram


class BuiltInModel(CompressionAware):
    def fit(self, train: Split) -> None:
        """Learn from the training events, ahead of the first step. Trained weights keep what they have."""

    def fast_path(self, loss: CellLoss, loader: Loader) -> ModelWithLoss | None:
        """Return a quicker way to exactly this loss. `compression.layers` says how it follows compression."""
        return None

    def penalty(self, inputs: Images, residuals: Tensor, loss: CellLoss) -> Tensor | None:
        """Return what training adds to each event's loss, given the errors as (events, cells)."""
        return None

    def prepare_inputs_in_double(self) -> None:
        for module in self.modules():
            if isinstance(module, Preparation):
                module.dtype = torch.float64

    def cell_program(self) -> CellProgram | None:
        """Describe a network that computes only hit cells to the code generators, which record any other."""
        return None


class Sampler(BuiltInModel, ABC):
    """A network that draws one of the targets which an input may have, and trains by their likelihood."""

    noise_size: int  # It takes this many random numbers for an event.

    @abstractmethod
    def forward(self, images: Images, noise: Tensor | None = None) -> Images:
        """Draw targets. `noise` is uniform in [0, 1), by default from torch, and nothing else is random."""

    @abstractmethod
    def nll(self, inputs: Images, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of each event of (events, cells) targets, on a fixed scale."""

    @abstractmethod
    def likelihood(self, loader: Loader, mean_weight: float | None) -> ModelWithLoss:
        """Return the negative log-likelihood as a loss for training."""

    @abstractmethod
    def walk_program(self) -> WalkProgram:
        """Describe the drawing to the code generators."""


def noise_size(model: nn.Module) -> int:
    return model.noise_size if isinstance(model, Sampler) else 0


def fit(model: nn.Module, train: Split) -> None:
    if isinstance(model, BuiltInModel):
        model.fit(train)


def fast_path(model: nn.Module, loss: CellLoss, loader: Loader) -> ModelWithLoss | None:
    if isinstance(model, BuiltInModel) and only_layers_are_changed(model):
        return model.fast_path(loss, loader)
    return None


def penalty(model: nn.Module, inputs: Images, residuals: Tensor, loss: CellLoss) -> Tensor | None:
    return model.penalty(inputs, residuals, loss) if isinstance(model, BuiltInModel) else None


def walk_program(model: nn.Module) -> WalkProgram | None:
    return model.walk_program() if isinstance(model, Sampler) else None


def cell_program(model: nn.Module) -> CellProgram | None:
    return model.cell_program() if isinstance(model, BuiltInModel) else None
