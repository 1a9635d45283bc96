"""The `splits` network, in which one perceptron serves all layers, levels and axes."""

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.models.conditions import ScaledConditions, cells_and_conditions
from tune_sr.models.even_split import even_split
from tune_sr.models.layers import perceptron
from tune_sr.models.losses import ModelWithLoss
from tune_sr.models.network import Sampler
from tune_sr.models.settings import ModelContext
from tune_sr.models.splits import SplitsSettings
from tune_sr.models.splits.levels import SplitsGeometry, levels_of
from tune_sr.models.splits.likelihood import Likelihood, TrueHalvings
from tune_sr.models.splits.mixture import OUTPUTS, Mixture
from tune_sr.models.splits.walk import MIRRORED, OWN_FEATURES, SIDES, Halvings, Walk
from tune_sr.models.walk_program import WalkProgram

_GAIN = 3.0  # The features are multiplied by it, since most of them are 0.
_BYTE = 255


class SplitsNetwork(Sampler):
    def __init__(self, settings: SplitsSettings, context: ModelContext) -> None:
        super().__init__()
        summary = context.summary
        self.inputs, self.coarse, self.fine = summary.inputs, summary.inputs.image, summary.targets
        self.noise_size, self.conditions = self.fine.size, ScaledConditions(summary)
        self.walk = Walk(SplitsGeometry(self.coarse, self.fine, tuple(context.periodic)), summary)
        self.mixture = Mixture(summary.faintest, summary.fitted["step"][0])
        self.features = self.walk.features + self.conditions.count
        hidden = [settings.width] * settings.depth
        self.net = perceptron([self.features, *hidden, OUTPUTS], settings.activation)
        self._hit_cells = summary.occupancy * self.coarse.size  # An event has this many on average.

    @torch.no_grad()
    def forward(self, images: Images, noise: Tensor | None = None) -> Images:
        """Draw fine images. A halving takes the random number at the first cell of its second half."""
        cells, conditions = cells_and_conditions(images, self.inputs)
        if noise is None:
            noise = torch.rand(len(cells), self.noise_size, device=cells.device)
        numbers = noise.flatten()

        def drawn(halvings: Halvings) -> tuple[Tensor, Tensor]:
            own = numbers.index_select(0, halvings.second - halvings.event)
            outputs = self.net(_GAIN * self._features(halvings, conditions))
            halves = self.mixture.draw(outputs, halvings.energy, own)
            return _swapped(halvings.is_turned, *halves)

        sizes = self.walk(self.walk.start(cells.abs()), drawn)
        return self.fine.shaped(sizes * even_split(cells.sign(), self.coarse, self.fine).sign())

    def _features(self, halvings: Halvings, conditions: Tensor | None) -> Tensor:
        """Return the walk's features, followed by the conditions of each halving's event."""
        if conditions is None or not self.conditions.count:
            return halvings.features
        own = self.conditions(conditions).index_select(0, halvings.event)
        return torch.cat([halvings.features, own.to(halvings.features.dtype)], dim=1)

    @torch.no_grad()
    def observe(self, targets: Tensor, conditions: Tensor | None = None) -> TrueHalvings:
        """Return the halvings that lead to these (events, fine cells) from their own sums."""
        event, cell = (targets > 0).nonzero(as_tuple=True)
        energies, stride = targets[event, cell].float(), self.walk.stride

        def summed(anchors: np.ndarray) -> Tensor:
            places = event * stride + torch.as_tensor(anchors, device=cell.device)[cell]
            return energies.new_zeros(len(targets) * stride).index_add_(0, places, energies)

        truth, seen = [summed(level.anchors) for level in levels_of(self.walk.geometry)], []

        def told(halvings: Halvings) -> tuple[Tensor, Tensor]:
            first, second = truth[halvings.level][halvings.first], truth[halvings.level][halvings.second]
            intervals = self.mixture.intervals(*_swapped(halvings.is_turned, first, second))
            features = self._features(halvings, conditions).mul_(_BYTE).round_().byte()
            seen.append((features, intervals, halvings.event))
            return first, second

        self.walk(summed(self.walk.geometry.coarse_anchors).view(-1, stride), told)
        features, intervals, owners = map(torch.cat, zip(*seen, strict=True))
        order = owners.argsort(stable=True)
        return TrueHalvings(features[order], intervals[order], owners.bincount(minlength=len(targets)))

    def _losses(self, halvings: TrueHalvings) -> Tensor:
        outputs = self.net(halvings.features.float().mul_(_GAIN / _BYTE)).float()
        each, counts = self.mixture.nll(outputs, halvings.intervals), halvings.counts
        events = torch.repeat_interleave(counts, output_size=len(each))
        return each.new_zeros(len(counts)).index_add(0, events, each) / self._hit_cells

    def nll(self, inputs: Images, targets: Tensor) -> Tensor:
        return self._losses(self.observe(targets, cells_and_conditions(inputs, self.inputs)[1]))

    def likelihood(self, loader: Loader, mean_weight: float | None) -> ModelWithLoss:
        scales = tuple(tuple(scale.tolist()) for scale in self.conditions.buffers())
        form = self.walk.geometry, *self.walk.constants.values(), self.mixture, scales, self.conditions.dtype
        return Likelihood(self, loader, mean_weight, form, self.observe, self._losses)

    def walk_program(self) -> WalkProgram:
        def outputs(features: Tensor) -> Tensor:
            if self.conditions.count:
                own, conditions = features[:, : self.walk.features], features[:, self.walk.features :]
                features = torch.cat([own, self.conditions(conditions).to(own.dtype)], dim=1)
            return self.net(_GAIN * features)

        return WalkProgram(
            inputs=self.inputs,
            fine=self.fine,
            coarse_anchors=self.walk.geometry.coarse_anchors,
            levels=levels_of(self.walk.geometry),
            sides=SIDES,
            mirrored=MIRRORED,
            own_features=OWN_FEATURES,
            outputs=outputs,
            constants=self.walk.constants | self.mixture.constants,
        )

    def traceable(self) -> nn.Module:
        return _BarePerceptron(self)


def _swapped(where: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(where, second, first), torch.where(where, first, second)


class _BarePerceptron(nn.Module):
    """The perceptron alone, for structured pruning, which need not follow the walk."""

    def __init__(self, model: SplitsNetwork) -> None:
        super().__init__()
        self.net, self._features = model.net, model.features

    def forward(self, _: Images) -> Tensor:
        return self.net(torch.ones(1, self._features))
