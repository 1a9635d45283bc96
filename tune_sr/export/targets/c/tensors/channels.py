"""Tell which elements of a tensor are the same quantity in different rows.

Such elements are a channel: one unit of a layer for all particles, or one plane of an image. Each element
gets a label, which is a hash of how it was computed. A label that is wrong by chance costs speed, not
correctness.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tune_sr.graph.nodes import Graph, Node

FEWEST_ROWS = 8  # Fewer rows would leave most lanes idle, so each of them is computed by itself.


def _mixed(labels: np.ndarray) -> np.ndarray:
    return (labels ^ (labels >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)


def labels_of(graph: Graph, input_sizes: Sequence[int]) -> dict[Node, np.ndarray]:
    """Return the label of each feature of each node."""
    labels = {graph.inputs[0]: _mixed(np.arange(len(input_sizes), dtype=np.uint64).repeat(input_sizes))}
    for number, node in enumerate(graph.nodes, len(input_sizes)):
        if node.is_constant:
            continue
        given = [labels[source] for source in node.sources if source in labels]
        if node.op == "gather_features":
            labels[node] = np.concatenate(given)[node["indices"]]
        else:
            labels[node] = _mixed(
                _mixed(_own_labels(node, given).astype(np.uint64).ravel()) + np.uint64(number)
            )
    return labels


def _own_labels(node: Node, given: list[np.ndarray]) -> np.ndarray:
    size, places = node.type.size, np.arange(node.type.size)
    match node.op:
        case "constant" | "topk":
            return np.zeros(size)
        case "linear":
            return places % node.shape[-1] if size >= FEWEST_ROWS * node.shape[-1] else places
        case "convolution":
            return places // (size // node.shape[1])
        case "sum" | "amax":
            return given[0].reshape(size, -1).sum(1)
        case "matmul":
            left, right = (one.reshape(x.shape[1:]) for one, x in zip(given, node.sources, strict=True))
            return _mixed(left.sum(2, keepdims=True)) + right.sum(1, keepdims=True)
        case "lookup":
            by_row = given[0].reshape(node["table"].shape[1:]).sum(1)
            return node["rows"] if node["table"].op == "constant" else by_row[node["rows"]]
    labels = np.zeros(size, np.uint64)
    for source, own in zip(node.sources, given, strict=True):
        is_exact = source.op == "constant" and node.arguments.get("in_double")
        labels = _mixed(labels) + (source.value.numpy().ravel().view(np.uint64) if is_exact else own)
    return labels


class NodeChannels:
    """The channels of one node, numbered from 0."""

    def __init__(self, labels: np.ndarray) -> None:
        _, self.of_element, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)

    @cached_property
    def elements(self) -> list[np.ndarray]:
        """The rising features of each channel."""
        return np.split(np.argsort(self.of_element, kind="stable"), np.cumsum(self.sizes)[:-1])
