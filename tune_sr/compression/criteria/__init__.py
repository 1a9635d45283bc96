"""Pruning criteria, which score each weight's importance. A criterion is a file here with one function:

    def score(weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor

It returns a score for each of one layer's weights: higher for those to keep. `gradient()`
is that of the training loss with respect to `weight`, and is measured only if it is asked for.
"""

import functools
import importlib
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tune_sr.compression.method import Gradients
from tune_sr.compression.weights import to_prune
from tune_sr.errors import InputError
from tune_sr.spec.base import is_code
from tune_sr.spec.settings import Pruning
from tune_sr.spec.usercode import Code

CRITERIA = ("magnitude", "taylor")  # the files here, and the values of pruning.criterion

Criterion = Callable[[Tensor, Callable[[], Tensor]], Tensor]


def _criterion(name: str, code: Code | None) -> Criterion:
    """Load a criterion. A user's gets a copy of the weight, and of the gradient if it takes two arguments."""
    if not is_code(name):
        return importlib.import_module(f"{__name__}.{name}").score
    assert code is not None
    own = code(name)
    try:
        inspect.signature(own).bind(None, None)
    except (TypeError, ValueError):  # a function from a compiled library has no signature
        return lambda weight, gradient: own(weight.clone())
    return lambda weight, gradient: own(weight.clone(), gradient().clone())


def weight_scores(
    model: nn.Module, pruning: Pruning, gradients: Callable[[], Gradients], code: Code | None = None
) -> dict[str, Tensor]:
    """Return the prunable weights' scores by name. If any is negative, all are shifted to start at zero."""
    criterion, measured = _criterion(pruning.criterion, code), functools.cache(gradients)

    def gradient_of(name: str) -> Tensor:
        return measured()[name]

    scores = {}
    for name, weight in to_prune(model, pruning).items():
        score = torch.as_tensor(criterion(weight.detach(), functools.partial(gradient_of, name))).detach()
        if score.shape != weight.shape or (weight.isfinite().all() and not score.isfinite().all()):
            raise InputError(
                f"pruning.criterion: {pruning.criterion} must give a finite score to each weight of {name}, "
                f"in its shape {list(weight.shape)}. It gave {list(score.shape)}, "
                f"with {int((~score.isfinite()).sum())} not finite."
            )
        scores[name] = score.cpu() if score.is_floating_point() else score.cpu().double()
    lowest = min((float(score.min()) for score in scores.values() if score.numel()), default=0.0)
    return {name: score.double() - lowest for name, score in scores.items()} if lowest < 0 else scores
