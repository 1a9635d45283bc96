"""Check that a stack computes for its trials what each computes alone, before it is trusted with them."""

import torch
from torch import Tensor

from tune_sr.compression.attributes import save_attributes
from tune_sr.compression.state import BUILD_SEED
from tune_sr.models.trained_loss import own_losses
from tune_sr.support.generators import random_state, seeded
from tune_sr.training.checkpoint import to_bytes
from tune_sr.training.job import CannotStack
from tune_sr.training.stacks.stepper import StackStepper
from tune_sr.training.stacks.trial import StackedTrial

# Of a difference's norm, relative to the whole's. In fixed point, a last digit can move a value by a step.
_TOLERANCE, _QUANTISED_TOLERANCE = 1e-3, 5e-2


def prove(stepper: StackStepper) -> None:
    """Raise CannotStack unless the first step's losses, gradients and buffers agree. It spoils the trials."""
    members = stepper.members
    for member in members:
        member.begin_epoch()
    seeds = [member.generator.initial_seed() for member in members]
    buffers = [[buffer.clone() for buffer in member.compressed.model.buffers()] for member in members]
    attributes, drawn = list(map(_attributes, members)), random_state()
    batches, samples = stepper.begin_stretch(1)
    with torch.no_grad():
        stepper.find_gradients(0, batches[0])
    if random_state() != drawn:
        raise CannotStack("the model or the loss draws random numbers")
    losses = stepper.passes.end_stretch()[:, 0] / samples
    for row, member in enumerate(members):
        stacked = [losses[row], stepper.weights.grads[row], *_swap_buffers(member, buffers[row])]
        with seeded(seeds[row]):
            alone = _alone(member, samples)
        if _attributes(member) != attributes[row]:
            raise CannotStack("the model or the loss changes its own attributes as it trains")
        tolerance = _QUANTISED_TOLERANCE if member.job.widths else _TOLERANCE
        for found, expected in zip(stacked, alone, strict=True):
            if (found.double() - expected.double()).norm() > tolerance * expected.double().norm() + 1e-7:
                raise CannotStack("its first step in a stack differs from that of a trial alone")


def _attributes(member: StackedTrial) -> bytes:
    model = member.compressed.model
    own = [model] * (BUILD_SEED in vars(model)) + own_losses(member.trainee)
    return to_bytes(list(map(save_attributes, own))) if own else b""


@torch.no_grad()
def _swap_buffers(member: StackedTrial, values: list[Tensor]) -> list[Tensor]:
    """Give the model's buffers these values, and return those that they had."""
    before = [buffer.clone() for buffer in member.compressed.model.buffers()]
    for buffer, value in zip(member.compressed.model.buffers(), values, strict=True):
        buffer.copy_(value)
    return before


def _alone(member: StackedTrial, samples: int) -> list[Tensor]:
    batch = member.trainee.batch(member.splits.train, member.order[:samples])
    loss = member.stepper.backward(batch, samples, 1).loss
    grads = [parameter.grad for parameter in member.stepper.optimizer.parameters]
    if any(grad is None for grad in grads):  # an optimiser skips those, and a stack would let them decay
        raise CannotStack("some of the model's parameters get no gradient")
    joined = torch.cat([grad.flatten() for grad in grads if grad is not None])
    return [loss, joined, *member.compressed.model.buffers()]
