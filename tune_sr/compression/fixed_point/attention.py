"""Make torch's attention call its projections as Linear layers, so that they are quantised like any other.

`nn.MultiheadAttention` hands its weights to one function, in which nothing can be rounded. Its parameters
keep their names here, so masks and checkpoints fit the model that the user built.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Projection(nn.Linear):
    """A Linear layer whose weight and bias are parameters of the attention that holds it."""

    def __init__(self, attention: nn.Module, weight: str, bias: str | None) -> None:
        nn.Module.__init__(self)
        vars(self).update(_tune_sr_owner=attention, _tune_sr_names={"weight": weight, "bias": bias})

    def __getattr__(self, name: str) -> Any:
        if name in ("in_features", "out_features"):
            return self.weight.shape[name == "in_features"]
        if name in ("weight", "bias"):
            own = self._tune_sr_names[name]
            return own and getattr(self._tune_sr_owner, own)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            setattr(self._tune_sr_owner, self._tune_sr_names[name], value)
        else:
            super().__setattr__(name, value)


class LayeredAttention(nn.MultiheadAttention):
    """Computes what torch's attention does. The products of queries, keys and values stay in float."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`is_causal` only describes `attn_mask`, so it changes nothing."""
        is_batched = query.ndim == 3
        query, key, value = (
            part[None] if not is_batched else part if self.batch_first else part.transpose(0, 1)
            for part in self._projected(query, key, value)
        )
        mask = self._mask(query, key_padding_mask, attn_mask)
        for added_key, added_value in self._added_rows():
            key = torch.cat([key, added_key.expand(key.shape[0], 1, -1)], 1)
            value = torch.cat([value, added_value.expand(key.shape[0], 1, -1)], 1)
            mask = None if mask is None else functional.pad(mask, (0, 1))
        query, key, value = (
            x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in (query, key, value)
        )
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (query * self.head_dim**-0.5) @ key.mT
            weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ value
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        outputs = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if not is_batched:
            return outputs[0], None if weights is None else weights[0]
        return outputs if self.batch_first else outputs.transpose(0, 1), weights

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        """Return the queries, the keys and the values. A packed weight meets each distinct input once."""
        if self.in_proj_weight is None:
            results = [self.get_submodule(f"{name}_proj")(x) for name, x in zip("qkv", inputs, strict=True)]
            if self.in_proj_bias is None:
                return results
            return [x + bias for x, bias in zip(results, self.in_proj_bias.chunk(3), strict=True)]
        distinct = {id(x): x for x in inputs}
        packed = {key: self.get_submodule("in_proj")(x) for key, x in distinct.items()}
        return [packed[id(x)].chunk(3, -1)[place] for place, x in enumerate(inputs)]

    def _mask(self, query: Tensor, of_keys: Tensor | None, of_pairs: Tensor | None) -> Tensor | None:
        """Return what is added to the scores of (events, heads, queries, keys)."""
        masks = [] if of_keys is None else [of_keys.reshape(query.shape[0], 1, 1, -1)]
        if of_pairs is not None:
            masks.append(of_pairs.unflatten(0, (-1, self.num_heads)) if of_pairs.ndim == 3 else of_pairs)
        terms = [(x if x.is_floating_point() else torch.where(x, -math.inf, 0.0)).to(query) for x in masks]
        return sum(terms[1:], terms[0]) if terms else None

    def _added_rows(self) -> list[tuple[Tensor, Tensor]]:
        """Return the keys and the values that `add_bias_kv` and `add_zero_attn` append."""
        rows = [] if self.bias_k is None or self.bias_v is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            zeros = torch.zeros(1, 1, self.embed_dim, device=self.out_proj.weight.device)
            rows.append((zeros, zeros))
        return rows


def avoid_nested_tensors(model: nn.Module) -> None:
    """Keep torch's encoders from a path that sets padded rows to zero, in eval mode but not in training."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def expose_projections(model: nn.Module) -> None:
    """Turn each attention of the model into a `LayeredAttention`, in place."""
    avoid_nested_tensors(model)
    for module in list(model.modules()):
        if not isinstance(module, nn.MultiheadAttention):
            continue
        if any(hasattr(module, f"{name}_proj") for name in ("in", *"qkv")):
            continue  # This was done before, or a subclass has projections of its own.
        own = type(module)
        is_plain = own is nn.MultiheadAttention  # A subclass keeps its forward, and `super()` is ours.
        module.__class__ = LayeredAttention if is_plain else type(own.__name__, (own, LayeredAttention), {})
        if module.in_proj_weight is None:
            for name in "qkv":
                module.add_module(f"{name}_proj", Projection(module, f"{name}_proj_weight", None))
        else:
            module.add_module("in_proj", Projection(module, "in_proj_weight", "in_proj_bias"))
        module.register_forward_pre_hook(_prevent_fusion)


def _prevent_fusion(module: nn.Module, inputs: object) -> None:
    """Do nothing. Any hook keeps a transformer layer from its fused path, which calls no other module."""
