"""Structured pruning is right, or leaves the layer whole."""

import copy

import pytest
import torch
from helpers import blobs, prune, search_serially, write_space
from torch import nn
from torch.nn import functional

from tune_sr import InputError
from tune_sr.compression import carryover
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import prunable, size


class Net(nn.Module):
    """`function` gets the input, and the layers in their order."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(x, *self.children())


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out, self.extra = L(6, 24), L(24, 24), L(24, 3), L(24, 3)

    def forward(self, x):
        early = functional.dropout(self.a(x).relu(), 0.2, self.training)
        return self.out(self.b(early).relu()) + (self.extra(early) if self.training else 0)


def L(inputs, outputs):
    return nn.Linear(inputs, outputs)


def C(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def _dense_block(x, a, b, norm, out):
    x = torch.cat([x, a(x).relu()], 1)
    return out(norm(torch.cat([b(x).relu(), x], 1)).relu())


def _excited(x, a, squeeze, excite, out):
    x = a(x).relu()
    return out(x * excite(squeeze(x.mean((2, 3))).relu()).sigmoid()[..., None, None])


def _transformer():
    block = nn.TransformerEncoderLayer(8, 2, 64, batch_first=True)
    return Net(lambda x, a, block, out: out(block(a(x)).mean(1)), a=L(6, 8), block=block, out=L(8, 3))


def _chain(**layers):
    return Net(lambda x, *layers: nn.Sequential(*layers)(x), **layers)


FLAT, IMAGE, SEQUENCE = (6,), (2, 4, 4), (5, 6)
# Each with the shape of an event.
NETWORKS = {
    "beside the input": (
        lambda: Net(lambda x, a, out: out(torch.cat([x, a(x).relu(), x], 1)), a=L(6, 24), out=L(36, 3)),
        FLAT,
    ),
    "read twice": (
        lambda: Net(lambda x, a, out: out(torch.cat([a(x), a(2 * x).tanh()], 1)), a=L(6, 24), out=L(48, 3)),
        FLAT,
    ),
    "gated": (lambda: _chain(a=L(6, 36), gate=nn.GLU(), out=L(18, 3)), FLAT),
    "sigmoid": (lambda: _chain(a=L(6, 24), f=nn.Sigmoid(), b=L(24, 24), g=nn.Softplus(), out=L(24, 3)), FLAT),
    "head for training": (Auxiliary, FLAT),
    "channels last": (
        lambda: Net(lambda x, a, out: out(a(x).permute(0, 2, 3, 1).flatten(1)), a=C(2, 12), out=L(192, 3)),
        IMAGE,
    ),
    "dense block": (
        lambda: Net(_dense_block, a=C(2, 8), b=C(10, 8), norm=nn.BatchNorm2d(18), out=C(18, 1)),
        IMAGE,
    ),
    "depthwise": (
        lambda: _chain(a=C(2, 12), f=nn.PReLU(12), depth=C(12, 24, groups=12), out=C(24, 1)),
        IMAGE,
    ),
    "grouped": (lambda: _chain(a=C(2, 16), f=nn.ReLU(), grouped=C(16, 8, groups=4), out=C(8, 1)), IMAGE),
    "group norm": (lambda: _chain(a=C(2, 16), norm=nn.GroupNorm(4, 16), f=nn.ReLU(), out=C(16, 1)), IMAGE),
    "transposed": (
        lambda: _chain(a=nn.ConvTranspose2d(2, 12, 2, 2), out=nn.ConvTranspose2d(12, 1, 2)),
        IMAGE,
    ),
    "pixel shuffle": (lambda: _chain(a=C(2, 45), shuffle=nn.PixelShuffle(3), out=C(5, 1)), IMAGE),
    "excited": (lambda: Net(_excited, a=C(2, 16), squeeze=L(16, 8), excite=L(8, 16), out=C(16, 1)), IMAGE),
    "lstm": (
        lambda: Net(
            lambda x, a, rnn, out: out(rnn(a(x))[0][:, -1]),
            a=L(6, 9),
            rnn=nn.LSTM(9, 10, 2, batch_first=True, bidirectional=True),
            out=L(20, 3),
        ),
        SEQUENCE,
    ),
    "gru state": (
        lambda: Net(
            lambda x, rnn, out: out(rnn(x)[1][-1]), rnn=nn.GRU(6, 16, batch_first=True), out=L(16, 3)
        ),
        SEQUENCE,
    ),
    "transformer": (_transformer, SEQUENCE),
}


def _made(make, shape):
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.startswith(("norm", "f.")) and tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return model, torch.randn(8, *shape)


def _cut(model, events, share=0.6, **settings):
    said, keep = [], int(share * size(prunable(model).values()))
    return prune(model, keep, events, said.append, structured=True, **settings), said, keep


def _switched_off(dense, smaller):
    """Found without the product's help: a row is gone if none of its values is left."""
    zeroed, left = copy.deepcopy(dense), dict(smaller.named_parameters())
    removed = []
    for layer_name, layer in zeroed.named_modules():
        for name, tensor in layer.named_parameters(layer_name, recurse=False):
            axis = 1 if isinstance(layer, nn.ConvTranspose2d) and tensor.ndim > 1 else 0
            if tensor.shape[axis] != left[name].shape[axis]:
                rows = tensor.data.movedim(axis, 0)
                bias = dict(layer.named_parameters()).get("bias") if isinstance(layer, nn.Linear) else None
                own = layer.weight.data if tensor is bias else rows
                kept = left[f"{layer_name}.weight"] if tensor is bias else left[name]
                gone = ~torch.isin(own, kept.detach()).reshape(len(own), -1).any(1)
                assert int(gone.sum()) == len(rows) - left[name].shape[axis]
                removed.append((rows, gone))
    for rows, gone in removed:
        rows[gone] = 0
    return zeroed


