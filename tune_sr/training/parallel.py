"""Communication between the data-parallel workers of one trial."""

import warnings
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from tune_sr.compression.attributes import load_attributes, save_attributes
from tune_sr.models.network import BuiltInModel

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """The workers of one trial. With more than one, torch.distributed must be initialised."""

    rank: int = 0
    world_size: int = 1

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """Return the first worker's value on every worker."""
        return self.all_gather(value)[0]

    def mean(self, values: Tensor) -> Tensor:
        if self.world_size == 1:
            return values
        total = values.clone()
        distributed.all_reduce(total)
        return total / self.world_size

    def data_parallel(self, module: nn.Module) -> nn.Module:
        if self.world_size == 1:
            return module
        # Buffers are sent whenever training pauses: DDP would send the constant tables at every step.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.7 has no newer name
            return nn.parallel.DistributedDataParallel(
                module, find_unused_parameters=True, broadcast_buffers=False
            )

    def broadcast_state(self, model: nn.Module, device: torch.device) -> None:
        """Give every worker the first one's buffers and attributes, which are those that checkpoints hold."""
        if self.world_size == 1:
            return
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved:
                distributed.broadcast(buffer, 0)
        if not isinstance(model, BuiltInModel):
            attributes = self.first(None if self.rank else save_attributes(model))
            if self.rank and attributes:
                load_attributes(model, attributes, device)


ALONE = ProcessGroup()
