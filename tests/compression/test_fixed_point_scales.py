"""Each input of a quantised model has a scale of its own, and padding does not set it."""

import copy

import numpy as np
import pytest
import torch
from helpers import Interrupted, assert_same_run, search_serially
from test_fixed_point import quantised, read_by, width_of
from torch import nn

from tune_sr.compression.fixed_point.padding import find_padding
from tune_sr.compression.state import CompressedModel
from tune_sr.export.check import export
from tune_sr.export.targets.hls4ml.firmware import firmware_of
from tune_sr.export.targets.hls4ml.strategies import plan_build
from tune_sr.export.trained import load_trained

LARGEST = float(np.finfo(np.float32).max)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def error_of(model, inputs, **widths):
    """The typical error of the deployed model, as a share of the float outputs' spread."""
    wanted = model(inputs).detach()
    found = quantised(model, inputs, bops=1e9, **widths).deployed()(inputs).detach()
    return float((found - wanted).std() / wanted.std(0).mean())


class Beside(nn.Module):
    """Its last layer reads the inputs beside a hidden layer's results."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(1, 2), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.head(torch.cat([inputs, self.hidden(inputs[:, :1])], dim=1))


@pytest.mark.parametrize("widths", [{"bits": 8}, {"bits": "learned"}, {"bits": "learned", "weights": 8}])
@pytest.mark.parametrize("kind", ["linear", "convolution", "beside"])
def test_inputs_in_any_units_all_survive_with_their_weights(kind, widths):
    units = torch.tensor([1, 1e6, 1e-5, 300])
    inputs = torch.randn(500, 4) * units
    model = {"linear": nn.Linear(4, 3), "convolution": nn.Conv1d(4, 3, 1), "beside": Beside()}[kind]
    getattr(model, "head", model).weight.data.view(3, -1)[:, :4] /= units
    inputs = inputs[..., None] if kind == "convolution" else inputs
    assert error_of(model, inputs, **widths) < (0.03 if widths == {"bits": 8} else 0.08)


def test_each_input_and_its_weights_keep_to_their_width():
    inputs = torch.randn(500, 3) * torch.tensor([1, 1e3, 1e6])
    model = quantised(nn.Sequential(nn.Linear(3, 40)), inputs, bits=5).deployed()
    (read,) = read_by(model, [model[0]], inputs)
    assert [width_of(column) for column in (*read.T, *model[0].weight.detach().T)] == [5] * 6


@pytest.mark.parametrize("bits", [8, "learned"])
def test_cells_that_are_seldom_hit_do_not_lengthen_the_sums(bits):
    cells = torch.rand(1024, 40) * (torch.rand(1024, 40) < torch.logspace(-4, 0, 40))
    model = quantised(nn.Linear(40, 20), cells - cells.mean(0) + 1e-7, bops=1e9, bits=bits).deployed()
    assert model.weight.dtype == torch.float32


class Particles(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, inputs):
        return self.each(inputs).where(inputs[..., :1].abs() < 6, 0).sum(1)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.04), (16, 3e-4), ("learned", 0.15)])
@pytest.mark.parametrize("fills", [[-20], [-999], [99999], [-999, -9999], [-1e9], [LARGEST], [-np.inf]])
def test_masked_padding_costs_no_precision(fills, bits, tolerance):
    inputs = torch.randn(300, 6, 2)
    for place, fill in enumerate(fills):
        inputs[place::3, 3:] = fill
    assert error_of(Particles(), inputs, bits=bits) < tolerance


class Largest(nn.Module):
    def __init__(self):
        super().__init__()
        self.each, self.head = nn.Linear(2, 8), nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.each(inputs).masked_fill(inputs[..., :1] == 0, -1e9).amax(1))


@pytest.mark.parametrize("bits", [8, 16, "learned"])
def test_empty_events_do_not_set_the_scale_after_a_masked_maximum(bits):
    plain, inputs = Largest(), torch.randn(300, 4, 2)
    inputs[::4] = 0
    deployed = quantised(copy.deepcopy(plain), inputs, bops=1e9, bits=bits).deployed()
    assert (deployed(inputs[1::4]) - plain(inputs[1::4])).abs().max() < 0.1


def test_one_huge_value_is_no_reason_to_refuse_a_layer():
    inputs = torch.randn(40, 6, 2)
    inputs[3, 5] = -1e10
    assert quantised(Particles(), inputs, bits=8).grids


def test_a_marker_that_the_model_reads_stays_where_the_bits_hold_it_and_else_saturates():
    inputs = torch.randn(300, 1).where(torch.rand(300, 1) < 0.8, -999)
    assert error_of(nn.Linear(1, 2), inputs, bits=16) < 1e-3
    model = quantised(nn.Linear(1, 2), inputs, bits=8).deployed()
    (read,) = read_by(model, [model], inputs)
    assert (read - inputs)[inputs > -999].abs().max() < 0.04 and (read[inputs == -999] == -4).all()


def test_only_padding_is_taken_for_padding():
    noise, flag = torch.randn(1000), (torch.rand(1000) < 0.02).float()
    real = [
        flag,
        flag * 40 - 0.1,
        flag * noise * 1e6,
        (2 * noise).exp(),
        noise.clamp(max=1),
        0 * noise + 6500,
    ]
    assert not find_padding(torch.stack(real, dim=1), 8).any()
    marked = torch.stack([noise, flag, noise, 0 * noise, 0 * noise], dim=1)
    marked[:300, 0], marked[:300, 1], marked[7, 2], marked[:, 3], marked[1, 4] = (
        -999,
        -999,
        -1e5,
        -999,
        LARGEST,
    )
    assert torch.equal(find_padding(marked, 8), marked.abs() > 900)


def test_grids_from_before_inputs_had_scales_go_on_with_one_scale():
    inputs, model = torch.randn(200, 2) * torch.tensor([1, 1e3]), nn.Linear(2, 2)
    grids = quantised(nn.Linear(2, 2), inputs[:, [1, 1]], bits=8).grids
    for layer in grids["layers"]:
        layer["site"] = {key: layer["site"][key] for key in ("layer", "is_first", "positions")}
    deployed = quantised(CompressedModel(model, grids=grids), inputs, bits=8).deployed()
    assert not read_by(deployed, [deployed], inputs)[0][:, 0].any()


class Raw(nn.Sequential):
    def __init__(self, hidden=0):
        super().__init__(*([nn.Linear(3, hidden), nn.ReLU()] if hidden else []), nn.Linear(hidden or 3, 2))
        nn.init.zeros_(self[-1].weight)


def flag_space(folder, bits, hidden=0, **changes):
    """A flag tells the class. Beside it are a momentum in eV that is mostly zero, and a padded angle."""
    generator = np.random.default_rng(0)
    flag = generator.integers(2, size=1500)
    momentum = generator.uniform(0, 1e6, 1500) * (generator.random(1500) < 0.02)
    angle = np.where(generator.random(1500) < 0.3, -99999, generator.normal(size=1500))
    np.savez(folder / "events.npz", cells=np.stack([momentum, angle, flag], 1).astype("f4"), label=flag)
    sides = {"inputs": "cells", "targets": "label"}
    return {
        "task": "classification",
        "data": {side: {"files": str(folder / "events.npz"), "branch": name} for side, name in sides.items()},
        "model": {"name": Raw, "hidden": hidden},
        "training": {"epochs": 8, "batch_size": 32, "lr": 0.02},
        "quantization": {"bits": bits, "target": "hls4ml"},
    } | changes


@pytest.mark.parametrize(("bits", "hidden"), [(8, 0), (8, 8), ("learned", 0), ("learned", 8)])
def test_a_flag_is_learnt_beside_a_momentum_and_padding_and_exported_exactly(tmp_path, run_cli, bits, hidden):
    results = search_serially(flag_space(tmp_path, bits, hidden), tmp_path / "run")
    assert results.rounds["test_accuracy"][0] > 0.93
    trained = load_trained(results._stored, results._stored.winner())
    for kind in (".c", "qonnx"):
        assert export(trained, kind).deviation < 1e-6
    if (bits, hidden) == (8, 8):
        printed = run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
        assert "equals the trained model exactly" in printed


def test_a_resumed_search_keeps_each_inputs_scale(tmp_path):
    changes = {
        "training": {"epochs": 3, "batch_size": 128},
        "pruning": {"sparsity": [0.5], "structured": True},
    }
    space = flag_space(tmp_path, 6, hidden=8, **changes)
    for stop in (1, 3):
        with pytest.raises(Interrupted):
            search_serially(space, tmp_path / "broken", stop_after=stop)
    assert_same_run(*(search_serially(space, tmp_path / name) for name in ("unbroken", "broken")))


class Layers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))


def test_images_whose_channels_differ_in_scale_still_stream(tmp_path, run_cli):
    generator, space = np.random.default_rng(0), flag_space(tmp_path, 6, training={"epochs": 1})
    cells = generator.random((200, 2, 3, 3)) * np.array([1, 50])[:, None, None]
    np.savez(tmp_path / "events.npz", cells=cells.astype("f4"), label=generator.integers(2, size=200))
    stored = search_serially(space | {"model": {"name": Layers}}, tmp_path / "run")._stored
    (firmware,) = firmware_of(load_trained(stored, stored.winner()).reference.network, stored.summary)
    input_type = firmware.network.layers[0].types["result"]  # wide enough for the grids of both channels
    assert plan_build(firmware.network).io_type == "io_stream" and input_type.bits > 8
    printed = run_cli("export", tmp_path / "run", "--output", tmp_path / "hls", "--format", "hls4ml")
    assert "equals the trained model exactly" in printed
