"""The recorder, the passes, and the ONNX that is written from a graph."""

import onnx
import pytest
import torch
from physics_models import Applied
from torch import nn
from torch.nn import functional

from tune_sr.export.targets.onnx import runtime
from tune_sr.export.targets.onnx.writer import OnnxWriter
from tune_sr.graph.capture import capture, capture_any_batch
from tune_sr.graph.nodes import UnsupportedError
from tune_sr.graph.ops import OPS, Kind
from tune_sr.graph.passes import simplify
from tune_sr.graph.passes.count import count_macs
from tune_sr.graph.passes.per_event import per_event
from tune_sr.graph.passes.ranges import infer_ranges
from tune_sr.graph.types import FixedType

SHAPE = (4, 6)


def events(count, shape=SHAPE):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(count))


def graph_of(model, shape=SHAPE):
    return capture_any_batch(model.eval() if isinstance(model, nn.Module) else model, [events(3, shape)])


@torch.no_grad()
def assert_computes(run, model, shape=SHAPE):
    for count in (1, 5, 8):
        found, wanted = run([events(count, shape)])[0], model(events(count, shape))
        torch.testing.assert_close(torch.as_tensor(found), wanted, rtol=1e-4, atol=1e-5)


def in_onnx(model):
    written = OnnxWriter(simplify(graph_of(model)), ["x"], ["y"], [events(3)]).model()
    onnx.checker.check_model(written)
    run = runtime(written.SerializeToString(), ["x"])
    return written, lambda inputs: run([inputs[0].numpy()])


def written_through_views(x):
    x = x.clone()
    row = x[:, 1]
    x[:, :, 0] = 2 * x[:, :, 1]
    row.relu_()
    x.transpose(1, 2)[:, 2].mul_(3)
    return x + row[:, None]


def filled(x):
    result = torch.zeros(len(x), 8)
    result[:, 2:] += x[:, 0]
    return torch.cat([result, x.new_ones(x.shape[0], 2)], 1)


def masked_mean(x):
    mask = (x[..., :1] > 0).float()
    return (x * mask).sum(1) / mask.sum(1).clamp(min=1)


def image(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers)


# The writer knows all operations of these, so they are exported in a fraction of a second.
MODELS = {
    "views": lambda: written_through_views,
    "filled": lambda: filled,
    "masked mean": lambda: masked_mean,
    "masked maximum": lambda: (
        lambda x: x.masked_fill(x < -1, -9.0).amax(1) + torch.where(x > 0, x, 0.5).amin(1)
    ),
    "movements": lambda: (
        lambda x: torch.stack([x.flip(1), x.roll(2, 2), x[:, [1, 0, 3, 3]]], -1).repeat(1, 2, 1, 1)
    ),
    "pieces": lambda: (
        lambda x: torch.cat([*x.chunk(2, 2)[::-1], x.unbind(2)[-1][..., None].expand(-1, -1, 2)], 2)
    ),
    "rows as events": lambda: Applied(lambda x, f: f(x.reshape(-1, 6)).view(len(x), -1), nn.Linear(6, 2)),
    "arithmetic": lambda: (
        lambda x: (1 - x) ** 2 / (3 / (x.abs() + 1)).sqrt() - torch.add(x, x.exp(), alpha=2).expm1().sign()
    ),
    "activations": lambda: Applied(
        lambda x, *layers: torch.stack([layer(x) for layer in layers], 1),
        *(
            nn.ReLU6(),
            nn.LeakyReLU(),
            nn.PReLU(4),
            nn.ELU(0.7),
            nn.SELU(),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.SiLU(),
        ),
        *(nn.Mish(), nn.Softplus(2), nn.Softsign(), nn.Hardswish(), nn.Hardsigmoid(), nn.LogSigmoid()),
        *(nn.Softmax(1), nn.LogSoftmax(-1), nn.LayerNorm(6), nn.BatchNorm1d(4), nn.Dropout(), nn.CELU(2)),
    ),
    "windows": lambda: image(
        *(
            nn.Conv2d(1, 4, 2, padding="same"),
            nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
            nn.MaxPool2d(3, 1, 1),
        ),
        *(
            nn.ZeroPad2d((1, 0, 2, 0)),
            nn.Upsample(size=(11, 13)),
            nn.AvgPool2d(2, padding=1),
            nn.AdaptiveAvgPool2d(1),
        ),
    ),
    "one axis": lambda: nn.Sequential(
        nn.Conv1d(4, 2, 2, dilation=2), nn.AdaptiveMaxPool1d(2), nn.AvgPool1d(2)
    ),
    "flags": lambda: lambda x: (x * (~(x > 1) & (x != 0) | (x < -1))).max(1).values.sin() ** 3,
    "any and all": lambda: lambda x: x * ((x > 1).any(1, keepdim=True) | (x > -1).all(2)[..., None]),
    "table": lambda: Applied(lambda x, table: table((x > 0).long()).mean((1, 2)), nn.Embedding(2, 3)),
    "script": lambda: torch.jit.trace(nn.Sequential(nn.Flatten(), nn.Linear(24, 2), nn.ReLU()), events(2)),
}


