"""A network as a graph. Each node is a vector of features of one event, or of one lit cell."""

from dataclasses import dataclass

import numpy as np

from tune_sr.errors import InputError


class UnsupportedError(InputError):
    """The model does something that C export lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"the model uses {what}, which C export does not support. It serves shares, mlp, and models "
            "made of Linear layers, batch normalisation, activations, sums and concatenation. "
            "Export this one as ONNX: --output NAME.onnx."
        )
        self.what = what


@dataclass(frozen=True)
class Function:
    """One of templates/functions.h."""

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
