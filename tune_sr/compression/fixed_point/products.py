"""Reach the product inside a layer that has a forward of its own.

Such a layer may pad, scale or activate before and after it multiplies by its weight. Rounding the layer's
argument would not round what the product reads, so the call of the product itself is intercepted.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tune_sr.compression.layers import ForwardWithin
from tune_sr.support.nested import tensors_in

_LAYER_FUNCTIONS = (
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d),
)
_MATRIX_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_OPERANDS = ("input", "weight", "bias")


@dataclass(frozen=True)
class Product:
    """One call of `F.linear` or of a convolution."""

    function: Callable[..., Tensor]
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    args: tuple[Any, ...] = ()  # These are the stride, the padding and so on.
    kwargs: dict[str, Any] = field(default_factory=dict)

    def compute(self) -> Tensor:
        return self.function(self.input, self.weight, self.bias, *self.args, **self.kwargs)


def as_product(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Product | None:
    """Return the call as a Product if it is one. `x @ weight.T` counts as `F.linear`."""
    if function in _LAYER_FUNCTIONS:
        options = dict(zip(_OPERANDS, args, strict=False)) | kwargs
        operands = {name: options.pop(name, None) for name in _OPERANDS}
        return Product(function, **operands, args=tuple(args[3:]), kwargs=options)
    if function in _MATRIX_PRODUCTS and len(args) == 2 and not kwargs and args[1].ndim == 2:
        return Product(functional.linear, args[0], args[1].t())
    return None


class OwnProducts(TorchFunctionMode):
    """Hand each product with the layer's weight, or with a tensor made from it, to `compute`."""

    def __init__(self, layer: Any, compute: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self._compute = compute
        self._weights = {id(layer.weight): layer.weight}  # While they live, an id stands for its tensor.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not any(id(tensor) in self._weights for tensor in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        is_second = any(id(tensor) in self._weights for tensor in (*args[1:2], kwargs.get("weight")))
        if is_second and (product := as_product(func, args, kwargs)):
            return self._compute(product)
        output = func(*args, **kwargs)
        self._weights |= {id(tensor): tensor for tensor in tensors_in(output)}
        return output


def intercept_products(layer: nn.Module, compute: Callable[[Product], Tensor]) -> None:
    """Let `compute` make each product of the layer's forward from now on."""
    vars(layer)["forward"] = ForwardWithin(layer.forward, partial(OwnProducts, layer, compute))


@contextmanager
def intercepting_products(layer: nn.Module, compute: Callable[[Product], Tensor]) -> Iterator[None]:
    """Let `compute` make each product of the layer's forward for the length of a block."""
    before = vars(layer).get("forward")
    intercept_products(layer, compute)
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if before is not None:
            vars(layer)["forward"] = before


def with_input(change: Callable[[Tensor], Tensor], product: Product) -> Tensor:
    """Compute the product on `change(input)`."""
    return replace(product, input=change(product.input)).compute()
