"""Turn a chain of nodes into hls4ml's layers. Each type holds every value exactly, so only `quantize` rounds.

hls4ml keeps an image's channels last, and torch keeps them first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tune_sr.graph.nodes import Node, UnsupportedError
from tune_sr.graph.ops import Kind, window
from tune_sr.graph.passes.ranges import is_plain_layer, weight_and_bias
from tune_sr.graph.types import FixedType

_REFUSED = {
    "affine": "a scaling, or a batch normalisation that folds into no layer,",
    "softmax": "a softmax",
    "clamp": "clamping",
}


@dataclass
class HlsLayer:
    name: str
    attributes: dict[str, Any]  # They have hls4ml's names.
    types: dict[str, FixedType]
    shape: tuple[int, ...]  # It is that of the layer's result.
    rounds: bool = False  # Its result is rounded to the nearest value, with a tie to even, and saturates.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The numbers of inputs and outputs of the matrix product, which a convolution has at each pixel."""
        *inputs, outputs = self.attributes["weight_data"].shape
        return math.prod(inputs), outputs

    def width(self, name: str) -> int:
        """Return the bits of one of the layer's types, with its sign."""
        return self.types[name].signed + int(self.types[name].bits)

    def precision(self, name: str) -> str:
        """Return one of the layer's types in C++."""
        kind, modes = self.types[name], ",AP_RND_CONV,AP_SAT" if self.rounds else ""
        integer = kind.signed + int(kind.integer_bits)
        return f"ap_{'' if kind.signed else 'u'}fixed<{self.width(name)},{integer}{modes}>"


