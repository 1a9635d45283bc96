"""Follow each element of a graph's tensors through any movement, and tell which event it belongs to.

Every element gets a number, and the numbers are moved as the graph moves values, for a batch of three events.
A number is `4 * feature + event`. The events are 1 to 3, and event 0 marks a constant, which serves them all.
The number 0 stands for the value zero, so an operation that pads with zeros is a movement too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tune_sr.graph.nodes import Node, UnsupportedError, constant
from tune_sr.graph.types import TensorType

EVENTS = 3
ACROSS = "across the events of a batch"
_BASE = EVENTS + 1
_MOST_FEATURES = 2**22  # Following the elements of a larger tensor would take gigabytes.


def gather_features(sources: Sequence[Node], indices: np.ndarray, dtype: torch.dtype) -> Node:
    """Return the node that picks these features of its sources, in the shape of `indices`."""
    if len(sources) == 1 and sources[0].shape[1:] == indices.shape and _is_in_order(indices):
        return sources[0]
    kind = TensorType((None, *indices.shape), dtype)
    return Node("gather_features", {"tensors": list(sources), "indices": indices.ravel()}, kind)


def _is_in_order(indices: np.ndarray) -> bool:
    return np.array_equal(indices.ravel(), np.arange(indices.size))


def event_constant(values: np.ndarray) -> Node:
    """Return a node that has these values in every event."""
    return constant(torch.tensor(values, dtype=torch.float64)).changed((None, *values.shape))


@dataclass(frozen=True)
class EventAxis:
    """Where the events lie among the leading axes of a tensor, perhaps merged with other axes."""

    leading: tuple[int, ...]  # These are the lengths of the axes.
    stride: int  # So many positions in a row belong to one event.

    @classmethod
    def of(cls, operands: Sequence[Tensor], axes: int, operation: str) -> "EventAxis":
        """Find the events in the numbers of an operation whose operands share their first `axes` axes."""
        leading = tuple(operands[0].shape[:axes])
        count = math.prod(leading)
        events = torch.stack([(one.reshape(count, -1) % _BASE).amax(1) for one in operands]).amax(0)
        wanted = torch.arange(1, _BASE)[:, None]
        for stride in range(count // EVENTS, 0, -1):
            if count % (EVENTS * stride) == 0:
                found = events.reshape(-1, EVENTS, stride)
                if ((found == wanted) | (found == 0)).all():
                    return cls(leading, stride)
        raise UnsupportedError(f"{operation} {ACROSS}")

    @property
    def is_first(self) -> bool:
        return self.leading[0] == EVENTS and EVENTS * self.stride == math.prod(self.leading)

    def to_front(self, tensor: Tensor) -> Tensor:
        """Return the tensor with the events first. If they were not, the other leading axes become one."""
        if self.is_first:
            return tensor
        rest = tensor.shape[len(self.leading) :]
        return tensor.reshape(-1, EVENTS, self.stride, *rest).transpose(0, 1).reshape(EVENTS, -1, *rest)

    def back(self, tensor: Tensor) -> Tensor:
        """Undo `to_front`. The axes behind the leading ones may have changed."""
        if self.is_first:
            return tensor
        rest = tensor.shape[2:]
        return tensor.reshape(EVENTS, -1, self.stride, *rest).transpose(0, 1).reshape(*self.leading, *rest)


class Numbering:
    """The numbers of the elements of nodes whose first axis is the events."""

    def __init__(self) -> None:
        self._nodes = [event_constant(np.zeros(1))]
        self._starts = [0, 1]

    def _new_features(self, node: Node) -> Tensor:
        if node.type.size > _MOST_FEATURES and node.op != "constant":
            raise UnsupportedError(f"a tensor with over {_MOST_FEATURES:,} elements in each event")
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.type.size)
        return _BASE * torch.arange(*self._starts[-2:], dtype=torch.float64)

    def number(self, node: Node) -> Tensor:
        """Return new numbers for a node's elements."""
        return (self._new_features(node) + torch.arange(1, _BASE)[:, None]).reshape(EVENTS, *node.shape[1:])

    def number_constant(self, values: Tensor) -> Tensor:
        """Return numbers for a constant of any shape. Equal values get equal numbers."""
        distinct, places = np.unique(values.detach().double().numpy(), return_inverse=True)
        return self._new_features(event_constant(distinct))[places.ravel()].reshape(values.shape)

    def node(self, numbers: Tensor, dtype: torch.dtype) -> Node:
        """Return a node whose elements have these numbers."""
        if numbers.shape[:1] != (EVENTS,):
            raise UnsupportedError(f"a tensor whose first axis is not the events, as {ACROSS}")
        rows = numbers.reshape(EVENTS, -1).long().numpy()
        features, events = np.divmod(rows[0], _BASE)
        if (events > 1).any() or (rows != rows[0] + events * np.arange(EVENTS)[:, None]).any():
            raise UnsupportedError(f"an operation {ACROSS}")
        owners = np.searchsorted(self._starts, features, side="right") - 1
        used = np.flatnonzero(np.bincount(owners))
        sources = [self._nodes[owner] for owner in used]
        starts = np.cumsum([0, *(source.type.size for source in sources)])[:-1]
        offsets = starts - [self._starts[owner] for owner in used]
        indices = (features + offsets[np.searchsorted(used, owners)]).reshape(numbers.shape[1:])
        if not events.any():
            return event_constant(np.concatenate([source.value.numpy() for source in sources])[indices])
        return gather_features(sources, indices, dtype)
