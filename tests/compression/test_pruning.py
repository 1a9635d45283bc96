import pytest
import torch
from helpers import prune
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tune_sr import InputError
from tune_sr.compression import carryover
from tune_sr.compression.masks import top_masks
from tune_sr.compression.state import CompressedModel, ModelState
from tune_sr.compression.weights import matrices, prunable, size
from tune_sr.training.checkpoint import from_bytes, to_bytes

WEIGHTS = {"a": torch.tensor([[4.0, -3.0, 2.0, 1.0]]), "b": torch.tensor([[10.0, 11.0], [-12.0, 100.0]])}


def magnitude_masks(weights, masks, keep, method):
    return top_masks({name: weight.abs() for name, weight in weights.items()}, masks, keep, method)


@pytest.mark.parametrize(
    ("method", "a", "b"),
    [
        ("global", [1, 0, 0, 0], [0, 1, 1, 1]),
        ("layer", [1, 1, 0, 0], [0, 0, 1, 1]),
        ("lamp", [1, 1, 1, 0], [0, 0, 0, 1]),
    ],
)
def test_the_masks_of_each_method(method, a, b):
    masks = magnitude_masks(WEIGHTS, {}, 4, method)
    assert [mask.flatten().int().tolist() for mask in masks.values()] == [a, b]


@given(
    st.lists(st.lists(st.integers(-2, 2), min_size=1, max_size=12), min_size=1, max_size=4),
    st.sampled_from(["global", "layer", "lamp"]),
    st.data(),
)
def test_counts_are_exact_on_ties_masks_only_grow_and_no_layer_empties(layers, method, data):
    weights = {str(n): torch.tensor(values, dtype=torch.float32) for n, values in enumerate(layers)}
    masks, keep = {}, size(weights.values())
    for _ in range(3):
        keep = data.draw(st.integers(len(layers), keep))
        new = magnitude_masks(weights, masks, keep, method)
        assert sum(int(mask.sum()) for mask in new.values()) == keep
        assert all(mask.any() for mask in new.values())
        assert not any((new[name] & ~mask).any() for name, mask in masks.items())
        masks, weights = new, {name: weight.flip(0) for name, weight in weights.items()}


def test_too_few_weights_for_the_layers_is_refused():
    with pytest.raises(InputError, match="each needs one"):
        magnitude_masks(WEIGHTS, {}, 1, "global")


def test_which_weights_are_prunable():
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    model = nn.ModuleDict(
        {
            "convs": nn.Sequential(*(kind(2, 2, 1) for kind in kinds)),
            "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "cross": nn.MultiheadAttention(4, 2, kdim=3, vdim=3),
            "norms": nn.Sequential(nn.BatchNorm2d(2), nn.LayerNorm([2, 2])),
            "table": nn.Embedding(3, 4),
            "first": nn.Linear(4, 4),
            "twin": nn.Linear(4, 4),
        }
    )
    model["twin"].weight = model["first"].weight
    attention = {
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "cross.out_proj.weight",
        *(f"cross.{x}_proj_weight" for x in "qkv"),
    }
    assert set(prunable(model)) == {f"convs.{n}.weight" for n in range(6)} | attention | {"first.weight"}
    assert set(matrices(model)) == set(prunable(model)) | {"table.weight"}
    assert set(prunable(model, ["conv*", "twin"])) == attention


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.inner, self.outer = nn.Conv2d(8, 12, 3, padding=1), nn.Conv2d(12, 8, 3, padding=1)
        self.fixed, self.out = nn.Linear(8 * 16, 6), nn.Linear(6, 3)

    def forward(self, x):
        x = self.norm(self.stem(x)).relu()
        x = x + self.outer(self.inner(x).relu())
        return self.out(self.fixed(x.flatten(1)).view(len(x), 2, 3).flatten(1))


EXAMPLE = torch.ones(2, 1, 4, 4)


@pytest.mark.parametrize("method", ["global", "layer", "lamp"])
def test_structured_pruning_shrinks_residual_networks_and_they_load_again(method):
    torch.manual_seed(0)
    dense, settings = CompressedModel(ResNet().eval()), {"structured": True, "method": method}
    smaller = prune(prune(dense, 1400, EXAMPLE, **settings), 600, EXAMPLE, **settings)
    model = smaller.model
    assert 350 < size(prunable(model).values()) <= 600
    assert model.stem.out_channels == model.outer.out_channels == model.norm.num_features
    assert (model.fixed.out_features, model.out.out_features) == (6, 3)
    assert dense.model.inner.out_channels == 12
    loaded = CompressedModel.restore(
        ResNet(), ModelState(**from_bytes(to_bytes(vars(smaller.state()))))
    ).model.eval()
    replayed = carryover.transplanted(smaller, dense.model, EXAMPLE).model
    images = torch.randn(5, 1, 4, 4)
    for other in (loaded, replayed):
        assert repr(other) == repr(model)
        torch.testing.assert_close(other(images), model(images))
    random = carryover.transplanted(
        carryover.randomised(smaller, dense.model, EXAMPLE, 0), dense.model, EXAMPLE
    ).model
    assert repr(random) == repr(model)
    assert not torch.equal(random.inner.weight, model.inner.weight)


def test_structured_pruning_takes_the_weakest_units_and_spares_excluded_layers():
    torch.manual_seed(0)
    model = ResNet().eval()
    with torch.no_grad():
        model.inner.weight[[2, 7]] = 0
        model.outer.weight[:, [2, 7]] = 0
    settings = {"structured": True, "exclude": ["stem"], "method": "global"}
    total = size(prunable(model, ["stem"]).values())
    smaller = prune(model, total - 2 * 144, EXAMPLE, **settings)
    assert smaller.cuts == [{"inner": [2, 7]}]
    torch.testing.assert_close(smaller.model(EXAMPLE), model(EXAMPLE))
    with pytest.raises(InputError, match="no fewer than"):
        prune(model, 10, EXAMPLE, **settings)
