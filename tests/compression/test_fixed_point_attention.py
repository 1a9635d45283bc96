"""torch's attention and transformer layers in fixed point."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import search_serially
from physics_models import SETS
from test_fixed_point import linears, quantised, read_by, width_of
from torch import nn

from tune_sr.compression.fixed_point.attention import expose_projections
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Doubled(nn.MultiheadAttention):
    def forward(self, *inputs, **options):
        outputs, weights = super().forward(*inputs, **options)
        return 2 * outputs, weights


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.MultiheadAttention, {"batch_first": True}, lambda length: (3, length)),
        (nn.MultiheadAttention, {"bias": False, "add_zero_attn": True}, lambda length: (length, 3)),
        (nn.MultiheadAttention, {"kdim": 3, "vdim": 7, "add_bias_kv": True}, lambda length: (length, 3)),
        (Doubled, {"dropout": 0.5}, lambda length: (length,)),
    ],
)
def test_attention_computes_what_torchs_does_and_keeps_its_state_dict(kind, options, shape, need_weights):
    original = kind(6, 2, **options).eval()
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.5)
    ours = copy.deepcopy(original)
    expose_projections(ours)
    assert list(ours.state_dict()) == list(original.state_dict()) and isinstance(ours, kind)
    events = (3,) if len(shape(4)) == 2 else ()
    inputs = [torch.randn(*shape(n), width) for n, width in ((4, 6), (5, ours.kdim), (5, ours.vdim))]
    for masks in (
        {},
        {"key_padding_mask": torch.rand(*events, 5) < torch.arange(5) / 6, "average_attn_weights": False},
        {"attn_mask": torch.ones(4, 5).triu(1).bool(), "is_causal": not need_weights and len(options) == 1},
        {"attn_mask": torch.randn(6 if events else 2, 4, 5), "key_padding_mask": torch.randn(*events, 5)},
    ):
        torch.testing.assert_close(
            *(one(*inputs, need_weights=need_weights, **masks) for one in (ours, original))
        )


@pytest.mark.parametrize("name", ["transformer", "class token", "pair attention"])
def test_every_projection_multiplies_on_its_grid_and_a_fine_grid_keeps_the_function(name):
    events = torch.randn(32, 6, 4) * (torch.arange(6) < torch.randint(1, 7, (32, 1)))[:, :, None]
    model = SETS[name]().eval()
    fine = quantised(copy.deepcopy(model), events, bits=18).deployed()
    torch.testing.assert_close(fine(events), model(events), rtol=0, atol=2e-3)
    deployed = pickle.loads(pickle.dumps(quantised(model, events, bits=5).deployed()))
    layers = linears(deployed)
    read = read_by(deployed, layers, events)
    assert len(read) == len(layers)
    assert max(width_of(channel) for values in read for channel in values.unbind(-1) if channel.any()) == 5
    weights = [weight for name, weight in deployed.state_dict().items() if "proj" in name and weight.ndim > 1]
    assert len(weights) >= 2 and max(map(width_of, weights)) <= 5


class Tagger(nn.Module):
    """It takes the mean over the padded rows too, which torch's nested tensors would set to zero."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.embed, self.encoder, self.head = (
            nn.Linear(3, 8),
            nn.TransformerEncoder(layer, 1),
            nn.Linear(8, 2),
        )

    def forward(self, x):
        return self.head(self.encoder(self.embed(x), src_key_padding_mask=x[:, :, 0] == 0).mean(1))


def test_a_transformer_is_pruned_quantised_and_exported(tmp_path):
    generator = np.random.default_rng(0)
    label, is_real = generator.integers(2, size=200), np.arange(5) < generator.integers(1, 6, (200, 1))
    x = ((generator.normal(size=(200, 5, 3)) + 2 * label[:, None, None]) * is_real[:, :, None]).astype("f4")
    np.savez(path := str(tmp_path / "sets.npz"), x=x, label=label)
    space = {
        "task": "classification",
        "data": {"inputs": {"files": path, "branch": "x"}, "targets": {"files": path, "branch": "label"}},
        "model": {"name": Tagger},
        "training": {"epochs": 3, "lr": 0.01},
        "pruning": {"sparsity": [0.3, 0.5]},
        "quantization": {"bits": ["float", 6, "learned"], "layers": {"*.in_proj": {"weights": 4}}},
    }
    results, events = search_serially(space, tmp_path / "run"), torch.from_numpy(x)
    assert (results.rounds["val_accuracy"] > 0.85).all()
    with torch.no_grad():
        torch.testing.assert_close(results.model(0).eval()(events), results.model(0).train()(events))
    state = results.model(1).state_dict()
    Tagger().load_state_dict(state)
    projection = state["encoder.layers.0.self_attn.in_proj_weight"]
    assert width_of(projection) == 4 and (projection == 0).float().mean() > 0.2
    stored = results._stored
    for kind in (".c", ".onnx"):
        assert export(load_trained(stored, stored.winner(2)), kind).deviation < 1e-4
