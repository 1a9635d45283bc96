"""Refuse a user's model whose answer for an event does not follow from that event and its weights alone."""

import time
from operator import itemgetter

import torch
from torch import Tensor, nn

from tune_sr.compression.layers import untransformed_copy
from tune_sr.compression.structured.wiring import run_on_copy
from tune_sr.data.loading.events import Images, each, flatten
from tune_sr.errors import InputError
from tune_sr.support.generators import seeded

CHECKED_EVENTS, _TRIED_APART = 24, 8
_FEWEST_CALLS, _MOST_CALLS = 3, 200  # a model may draw only now and then
_SECONDS = 0.2  # for the calls beyond the fewest
_ROUNDING = 1e-5  # of the largest output
_TIED_SHARE = 1 / 8  # of the events, in which rounding may change a choice, such as a tie in a sort


def require_repeatable(model: nn.Module, inputs: Images) -> None:
    """Raise InputError if the model is random in eval mode, or mixes the events of a batch.

    A model that raises passes: its trials report the error, with the traceback.
    """
    try:
        probe = _without_zero_parameters(model)
        _outputs(probe, inputs)  # the first call may set up constants
        fault = _randomness(probe, inputs) or _mixing(probe, inputs)
    except Exception:
        return
    if fault:
        raise InputError(f"model: {fault}")


def give_same_outputs(first: nn.Module, second: nn.Module, inputs: Images) -> bool:
    """Return whether two models compute the same for these events, apart from rounding."""
    return not _differing(_outputs(first.eval(), inputs, 1), _outputs(second.eval(), inputs, 2), 1e-3)


@torch.no_grad()
def _without_zero_parameters(model: nn.Module) -> nn.Module:
    """Return a copy in eval mode with no parameter that is all zero, since that could hide what it scales."""
    probe = untransformed_copy(model).eval()
    with seeded(0):
        for parameter in probe.parameters():
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.1)
    return probe


def _outputs(model: nn.Module, inputs: Images, seed: int = 0) -> Tensor:
    """Return all outputs as (events, numbers), without those of the whole batch, such as a penalty."""
    events = len(flatten(inputs))
    first, *further = run_on_copy(model, inputs, seed)
    outputs = [first, *(one for one in further if one.shape[:1] == (events,))]
    return torch.cat([one.reshape(events, -1).double() for one in outputs], dim=1)


def _differing(wanted: Tensor, found: Tensor, tolerance: float) -> float:
    """Return the share of events that differ by more than rounding, and `tolerance` of an output's range."""
    finite = wanted.nan_to_num(0, 0, 0)
    allowed = _ROUNDING * finite.abs().max() + tolerance * (finite.amax(0) - finite.amin(0))
    return float(((found - wanted).abs() > allowed).any(1).double().mean())


def _randomness(model: nn.Module, inputs: Images) -> str | None:
    first, deadline = _outputs(model, inputs), time.perf_counter() + _SECONDS
    for seed in range(1, _MOST_CALLS):
        if _differing(first, _outputs(model, inputs, seed), 0):
            return (
                "in eval mode, two calls with the same events give outputs that differ, so its scores could "
                "not be repeated. Draw random numbers and update state only if self.training is set. For "
                "dropout, use nn.Dropout, or pass training=self.training."
            )
        if seed >= _FEWEST_CALLS and time.perf_counter() > deadline:
            break
    return None


def _mixing(model: nn.Module, inputs: Images) -> str | None:
    """Run some events among copies of themselves, and in a smaller batch in reverse order."""
    events = len(flatten(inputs))
    tried = min(_TRIED_APART, events)

    def outputs(positions: list[int]) -> Tensor:
        return _outputs(model, each(inputs, itemgetter(positions)))

    wanted = _outputs(model, inputs)[:tried]
    among_copies = torch.stack([outputs([place] * events)[place] for place in range(tried)])
    in_reverse = outputs(list(reversed(range(tried)))).flip(0)  # another batch size rounds differently
    if max(_differing(wanted, among_copies, 1e-3), _differing(wanted, in_reverse, 1e-2)) <= _TIED_SHARE:
        return None
    return (
        "in eval mode, an event's outputs differ with the other events in its batch, so its scores would "
        "depend on the batch size and the order. Look for a normalisation with track_running_stats=False, a "
        "mean or a maximum over the whole batch, or an attention or recurrent layer without batch_first=True."
    )
