"""Evaluate a model, or measure its gradients, without changing it."""

import numpy as np
import torch

from tune_sr.compression.method import Gradients
from tune_sr.data.loading.events import Images
from tune_sr.data.splitting.splits import Split
from tune_sr.models.losses import ModelWithLoss, PerEvent, extras_columns
from tune_sr.support import heartbeat
from tune_sr.support.generators import seeded
from tune_sr.training.parallel import ALONE, ProcessGroup

_GRADIENT_BATCHES = 4
_FEWEST_GRADIENT_EVENTS = 128


@torch.no_grad()
def evaluate(
    evaluator: ModelWithLoss, split: Split, batch_size: int, group: ProcessGroup = ALONE
) -> PerEvent:
    """Return the values of all events, in order. Workers share whole batches, so none counts twice."""
    evaluator.eval()
    chunks = list(split.chunks(most=4 * batch_size))  # without gradients, larger batches fit
    first = len(chunks) * group.rank // group.world_size
    last = len(chunks) * (group.rank + 1) // group.world_size
    mine = chunks[first:last]
    events: PerEvent = {}
    for positions in mine:
        heartbeat.beat()
        columns = evaluator.per_event(evaluator.batch(split, positions)) | extras_columns(split, positions)
        for name, values in columns.items():
            # Filled in place: small arrays kept between the batches' large ones would pin the heap.
            if name not in events:
                events[name] = np.empty((sum(map(len, mine)), *values.shape[1:]), values.dtype)
            events[name][positions - mine[0][0]] = values
    pieces = [piece for piece in group.all_gather(events) if piece]
    if not pieces:
        return {}
    events = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return events if split.groups is None else events | {"group": split.groups}


def sample_inputs(split: Split, events: int, seed: int = 0) -> Images:
    """Return the inputs of at most this many events, always the same ones."""
    sample = split.sample(events)
    with seeded(seed):  # a Dataset may draw its events
        return sample.take(next(sample.chunks()))[0]


@torch.enable_grad()
def loss_gradients(trainee: ModelWithLoss, train: Split, batch_size: int, seed: int = 0) -> Gradients:
    """Return the mean loss's gradients on a few seeded batches, in eval mode. Frozen ones are zero."""
    parameters = dict(trainee.model.named_parameters())
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    count = min(len(train), max(_FEWEST_GRADIENT_EVENTS, _GRADIENT_BATCHES * batch_size))
    sample = np.random.default_rng(seed).choice(len(train), count, replace=False)
    # cuDNN's recurrent layers have no backward pass in eval mode.
    with seeded(seed), trainee.measuring(), torch.backends.cudnn.flags(enabled=False):
        for positions in np.split(sample, range(batch_size, count, batch_size)):
            heartbeat.beat()
            loss = trainee(trainee.batch(train, positions)).loss * len(positions) / count
            gradients = torch.autograd.grad(loss, list(trainable.values()), materialize_grads=True)
            for name, gradient in zip(trainable, gradients, strict=True):
                sums[name] += gradient
    return sums
