"""Training in fixed point."""

import copy
from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import Interrupted, assert_same_run, blobs, problem_of, search_serially, showers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tune_sr
from tune_sr import InputError, SearchError
from tune_sr.compression.fixed_point.discovery import find_sites
from tune_sr.compression.fixed_point.grids import Significant, significant_bits
from tune_sr.compression.fixed_point.training import FixedPoint
from tune_sr.compression.method import Loop, Progress
from tune_sr.compression.state import CompressedModel
from tune_sr.data.loading.batches import Loader
from tune_sr.spec.quantization import Widths
from tune_sr.spec.training import Training
from tune_sr.study.space import load_space
from tune_sr.training.parallel import ALONE

SMALL = {"name": "mlp", "widths": [12, 8]}


def quantised(model, events, bops=None, **widths):
    compressed = model if isinstance(model, CompressedModel) else CompressedModel(model.eval())
    FixedPoint(compressed, Loop(dict, lambda: events, ALONE, steps=0), widths=Widths(**widths), bops=bops)
    return compressed


def linears(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def read_by(model, layers, inputs):
    seen = []
    for layer in layers:
        layer.register_forward_hook(lambda _, given, output: seen.append(given[0]))
    with torch.no_grad():
        model(inputs)
    return seen


def width_of(values):
    """The bits, with the sign, of the narrowest grid that holds them."""
    fractions = [Fraction(value) for value in values.unique().tolist()]
    whole = np.array([int(one * max(one.denominator for one in fractions)) for one in fractions])
    while not (whole % 2).any():
        whole //= 2
    return 1 + int(max(whole.max(), -whole.min() - 1)).bit_length()


@given(st.floats(2.0**-60, 2.0**60, width=32), st.integers(0, 8), st.sampled_from([-1, 1]))
def test_a_weight_is_rounded_to_the_nearest_value_with_its_significant_bits(size, bits, sign):
    rounded = Significant(torch.tensor([bits]))(torch.tensor([sign * size]))
    step = 2.0 ** (np.frexp(size)[1] - bits)
    assert float(rounded) == (sign * np.floor(size / step + 0.5) * step if bits else 0)
    assert (
        int(significant_bits(rounded))
        == len(f"{Fraction(abs(float(rounded))).numerator:b}".rstrip("0"))
        <= bits
    )


def test_a_normalisation_does_not_move_the_frozen_weights_that_it_folds_into():
    torch.manual_seed(0)
    model, events = nn.Sequential(nn.Linear(20, 20), nn.BatchNorm1d(20)), torch.randn(64, 20)
    loop = Loop(dict, lambda: events, ALONE, steps=100)
    method = FixedPoint(CompressedModel(model), loop, widths=Widths(bits=4), bops=None)
    optimizer, rounded = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(90, 100):
        method.before_step(Progress(step / 100, (step + 1) / 100))
        optimizer.zero_grad()
        (model(torch.randn(8, 20)) - 1).square().mean().backward()
        optimizer.step()
        method.after_step()
        rounded.append(method.layers[0].quantized.rounded_weight(model))
    assert torch.equal(rounded[-4], rounded[-1]) and rounded[-1].any()


@pytest.mark.parametrize("bits", [3, 8, 20])
def test_every_sum_is_that_of_exact_arithmetic(bits):
    torch.manual_seed(0)
    inputs = torch.randn(6, 200) * 3
    model = quantised(nn.Sequential(nn.Linear(200, 3)), inputs, bits=bits).deployed()
    (read,) = read_by(model, [model[0]], inputs * 2)
    exact = np.vectorize(Fraction)
    sums = exact(read.double().numpy()) @ exact(model[0].weight.detach().double().numpy().T) + exact(
        model[0].bias.detach().double().numpy()
    )
    found = model(inputs * 2).detach()
    assert found.dtype == torch.float32 and max(width_of(read), width_of(model[0].weight)) <= bits
    # A sum of more than 23 bits keeps its first 23.
    assert np.abs(exact(found.double().numpy()) - sums).max() <= (2**-16 if bits == 20 else 0)


def test_widths_are_set_apart_by_kind_layer_and_round_and_give_the_bit_operations(tmp_path):
    widths = {
        "bits": ["float", 6, 4],
        "inputs": 8,
        "layers": {"net.6": {"weights": [3]}, "*.3": {"activations": 5}},
    }
    space = blobs(tmp_path, model=SMALL, quantization=widths, pruning={"sparsity": [0.5]})
    results = search_serially(space, tmp_path / "run")
    inputs = tune_sr.dataset(space)[:][0]
    assert results.rounds["quantization.bits"].tolist() == ["float", 6, 4] and np.isnan(
        results.rounds["bops"][0]
    )
    assert (results.rounds["sparsity"][1:] >= 0.5).all() and width_of(results.model(0).net[0].weight) > 20
    for number, bits in ((1, 6), (2, 4)):
        model = results.model(number)
        weights, reads = np.array([bits, bits, 3]), np.array([8, 5, bits])
        assert [width_of(layer.weight) for layer in linears(model)] == list(weights)
        assert [width_of(seen) for seen in read_by(model, linears(model), inputs)] == list(reads)
        nonzero = np.array([int(layer.weight.count_nonzero()) for layer in linears(model)])
        assert results.rounds["bops"][number] == (nonzero * (weights - 1) * (reads - 1)).sum()
        assert results.rounds["nonzero_weights"][number] == nonzero.sum()


def test_validation_scores_the_model_that_users_get(tmp_path):
    space = blobs(tmp_path, model=SMALL, quantization={"bits": 3})
    results, problem = search_serially(space, tmp_path / "run"), problem_of(space)
    validation = problem.open_splits().validation
    inputs, codes = validation.take(np.arange(len(validation)))
    labels = torch.searchsorted(torch.tensor([-5, 22, 211]), codes.flatten().long())
    loss = nn.functional.cross_entropy(results.model()(inputs), labels)
    assert results.rounds["val_loss"][0] == pytest.approx(loss.item(), rel=1e-6)


def test_widths_are_searched_and_the_next_round_tries_the_winners_first(tmp_path):
    space = blobs(
        tmp_path, model=SMALL, quantization={"weights": {"grid": [2, 7]}}, pruning={"sparsity": [0.9]}
    )
    results = search_serially(space, tmp_path / "run")
    tried = results.trials.groupby("round")["quantization.weights"].apply(list)
    assert (
        sorted(tried[0]) == sorted(tried[1]) == [2, 7]
        and tried[1][0] == results.rounds["quantization.weights"][0]
    )


def test_learned_widths_differ_and_come_down_to_each_rounds_limit(tmp_path):
    training = {"epochs": 12, "batch_size": 8}
    space = blobs(
        tmp_path, model=SMALL, training=training, quantization={"bits": "learned", "bops": [1500, 300]}
    )
    results = search_serially(space, tmp_path / "run")
    rounds, epochs = results.rounds, results.epochs
    assert (
        900 < rounds["bops"][1] <= 1500 and 150 < rounds["bops"][2] <= 300 and rounds["val_accuracy"][2] > 0.9
    )
    assert rounds["nonzero_weights"].is_monotonic_decreasing and rounds["sparsity"][2] > 0.7
    assert (epochs.query("round == 2 and eligible")["bops"] <= 300).all() and not epochs["eligible"].all()
    assert len(significant_bits(results.model(1).net[0].weight.detach()).unique()) > 2


def test_without_stated_limits_bit_operations_fall_as_the_weights_do(tmp_path):
    space = blobs(tmp_path, model=SMALL, quantization={"bits": "learned"}, pruning={"rounds": 2})
    rounds = search_serially(space, tmp_path / "run").rounds
    assert (rounds["bops"] <= rounds["bops"][0] * np.array([1, 0.5, 0.25])).all()
    assert (rounds["sparsity"] >= [0, 0.5, 0.75]).all()


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.rest = nn.Sequential(
            nn.Linear(64, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)
        )

    def forward(self, images):
        return self.rest(self.images(images).flatten(1))


@pytest.mark.parametrize(
    ("bits", "pruning"),
    [
        (5, {"gradual": 0.5}),
        (5, {"structured": True, "carryover": "weight_rewind"}),
        ("learned", {"carryover": "fine_tune"}),
        ("learned", {"structured": True}),
    ],
)
def test_a_resumed_search_repeats_an_unbroken_one(tmp_path, bits, pruning):
    space = blobs(
        tmp_path,
        model={"name": Normalised},
        quantization={"bits": bits},
        pruning={"sparsity": [0.6]} | pruning,
        checkpoints={"every_samples": 48},
    )
    unbroken = search_serially(space, tmp_path / "unbroken")
    for stop in (1, 2, 3):
        with pytest.raises(Interrupted):
            search_serially(space, tmp_path / "broken", stop_after=stop)
    assert_same_run(unbroken, search_serially(space, tmp_path / "broken"))
    assert unbroken.rounds["sparsity"][1] >= 0.599 and unbroken.rounds["bops"].is_monotonic_decreasing


def test_every_control_is_quantised_like_its_round(tmp_path):
    kinds = ["dense_longer", "one_shot", "random_mask", "reinit", "narrow"]
    space = blobs(tmp_path, model=SMALL, quantization={"bits": "learned", "bops": [900]}, controls=kinds)
    bops = search_serially(space, tmp_path / "run").controls.set_index("control")["bops"]
    assert bops["dense_longer"] > 900 and (bops.drop("dense_longer") <= 900).all()


def test_a_run_takes_further_rounds_but_no_change_to_those_it_has(tmp_path):
    def space(**quantization):
        return blobs(tmp_path, model=SMALL, quantization=quantization)

    search_serially(space(bits=[6, 5]), tmp_path / "run")
    assert len(search_serially(space(bits=[6, 5, 4], target="hls4ml"), tmp_path / "run").rounds) == 3
    for changed in (space(bits=[6, 4, 4]), space(bits=[6, 5]), blobs(tmp_path, model=SMALL)):
        with pytest.raises(InputError, match="a round that has started must stay"):
            search_serially(changed, tmp_path / "run")


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6)],
        lambda: [
            nn.Conv2d(4, 4, 1),
            nn.Tanh(),
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 6, 2, groups=2),
            nn.BatchNorm2d(6, affine=False),
        ],
        lambda: [nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), nn.BatchNorm2d(6)],
        lambda: [
            nn.Flatten(2),
            nn.Conv1d(4, 2, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.BatchNorm1d(46),
            nn.Linear(46, 2, bias=False),
        ],
    ],
)
@pytest.mark.parametrize("bits", [12, "learned"])
def test_folding_keeps_the_function_and_training_sees_what_is_deployed(layers, bits):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(*layers()), torch.randn(64, 4, 5, 5)
    norms = [layer for layer in model if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        for values in (*norm.parameters(), norm.running_mean):
            values.data.normal_()
        norm.running_var.uniform_(0.5, 3)
    plain = copy.deepcopy(model).eval()(inputs)
    compressed = quantised(model, inputs, bops=1e9, bits=bits)
    deployed = compressed.deployed()
    assert (deployed(inputs) - plain).std() < (0.01 if bits == 12 else 0.1) * plain.std()
    assert (deployed(inputs) - model(inputs)).abs().median() < 0.005 * plain.std()
    for norm in (layer for layer in deployed if isinstance(layer, nn.modules.batchnorm._BatchNorm)):
        assert (norm.running_var == 1).all() and (norm.weight is None or (norm.weight == 1).all())


def test_a_normalisation_is_not_folded_where_its_input_goes_on_beside_it():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

        def forward(self, inputs):
            hidden = self.layer(inputs)
            return self.norm(hidden) + hidden

    assert [site.norm_after for site in find_sites(Shared().eval(), torch.ones(2, 3))] == [None]


@pytest.mark.parametrize("flip", [0, 3])
def test_shares_keeps_its_lit_cell_path_and_rounds_on_it(flip):
    problem = problem_of(showers())
    train, training, positions = problem.open_splits().train, Training(loss="l1"), np.arange(4)
    model = problem.models.build({"name": "shares", "width": 8})
    quantised(model, train.take(positions)[0], bits="learned", bops=2e5)
    quick = problem.scorer.trainee(model, training, Loader())
    whole = problem.scorer.thorough_evaluator(model, training, Loader())
    assert type(quick) is not type(whole)
    losses = [one(one.batch(train, positions, flip)).loss for one in (quick, whole)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


class Borrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(36, 3)

    def forward(self, images):
        return images.flatten(1) @ self.layer.weight.T


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(6, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, images):
        return self.head(self.rows(images[:, 0])[0][:, -1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": {"bits": 32}}, "quantization.bits: the arithmetic holds at most 24 bits"),
        (
            {"quantization": {"bits": 24}, "model": {"name": "mlp", "widths": [300]}},
            "sums of net.3 take up to 55 bits",
        ),
        (
            {"quantization": {"weights": {"int": [1, 4]}}},
            "quantization.weights: must be 'learned', or 2 to 24",
        ),
        ({"quantization": {"bits": [6, {"uniform": [4, 8]}]}}, "must be 'learned', or 2 to 24"),
        ({"quantization": {"bits": []}}, "a list of widths is empty"),
        ({"quantization": {"bit": 6}}, "Did you mean 'bits'"),
        ({"quantization": {"layers": {"net.1": 4}}}, "no layer is named 'net.1'.*net.0, net.3"),
        ({"quantization": {"layers": {"net.0": {"weight": 4}}}}, "Did you mean 'weights'"),
        ({"quantization": {"bits": 6, "bops": [100]}}, "Set bits: learned"),
        ({"quantization": {"bits": "learned", "bops": [100, 200]}}, "below the last"),
        ({"quantization": 6, "training": {"precision": "bfloat16"}}, "trained in float32"),
        ({"quantization": 6, "model": {"name": Borrowing}}, "weight of layer other than by calling"),
        ({"quantization": 6, "model": {"name": Recurrent}}, "rows.weight_ih_l0.* would stay in float"),
    ],
)
def test_what_cannot_be_quantised_exactly_is_refused_before_any_training(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        problem_of(blobs(tmp_path, **changes))


def test_pruning_needs_no_levels_where_quantization_has_rounds(tmp_path):
    space = blobs(tmp_path, quantization={"bits": [8, 6, 4]}, pruning={"trials": [2, 1]})
    assert load_space(space).settings.rounds == 2


def test_a_limit_that_the_fixed_widths_exceed_ends_with_its_cause(tmp_path):
    quantization = {"bits": "learned", "layers": {"net.0": 8}, "bops": [100]}
    with pytest.raises(SearchError, match="no trial of round 1 came within 100 bit operations"):
        search_serially(blobs(tmp_path, model=SMALL, quantization=quantization), tmp_path / "run")


@pytest.mark.parametrize(
    "model", [SMALL, {"name": nn.Linear, "in_features": 3, "out_features": 1}], ids=["mlp", "own"]
)
def test_a_trained_regressor_keeps_its_scaling_when_it_is_quantised(tmp_path, run_cli, model):
    inputs = np.random.default_rng(0).uniform(1, 2, (300, 3))
    space = {
        "task": "regression",
        "data": {"inputs": inputs, "targets": 3000 * inputs.prod(1)},
        "model": model,
    }
    space |= {"training": {"epochs": 3, "lr": 0.03}, "search": {"metric": "relative_error"}}
    trained = search_serially(space, tmp_path / "float").rounds["val_mae"][0]
    run_cli("export", tmp_path / "float", "--output", tmp_path / "w.pt")
    space |= {
        "training": {"epochs": 0},
        "search": {"initial_weights": str(tmp_path / "w.pt")},
        "quantization": 14,
    }
    assert search_serially(space, tmp_path / "fixed").rounds["val_mae"][0] == pytest.approx(trained, rel=0.01)


def test_a_round_at_a_fixed_width_may_come_before_those_with_a_limit(tmp_path):
    space = blobs(tmp_path, model=SMALL, quantization={"bits": ["float", 4, "learned"], "bops": [None, 900]})
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["bops"][2] <= 900 and results.space(2)["quantization"] == space["quantization"]
