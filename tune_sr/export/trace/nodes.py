"""A network as a graph. Each node is a vector of features of one event, or of one lit cell."""

from dataclasses import dataclass

import numpy as np

from tune_sr.errors import InputError


class UnsupportedError(InputError):
    """The model does something that an export lacks. The export adds its own `advice`."""

    def __init__(self, what: str, advice: str = "which cannot be traced.") -> None:
        super().__init__(f"the model uses {what}, {advice}")
        self.what = what


@dataclass(frozen=True)
class Function:
    """One of c/templates/functions.h."""

    name: str
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    width: int
    sources: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Input(Node):
    """All inputs, one after another."""


@dataclass(frozen=True, eq=False)
class Constant(Node):
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Linear(Node):
    weight: np.ndarray  # (width, the source's width)
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Affine(Node):
    """source * scale + shift, feature by feature."""

    scale: np.ndarray
    shift: np.ndarray
    normalises: bool = False  # it is a batch normalisation


@dataclass(frozen=True, eq=False)
class Activation(Node):
    function: Function


@dataclass(frozen=True, eq=False)
class Softmax(Node):
    logarithm: bool


@dataclass(frozen=True, eq=False)
class Sum(Node):
    """Of its sources, feature by feature."""


@dataclass(frozen=True, eq=False)
class Product(Node):
    """Of two sources, feature by feature."""


@dataclass(frozen=True, eq=False)
class Select(Node):
    """These features of the concatenated sources."""

    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class Round(Node):
    """To the nearest multiple of `step` from `low` to `high`, feature by feature."""

    step: np.ndarray
    low: np.ndarray
    high: np.ndarray
    in_double: bool  # whether the model computes its source in float64

    @property
    def is_uniform(self) -> bool:
        return all((values == values[0]).all() for values in (self.step, self.low, self.high))


@dataclass(frozen=True, eq=False)
class Sliding(Node):
    """A window that moves over images of (channels, rows, columns). One with a single axis has one row."""

    name: str  # torch's
    source_shape: tuple[int, ...]
    shape: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Convolution(Sliding):
    weight: np.ndarray  # (channels, the source's channels, *size)
    bias: np.ndarray
    padding: tuple[int, ...]  # zeros at the top, bottom, left and right


@dataclass(frozen=True, eq=False)
class Pooling(Sliding):
    is_mean: bool  # if not, the largest


def in_order(output: Node) -> list[Node]:
    """The nodes that the output depends on, each after its sources."""
    done: dict[Node, None] = {}
    waiting = [output]
    while waiting:
        missing = [source for source in waiting[-1].sources if source not in done]
        if missing:
            waiting += reversed(missing)
        else:
            done[waiting.pop()] = None
    return list(done)
