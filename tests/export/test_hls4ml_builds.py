"""An hls4ml project stays within the limits of Vitis HLS, and its test bench compares."""

import re
import subprocess

import numpy as np
import pytest
import torch
from helpers import blobs, problem_of, search_serially
from hls4ml.backends import get_backend
from torch import nn

from tune_sr import InputError
from tune_sr.export.targets.hls4ml.network import HlsNetwork
from tune_sr.export.targets.hls4ml.strategies import plan_build
from tune_sr.graph.capture import capture_shapes
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.per_event import per_event
from tune_sr.graph.types import FixedType


def network_of(shape, *weights, bits=6):
    """Return the layers for these weights' shapes, with every weight and every input `bits` wide."""
    grid = FixedType.spanning(0, 1 - bits)

    def forward(x):
        for size in weights:
            weight = torch.full(size, 1 - 2.0 ** (1 - bits))
            if len(size) == 2:
                x = nn.functional.linear(grid.rounded(x.flatten(1)), weight)
            else:
                x = torch.conv2d(grid.rounded(x), weight)
        return x

    graph = per_event(fold_constants(capture_shapes(forward, [shape], torch.float32)))
    return HlsNetwork(graph)


@pytest.mark.parametrize(
    ("inputs", "outputs", "bits", "least", "expected"),
    [
        (64, 64, 6, 1, ("Latency", 1)),
        (64, 64, 6, 3, ("Latency", 3)),
        (64, 65, 6, 1, ("Resource", 2)),
        (968, 128, 6, 1, ("Resource", 44)),
        (968, 128, 6, 100, ("Resource", 121)),
        (128, 64, 20, 1, ("Resource", 4)),
        (97, 50, 6, 1, ("Resource", 97)),
        (97, 50, 6, 200, ("Resource", 485)),
    ],
)
def test_a_layer_gets_the_least_reuse_that_fits(inputs, outputs, bits, least, expected):
    (strategy,) = plan_build(network_of((inputs,), (outputs, inputs), bits=bits), least).strategies.values()
    assert (strategy.name, strategy.reuse_factor) == expected
    if strategy.name == "Resource":
        assert inputs * outputs // strategy.reuse_factor * bits <= 65_536
        assert get_backend("Vitis")._validate_reuse_factor(inputs, outputs, strategy.reuse_factor)


def test_a_small_image_does_without_streams_if_an_element_would_be_too_wide():
    assert plan_build(network_of((1, 6, 6), (2, 1, 3, 3), (40, 32))).io_type == "io_stream"
    assert plan_build(network_of((1, 6, 6), (2, 1, 3, 3), (400, 32))).io_type == "io_parallel"


@pytest.mark.parametrize(
    ("shape", "weights", "bits", "message"),
    [
        ((5000,), [(2, 5000)], 6, "5,000 inputs and 2 outputs"),
        ((4000,), [(2, 4000)], 20, "inputs take 80,000 bits"),
        ((1, 66, 66), [(1, 1, 3, 3), (400, 4096)], 6, r"io_stream.*at a time.*io_parallel.*4,356 values"),
    ],
)
def test_what_cannot_fit_is_refused(shape, weights, bits, message):
    with pytest.raises(InputError, match=f"too large.*{message}"):
        plan_build(network_of(shape, *weights, bits=bits))


def test_a_layer_that_cannot_fit_is_refused_before_training_if_no_round_shrinks_it(tmp_path):
    quantization = {"bits": 6, "target": "hls4ml"}
    huge = {"model": {"name": "mlp", "widths": [4100]}, "quantization": quantization}
    with pytest.raises(InputError, match=r"quantization\.target.*too large"):
        problem_of(blobs(tmp_path, **huge))
    assert problem_of(blobs(tmp_path, **huge, pruning={"sparsity": [0.9]}))


def test_a_large_layer_reuses_its_multipliers_and_the_test_bench_fails_on_a_wrong_value(tmp_path, run_cli):
    model, quantization = {"name": "mlp", "widths": [128]}, {"bits": 6, "target": "hls4ml"}
    search_serially(blobs(tmp_path, model=model, quantization=quantization), tmp_path / "run")
    assert "at most 4,096 weights of a layer at once" in (tmp_path / "run" / "log.txt").read_text()
    folder = tmp_path / "hls"
    printed = run_cli("export", tmp_path / "run", "--output", folder, "--format", "hls4ml")
    assert "Resource strategy with a reuse factor of 2" in " ".join(printed.split())
    parameters = (folder / "firmware" / "parameters.h").read_text()
    assert re.findall(r"strategy = nnet::(\w+)", parameters) == ["resource", "latency"]

    flags = ["-std=c++0x", "-Ifirmware/ap_types", '-DWEIGHTS_DIR="firmware/weights"']
    sources = ["-include", "firmware/network.cpp", "network_test.cpp"]
    subprocess.run(["g++", *flags, *sources, "-o", "bench"], cwd=folder, check=True)

    def bench():
        ran = subprocess.run(["./bench"], cwd=folder, capture_output=True, text=True)
        return ran.returncode, ran.stdout

    path = folder / "tb_data" / "tb_output_predictions.dat"
    expected = np.loadtxt(path)
    assert bench() == (0, f"PASSED: 0 of {len(expected)} rows differ\n")
    np.testing.assert_array_equal(np.loadtxt(folder / "tb_data" / "csim_results.log"), expected)
    expected[-1, -1] += 1e-9
    np.savetxt(path, expected, fmt="%.17g")
    assert bench()[0] == 1 and "FAILED: 1 of" in bench()[1]
    np.savetxt(path, expected[:-1], fmt="%.17g")
    assert bench()[0] == 1
    path.unlink()
    assert bench()[0] == 1
