"""The workers of one trial."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, distributed, nn

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """With a world size above one, torch.distributed must be initialised."""

    rank: int = 0
    world_size: int = 1

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """The first worker's, for all."""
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
        return nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, forward_sync_buffers=False
        )

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every worker the first one's running statistics, which are those that the checkpoint holds."""
        if self.world_size == 1:
            return
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved:
                distributed.broadcast(buffer, 0)


ALONE = ProcessGroup()
