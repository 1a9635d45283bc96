"""A model on a fine grid computes what it does in float, whatever its layers do, or a layer is refused."""

import copy
import pickle
import types

import pytest
import torch
from helpers import blobs, problem_of, search_serially
from test_fixed_point import quantised, width_of
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

from tune_sr import InputError
from tune_sr.compression.fixed_point.discovery import find_sites
from tune_sr.compression.fixed_point.products import OwnProducts
from tune_sr.compression.fixed_point.proof import make_realistic
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained


def own(base, forward, *arguments, **options):
    """A layer of a subclass of `base` with this forward."""
    return type("Own", (base,), {"forward": forward})(*arguments, **options)


def linear(forward, **options):
    return own(nn.Linear, forward, 8, 8, **options)


def plain(self, x):
    return functional.linear(x, self.weight, self.bias)


def hooked(module, before=None, after=None):
    if before:
        module.register_forward_pre_hook(lambda _, inputs: before(inputs[0]))
    if after:
        module.register_forward_hook(lambda _, inputs, output: after(output))
    return module


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class HalfGain(nn.BatchNorm1d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 0.5)


class Causal(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(functional.pad(x, (2, 0)), weight, bias)


def overwritten(x, layer, norm):
    hidden = layer(x)
    hidden[:, :3] = 1
    return norm(hidden)


def norm():
    return nn.BatchNorm1d(8)


def as_images(*layers):
    return [nn.Unflatten(1, (2, 4)), *layers, nn.Flatten()]


# Each stands between two Linear layers of the width 8.
KEPT = {
    "activation after": lambda: [norm(), linear(lambda self, x: 30 * plain(self, x).tanh()), norm()],
    "activation before": lambda: [norm(), linear(lambda self, x: plain(self, 50 * x.relu())), norm()],
    "input scaled in place": lambda: [linear(lambda self, x: plain(self, x.div_(3)))],
    "skip": lambda: [norm(), linear(lambda self, x: x + plain(self, x)), norm()],
    "bias added apart": lambda: [linear(lambda self, x: x @ self.weight.T + 2 * self.bias), norm()],
    "no bias passed": lambda: [linear(lambda self, x: functional.linear(x, self.weight), bias=False), norm()],
    "scaled weight": lambda: [linear(lambda self, x: functional.linear(x, 30 * self.weight)), norm()],
    "masked weight": lambda: [linear(lambda self, x: functional.linear(x, self.weight.tril())), norm()],
    "padding": lambda: as_images(nn.BatchNorm1d(2), Causal(2, 2, 3), nn.BatchNorm1d(2)),
    "norm, then activation": lambda: [
        own(nn.BatchNorm1d, lambda n, x: nn.BatchNorm1d.forward(n, x).relu_(), 8)
    ],
    "activation, then norm": lambda: [
        own(nn.BatchNorm1d, lambda n, x: nn.BatchNorm1d.forward(n, x.relu()), 8)
    ],
    "norm by hand": lambda: [own(nn.BatchNorm1d, lambda n, x: (x - n.running_mean) * (1 + n.weight), 8)],
    "norm with its own start": lambda: [HalfGain(8)],
    "parametrised norm": lambda: [parametrize.register_parametrization(norm(), "weight", nn.Softplus())],
    "hooked norm": lambda: [hooked(norm(), before=torch.tanh, after=torch.relu_)],
    "hooked layer": lambda: [norm(), hooked(nn.Linear(8, 8), before=torch.tanh, after=torch.relu_), norm()],
    "layer called twice": lambda: [Apply(lambda x, f, n: n(f(f(4 * x).tanh())), nn.Linear(8, 8), norm())],
    "norm called twice": lambda: [Apply(lambda x, f, n: n(f(n(x))), nn.Linear(8, 8), norm())],
    "activation overwritten": lambda: [Apply(overwritten, nn.Linear(8, 8), norm())],
    "bias used again": lambda: [Apply(lambda x, f, n: n(f(x)) + f.bias, nn.Linear(8, 8), norm())],
    "gain used again": lambda: [Apply(lambda x, n: n(x) * n.weight, norm())],
}


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Linear(8, 3))


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 2e-3), (9, 0.15)])
@pytest.mark.parametrize("name", KEPT)
def test_the_function_is_kept_in_training_and_in_deployment(name, bits, tolerance):
    torch.manual_seed(1)
    model, inputs = around(*KEPT[name]()), torch.randn(64, 5)
    make_realistic(model, inputs)
    wanted = model(inputs).detach()
    deployed = quantised(model, inputs, bits=bits).deployed()
    for found in (model(inputs), deployed(inputs), copy.deepcopy(deployed)(inputs)):
        assert (found - wanted).abs().max() < tolerance * (wanted - wanted.mean(0)).abs().max()


