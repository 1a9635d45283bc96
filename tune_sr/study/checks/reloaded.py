"""Verify that a winner, loaded afresh from its checkpoint, is the model that its trial scored."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from tune_sr.compression.layers import untransformed_copy
from tune_sr.compression.parts import deployed_parameters
from tune_sr.compression.state import BUILD_SEED
from tune_sr.data.loading.batches import Loader
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.errors import InputError, listing
from tune_sr.models.losses import PerEvent
from tune_sr.models.training_only import used_parameters
from tune_sr.spec.training import Training
from tune_sr.store.records import Metrics
from tune_sr.store.run import Winner
from tune_sr.study.checks.repeatable import CHECKED_EVENTS, require_repeatable
from tune_sr.support.generators import seeded
from tune_sr.tasks.scorer import Scorer
from tune_sr.training.evaluation import evaluate, sample_inputs

# Of the events' mean absolute loss. In fixed point, a last digit can move a value by a whole step.
_TOLERANCE, _QUANTISED_TOLERANCE = 1e-3, 2e-2
# The relative change of the weights that stands for another machine's rounding. A GPU may use TF32.
_CPU_ROUNDING, _GPU_ROUNDING = 1e-6, 1e-3
_JITTERED_COPIES, _MARGIN = 3, 10


def verify_winner(winner: Winner, model: nn.Module, recorded: Metrics, scorer: Scorer, split: Split) -> None:
    """Raise InputError unless the deployed model gives the recorded scores on the validation split."""
    result, resources = winner.result, scorer.settings.resources
    training, is_quantised = Training.model_validate(result.config.training), result.bops is not None
    if BUILD_SEED in vars(model):
        inputs = sample_inputs(split, CHECKED_EVENTS)
        _require_training_parts_unused(model, inputs)
        if not is_quantised:  # trained weights can show a fault that the initial ones hid
            require_repeatable(model, inputs)

    def scored(network: nn.Module) -> PerEvent:
        evaluator = scorer.evaluator(network, training, Loader()).for_means()
        return evaluate(evaluator, split, training.global_batch(resources.workers))

    events = scored(model)
    loss = scorer.value("loss", events)
    gap = abs(loss - recorded["loss"])
    size = scorer.value("loss", {**events, "loss": np.abs(events["loss"])})
    allowed = (_QUANTISED_TOLERANCE if is_quantised else _TOLERANCE) * abs(size)
    if gap <= allowed:
        return
    rounding = _GPU_ROUNDING if resources.gpus else _CPU_ROUNDING
    noise = _rounding_noise(model, lambda network: scorer.value("loss", scored(network)) - loss, rounding)
    if gap <= allowed + _MARGIN * noise:
        return
    # A user's loss may follow a schedule of its own. The other metrics then speak for the model.
    others = {name: value for name, value in scorer.metrics(events).items() if name != "loss"}
    if others and training.has_own_loss and _agree(others, recorded):
        return
    raise InputError(
        f"the winner of {winner.experiment.title} has a validation loss of {loss:.6g} when it is loaded from "
        f"its checkpoint, but had {recorded['loss']:.6g} in its trial. The model or the loss depends on "
        "something that no checkpoint holds, such as a global variable or a closure that changes in "
        "training. Keep that in a buffer (register_buffer), and search with another --out. A Dataset that "
        "draws or shuffles its events with a generator of its own has the same effect: give that a seed."
    )


def _rounding_noise(model: nn.Module, change_of_loss: Callable[[nn.Module], float], rounding: float) -> float:
    """Return how far the loss moves with the weights' last digits, and with other random numbers."""
    changes = [0.0]
    for seed in range(_JITTERED_COPIES):
        jittered = untransformed_copy(model)
        with seeded(seed), torch.no_grad():
            for parameter in jittered.parameters():
                if parameter.is_floating_point():
                    parameter.mul_(1 + rounding * torch.randn_like(parameter))
            changes.append(abs(change_of_loss(jittered)))
    return float(np.nanmax(changes))


def _agree(found: Metrics, recorded: Metrics) -> bool:
    return all(
        math.isclose(value, recorded[name], rel_tol=_TOLERANCE) or math.isnan(value)
        for name, value in found.items()
    )


def _require_training_parts_unused(model: nn.Module, inputs: Images) -> None:
    """Refuse a model that now uses, in eval mode, parameters that were found to be for training only."""
    uncounted = dict(model.named_parameters()).keys() - deployed_parameters(model).keys()
    if uncounted and (used := uncounted & used_parameters(untransformed_copy(model), inputs)[0]):
        raise InputError(
            f"model: the trained model uses {listing(sorted(used))} in eval mode, which it did not when it "
            "was built, so they were neither pruned nor counted. Call the same layers in eval mode "
            "from the start."
        )
