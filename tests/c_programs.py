"""What the tests of the C export share."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

from tune_sr.export.description import Description, Port
from tune_sr.export.targets.c.library import build
from tune_sr.export.targets.c.sources import generate
from tune_sr.graph.capture import capture_shapes

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def sparsified(model, density):
    """With random zeros, and statistics that are not the initial ones."""
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                layer.weight.mul_((torch.rand_like(layer.weight) < density) / density**0.5)
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.running_mean.normal_()
                layer.running_var.uniform_(0.3, 3)
    return model.eval()


def outputs_of(model, inputs):
    with torch.no_grad():
        outputs = model(*map(torch.tensor, inputs))
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]


def random_inputs(shapes, events):
    generator = np.random.default_rng(events)
    return [generator.normal(0, 2, (events, *shape)).astype(np.float32) for shape in shapes]


def sources_for(model, *shapes, name="model"):
    """For a module that takes one tensor of each shape."""
    outputs = outputs_of(model, random_inputs(shapes, 2))
    description = Description(
        inputs=tuple(Port(f"x{n}", shape) for n, shape in enumerate(shapes)),
        outputs=tuple(Port(f"y{n}", output.shape[1:]) for n, output in enumerate(outputs)),
        classes=(),
        task="classification",
        round=0,
        metrics={},
        tune_sr_version="0",
    )
    return generate(lambda: capture_shapes(model, shapes, torch.float32), description, name)


def assert_computes(runtime, model, *shapes, counts=(1, 3, 16, 37)):
    for events in counts:
        inputs = random_inputs(shapes, events)
        for found, wanted in zip(runtime(inputs), outputs_of(model, inputs), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5 * max(1, np.abs(wanted).max()))


def built(model, *shapes):
    needs("gcc")
    return build(sources_for(model, *shapes), ("gcc",))


def write_files(sources, folder):
    (folder / f"{sources.name}.c").write_text(sources.source)
    (folder / f"{sources.name}.h").write_text(sources.header)
    return folder / f"{sources.name}.c"


def run(*command, folder=None, data=None):
    done = subprocess.run(list(map(str, command)), cwd=folder, input=data, capture_output=True, timeout=200)
    assert done.returncode == 0 and not done.stderr, done.stderr.decode()[:3000]
    return done.stdout
