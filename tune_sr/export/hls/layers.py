"""A chain of nodes as hls4ml's layers. Each type holds every value exactly, so only a `Round` rounds.

hls4ml keeps an image's channels last, and torch first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatchmethod
from typing import Any

import numpy as np

from tune_sr.export.trace import nodes
from tune_sr.export.trace.nodes import Node, UnsupportedError


@dataclass(frozen=True)
class Fixed:
    """The multiples of 2^last below 2^top."""

    top: int
    last: int
    signed: bool = True
    rounds: bool = False  # to the nearest, a tie to even, and saturating

    @property
    def width(self) -> int:
        return self.signed + self.top - self.last

    @property
    def fits_float32(self) -> bool:
        return self.top - self.last <= 24

    def __str__(self) -> str:
        modes = ",AP_RND_CONV,AP_SAT" if self.rounds else ""
        return f"ap_{'' if self.signed else 'u'}fixed<{self.width},{self.signed + self.top}{modes}>"


@dataclass
class Layer:
    name: str
    attributes: dict[str, Any]  # hls4ml's
    types: dict[str, Fixed]


@dataclass
class Graph:
    layers: list[Layer] = field(default_factory=list)
    input_order: np.ndarray = field(
        default_factory=lambda: np.zeros(0, int)
    )  # the model's feature at each place
    output_order: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def output(self) -> Fixed:
        return self.layers[-1].types["result"]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.layers[0].attributes["input_shape"])

    @property
    def streams(self) -> bool:
        """Images go through pixel by pixel. hls4ml cannot do that where each channel has its own width."""
        kinds = {layer.attributes["class_name"] for layer in self.layers}
        return "Conv2D" in kinds and "FixedPointQuantizer" not in kinds


def _last_bits(values: np.ndarray) -> np.ndarray:
    """The exponent of each one's last one. That of zero is infinite."""
    fractions, exponents = np.frexp(values)
    digits = (np.abs(fractions) * 2.0**53).astype(np.int64)
    return np.where(values != 0, exponents - 54 + np.frexp(digits & -digits)[1], np.inf)


def _holding(largest: float, last: float) -> Fixed:
    top = math.frexp(largest)[1] if largest else 1
    return Fixed(top, int(min(last, top - 1)))


def holding_all(values: np.ndarray) -> Fixed:
    return _holding(np.abs(values).max(), _last_bits(values).min())


