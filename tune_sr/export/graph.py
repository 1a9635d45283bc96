"""A model as a function from named input branches to named outputs, in physical units."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.summary import DataSummary
from tune_sr.tasks.base import Task

Runtime = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Graph(nn.Module):
    def __init__(self, model: nn.Module, task: Task, summary: DataSummary) -> None:
        super().__init__()
        self.model, self.task, self.summary = model, task, summary
        self.input_names = list(summary.inputs.names)
        self.output_names = task.output_names(summary)
        self.eval()

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        if len(branches) == 1:
            returned = self.model(branches[0])
        elif len(set(self.summary.inputs.shapes)) == 1:
            returned = self.model(torch.stack(branches, dim=1))
        else:
            returned = self.model(list(branches))
        return self.task.outputs(self.summary, returned)

    @torch.no_grad()
    def run(self, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self(*map(torch.tensor, branches))]

    def branches(self, cells: np.ndarray) -> list[np.ndarray]:
        """What `run` takes, from (events, cells)."""
        return [np.ascontiguousarray(branch) for branch in self.summary.inputs.branches(cells)]
