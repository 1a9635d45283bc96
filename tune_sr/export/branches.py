"""A model as a function from named input branches to named outputs, in physical units."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.compression.parts import in_eval_mode
from tune_sr.compression.state import BUILD_SEED
from tune_sr.data.loading.calling import call, typed, with_batch_axis
from tune_sr.data.loading.events import joined
from tune_sr.data.loading.outputs import first_output, further_outputs
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.network import noise_size
from tune_sr.models.noise import Noise
from tune_sr.tasks.base import Task

Runtime = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class BranchModel(nn.Module):
    def __init__(
        self, network: nn.Module, task: Task, summary: DataSummary, events: np.ndarray | None = None
    ) -> None:
        """`events`, as (events, cells), show what a user's model returns. By default they are made up."""
        super().__init__()
        self.network, self.task, self.summary = network, task, summary
        self.input_names = list(summary.inputs.names)
        self.noise_size = noise_size(network)  # A sampler's random numbers are its last input.
        if self.noise_size:
            self.input_names.append("random_numbers" if "noise" in self.input_names else "noise")
        self.eval()
        self._is_layered = task.roles.two_grids and len(set(summary.targets.shapes)) > 1
        self._further = self._find_further(events) if BUILD_SEED in vars(network) else {}
        self.output_names = task.output_names(summary)
        self.further_names: list[str] = []  # They follow the task's outputs.
        for name in self._further:
            while name in (*self.input_names, *self.output_names, *self.further_names):
                name += "_"
            self.further_names.append(name)
        self.output_names = [*self.output_names, *self.further_names]

    def _find_further(self, events: np.ndarray | None) -> dict[str, torch.Size]:
        """Return one event's shape in each further output. One that has no row for each event is left out."""
        size, found = self.summary.inputs.size, []
        for count in (2, 3):
            cells = np.ones((count, size)) if events is None else np.resize(events, (count, size))
            with in_eval_mode(self.network):
                returned = call(self.network, typed(self.summary, torch.tensor(cells)))
            further = further_outputs(returned, is_layered=self._is_layered).items()
            found.append({name: one.shape[1:] for name, one in further if one.shape[:1] == (count,)})
        return {name: shape for name, shape in found[0].items() if found[1].get(name) == shape and all(shape)}

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        if self.noise_size:
            return self.task.outputs(self.summary, self.network(joined(list(branches[:-1])), branches[-1]))
        images = joined(list(branches))
        returned = call(self.network, images)
        first = with_batch_axis(first_output(returned, is_layered=self._is_layered), images)
        further = further_outputs(returned, is_layered=self._is_layered)
        others = (further[name].reshape(-1, *shape).float() for name, shape in self._further.items())
        return (*self.task.outputs(self.summary, first), *others)

    @torch.no_grad()
    def run(self, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self(*map(torch.tensor, branches))]

    def branches(self, cells: np.ndarray, noise: Noise | None = None) -> list[np.ndarray]:
        """Return what `run` takes, from (events, cells). A sampler's noise is by default that of seed 0."""
        with_types = zip(self.summary.inputs.branches(cells), self.summary.input_dtypes, strict=True)
        branches = [np.ascontiguousarray(branch, dtype) for branch, dtype in with_types]
        return [*branches, (noise or Noise(0, self.noise_size))(cells)] if self.noise_size else branches
