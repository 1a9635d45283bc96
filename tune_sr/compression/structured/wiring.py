"""Find which output channel of one layer reaches which input channel of another.

The model runs once, and its layers' outputs are kept. It then runs again with the layers replaying those
outputs, some channels set to NaN. Wherever NaN arrives, that channel is read. So whatever the model does
between its layers needs no rule here: sums, concatenation, reshaping, pooling, attention.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.compression.parts import use_branches
from tune_sr.compression.structured.layouts import ChannelLayout, by_channel
from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import Images, each
from tune_sr.support.generators import seeded
from tune_sr.support.nested import map_tensors, tensors_in

OUTPUT = " output"  # stands for the model's output among the names of layers
_MOST_PROBED_SINGLY = 2048
_MIXED = "the model mixes its units with each other"
# An attribute of a model that is trained by a user's step, which may call layers that `forward` does not.
# It is a function of the model, and returns a function that runs the step.
TRAINING_STEP = "_tune_sr_training_step"

Flags = dict[str, Tensor]  # by layer: a flag for each channel


@dataclass(frozen=True)
class Link:
    """The writer's channel `written[n]` reaches the reader's channel `read[n]`."""

    writer: str
    reader: str
    written: Tensor
    read: Tensor


@dataclass
class Wiring:
    links: list[Link] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)  # why these layers' outputs could not be followed
    called: set[str] = field(default_factory=set)


def run_on_copy(model: nn.Module, inputs: Images, seed: int = 0) -> list[Tensor]:
    """Run the model on a copy of the inputs, since it may change them in place, and return its tensors."""
    with torch.no_grad(), seeded(seed):
        return list(tensors_in(call(model, each(inputs, Tensor.clone))))


def step_of(model: nn.Module) -> Callable[[], list[Tensor]]:
    """Return a function that runs the model's training step as `run_on_copy` runs the model.

    It returns no outputs: units that reach only the step's loss, as in a penalty on activations, may be cut.
    """
    step = vars(model)[TRAINING_STEP](model)

    def run() -> list[Tensor]:
        with torch.no_grad(), seeded(0), redirect_stdout(io.StringIO()):
            step()
        return []

    return run


class _Replay:
    def __init__(
        self, model: nn.Module, layers: Mapping[str, ChannelLayout], run: Callable[[], list[Tensor]]
    ) -> None:
        self._model, self._layers, self._run = model, layers, run
        self._recorded: dict[str, list[Any]] = defaultdict(list)
        with self._intercepting(self._record):
            run()
        self.called = set(self._recorded)
        self.writers = [name for name in self._recorded if layers[name].writes]

    def reach(self, poisoned: Flags) -> Flags:
        """Set these output channels to NaN, and return the input channels that the NaN reaches."""
        self._poisoned, self._reached = poisoned, Flags()
        self._waiting = {name: iter(outputs) for name, outputs in self._recorded.items()}
        with self._intercepting(self._replay):
            outputs = self._run()
        if any(output.isnan().any() for output in outputs):
            self._reached[OUTPUT] = torch.ones(1, dtype=torch.bool)
        return self._reached

    @contextmanager
    def _intercepting(self, forward: Any) -> Iterator[None]:
        layers = {name: self._model.get_submodule(name) for name in self._layers}
        # A hook keeps torch's transformer layers from their fused path, which calls no Linear layer.
        hooks = [layer.register_forward_pre_hook(lambda *_: None) for layer in layers.values()]
        for name, layer in layers.items():
            vars(layer)["forward"] = partial(forward, name, layer)
        try:
            yield
        finally:
            for layer, hook in zip(layers.values(), hooks, strict=True):
                del vars(layer)["forward"]
                hook.remove()

    def _record(self, name: str, layer: Any, *args: Any, **kwargs: Any) -> Any:
        output = type(layer).forward(layer, *args, **kwargs)
        self._recorded[name].append(map_tensors(output, Tensor.clone))
        return output

    def _replay(self, name: str, _: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if reads := self._layers[name].reads:
            spoilt = next(tensors_in((args, kwargs))).isnan()
            if spoilt.any():
                arrived = by_channel(spoilt, reads, reads.axis).any(1)
                self._reached[name] = arrived | self._reached.get(name, False)
        return map_tensors(next(self._waiting[name]), partial(self._poison, name))

    def _poison(self, name: str, output: Tensor) -> Tensor:
        output, writes = output.clone(), self._layers[name].writes
        if name in self._poisoned and writes and output.is_floating_point():
            places = writes.places(self._poisoned[name], output, writes.axis)
            output.movedim(writes.axis, 0)[places] = torch.nan
        return output


def trace(model: nn.Module, layers: Mapping[str, ChannelLayout], example: Images) -> Wiring:
    """Find the connections in a user's step and in both modes. The model is left in eval mode."""
    wiring = Wiring()
    widths = {name: layout.writes.width for name, layout in layers.items() if layout.writes}
    forward = partial(run_on_copy, model, example)
    runs: list[tuple[bool, Callable[[], list[Tensor]]]] = [(True, forward), (False, forward)]
    if TRAINING_STEP in vars(model):
        runs.insert(0, (True, step_of(model)))
    for training, run in runs:
        try:
            replay = _Replay(use_branches(model, training=training), layers, run)
        except Exception:
            if training:  # the model may need inputs that only its training step provides
                continue
            raise
        wiring.called |= replay.called
        for together in _with_separate_readers(replay, widths, wiring):
            _follow(replay, together, widths, wiring)
    return wiring


