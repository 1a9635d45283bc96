"""The kinds of model that the Verilog target serves, in alkaid's interpreter against the model itself."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tune_sr import InputError
from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.method import Loop
from tune_sr.compression.state import CompressedModel
from tune_sr.data.layout import Layout
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.export.targets.verilog.design import design_of, dry_run
from tune_sr.spec.data import Data
from tune_sr.spec.quantization import Widths
from tune_sr.training.parallel import ALONE

DATA = Data.model_validate({"inputs": "inputs.root", "targets": "targets.root"})


class Model(nn.Module):
    """A model whose forward is a function of its inputs and its layers."""

    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def deployed(model, shape, dtype, bits=5):
    """Return the model in fixed point, the summary of its one branch, and events whose last rows are zero."""
    generator = np.random.default_rng(0)
    events = generator.normal(0, 30, (200, *shape)) + 20
    if len(shape) == 2:
        events[np.arange(shape[0]) >= generator.integers(shape[0] + 1, size=(200, 1))] = 0
    events = events.clip(0 if dtype == "uint8" else -127, 127).astype(dtype).astype("f4")
    kind = "float" if dtype.startswith("float") else "integer"
    inputs = Layout(("x",), (shape,), (kind,), dtypes=(dtype,))
    summary = DataSummary(inputs, Layout(("y",), ((2,),)), {}, "", "float32", 1, True, 0, 1, {}, 1, 1)
    for norm in (one for one in model.modules() if isinstance(one, nn.modules.batchnorm._BatchNorm)):
        norm.running_mean.normal_(0, 0.3)
        norm.running_var.uniform_(0.5, 2)
    compressed = CompressedModel(model.eval())
    loop = Loop(dict, lambda: torch.tensor(events), ALONE, steps=0)
    FixedPoint(compressed, loop, widths=Widths(bits=bits), bops=None)
    return compressed.deployed(), summary, events.reshape(200, -1)


def checked(model, shape, dtype, bits=5):
    """Return the design, after comparing it with the model on ordinary events and on huge ones."""
    model, summary, events = deployed(model, shape, dtype, bits)
    design, script = design_of(model, summary, DATA), {"__name__": "", "__file__": "simulate.py"}
    exec(design.rendered("simulate.py", {"top": "", "language": "Verilog", "latency": 0}), script)
    for bench in design.compared(script, events).values():
        assert bench.wrong == 0 and len(np.unique(bench.outputs, axis=0)) > 5
    return design


def logarithm(x):
    return (x.sign() * x.abs().log1p() - 1.3) / 2.1


def linears(*widths):
    return [nn.Linear(*pair) for pair in zip(widths[::2], widths[1::2], strict=True)]


def skipping(x, first, second, last):
    h = first(logarithm(x)).relu()
    return last(torch.cat([h + second(h).relu(), x / 50], 1))


def two_heads(x, first, second, third):
    h = first(x / 37 - 0.2).relu()
    return {"scores": second(h), "energy": third(h)[:, 0], "penalty": h.mean()}


TABLES = {
    "perceptron": lambda: Model(lambda x, a, b: b(a(logarithm(x)).relu()), *linears(4, 6, 6, 2)),
    "skip connections": lambda: Model(skipping, *linears(4, 5, 5, 5, 9, 2)),
    "two heads": lambda: Model(two_heads, *linears(4, 5, 5, 2, 5, 1)),
    "gate": lambda: Model(lambda x, a, b, c: c(a(x / 64) * b(x / 64).relu()), *linears(4, 2, 4, 2, 2, 2)),
    "difference": lambda: Model(lambda x, a: a((x[:, :2] - x[:, 2:]).abs() / 16), *linears(2, 2)),
    "normalised": lambda: nn.Sequential(
        *(nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.ReLU6(), nn.Linear(5, 2))
    ),
    "smooth": lambda: Model(
        lambda x, a, b, c: c(functional.leaky_relu(b(functional.silu(a(x / 30))))), *linears(4, 3, 3, 3, 3, 2)
    ),
    "finished outside": lambda: Model(lambda x, a: (a(x / 30) * 0.37).log_softmax(1), *linears(4, 2)),
}


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
@pytest.mark.parametrize("name", TABLES)
def test_networks_on_tables_are_exact(name, dtype):
    torch.manual_seed(0)
    ports = checked(TABLES[name](), (4,), dtype).ports
    assert {one.is_prepared for one in ports.inputs} == {dtype == "float32"}
    assert dtype == "float32" or {one.bits for one in ports.inputs} == {8 * np.dtype(dtype).itemsize}
    assert bool(ports.after) == (name == "finished outside")
    assert len(ports.outputs) == 2 + (name == "two heads")


@pytest.mark.parametrize("bits", [2, 10, 16, "learned"])
def test_any_width_is_exact(bits):
    torch.manual_seed(1)
    checked(Model(lambda x, a, b: b(a(x / 37).relu()), *linears(4, 8, 8, 2)), (4,), "int16", bits)


def count_of(mask):
    return mask.sum(1).clamp(min=1)


POOLINGS = {
    "sum": lambda h, mask: (h * mask).sum(1) / 4,
    "mean": lambda h, mask: (h * mask).sum(1) / count_of(mask),
    "guarded mean": lambda h, mask: h.masked_fill(~mask, 0).sum(1) / (mask.float().sum(1) + 1e-6),
    "mean of all slots": lambda h, mask: h.mean(1),
    "matrix product": lambda h, mask: (mask.float().mT @ h)[:, 0] / count_of(mask).sqrt(),
    "maximum": lambda h, mask: h.masked_fill(~mask, -torch.inf).amax(1).clamp(min=0),
    "maximum with a large fill": lambda h, mask: torch.where(mask, h, -1e9).max(1).values,
}


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("name", POOLINGS)
def test_masked_sets_are_exact(name, dtype):
    def forward(x, each, head):
        mask = (x != 0).any(-1, keepdim=True) if "mean" in name else x[..., :1] > 0
        h = each(logarithm(x).flatten(0, 1)).relu().view(len(x), 5, -1)
        return head(POOLINGS[name](h, mask))

    torch.manual_seed(0)
    checked(Model(forward, *linears(2, 3, 3, 2)), (5, 2), dtype)


def test_a_unit_that_is_the_same_for_all_particles_is_multiplied_by_their_number():
    def forward(x, each, context, head):
        h = (each(x / 32) + context(x[:, 0] / 32)[:, None]).relu()
        return head((h * (x[..., :1] > 0)).sum(1) / 8)

    def luts(slots):
        torch.manual_seed(0)
        model = Model(forward, *linears(2, 8, 2, 8, 8, 2))
        model.layers[0].weight.data.zero_()
        return checked(model, (slots, 2), "int8").circuit.luts

    assert luts(32) < 3 * luts(4)


CONVOLUTIONS = {
    "padded, with a maximum": lambda: [nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)],
    "grouped and dilated": lambda: [nn.Conv2d(2, 2, 2, dilation=2, groups=2), nn.BatchNorm2d(2), nn.ReLU()],
    "with an average": lambda: [
        nn.Conv2d(2, 2, 1),
        nn.ReLU(),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    ],
    "along one axis": lambda: [nn.Flatten(2), nn.Conv1d(2, 2, 4, stride=4), nn.ReLU()],
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_small_convolutions_are_exact(name):
    torch.manual_seed(0)
    checked(nn.Sequential(*CONVOLUTIONS[name](), nn.Flatten(), nn.Linear(8, 2)), (2, 4, 4), "uint8", bits=4)


REFUSED = {
    "layer_norm": lambda x, a, b: b(functional.layer_norm(a(x / 30), (4,))),
    "softmax": lambda x, a, b: b(a(x / 30).softmax(1)),
    "add of values that tanh has left in floating point": lambda x, a, b: b(
        (h := a(x / 30)).tanh() + h.flip(1).tanh()
    ),
    "an input in floating point that meets": lambda x, a, b: b(a(x / 30) + x / 30),
    "across a batch": lambda x, a, b: b((h := a(x / 30)) - h.amax(0)),
    "float32 arithmetic": lambda x, a, b: b(a(x.float() / 30)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exact_is_refused_by_name(cause):
    torch.manual_seed(0)
    model, summary, events = deployed(Model(REFUSED[cause], *linears(4, 4, 4, 2)), (4,), "float32")
    with pytest.raises(InputError, match=f"{cause}.*cannot compute exactly"):
        dry_run(model, summary, DATA, events, 5, will_shrink=True)


def test_a_huge_network_and_a_short_clock_period_are_refused():
    torch.manual_seed(0)
    model, summary, events = deployed(nn.Sequential(*linears(4, 400, 400, 400, 400, 2)), (4,), "int8", bits=8)
    with pytest.raises(InputError, match=r"products with nonzero weights.*100,000"):
        dry_run(model, summary, DATA, events, 5, will_shrink=False)
    model, summary, events = deployed(nn.Linear(4, 2), (4,), "int8")
    with pytest.raises(InputError, match=r"0\.5 ns is too short"):
        dry_run(model, summary, DATA, events, 0.5, will_shrink=False)