@pytest.mark.filterwarnings("ignore:.*(torch.jit|padding='same')")
@pytest.mark.parametrize("name", MODELS)
def test_a_graph_and_its_onnx_compute_the_model_for_any_batch(name, monkeypatch):
    monkeypatch.delattr(OnnxWriter, "_by_torch")
    torch.manual_seed(0)
    model = MODELS[name]()
    assert_computes(graph_of(model).run, model)
    assert_computes(in_onnx(model)[1], model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Applied(lambda x, rnn: rnn(x)[0][:, -1].sort(1).values, nn.LSTM(6, 3, batch_first=True)),
        lambda: nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    ],
)
def test_torch_exports_each_operation_that_the_onnx_writer_lacks(make):
    model = make()
    assert_computes(in_onnx(model)[1], model)


def test_an_unknown_operation_stays_opaque_until_a_target_refuses_it():
    graph = simplify(graph_of(lambda x: x.relu().cumprod(1)))
    assert [(node.op, node.kind, node.shape) for node in graph.nodes] == [
        ("relu", Kind.ELEMENTWISE, (None, 4, 6)),
        ("cumprod", Kind.OPAQUE, (None, 4, 6)),
    ]
    with pytest.raises(UnsupportedError, match="cumprod"):
        per_event(graph)


def test_every_name_in_the_table_is_an_operator_or_one_of_our_own():
    own = {"input", "constant", "cast", "quantize", "take", "overwrite", "affine", "gather_features"}
    assert {name for name in OPS if not hasattr(torch.ops.aten, name)} <= own | {"lookup"}


def test_recording_leaves_the_inputs_alone_and_a_cached_tensor_can_be_trained_with():
    def forward(x, layer):
        scale = vars(layer).setdefault("scale", torch.ones(6) * 2)
        return layer(x.mul_(2)) * scale

    model, inputs = Applied(forward, nn.Linear(6, 6)), events(3)
    assert count_macs(capture(model, inputs)).dense == 4 * 36
    assert torch.equal(inputs, events(3))
    model(inputs).sum().backward()


def forces(x, layer):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(layer(x).tanh().sum(), x)[0]


@pytest.mark.parametrize(
    ("forward", "products"),
    [
        (forces, 2),
        (lambda x, layer: layer(x + torch.empty_like(x).normal_(0, 2) * torch.randint(3, (6,))), 1),
        (lambda x, layer: torch.add(layer(x), 1, out=torch.empty_like(x)).unsqueeze_(1).zero_(), 1),
        (lambda x, layer: torch.vmap(layer)(x @ torch.eye(6).to_sparse().to_dense()), 1),
        (lambda x, layer: torch.compile(layer, backend="eager")(x), 1),
        (lambda x, layer: torch.cond(x.sum() > 0, torch.sin, torch.cos, (layer(x),)), 1),
    ],
)
def test_the_recorder_refuses_nothing(forward, products):
    assert count_macs(capture(Applied(forward, nn.Linear(6, 6)), events(3))).dense == products * 4 * 36


