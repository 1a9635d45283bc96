"""How much each weight is worth. A criterion is a file here with one function:

    def score(weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor

It returns a score for each of one layer's weights: zero or more, and higher for those to keep. `gradient()`
is that of the training loss with respect to `weight`, and is measured only if it is asked for.
"""

import functools
import importlib
from collections.abc import Callable

from torch import Tensor, nn

from tune_sr.compression.method import Gradients
from tune_sr.compression.weights import to_prune
from tune_sr.errors import SearchError
from tune_sr.spec.settings import Pruning

CRITERIA = ("magnitude",)  # the files here, and the values of pruning.criterion


def weight_scores(
    model: nn.Module, pruning: Pruning, gradients: Callable[[], Gradients]
) -> dict[str, Tensor]:
    """The scores of every prunable weight, by parameter name."""
    criterion = importlib.import_module(f"{__name__}.{pruning.criterion}").score
    measured = functools.cache(gradients)

    def gradient_of(name: str) -> Tensor:
        return measured()[name]

    scores = {}
    for name, weight in to_prune(model, pruning).items():
        score = criterion(weight.detach(), functools.partial(gradient_of, name))
        if score.shape != weight.shape or (score < 0).any():
            raise SearchError(
                f"the criterion {pruning.criterion} must give each weight of {name} a score of zero or more."
            )
        scores[name] = score.cpu()
    return scores
