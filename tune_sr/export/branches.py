"""A model as a function from named input branches to named outputs, in physical units."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.loading.calling import call
from tune_sr.data.loading.events import joined
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.network import noise_size
from tune_sr.models.noise import Noise
from tune_sr.tasks.base import Task

Runtime = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class BranchModel(nn.Module):
    def __init__(self, network: nn.Module, task: Task, summary: DataSummary) -> None:
        super().__init__()
        self.network, self.task, self.summary = network, task, summary
        self.input_names = list(summary.inputs.names)
        self.noise_size = noise_size(network)  # A sampler's random numbers are its last input.
        if self.noise_size:
            self.input_names.append("random_numbers" if "noise" in self.input_names else "noise")
        self.output_names = task.output_names(summary)
        self.eval()

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        if self.noise_size:
            return self.task.outputs(self.summary, self.network(joined(list(branches[:-1])), branches[-1]))
        return self.task.outputs(self.summary, call(self.network, joined(list(branches))))

    @torch.no_grad()
    def run(self, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self(*map(torch.tensor, branches))]

    def branches(self, cells: np.ndarray, noise: Noise | None = None) -> list[np.ndarray]:
        """Return what `run` takes, from (events, cells). A sampler's noise is by default that of seed 0."""
        typed = zip(self.summary.inputs.branches(cells), self.summary.input_dtypes, strict=True)
        branches = [np.ascontiguousarray(branch, dtype) for branch, dtype in typed]
        return [*branches, (noise or Noise(0, self.noise_size))(cells)] if self.noise_size else branches