def _channels_last(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


class _Builder:
    def __init__(self, chain: Sequence[Node]) -> None:
        self.graph = Graph()
        first = next((node for node in chain if isinstance(node, nodes.Linear | nodes.Sliding)), None)
        self._shape: tuple[int, ...] = (chain[0].width,)
        self.order = np.arange(chain[0].width)  # the model's feature at each of the firmware's places
        if isinstance(first, nodes.Sliding):
            self._take_image(first.source_shape)
        self.graph.input_order = self.order
        self._rounding: nodes.Round | None = None  # the latest

    def _take_image(self, shape: tuple[int, ...]) -> None:
        self._shape, self.order = (*shape[1:], shape[0]), _channels_last(shape)

    def _add(self, name: str, kind: str, types: dict[str, Fixed], **attributes: Any) -> None:
        attributes |= {"class_name": kind, "data_format": "channels_last"}
        self.graph.layers.append(Layer(f"{name}{len(self.graph.layers) or ''}", attributes, types))

    @singledispatchmethod
    def add(self, node: Node) -> None:
        what = (
            "a softmax"
            if isinstance(node, nodes.Softmax)
            else "a scaling, or a batch normalisation that folds into no layer,"
        )
        raise UnsupportedError(f"{what} between its layers")

    @add.register
    def _select(self, node: nodes.Select) -> None:
        if not np.array_equal(np.sort(node.indices), np.arange(node.sources[0].width)):
            raise UnsupportedError("slicing, upsampling or periodic padding between its layers")
        self.order = np.argsort(node.indices)[self.order]

    @add.register
    def _activation(self, node: nodes.Activation) -> None:
        if node.function.name != "relu":
            names = {"at_least": "clamping", "at_most": "clamping"}
            raise UnsupportedError(f"{names.get(node.function.name, node.function.name)} between its layers")
        result = replace(self.graph.output, signed=False, rounds=False)
        self._add("relu", "Activation", {"result": result}, activation="relu")

    @add.register
    def _round(self, node: nodes.Round) -> None:
        self._rounding, layers = node, self.graph.layers
        alive = node.low < 0
        tops, lasts = (
            np.log2(np.where(alive, -node.low, node.step)).astype(int),
            np.log2(node.step).astype(int),
        )
        signed = not layers or self.graph.output.signed
        result = (
            Fixed(int(tops[alive].max()), int(lasts[alive].min()), signed) if alive.any() else Fixed(1, 0)
        )
        self._widen_to(result.last + 1 if node.is_uniform else int(lasts.max()) + 1)
        rounding = {"result": replace(result, rounds=True)}
        if not layers:
            self._add("inputs", "InputLayer", rounding, input_shape=list(self._shape))
        elif node.is_uniform and alive.all():
            if layers[-1].attributes["class_name"] == "Activation":
                layers[-1].types = rounding
            else:
                self._add("round", "Activation", rounding, activation="linear")
        # prepare.py has rounded each input to its own scale, and an image streams only without a quantiser.
        is_rounded = len(layers) == 1 and len(self._shape) > 1 and not np.ptp(tops - lasts)
        if not ((node.is_uniform or is_rounded) and alive.all()):
            kbi = (alive * signed, alive * (signed + tops - lasts), signed + tops)
            mask = tuple(part[self.order].reshape(1, *self._shape) for part in kbi)
            options = {"mask_kbi": mask, "RND": "RND_CONV", "SAT": "SAT", "overrides": None, "fusible": False}
            self._add("round", "FixedPointQuantizer", {"result": result}, **options)

    def _widen_to(self, top: int) -> None:
        """ap_fixed aborts if it is to round at a bit above all of its own."""
        for layer in reversed(self.graph.layers):
            kind = layer.types["result"]
            layer.types["result"] = replace(kind, top=max(top, kind.top))
            if "weight" in layer.types:
                return

    def _sum_types(self, weight: np.ndarray, bias: np.ndarray) -> dict[str, Fixed]:
        """`weight` is (outputs, input channels, anything)."""
        assert self._rounding is not None
        grid, channels = self._rounding, weight.shape[1]
        sizes, steps = (part.reshape(channels, -1)[:, :1] for part in (-grid.low, grid.step))
        largest = ((np.abs(weight) * sizes).sum((1, 2)) + np.abs(bias)).max()
        sums = _holding(largest, min((_last_bits(weight) + np.log2(steps)).min(), _last_bits(bias).min()))
        return {"weight": holding_all(weight), "bias": holding_all(bias), "accum": sums, "result": sums}

    def _require_rounded(self, node: Node) -> None:
        source = node.sources[0]
        while isinstance(source, nodes.Affine):  # a folded normalisation, which changes nothing
            source = source.sources[0]
        if source is not self._rounding:
            raise UnsupportedError("a product that is no Linear or convolution layer's own")

    @add.register
    def _linear(self, node: nodes.Linear) -> None:
        self._require_rounded(node)
        self.flatten()
        outputs, inputs = node.weight.shape
        weights = {"weight_data": node.weight[:, self.order].T.copy(), "bias_data": node.bias}
        types = self._sum_types(node.weight[:, :, None], node.bias)
        self._add("dense", "Dense", types, n_in=inputs, n_out=outputs, **weights)
        self._shape, self.order = (outputs,), np.arange(outputs)

    def flatten(self) -> None:
        if len(self._shape) > 1:
            self._shape = (math.prod(self._shape),)
            self._add("flatten", "Reshape", {"result": self.graph.output}, target_shape=list(self._shape))

    def _window(self, node: nodes.Sliding, prefix: str, padding: Sequence[int]) -> dict[str, int]:
        source = node.source_shape
        if self._shape != (*source[1:], source[0]) or not np.array_equal(self.order, _channels_last(source)):
            raise UnsupportedError(f"a reshaping ahead of {node.name}")
        self._take_image(node.shape)
        lengths = {"in": source[1:], "out": node.shape[1:], prefix: node.size, "stride": node.stride}
        found = {
            f"{key}_{axis}": pair[n]
            for key, pair in lengths.items()
            for n, axis in enumerate(("height", "width"))
        }
        sides = dict(zip(("pad_top", "pad_bottom", "pad_left", "pad_right"), padding, strict=True))
        return found | sides | {"n_filt": node.shape[0]}

    @add.register
    def _convolution(self, node: nodes.Convolution) -> None:
        self._require_rounded(node)
        types = self._sum_types(node.weight.reshape(*node.weight.shape[:2], -1), node.bias)
        weights = {"weight_data": node.weight.transpose(2, 3, 1, 0).copy(), "bias_data": node.bias}
        window = self._window(node, "filt", node.padding)
        self._add("conv", "Conv2D", types, n_chan=node.source_shape[0], **window, **weights)

    @add.register
    def _pooling(self, node: nodes.Pooling) -> None:
        given, halvings = replace(self.graph.output, rounds=False), math.log2(math.prod(node.size))
        types = {"accum": given, "result": given}
        if node.is_mean:
            if not halvings.is_integer():
                raise UnsupportedError(
                    f"a mean over {math.prod(node.size)} cells (a power of two would be exact)"
                )
            result = replace(given, last=given.last - int(halvings))
            types = {"accum": replace(result, top=result.top + int(halvings)), "result": result}
        kind = "AveragePooling2D" if node.is_mean else "MaxPooling2D"
        self._add("pool", kind, types, **self._window(node, "pool", (0, 0, 0, 0)))


def graph_of(chain: Sequence[Node]) -> Graph:
    """The chain starts with the rounding of the inputs."""
    builder = _Builder(chain)
    for node in chain:
        builder.add(node)
    builder.graph.output_order = builder.order
    return builder.graph
