"""What a built-in network may offer beyond `forward`. The functions here serve users' models too."""

import copy
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from tune_sr.compression.layers import CompressionAware, is_plain, only_layers_are_changed
from tune_sr.compression.parts import without_training_parts
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.models.layers import Preparation
from tune_sr.models.losses import CellLoss, ModelWithLoss
from tune_sr.models.program import LitProgram


class BuiltInModel(CompressionAware):
    def fit(self, train: Split) -> None:
        """Learn from the training events, ahead of the first step. Trained weights keep what they have."""

    def fast_path(self, loss: CellLoss, loader: Loader) -> ModelWithLoss | None:
        """A quicker way to exactly this loss. `compression.layers` says how it follows compression."""
        return None

    def prepare_inputs_in_double(self) -> None:
        for module in self.modules():
            if isinstance(module, Preparation):
                module.dtype = torch.float64

    def compact(self) -> None:
        """Drop dead units and unused inputs. The outputs stay the same, but it can no longer be trained."""

    def lit_program(self) -> LitProgram | None:
        """For a code generator, if it computes lit cells only. Otherwise its `forward` is traced."""
        return None


class Sampler(BuiltInModel, ABC):
    """It draws one of the targets that an input may have, and trains by their likelihood."""

    noise_size: int  # the random numbers that it takes for an event

    @abstractmethod
    def forward(self, images: Images, noise: Tensor | None = None) -> Images:
        """`noise` is uniform in [0, 1), and by default from torch's generator. Nothing else is random."""

    @abstractmethod
    def nll(self, targets: Tensor) -> Tensor:
        """The loss of each of (events, cells): its negative log-likelihood, on a fixed scale."""

    @abstractmethod
    def likelihood(self, loader: Loader, mean_weight: float | None) -> ModelWithLoss:
        """The same loss, for training."""


def noise_size(model: nn.Module) -> int:
    return model.noise_size if isinstance(model, Sampler) else 0


def fit(model: nn.Module, train: Split) -> None:
    if isinstance(model, BuiltInModel):
        model.fit(train)


def fast_path(model: nn.Module, loss: CellLoss, loader: Loader) -> ModelWithLoss | None:
    if isinstance(model, BuiltInModel) and only_layers_are_changed(model):
        return model.fast_path(loss, loader)
    return None


def lit_program(model: nn.Module) -> LitProgram | None:
    return model.lit_program() if isinstance(model, BuiltInModel) else None


@torch.no_grad()
def compacted(model: nn.Module) -> nn.Module:
    """A smaller copy that computes the same, or else the model itself."""
    if not isinstance(model, BuiltInModel):
        return without_training_parts(model)
    if not is_plain(model):
        return model
    smaller = copy.deepcopy(model)
    smaller.compact()
    return smaller
