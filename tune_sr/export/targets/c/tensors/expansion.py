"""Rewrite softmax, pooling and convolutions in the few operations that the splitting into columns knows."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from tune_sr.export.targets.c.tensors.channels import FEWEST_ROWS
from tune_sr.export.targets.c.tensors.windows import Taps, window_places
from tune_sr.graph.nodes import Graph, Node, UnsupportedError, constant
from tune_sr.graph.ops import Kind, window
from tune_sr.graph.passes.numbering import event_constant, gather_features
from tune_sr.graph.passes.per_event import affine
from tune_sr.graph.types import TensorType


def expanded(graph: Graph) -> Graph:
    """Return a graph of `for_c` with those operations rewritten."""
    uses = graph.uses()

    def expand(old: Node, node: Node) -> Node:
        if node.op in ("softmax", "log_softmax"):
            return _softmax(node)
        if node.kind is Kind.POOLING:
            return _pooling(node)
        if node.kind is Kind.LAYER and node.op != "linear":
            return _convolution(node)
        if node.op == "relu" and node["self"].op == "convolution" and uses[old["self"]] == 1:
            return node if node["self"]["grid"] else node["self"].changed(relu=True)
        return node

    return graph.rewritten(expand)


def _new(op: str, shape: tuple[int, ...], /, **arguments: object) -> Node:
    return Node(op, arguments, TensorType((None, *shape), torch.float32), called_as=op)


def _places(node: Node) -> np.ndarray:
    return np.arange(node.type.size).reshape(node.shape[1:])


def _picked(node: Node, indices: np.ndarray) -> Node:
    return gather_features([node], indices, torch.float32)


def _softmax(node: Node) -> Node:
    x, shape = node["self"], node.shape[1:]

    def of_rows(op: str, source: Node) -> Node:
        return _new(op, shape[:-1], self=source)

    def joined(op: str, source: Node, by_row: Node) -> Node:
        return _new(op, shape, self=source, other=_picked(by_row, _places(x) // shape[-1]))

    below = joined("add", x, affine(of_rows("amax", x), -1, 0))
    shares = _new("share", shape, self=below)
    total = of_rows("sum", shares)
    if node.op == "softmax":
        return joined("mul", shares, of_rows("reciprocal", total))
    return joined("add", below, affine(of_rows("log", total), -1, 0))


def _pooling(node: Node) -> Node:
    x, sizes = node["self"], window(node.op, node.arguments)
    axes, stride, before = len(sizes["size"]), tuple(sizes["stride"]), np.array(sizes["before"])
    image, counts = x.shape[-axes:], node.shape[-axes:]
    offsets = np.indices(sizes["size"]).reshape(axes, -1).T * sizes["dilation"]
    places = window_places(image, counts, stride, offsets - before)
    starts = np.arange(0, x.type.size, math.prod(image))[:, None, None]
    shape = (*node.shape[1:], len(offsets))
    if node.op.startswith("max"):
        repeated = np.where(places < 0, places.max(1, keepdims=True), places)
        return _new("amax", node.shape[1:], self=_picked(x, (starts + repeated).reshape(shape)))
    indices = np.where(places < 0, x.type.size, starts + places).reshape(shape)
    terms = gather_features([x, event_constant(np.zeros(1))], indices, torch.float32)
    if node["count_include_pad"]:
        places = window_places(tuple(image + 2 * before), counts, stride, offsets)
    divisors = node.arguments.get("divisor_override") or (places >= 0).sum(1).reshape(counts)
    total = _new("sum", node.shape[1:], self=terms)
    return _new(
        "div", node.shape[1:], self=total, other=event_constant(np.broadcast_to(divisors, shape[:-1]))
    )


def _convolution(node: Node) -> Node:
    x, sizes = node["input"], window(node.op, node.arguments)
    weight = node["weight"].value.detach().double().numpy()
    if len(x.shape) != weight.ndim:
        raise UnsupportedError(f"{node.called_as} without an axis for the channels")
    bias = np.zeros(node.shape[1]) if node["bias"] is None else node["bias"].value.detach().double().numpy()
    first, second, *in_window = np.nonzero(weight)
    second = second + first // (len(weight) // node["groups"]) * weight.shape[1]
    offsets = np.stack(in_window, 1) * sizes["dilation"] - sizes["before"]
    stride, grid = tuple(sizes["stride"]), node.arguments.get("grid", [])
    if "transpose" not in node.op:
        return _of_taps(
            x, Taps(first, second, offsets, weight[weight != 0], bias, stride), node.shape[2:], grid
        )
    # The outputs whose places have the same remainders by the stride are a plain convolution of the input.
    steps, remainders = np.divmod(offsets, stride)
    phases, counts = math.prod(stride), tuple((-(-np.array(node.shape[2:]) // stride)).tolist())
    units = second * phases + np.ravel_multi_index(tuple(remainders.T), stride)
    taps = Taps(units, first, -steps, weight[weight != 0], bias.repeat(phases), (1,) * len(stride))
    unit, *place = np.indices(node.shape[1:])
    whole, rest = zip(*map(np.divmod, place, stride), strict=True)
    indices = np.asarray(np.ravel_multi_index((unit, *rest, *whole), (node.shape[1], *stride, *counts)))
    return _picked(_of_taps(x, taps, counts, grid), indices)


def _of_taps(x: Node, taps: Taps, counts: tuple[int, ...], grid: list[float]) -> Node:
    """Return a convolution with so many places along each axis, as a Linear layer where that is quicker."""
    units, image, positions = len(taps.bias), x.shape[2:], math.prod(counts)

    def linear(source: Node, matrix: np.ndarray, bias: np.ndarray) -> Node:
        weights = {"weight": constant(torch.tensor(matrix)), "bias": constant(torch.tensor(bias))}
        layer = _new("linear", (*source.shape[1:-1], len(matrix)), input=source, **weights)
        return layer.changed(grid=grid) if grid else layer

    if counts == image and set(taps.stride) == {1} and not taps.offsets.any():
        matrix = np.zeros((units, x.shape[1]))
        matrix[taps.units, taps.channels] = taps.weights
        by_row = linear(_picked(x, _places(x).reshape(-1, positions).T), matrix, taps.bias)
        return _picked(by_row, _places(by_row).T.reshape(units, *counts))
    if positions >= FEWEST_ROWS:
        order = np.argsort(taps.units, kind="stable")
        parts = {name: getattr(taps, name)[order] for name in ("units", "channels", "offsets", "weights")}
        return _new(
            "convolution", (units, *counts), self=x, taps=replace(taps, **parts), grid=grid, relu=False
        )
    matrix = np.zeros((units, positions, x.shape[1], math.prod(image)))
    for position, place in enumerate(itertools.product(*map(range, counts))):
        read = window_places(
            image, (1,) * len(image), taps.stride, taps.offsets + np.multiply(place, taps.stride)
        )[0]
        inside = read >= 0
        matrix[taps.units[inside], position, taps.channels[inside], read[inside]] = taps.weights[inside]
    flat = linear(
        _picked(x, _places(x).ravel()), matrix.reshape(-1, x.type.size), taps.bias.repeat(positions)
    )
    return _picked(flat, _places(flat).reshape(units, *counts))
