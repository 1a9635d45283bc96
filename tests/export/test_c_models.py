"""Which models the C export serves, and that it computes what they do."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from c_programs import assert_computes, built, needs, sources_for, sparsified
from helpers import ROOT, blobs, search_serially, showers
from hypothesis import given, settings
from hypothesis import strategies as st
from physics_models import Applied
from torch import nn
from torch.nn import functional

from tune_sr.export.check import export
from tune_sr.export.trained import load_trained
from tune_sr.graph.nodes import UnsupportedError


class Asinh(nn.Module):
    def forward(self, x):
        return x.asinh()


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.PReLU(), nn.PReLU(7), nn.ELU(0.7)),
    *(nn.CELU(2), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Sigmoid(), nn.Tanh()),
    *(nn.Softplus(2), nn.Softsign(), nn.Hardtanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.LogSigmoid()),
    *(nn.Softmax(1), nn.LogSoftmax(-1), nn.Dropout(), nn.Identity(), Asinh()),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(12, 20), nn.BatchNorm1d(20)
        self.shared, self.each = nn.Linear(20, 20, bias=False), nn.Linear(4, 2)
        self.last = nn.Linear(20 + 12 + 2 + 2, 5)
        self.gain = nn.Parameter(torch.rand(20))

    def forward(self, image, extra):
        flat = image.flatten(1)
        hidden = self.norm(self.first(torch.log1p(flat.abs())))
        before = hidden[:, :3].clone()
        hidden.relu_()
        hidden = hidden + self.shared(hidden).tanh()
        hidden += self.shared(hidden) * self.gain * torch.sigmoid(hidden)
        pooled = functional.relu(self.each(image)).mean(1)
        return self.last(torch.cat([hidden, flat, (extra - 500) / 400, pooled], 1)), before


@pytest.mark.parametrize("density", [1, 0.3, 0.05])
def test_sums_concatenation_shared_layers_and_batch_normalisation(density):
    model = sparsified(Everything(), density)
    assert_computes(built(model, (3, 4), (2,)), model, (3, 4), (2,))


@pytest.mark.parametrize("function", [torch.tanh, torch.clone, lambda x: x.clamp(-1, 1) * 111])
def test_a_large_offset_is_subtracted_before_the_scale(function):
    offsets, spreads = torch.tensor([1e6, -1e4, 0]), torch.tensor([111.0, 3, 7])
    model = Applied(lambda x: function((x - offsets) / spreads))
    inputs = torch.randn(50, 3) + offsets
    (found,) = built(model, (3,))([inputs.numpy()])
    np.testing.assert_allclose(found, model(inputs), rtol=1e-5, atol=1e-6)


def test_each_activation_is_torchs_from_tiny_to_huge_values():
    model = Applied(lambda x, *layers: tuple(layer(x.clone()) for layer in layers), *ACTIVATIONS).eval()
    library = built(model, (7,))
    sizes = np.concatenate([[0], np.logspace(-20, 20, 174), np.linspace(0, 25, 175)])
    values = np.concatenate([sizes, -sizes]).astype(np.float32).reshape(-1, 7)
    for batch in (values, values[20:21], values[80:81]):
        for layer, found in zip(ACTIVATIONS, library([batch]), strict=True):
            wanted = layer.double()(torch.tensor(batch).double()).detach().numpy()
            np.testing.assert_allclose(found, wanted, rtol=2e-5, atol=1e-6, err_msg=str(layer))
            layer.float()


@settings(max_examples=8)
@given(widths=st.lists(st.integers(1, 40), min_size=2, max_size=4), density=st.floats(0.01, 1))
def test_perceptrons_of_any_widths_and_density(widths, density):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths)]
    model = sparsified(nn.Sequential(*(part for pair in layers for part in pair))[:-1], density)
    assert_computes(built(model, (widths[0],)), model, (widths[0],))


def test_a_network_without_weights_returns_its_biases():
    model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3))
    nn.init.zeros_(model[2].weight)
    assert_computes(built(model, (5,)), model, (5,))


def test_a_nan_spoils_its_own_event_alone():
    model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3), nn.Softmax(1))
    inputs = np.ones((20, 5), np.float32)
    inputs[7, 2] = np.nan
    (found,) = built(model, (5,))([inputs])
    assert np.isnan(found[7]).all() and np.isfinite(np.delete(found, 7, 0)).all()


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (Applied(lambda x: x.cumprod(1)), "cumprod"),
        (Applied(lambda x: x[x[:, 0, 0] > 0]), "a computed mask selects"),
        (Applied(lambda x: x.index_put([x > 0], x[x >= 0])), "a computed mask selects"),
        (Applied(lambda x: x.index_put([x > 0], x[x > 0].roll(1))), "across the events"),
        (Applied(lambda x: x / len(x)), "size of the batch"),
        (Applied(lambda x: x.softmax(0)), "across the events"),
        (Applied(lambda x: x[:, 0] @ x[:, 0].T), "across the events"),
        (Applied(lambda x: x + torch.arange(len(x))[:, None, None]), "differs between the events"),
        (Applied(lambda x: x.long() + torch.arange(len(x))[:, None, None]), "differs between the events"),
        (Applied(lambda x, layer: layer(x)[0], nn.LSTM(4, 2, batch_first=True)), "lstm"),
        (Applied(lambda x: x - x.mean(0)), "across the events"),
        (Applied(lambda x: x.flip(0)), "across the events"),
        (Applied(lambda x: x if x.sum(1).sum(1)[0] > 0 else -x), "gt"),
        (Applied(lambda x: torch.tensor(np.sin(x.numpy()))), "numpy"),
        (Applied(lambda x: functional.dropout(x)), "dropout"),
        (nn.BatchNorm1d(3, track_running_stats=False), "batch_norm"),
    ],
)
def test_any_other_model_is_refused_by_the_name_of_its_operation(model, named):
    with pytest.raises(UnsupportedError, match=f"{named}.*ONNX"):
        sources_for(model.eval(), (3, 4))


def test_the_command_refuses_an_unknown_operation_and_writes_nothing(run_cli, tmp_path):
    model = {"name": f"{ROOT}/tests/physics_models.py:Recurrent"}
    search_serially(
        blobs(tmp_path, model=model, training={"epochs": 1}, search={"trials": 1}), tmp_path / "run"
    )
    message = run_cli("export", tmp_path / "run", "--output", tmp_path / "out/m.c", status=2)
    assert "C export does not support" in message and "ONNX" in message and not (tmp_path / "out").exists()


def test_source_and_work_follow_the_nonzero_weights():
    def source_bytes(density):
        model = sparsified(nn.Sequential(nn.Linear(1000, 1000), nn.ReLU(), nn.Linear(1000, 4)), density)
        return len(sources_for(model, (1000,)).source)

    assert source_bytes(1) < 20e6 and source_bytes(0.01) < 0.5e6


def test_a_network_too_wide_for_the_stack_uses_the_heap():
    model = sparsified(nn.Sequential(nn.Linear(3000, 30), nn.ReLU(), nn.Linear(30, 4)), 0.1)
    assert "malloc" in sources_for(model, (3000,)).header
    assert_computes(built(model, (3000,)), model, (3000,))


def _nested(folder, layers, events=40):
    """`layers` has each branch's fine shape, and the fine cells in a coarse one along each axis."""
    generator, arrays = np.random.default_rng(0), {}
    for n, (shape, block) in enumerate(layers):
        fine = generator.exponential(5, (events, *shape)) * (generator.random((events, *shape)) < 0.3)
        split = [size for whole, part in zip(shape, block, strict=True) for size in (whole // part, part)]
        arrays[f"fine{n}"] = fine
        arrays[f"coarse{n}"] = fine.reshape(events, *split).sum(tuple(range(2, len(split) + 1, 2)))
    np.savez(folder / "nested.npz", **arrays)
    sides = {"inputs": "coarse", "targets": "fine"}
    path = str(folder / "nested.npz")
    return {s: {"files": path, "branch": [f"{k}{n}" for n in range(len(layers))]} for s, k in sides.items()}


@pytest.mark.parametrize(
    ("layers", "model", "data", "pruning"),
    [
        ([((40, 60), (2, 3)), ((7, 5), (1, 1)), ((3, 12), (3, 4))], {"radius": 2}, {}, {}),
        ([((6, 8, 6), (2, 2, 3))], {"activation": "silu", "depth": 1}, {"periodic": ["rows"]}, {}),
        (
            [((4, 6), (2, 2)), ((12, 9), (3, 1))],
            {"radius": 3},
            {"periodic": ["columns"]},
            {"structured": True},
        ),
    ],
)
def test_shares_on_other_detectors(tmp_path, layers, model, data, pruning):
    needs("cc")
    space = showers(
        data=_nested(tmp_path, layers) | data,
        model=model,
        training={"epochs": 1, "lr": 0.02},
        search={"trials": 1},
        pruning={"sparsity": [0.7], "trials": 1} | pruning,
    )
    stored = search_serially(space, tmp_path / "run")._stored
    for number in (0, 1):
        trained = load_trained(stored, stored.winner(number))
        made = export(trained, ".c")
        all_lit = trained.reference.branches(np.abs(trained.events[:2]) + 1)
        for found, wanted in zip(made.written.runtime(all_lit), trained.reference.run(all_lit), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4)
        assert made.deviation < 1e-5