@pytest.mark.parametrize("name", NETWORKS)
def test_the_smaller_network_computes_the_larger_with_its_units_off(name):
    dense, events = _made(*NETWORKS[name])
    smaller, _, keep = _cut(dense, events)
    assert size(prunable(smaller.model).values()) <= keep
    zeroed = _switched_off(dense, smaller.model)
    others = torch.randn(20, *events.shape[1:])
    torch.testing.assert_close(smaller.model(others), zeroed(others), atol=1e-5, rtol=1e-4)

    restored = CompressedModel.restore(NETWORKS[name][0](), smaller.state()).model.eval()
    torch.testing.assert_close(restored(others), smaller.model(others))
    restored.train()(others).sum().backward()
    assert repr(carryover.transplanted(smaller, dense, events).model) == repr(restored)
    random = carryover.transplanted(carryover.randomised(smaller, dense, events, 0), dense, events).model
    assert repr(random) == repr(restored) and random(others).shape == zeroed(others).shape


def _tied():
    model = _chain(a=L(6, 6), again=L(6, 6), b=L(6, 90), f=nn.ReLU(), out=L(90, 3))
    model.again.weight = model.a.weight
    return model


def _around(between, **layers):
    """The first layer's units go through `between`. The second's are free."""

    def function(x, a, b, out, *others):
        return out(b(between(a(x), *others)).relu())

    return lambda: Net(function, a=L(6, 12), b=L(12, 40), out=L(40, 3), **layers)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (_around(lambda h, norm: norm(h), norm=nn.LayerNorm(12)), "norm normalises its units together"),
        (_around(lambda h: h.softmax(1)), "mixes its units"),
        (_around(lambda h: h.view(-1, 12)), "raises RuntimeError"),
        (_around(lambda h: h / h.shape[1]), "other than with them switched off"),
        (_around(lambda h: h * torch.arange(h.shape[1])), "other than with them switched off"),
        (_tied, "tied"),
        (_around(lambda h, rare: rare(h) if h.max() > 99 else h, rare=L(12, 12)), "rare was not called"),
    ],
)
def test_a_group_that_fails_stays_whole_and_says_why(make, why):
    dense, events = _made(make, FLAT)
    smaller, said, keep = _cut(dense, events, 0.4, method="layer")
    assert smaller.model.a.out_features == dense.a.out_features
    assert size(prunable(smaller.model).values()) <= keep
    assert any(line.startswith("a stays whole") and why in line for line in said), said


def test_a_sparsity_that_whole_layers_put_out_of_reach_is_refused_with_the_reason():
    dense, events = _made(lambda: _chain(a=L(6, 24), norm=nn.LayerNorm(24), out=L(24, 3)), FLAT)
    with pytest.raises(InputError, match=r"no fewer than 216 .* a stays whole: norm normalises"):
        _cut(dense, events)


@pytest.mark.parametrize("share", [0.95, 0.5, 0.3])
def test_multiple_of_rounds_every_width_that_can_be_cut(share):
    dense, events = _made(lambda: _chain(a=L(6, 70), b=L(70, 64), c=L(64, 9), out=L(9, 3)), FLAT)
    smaller, _, keep = _cut(dense, events, share, multiple_of=16)
    widths = [layer.out_features for layer in smaller.model.children()]
    assert (widths[0] % 16, widths[1] % 16, widths[2:]) == (0, 0, [9, 3])
    assert size(prunable(smaller.model).values()) <= keep


def test_masks_are_cut_with_their_weights():
    dense, events = _made(lambda: _chain(a=L(6, 24), out=L(24, 3)), FLAT)
    smaller = prune(prune(dense, 150, events), 120, events, structured=True)
    assert smaller.masks.keys() == {"a.weight", "out.weight"}
    for name, mask in smaller.masks.items():
        assert torch.equal(mask, smaller.model.get_parameter(name) != 0)


def partly_normalised():
    return _chain(flat=nn.Flatten(), a=L(36, 8), norm=nn.LayerNorm(8), b=L(8, 60), f=nn.ReLU(), out=L(60, 3))


def test_check_tries_the_first_cut_and_the_log_names_what_stays_whole(tmp_path, run_cli):
    def space(*sparsity):
        pruning = {"sparsity": list(sparsity), "structured": True, "trials": 1}
        return blobs(tmp_path, model=f"{__file__}:partly_normalised", search={"trials": 1}, pruning=pruning)

    printed = run_cli("check", write_space(tmp_path / "a.yaml", space(0.3, 0.9)))
    assert (
        "the first cut leaves" in printed
        and "a stays whole" in printed
        and "round 2 will be out of reach" in printed
    )
    assert "no fewer than" in run_cli("check", write_space(tmp_path / "b.yaml", space(0.9)), status=2)
    with pytest.raises(InputError, match="no fewer than"):
        search_serially(space(0.9), tmp_path / "refused")
    assert not (tmp_path / "refused/experiments").exists()
    search_serially(space(0.3), tmp_path / "run")
    assert "round 1: a stays whole: norm normalises" in (tmp_path / "run/log.txt").read_text()