def weight_shapes(graph):
    return [layer["weight"].shape for layer in graph.layers()]


def test_normalisations_fold_into_the_layers_on_either_side():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU())
    model(3 * events(50, (6,)) + 1)
    graph = simplify(graph_of(model, (6,)))
    assert [node.op for node in graph.nodes if not node.is_constant] == ["linear", "relu"]
    assert_computes(graph.run, model, (6,))


def test_a_layer_that_is_read_twice_takes_no_fold():
    def forward(x, layer):
        hidden = layer(x)
        return (2 * hidden + 1).relu() + hidden

    model = Applied(forward, nn.Linear(6, 5))
    assert_computes(simplify(graph_of(model)).run, model)


@torch.no_grad()
def pruned_perceptron():
    """Input 0 is unread, unit 0 is unread, and unit 1 is constant. Only unit 0 reads input 1."""
    model = nn.Sequential(nn.Linear(6, 4), nn.SiLU(), nn.Linear(4, 2))
    model[0].weight[:, 0] = model[0].weight[1:, 1] = model[0].weight[1] = model[2].weight[:, 0] = 0
    return model


@pytest.mark.parametrize(("gather_below", "inputs"), [(1.0, 4), (0.5, 6)])
def test_dead_units_go_from_a_layer_on_each_row_too(gather_below, inputs):
    model = pruned_perceptron()
    graph = simplify(graph_of(model), gather_below)
    assert weight_shapes(graph) == [(2, inputs), (2, 2)]
    assert_computes(graph.run, model)


def test_a_network_that_reads_no_input_keeps_one_unit_in_each_layer():
    model = pruned_perceptron()
    nn.init.zeros_(model[0].weight)
    graph = simplify(graph_of(model))
    assert weight_shapes(graph) == [(1, 1), (2, 1)]
    assert_computes(graph.run, model)


@pytest.mark.parametrize("seed", range(20))
def test_random_zeros_leave_a_branched_network_unchanged(seed):
    def forward(x, first, block, side, last):
        hidden = first(x).sigmoid()
        hidden = hidden + block(hidden.relu())
        pooled = functional.max_pool1d(torch.cat([hidden, side(x).tanh(), x], 1), 2)
        return last(torch.cat([pooled.flatten(1), x[:, 0] * x[:, 1]], 1))

    torch.manual_seed(seed)
    layers = nn.Conv1d(4, 5, 1), nn.Conv1d(5, 5, 3, padding=1), nn.Conv1d(4, 3, 1), nn.Linear(42, 2)
    model = Applied(forward, *layers).requires_grad_(False)
    for parameter in model.parameters():
        parameter *= torch.rand_like(parameter) < 0.15
    graph = simplify(graph_of(model))
    assert sum(layer["weight"].type.size for layer in graph.layers()) < sum(
        one.weight.numel() for one in layers
    )
    assert_computes(graph.run, model)


def test_a_sums_range_holds_every_value_that_it_can_take():
    kind = FixedType(torch.tensor([3.0, 0.0, 5.0]), torch.tensor([1.0, 4.0, -1.0]))
    weight, bias = torch.tensor([[1.5, 99.0, -0.25]]), torch.tensor([0.125])
    graph = infer_ranges(
        simplify(graph_of(lambda x: functional.linear(kind.rounded(x), weight, bias).relu(), (3,)))
    )
    found = graph.outputs[0].type.fixed
    assert (found.integer_bits, found.last_bit, found.signed) == (2, -8, False)  # 3.25, in steps of 1/256