def _with_separate_readers(
    replay: _Replay, widths: Mapping[str, int], wiring: Wiring
) -> list[dict[str, Flags]]:
    """Find the readers of each writer. Group writers that share no reader, so they can be probed at once."""
    sets: list[dict[str, Flags]] = []
    for name in replay.writers:
        try:
            reached = replay.reach({name: torch.ones(widths[name], dtype=torch.bool)})
        except Exception as error:  # the model's own code may reject NaN
            wiring.lost[name] = f"its units cannot be followed ({type(error).__name__})"
            continue
        for together in sets:
            if not any(reached.keys() & others.keys() for others in together.values()):
                together[name] = reached
                break
        else:
            sets.append({name: reached})
    return sets


def _follow(replay: _Replay, together: dict[str, Flags], widths: Mapping[str, int], wiring: Wiring) -> None:
    """Identify the channels by their index bits: for each bit, probe those that have it, then the rest."""
    read = {reader: flags for reached in together.values() for reader, flags in reached.items()}
    ones = {reader: torch.zeros(len(flags), dtype=torch.long) for reader, flags in read.items()}
    zeros = {reader: torch.zeros(len(flags), dtype=torch.long) for reader, flags in read.items()}
    for bit in range(max(widths[name] - 1 for name in together).bit_length()):
        for value, codes in ((1, ones), (0, zeros)):
            poisoned = {name: torch.arange(widths[name]) >> bit & 1 == value for name in together}
            for reader, flags in replay.reach(poisoned).items():
                codes[reader] |= flags.long() << bit
    for name, reached in together.items():
        mixed = {reader: ones[reader] & zeros[reader] != 0 for reader in reached if reader != OUTPUT}
        if OUTPUT in reached:
            wiring.lost[name] = OUTPUT
        elif any(flags.any() for flags in mixed.values()):
            _follow_singly(replay, name, widths[name], mixed, wiring)
        else:
            for reader, flags in reached.items():
                wiring.links.append(Link(name, reader, ones[reader][flags], flags.nonzero()[:, 0]))


def _follow_singly(replay: _Replay, name: str, width: int, mixed: Flags, wiring: Wiring) -> None:
    """Probe one channel at a time, where several channels reach one, as in a gated unit or a pixel shuffle.

    Give up if a channel reaches more than one of the shared channels.
    """
    links = []
    for channel in range(width):
        reached = replay.reach({name: torch.arange(width) == channel})
        spreads = any((flags & mixed[reader]).sum() > 1 for reader, flags in reached.items())
        if spreads or width > _MOST_PROBED_SINGLY:
            wiring.lost[name] = _MIXED
            return
        for reader, flags in reached.items():
            read = flags.nonzero()[:, 0]
            links.append(Link(name, reader, torch.full_like(read, channel), read))
    wiring.links += links
