"""The scorer of a generative model, which samples its showers and is trained by maximum likelihood."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Batch, Images, each, flatten
from tune_sr.models.losses import BatchLoss, ModelWithLoss, PerEvent, weighted
from tune_sr.models.network import Sampler
from tune_sr.models.noise import Noise
from tune_sr.spec.training import Training
from tune_sr.tasks.super_resolution.details import ShowerDetails
from tune_sr.tasks.super_resolution.scoring import ImageScorer, ImagesWithLoss

_MISPLACED = "misplaced_energy"
_DRAWS = 4  # for one coarse image
_ROUNDING = 1e-3  # lowers the threshold by this fraction, since 0.3 − 0.2 may round to just below 0.1


def _drawn(model: Sampler, inputs: Images, noise: Noise) -> Images:
    cells = flatten(inputs)
    return model(inputs, torch.from_numpy(noise(cells.cpu().numpy())).to(cells.device))


class _DrawnWithLoss(ImagesWithLoss):
    """Samples showers from the model. All rounds get the same random numbers."""

    model: Sampler

    def __init__(self, model: Sampler, loader: Loader, scorer: ImageScorer) -> None:
        super().__init__(model, loader, scorer.summary.mean_weight, None, scorer.own_metric, scorer.physics)
        self._noise = Noise(scorer.settings.seed, model.noise_size)

    def _predict(self, batch: Batch) -> Images:
        return _drawn(self.model, batch.inputs, self._noise)

    def _losses(self, batch: Batch, predicted: Images) -> Tensor:
        return self.model.nll(batch.inputs, flatten(batch.targets))

    def forward(self, batch: Batch) -> BatchLoss:
        losses = self.model.nll(batch.inputs, flatten(batch.targets))
        return BatchLoss(weighted(losses[:, None], batch.weights))


class DrawnScorer(ImageScorer):
    """Samples no showers during training, unless the search metric needs them."""

    tracked = ()

    @property
    def _threshold(self) -> float:
        return super()._threshold * (1 - _ROUNDING * bool(self.summary.fitted["step"][0]))

    def trainee(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        assert isinstance(model, Sampler)
        return model.likelihood(loader, self.summary.mean_weight)

    def evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        if self.search_metric.name == "loss" and isinstance(model, Sampler):
            return self.trainee(model, training, loader)
        return self.thorough_evaluator(model, training, loader)

    def thorough_evaluator(self, model: nn.Module, training: Training, loader: Loader) -> ModelWithLoss:
        if isinstance(model, Sampler):
            return _DrawnWithLoss(model, loader, self)
        return ImagesWithLoss(model, loader, self.summary.mean_weight, None, self.own_metric, self.physics)

    @property
    def observables(self) -> Sequence[str]:
        return [_MISPLACED, *super().observables]

    def details(self, events: PerEvent) -> ShowerDetails:
        details = super().details(events)
        physics = {_MISPLACED: self.metric(_MISPLACED, events)} | details.physics
        return details.model_copy(update={"physics": physics})

    def pictures(self, model: nn.Module, inputs: Images, targets: Images) -> dict[str, np.ndarray]:
        assert isinstance(model, Sampler)
        count, noise = self.settings.plots.events, Noise(self.settings.seed, model.noise_size)
        again = each(inputs, lambda part: part[[0] * _DRAWS])
        return {
            "truth": flatten(targets)[:count].numpy(),
            "predicted": flatten(_drawn(model, inputs, noise))[:count].numpy(),
            "draws": flatten(_drawn(model, again, noise)).numpy(),
        }
