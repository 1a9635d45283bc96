"""Choose how hls4ml builds a network, so that the project stays within the limits of Vitis HLS.

The limits are those that hls4ml's maintainers and users report. A zero weight counts like any other, so only
the removal of whole units and inputs helps a layer to meet them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tune_sr.errors import InputError
from tune_sr.export.targets.hls4ml.layers import HlsLayer
from tune_sr.export.targets.hls4ml.network import HlsNetwork

_MOST_PARALLEL = 4096  # An array of more elements, such as a layer's products, is not split into registers.
_WORD_BITS = 65_536  # No word is wider, be it a row of a weight memory or the port of the inputs.
_STREAM_BITS = 4096  # No element of an hls::stream is wider.


@dataclass(frozen=True)
class Strategy:
    name: str  # It is hls4ml's "Latency" or "Resource".
    reuse_factor: int


@dataclass(frozen=True)
class BuildPlan:
    io_type: str
    strategies: dict[str, Strategy]  # Each layer with weights has one, by its name.


def plan_build(network: HlsNetwork, reuse_factor: int = 1) -> BuildPlan:
    """Return the fastest way to build the network. Raises InputError if there is none."""
    strategies = {one.name: _strategy(one, reuse_factor) for one in network.layers if "weight" in one.types}
    large = [name for name, strategy in strategies.items() if strategy.name == "Resource"]
    if large and network.is_unrolled:
        raise _too_large(
            f"its layer {large[0]} has over {_MOST_PARALLEL:,} weights with its zeros, and a network of "
            "particles or with a skip connection must multiply all of a layer's weights at once"
        )
    obstacles = {"io_stream": _against_streams(network)} if network.can_stream else {}
    obstacles["io_parallel"] = _against_parallel(network)
    reasons = []
    for io_type, found in obstacles.items():
        if (reason := next(found, None)) is None:
            return BuildPlan(io_type, strategies)
        reasons.append(f"with {io_type}, {reason}")
    raise _too_large("; and ".join(reasons))


def about_large_layers(sizes: Mapping[str, int]) -> list[str]:
    """Return a warning if a layer, given with its number of weights, cannot multiply all of them at once."""
    large = [f"{name} has {size:,}" for name, size in sizes.items() if size > _MOST_PARALLEL]
    warning = (
        f"hls4ml multiplies at most {_MOST_PARALLEL:,} weights of a layer at once, zeros included, and "
        f"{', '.join(large)}. Unless a round loses enough whole units and inputs, its firmware takes several "
        "clock cycles for each event, or cannot be built. Narrower layers avoid that."
    )
    return [warning] if large else []


def _strategy(layer: HlsLayer, least_reuse: int) -> Strategy:
    """Return Latency for a small layer. A larger one gets Resource, with the least reuse that fits."""
    inputs, outputs = layer.matrix_shape
    products = inputs * outputs
    if products <= _MOST_PARALLEL:
        return Strategy("Latency", least_reuse)
    if max(inputs, outputs) > _MOST_PARALLEL:
        raise _too_large(
            f"its layer {layer.name} has {inputs:,} inputs and {outputs:,} outputs, where hls4ml holds at "
            f"most {_MOST_PARALLEL:,} of each"
        )
    multipliers = min(_MOST_PARALLEL, _WORD_BITS // layer.width("weight"))
    least = max(least_reuse, math.ceil(products / multipliers))
    # hls4ml's matrix product needs a reuse factor that divides the inputs, or is a multiple of them.
    allowed = [*_divisors(inputs), *(inputs * divisor for divisor in _divisors(outputs))]
    return Strategy("Resource", next((factor for factor in allowed if factor >= least), products))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _against_streams(network: HlsNetwork) -> Iterator[str]:
    for layer in network.layers:
        bits = layer.shape[-1] * layer.width("result")
        if bits > _STREAM_BITS and layer.kind != "Reshape":  # Flattening keeps the stream.
            yield (
                f"its layer {layer.name} passes on {bits:,} bits at a time, where a stream takes at most "
                f"{_STREAM_BITS:,}"
            )


def _against_parallel(network: HlsNetwork) -> Iterator[str]:
    for layer in network.layers:
        size = math.prod(layer.shape)
        if size > _MOST_PARALLEL:
            yield f"its layer {layer.name} has {size:,} values, where at most {_MOST_PARALLEL:,} fit"
        bits = size * layer.width("result")
        if layer.kind == "InputLayer" and bits > _WORD_BITS:
            yield f"its inputs take {bits:,} bits, where a port has at most {_WORD_BITS:,}"


def _too_large(reason: str) -> InputError:
    return InputError(
        f"the model is too large for an hls4ml project that can be synthesised: {reason}. Use narrower "
        "layers, fewer inputs or fewer bits, or a round that has lost more whole units."
    )
