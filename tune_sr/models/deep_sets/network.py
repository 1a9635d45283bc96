"""Deep Sets (Zaheer et al., 2017), in which each particle also sees the sum over its set."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.fixed_point.sites import Summands
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.models.deep_sets import DeepSetsSettings, sets_of
from tune_sr.models.deep_sets.particles import Packed, Padded, Particles, Stacked, is_real
from tune_sr.models.layers import ClampedStandardiseEach, activation
from tune_sr.models.settings import ModelContext
from tune_sr.models.stacking import Apply, Stackable

# The scales are fitted on this many training events, or on the larger number for a rare kind of particle.
_FITTED_ON = (4000, 200_000)
_ENOUGH_PARTICLES = 200


def _reader_of_sums(settings: DeepSetsSettings, inputs: int, *, bias: bool) -> list[nn.Module]:
    linear = nn.Linear(inputs, settings.width, bias=bias and not settings.batch_norm)
    return [linear, nn.BatchNorm1d(settings.width)] if settings.batch_norm else [linear]


class SetEncoder(nn.Module):
    """Turn one set's particles into a vector for each event.

    A sum is divided by the power of two nearest to the mean number of particles, not by the event's own
    number. So it is exact in fixed point, and keeps what the number of particles tells.
    """

    inverse_count: Tensor

    def __init__(self, settings: DeepSetsSettings, features: int, event_width: int) -> None:
        super().__init__()
        width, later = settings.width, range(settings.depth - 1)
        self.standardise = ClampedStandardiseEach(settings.transform, features)
        self.layers = nn.ModuleList([nn.Linear(features, width), *(nn.Linear(width, width) for _ in later)])
        self.context = nn.ModuleList(
            nn.Sequential(*_reader_of_sums(settings, width + event_width, bias=False))
            for _ in later
            if settings.context
        )
        summed = self.layers if settings.context else self.layers[-1:]
        self.summands = nn.ModuleList(Summands(layer) for layer in summed if isinstance(layer, nn.Linear))
        self.activation = activation(settings.activation)
        self.register_buffer("inverse_count", torch.ones(()))

    def fit(self, particles: Tensor, events: int) -> None:
        """Fit the scales on the real particles of this many events."""
        if len(particles):
            self.standardise.fit(particles)
            self.inverse_count.fill_(2.0 ** -max(0, round(math.log2(len(particles) / events))))

    def forward(
        self, particles: Particles, standardised: Tensor, of_event: list[Tensor], apply: Apply
    ) -> Tensor:
        # In fixed point this is float64, which adds the layers' results exactly, and so in any order.
        dtype = self.standardise.dtype
        values = apply(self.activation, apply(self.layers[0], standardised))
        for place in range(1, len(self.layers)):
            before, values = values, apply(self.layers[place], values)
            if self.context:
                sums = particles.summed(apply(self.summands[place - 1], before), dtype) * self.inverse_count
                context = apply(self.context[place - 1], _side_by_side([sums, *of_event], 1))
                values = particles.added(values.to(dtype), context.to(dtype))
            values = apply(self.activation, values)
        return particles.summed(apply(self.summands[-1], values), dtype) * self.inverse_count


class DeepSets(Stackable):
    """It takes lists of any length, whatever length it was trained on."""

    varies_in_stack = ("activation", "transform")

    def __init__(self, settings: DeepSetsSettings, context: ModelContext) -> None:
        super().__init__()
        layout, width = context.summary.inputs, settings.width
        self._fill, self._branch_count = float(np.float32(context.summary.fill)), len(layout.names)
        self._lists = [list(map(layout.names.index, names)) for names in sets_of(context.summary)]
        self._others = sorted(set(range(len(layout.names))).difference(*self._lists))
        numbers = sum(layout.sizes[place] for place in self._others)
        event_width = width if numbers else 0
        features = [sum(math.prod(layout.shapes[place][1:]) for place in own) for own in self._lists]
        self._shapes = [
            (count, layout.shapes[own[0]][0]) for count, own in zip(features, self._lists, strict=True)
        ]
        self.preparation = settings.transform
        self.sets = nn.ModuleList(SetEncoder(settings, count, event_width) for count in features)
        if numbers:
            self.standardise = ClampedStandardiseEach(settings.transform, numbers)
            self.numbers = nn.Sequential(nn.Linear(numbers, width), activation(settings.activation))
        hidden = _reader_of_sums(settings, len(self.sets) * width + event_width, bias=True)
        self.head = nn.Sequential(*hidden, activation(settings.activation), nn.Linear(width, context.outputs))

    def fit(self, train: Split) -> None:
        """Fit each input's scale. Those of the lists come from the real particles alone."""
        for place, encoder in self._encoders():
            if not encoder.standardise.is_fitted:
                encoder.fit(*self._real_particles(train, place))
        if self._others and not self.standardise.is_fitted:
            sample = train.sample(_FITTED_ON[0])
            pieces = (self._branches(sample.take(at)[0]) for at in sample.chunks())
            self.standardise.fit(torch.cat([self._single_numbers(branches) for branches in pieces]))

    def _real_particles(self, train: Split, place: int) -> tuple[Tensor, int]:
        """Return one set's particles in a sample of the events, and the size of that sample."""
        for sample in map(train.sample, _FITTED_ON):
            pieces = (self._set(self._branches(sample.take(at)[0]), place) for at in sample.chunks())
            particles = torch.cat([Packed(lists, self._fill).features for lists in pieces])
            if len(particles) >= _ENOUGH_PARTICLES or len(sample) == len(train):
                break
        return particles, len(sample)

    def forward(self, images: Images) -> Tensor:
        return self._outputs(images, Packed if self.training else Padded)

    def run_for_scales(self, images: Images) -> None:
        self._outputs(images, Packed)

    def _outputs(self, images: Images, form: type[Padded | Packed]) -> Tensor:
        branches, of_event, sums = self._branches(images), [], []
        if self._others:
            standardised = self.standardise(self._single_numbers(branches))
            of_event.append(self.numbers(standardised).to(self.standardise.dtype))
        for place, encoder in self._encoders():
            particles = form(self._set(branches, place), self._fill)
            sums.append(encoder(particles, encoder.standardise(particles.features), of_event, _call))
        return self.head(_side_by_side([*sums, *of_event], 1))

    def prepared(self, images: Images) -> Tensor:
        """Return each set's standardised features with `is_real`, and then the single numbers."""
        branches, parts = self._branches(images), []
        for place, encoder in self._encoders():
            lists = self._set(branches, place)
            parts.append(torch.cat([encoder.standardise(lists), is_real(lists, self._fill)], 2).mT.flatten(1))
        if self._others:
            parts.append(self.standardise(self._single_numbers(branches)))
        return torch.cat(parts, 1)

    def stacked_forward(self, inputs: Tensor, apply: Apply) -> Tensor:
        sizes = [(features + 1) * slots for features, slots in self._shapes]
        *parts, numbers = inputs.mT.contiguous().tensor_split(list(accumulate(sizes)), 1)
        of_event, sums = [apply(self.numbers, numbers)] if self._others else [], []
        for encoder, part, (_, slots) in zip(self.sets, parts, self._shapes, strict=True):
            particles = Stacked(part.unflatten(1, (-1, slots)))
            sums.append(encoder(particles, particles.features, of_event, apply))
        return apply(self.head, _side_by_side([*sums, *of_event], 1))

    def _encoders(self) -> list[tuple[int, SetEncoder]]:
        return [(place, one) for place, one in enumerate(self.sets) if isinstance(one, SetEncoder)]

    def _branches(self, images: Images) -> Sequence[Tensor]:
        if isinstance(images, Tensor):
            return images.float().unbind(1) if self._branch_count > 1 else [images.float()]
        return [branch.float() for branch in images]

    def _set(self, branches: Sequence[Tensor], place: int) -> Tensor:
        """Return one set's lists as (events, slots, features)."""
        return _side_by_side([branches[own].unsqueeze(-1).flatten(2) for own in self._lists[place]], 2)

    def _single_numbers(self, branches: Sequence[Tensor]) -> Tensor:
        return _side_by_side([branches[own].unsqueeze(-1).flatten(1) for own in self._others], 1)


def _call(module: nn.Module, values: Tensor) -> Tensor:
    return module(values)


def _side_by_side(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]
