"""Compute what depends on no input, and drop the operations that change nothing."""

import torch

from tune_sr.graph.nodes import Graph, Node, aten_node, constant

_LARGEST_GROWTH = 1024  # A constant may gain so many elements. A larger table stays in its small parts.


def fold_constants(graph: Graph) -> Graph:
    """Return the graph without such nodes, and with `linear` for each product with a constant matrix."""
    return graph.rewritten(lambda _, node: _folded(node))


def _folded(node: Node) -> Node:
    sources = node.sources
    if node.is_constant and node.function and all(source.op == "constant" for source in sources):
        is_small = node.type.size <= sum(source.type.size for source in sources) + _LARGEST_GROWTH
        return constant(node.value.detach()) if is_small else node
    if node.op == "reshape" and sources[0].op == "reshape":
        node = node.changed(self=sources[0]["self"])
    if node.op in ("matmul", "mm") and sources[1].op == "constant" and len(sources[1].shape) == 2:
        weight = constant(sources[1].value.t())
        return aten_node("linear", node, input=sources[0], weight=weight, bias=None)
    if node.op == "constant" and node.value.layout != torch.strided:
        return constant(node.value.to_dense())
    return node.sources[0] if _changes_nothing(node) else node


def _changes_nothing(node: Node) -> bool:
    if len(node.sources) != 1 or node.type != node.sources[0].type:
        return False
    if node.op in ("slice", "cat"):
        return node.shape[node["dim"]] is not None
    is_known = node.op in ("reshape", "expand", "cast") or node.op.startswith("upsample")
    return is_known and node.shape.count(None) <= 1
