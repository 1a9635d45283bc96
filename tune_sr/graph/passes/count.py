"""Count the multiply-accumulates that a network spends on its weights."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from tune_sr.graph.nodes import Graph, Node
from tune_sr.graph.ops import Kind


class Macs(NamedTuple):
    """The multiply-accumulates for one event, with every weight and with only the nonzero ones."""

    dense: float
    effective: float


def count_macs(graph: Graph) -> Macs:
    """Return the mean over the events on which `capture` recorded the graph."""
    dense = effective = 0.0
    # A call's results share its arguments.
    calls = {id(node.arguments): node for node in reversed(graph.nodes)}
    for node in calls.values():
        for weight, uses in _weights(node):
            size = weight.type.size
            dense += size * uses
            effective += (int(weight.value.to_dense().count_nonzero()) if weight.is_constant else size) * uses
    events = graph.inputs[0].shape[0]
    return Macs(dense / events, effective / events)


def positions(layer: Node) -> float:
    """Return how often a layer's node uses each of its weights."""
    channels = layer["weight"].shape[0]  # They are the outputs, or the inputs of a transposed convolution.
    return (layer["input"] if "transpose" in layer.op else layer).type.size / channels


def _weights(node: Node) -> Iterator[tuple[Node, float]]:
    """Yield each weight that the node multiplies by, with how often it uses each element."""
    if node.kind is Kind.LAYER:
        yield node["weight"], positions(node)
    elif node.kind is Kind.RECURRENT:
        steps = node.sources[0].type.size / node.sources[0].shape[-1]
        yield from ((weight, steps) for weight in node["params"] if len(weight.shape) == 2)
    elif node.kind is Kind.PRODUCT:
        left, right = node.sources[-2:]
        for weight in filter(_is_parameter, (left, right)):
            yield weight, node.type.size * left.shape[-1] / weight.type.size


def _is_parameter(node: Node) -> bool:
    """Return whether this is a matrix that is a parameter, perhaps transposed or reshaped."""
    is_matrix = len(node.shape) > 1
    while node.kind is Kind.MOVEMENT and node.op != "cat":
        node = node.sources[0]
    return is_matrix and node.op == "constant" and isinstance(node.value, nn.Parameter)