def _channels_last(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


def _image(node: Node) -> tuple[int, ...]:
    """Return the channels, the rows and the columns of a tensor. An image with one axis has one row."""
    return (node.shape[1], *[1] * (4 - len(node.shape)), *node.shape[2:])


class HlsNetwork:
    """The layers for a chain of nodes with ranges, which starts with the rounding of the inputs."""

    def __init__(self, chain: Sequence[Node]) -> None:
        self.layers: list[HlsLayer] = []
        self._shape: tuple[int, ...] = (chain[0].type.size,)
        self.order = np.arange(chain[0].type.size)  # It has the model's feature for each place of the output.
        first = next((node for node in chain if node.kind in (Kind.LAYER, Kind.POOLING)), chain[0])
        if first.op not in ("linear", "quantize"):
            self._take_image(_image(first.sources[0]))
        self.input_shape, self.input_order = self._shape, self.order
        for node in chain:
            self.add(node)

    @property
    def can_stream(self) -> bool:
        """Whether images go through pixel by pixel. Channels with widths of their own cannot."""
        kinds = {layer.attributes["class_name"] for layer in self.layers}
        return "Conv2D" in kinds and "FixedPointQuantizer" not in kinds

    def _take_image(self, shape: tuple[int, ...]) -> None:
        self._shape, self.order = (*shape[1:], shape[0]), _channels_last(shape)

    def _add(
        self, name: str, kind: str, types: dict[str, Any], rounds: bool = False, **attributes: Any
    ) -> None:
        attributes |= {"class_name": kind, "data_format": "channels_last"}
        self.layers.append(
            HlsLayer(f"{name}{len(self.layers) or ''}", attributes, types, self._shape, rounds)
        )

    def add(self, node: Node) -> None:
        if node.op == "gather_features":
            if not np.array_equal(np.sort(node["indices"]), np.arange(node.sources[0].type.size)):
                raise UnsupportedError("slicing, upsampling or periodic padding between its layers")
            self.order = np.argsort(node["indices"])[self.order]
        elif node.op == "relu":
            self._add("relu", "Activation", {"result": node.type.fixed}, activation="relu")
        elif node.op == "quantize":
            self._round(node)
        elif node.kind is Kind.LAYER:
            self._layer(node)
        elif node.kind is Kind.POOLING:
            self._pooling(node)
        else:
            raise UnsupportedError(f"{_REFUSED.get(node.op, node.called_as)} between its layers")

    def _round(self, node: Node) -> None:
        kind, layers = node.type.fixed, self.layers
        assert kind is not None
        bits, integer_bits = (
            part.expand(node.shape[1:]).flatten().long().numpy() for part in (kind.bits, kind.integer_bits)
        )
        used, result = bits > 0, {"result": kind.enclosing()}
        self._widen_to(float(kind.last_bit.max()) + 1)
        if not layers:
            self._add("inputs", "InputLayer", result, rounds=True, input_shape=list(self._shape))
        elif kind.is_uniform and used.all():
            if layers[-1].attributes["class_name"] == "Activation" and not layers[-1].rounds:
                layers[-1].types, layers[-1].rounds = result, True
            else:
                self._add("round", "Activation", result, rounds=True, activation="linear")
        # prepare.py has rounded each input to its own scale, and an image streams only without a quantiser.
        is_rounded = len(layers) == 1 and len(self._shape) > 1 and not np.ptp(bits)
        if not ((kind.is_uniform or is_rounded) and used.all()):
            kbi = (used * kind.signed, used * (kind.signed + bits), kind.signed + integer_bits)
            mask = tuple(part[self.order].reshape(1, *self._shape) for part in kbi)
            modes: dict[str, Any] = {"RND": "RND_CONV", "SAT": "SAT", "overrides": None, "fusible": False}
            self._add("round", "FixedPointQuantizer", result, mask_kbi=mask, **modes)

    def _widen_to(self, integer_bits: float) -> None:
        """Widen the results since the last sum, since ap_fixed aborts if it rounds above all its bits."""
        for layer in reversed(self.layers):
            kind = layer.types["result"]
            wider = max(integer_bits, float(kind.integer_bits))
            result = FixedType.spanning(wider, float(kind.last_bit), kind.signed)
            layer.types = layer.types | {"result": result}
            if "weight" in layer.types:
                return

    def _layer(self, node: Node) -> None:
        if node["input"].op != "quantize":
            raise UnsupportedError("a product that is no Linear or convolution layer's own")
        if not is_plain_layer(node):
            raise UnsupportedError(node.called_as + (" with groups" if node["groups"] > 1 else ""))
        weight, bias = weight_and_bias(node)
        types = {"weight": FixedType.of_values(weight), "bias": FixedType.of_values(bias)}
        sums, (outputs, inputs) = dict.fromkeys(("accum", "result"), node.type.fixed), weight.shape[:2]
        add = partial(self._add, types=types | sums, bias_data=bias.numpy())
        if node.op != "linear":
            kernel = weight.reshape(outputs, inputs, -1, weight.shape[-1]).permute(2, 3, 1, 0).numpy().copy()
            add("conv", "Conv2D", n_chan=inputs, weight_data=kernel, **self._window(node, "filt"))
            return
        if node.type.size != outputs:
            raise UnsupportedError("a Linear layer on several rows of an event")
        if len(self._shape) > 1:
            result, rounds = {"result": self.layers[-1].types["result"]}, self.layers[-1].rounds
            self._shape = (inputs,)
            self._add("flatten", "Reshape", result, rounds, target_shape=[inputs])
        self._shape = (outputs,)
        add("dense", "Dense", n_in=inputs, n_out=outputs, weight_data=weight.numpy()[:, self.order].T.copy())
        self.order = np.arange(outputs)

    def _window(self, node: Node, prefix: str) -> dict[str, Any]:
        """Return hls4ml's attributes for a convolution's or a pooling's window, and take on its image."""
        sizes, source = window(node.op, node.arguments), _image(node.sources[0])
        if max(sizes["dilation"]) > 1 or len(sizes["size"]) not in (1, 2):
            raise UnsupportedError(f"{node.called_as} with dilation, or with three axes")
        if self._shape != (*source[1:], source[0]) or not np.array_equal(self.order, _channels_last(source)):
            raise UnsupportedError(f"a reshaping ahead of {node.called_as}")
        self._take_image(_image(node))
        size, stride = ([1, *sizes[key]][-2:] for key in ("size", "stride"))
        (top, left), (bottom, right) = ([0, *sizes[key]][-2:] for key in ("before", "after"))
        found = {"pad_top": top, "pad_bottom": bottom, "pad_left": left, "pad_right": right}
        for key, pair in {"in": source[1:], "out": _image(node)[1:], prefix: size, "stride": stride}.items():
            found[f"{key}_height"], found[f"{key}_width"] = pair
        return found | {"n_filt": node.shape[1]}

    def _pooling(self, node: Node) -> None:
        sizes, result = window(node.op, node.arguments), node.type.fixed
        options = node.arguments.get("ceil_mode") or node.arguments.get("divisor_override")
        if sizes["stride"] != sizes["size"] or any(sizes["before"]) or options:
            raise UnsupportedError(f"{node.called_as} with padding, or with windows not side by side")
        cells = math.prod(sizes["size"])
        if result is None:
            raise UnsupportedError(f"a mean over {cells} cells (a power of two would be exact)")
        growth = math.log2(cells) if "avg" in node.op else 0
        accum = replace(result, bits=result.bits + growth, integer_bits=result.integer_bits + growth)
        kind = "AveragePooling2D" if "avg" in node.op else "MaxPooling2D"
        self._add("pool", kind, {"accum": accum, "result": result}, **self._window(node, "pool"))