def test_the_product_inside_a_subclass_is_in_fixed_point_and_takes_its_norm():
    model, inputs, products = around(*KEPT["padding"]()), torch.randn(64, 5), []
    assert find_sites(model.eval(), inputs)[1].norm_after == "4"
    deployed = pickle.loads(pickle.dumps(quantised(model, inputs, bits=5).deployed()))
    with OwnProducts(deployed[3], lambda product: products.append(product) or product.compute()):
        deployed(inputs)
    assert [(width_of(one.input), width_of(one.weight), one.input.shape[2]) for one in products] == [
        (5, 5, 6)
    ]


class Rescales(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(36, 8), nn.Linear(8, 3)

    def forward(self, images):
        images -= 0.5
        images *= 0.5
        return self.head(self.hidden(images.flatten(1)).relu_())


def test_a_model_that_changes_its_inputs_in_place_learns(tmp_path):
    space = blobs(tmp_path, model={"name": Rescales}, quantization={"bits": 8}, training={"epochs": 6})
    assert search_serially(space, tmp_path / "run").rounds["val_accuracy"][0] > 0.9


def test_a_comparison_with_the_padding_is_not_lost_in_float64():
    inputs = torch.randn(64, 8).where(torch.rand(64, 8) < 0.7, -99.9)
    model = Apply(lambda x, layer: layer(x * (x != -99.9)), nn.Linear(8, 3))
    wanted = model(inputs)
    torch.testing.assert_close(
        quantised(model, inputs, bits=16).deployed()(inputs), wanted, atol=2e-3, rtol=0
    )


class Wrapped(nn.Module):
    """Its layer `odd` is of the given kind."""

    def __init__(self, kind="plain"):
        super().__init__()
        self.first, self.head = nn.Linear(36, 8), nn.Linear(8, 3)
        self.odd = ODD[kind]() if kind in ODD else nn.Linear(8, 8)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, images):
        hidden = self.first(images.flatten(1)).relu()
        return self.head(hidden + self.gate * self.odd(hidden))


def patched():
    layer = nn.Linear(8, 8)
    layer.forward = types.MethodType(lambda _, x: plain(layer, x), layer)  # a copy calls the original
    return layer


ODD = {
    "standardised": lambda: linear(lambda self, x: functional.linear(x, self.weight - self.weight.mean())),
    "binary": lambda: linear(lambda self, x: functional.linear(x, self.weight.sign())),
    "einsum": lambda: linear(lambda self, x: torch.einsum("bi,oi->bo", x, self.weight)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "parametrised bias": lambda: parametrize.register_parametrization(nn.Linear(8, 8), "bias", nn.Tanh()),
    "patched": patched,
    "sees the last digits": lambda: linear(
        lambda self, x: plain(self, x) + (self.weight * 2**22 % 1).mean(1)
    ),
}


@pytest.mark.parametrize("kind", ODD)
def test_another_layer_is_refused_by_name_in_any_choice_and_any_round(tmp_path, kind):
    model = {"name": Wrapped, "kind": {"choice": ["plain", kind]}}
    with pytest.raises(InputError, match=r"quantization.*the layer odd\b(?!, the layer)"):
        problem_of(blobs(tmp_path, model=model, quantization={"bits": ["float", 8]}))


class PreActivated(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu())


class OwnLayers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(36, 8), PreActivated(8, 8), norm(), PreActivated(8, 3))


@pytest.mark.parametrize("bits", [6, 16])
def test_subclassed_layers_are_exported_exactly(tmp_path, bits):
    space = blobs(tmp_path, model={"name": OwnLayers}, quantization={"bits": bits, "target": "hls4ml"})
    stored = search_serially(space, tmp_path / "run")._stored
    trained = load_trained(stored, stored.winner())
    for kind in (".c", ".pt", "qonnx") if bits == 16 else (".c", ".onnx", ".pt2"):
        assert export(trained, kind).deviation < 1e-6
