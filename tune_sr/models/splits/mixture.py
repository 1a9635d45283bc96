"""The distribution of how a cell's energy is divided between its two halves.

Either half may get all of it. Otherwise log(first / second) follows a mixture of logistic distributions. As
in the data, a half with less energy than the faintest cell is empty, and energies may be rounded to steps.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_COMPONENTS = 3
OUTPUTS = 2 + 3 * _COMPONENTS  # two all-or-nothing weights, and each component's weight, mean and scale
_FAR = 1e4  # stands for an infinite log-ratio
_NARROWEST = 0.02  # the half-width of an outcome's interval, so that no part can collapse onto one value
_LOG_SCALES = (-5.0, 3.0)
_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Mixture:
    faintest: float
    step: float  # 0 if energies are not rounded

    @property
    def _least(self) -> float:
        """The lowest energy that is rounded up to the faintest cell."""
        return self.faintest - self.step / 2

    @property
    def constants(self) -> dict[str, float]:
        """The numbers that enter a draw. The C export has `draw` too, in its templates/halvings.h."""
        return {
            "components": _COMPONENTS,
            "step": self.step,
            "least": self._least,
            "far": _FAR,
            "least_probability": _LEAST_PROBABILITY,
            "least_log_scale": _LOG_SCALES[0],
            "most_log_scale": _LOG_SCALES[1],
        }

    def intervals(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the range of log-ratios whose draws would give these energies, as (halvings, 2)."""
        half, ratio = self.step / 2, (first / second).log()
        low = ((first - half) / (second + half)).log().minimum(ratio - _NARROWEST)
        high = ((first + half) / (second - half)).log().maximum(ratio + _NARROWEST)
        edge = ((first + second) / self._least - 1).clamp(min=1).log()
        is_whole, to_first = first.minimum(second) < self._least, first > second
        low = torch.where(is_whole, torch.where(to_first, edge, -_FAR), low)
        high = torch.where(is_whole, torch.where(to_first, _FAR, -edge), high)
        return torch.stack([low, high], dim=1).clamp(-_FAR, _FAR)

    def nll(self, outputs: Tensor, intervals: Tensor) -> Tensor:
        """Return the negative log-likelihood of each interval."""
        weights, means, log_scales = _parameters(outputs)
        low, high = intervals.t().contiguous()
        sharpness = (-log_scales).exp()
        # Work in the lower tail, where the sigmoid is more precise.
        side = torch.where(low + high > 2 * means, -sharpness, sharpness)
        inside = (((high - means) * side).sigmoid() - ((low - means) * side).sigmoid()).abs()
        chances = torch.cat([torch.stack([high >= _FAR, low <= -_FAR]).to(inside.dtype), inside])
        return -((weights * chances).sum(0) + _LEAST_PROBABILITY).log()

    def draw(self, outputs: Tensor, energy: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Sample the two halves. One uniform number chooses the component, and its remainder the value.

        The halves sum to the energy exactly: the difference of floats within a factor of two is not rounded.
        """
        weights, means, log_scales = _parameters(outputs)
        reached, noise = weights.cumsum(0), noise.to(outputs.dtype)[None]
        chosen = (noise >= reached[:-1]).long().sum(0, keepdim=True)
        weight, part = weights.gather(0, chosen), (chosen - 2).clamp(min=0)
        rest = (1 - (reached.gather(0, chosen) - noise) / (weight + _LEAST_PROBABILITY)).clamp(1e-6, 1 - 1e-6)
        ratio = means.gather(0, part) + log_scales.gather(0, part).exp() * (rest / (1 - rest)).log()
        ratio = torch.where(chosen < 2, (1 - 2 * chosen).to(ratio.dtype) * _FAR, ratio)[0]
        smaller = energy.to(ratio.dtype) / (1 + ratio.abs().clamp(max=80).exp())
        rounded = (smaller / self.step).round() * self.step if self.step else smaller
        larger = energy - torch.where(smaller < self._least, 0, rounded).to(energy.dtype)
        smaller = energy - larger
        return torch.where(ratio > 0, larger, smaller), torch.where(ratio > 0, smaller, larger)


def _parameters(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mixture's weights, means and log-scales, each with the halvings on its last axis."""
    logits, means, log_scales = outputs.t().contiguous().split([2 + _COMPONENTS, _COMPONENTS, _COMPONENTS])
    return logits.softmax(0), means, log_scales.clamp(*_LOG_SCALES)
