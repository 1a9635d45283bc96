"""The metrics of classifiers and regressors, held to scikit-learn and to plain formulas."""

import numpy as np
import pandas as pd
import pytest
from helpers import search_serially
from scipy.special import log_softmax, logsumexp
from sklearn import metrics
from torch import nn

from tune_sr.tasks.classification.classes import named_signals
from tune_sr.tasks.classification.roc import Roc, log_odds
from tune_sr.tasks.regression.scoring import measured

WEIGHTS = {
    "none": lambda generator, scores: np.ones(len(scores)),
    "steep": lambda generator, scores: 3e-4 * np.exp(-6 * (scores - scores.mean()) / scores.std()),
    "signed": lambda generator, scores: generator.choice([-1.0, 0, 2, 3], len(scores)),
}


def scored_events(seed, weighting, count=300):
    """Even seeds have many equal scores, and every third has huge ones."""
    generator = np.random.default_rng(seed)
    is_signal = generator.random(count) < generator.uniform(0.2, 0.8)
    scores = generator.normal(is_signal).round(6 if seed % 2 else 0) * (1 if seed % 3 else 1e9)
    return scores, is_signal, WEIGHTS[weighting](generator, scores)


def area_by_pairs(scores, is_signal, weights):
    wins = np.sign(scores[is_signal, None] - scores[~is_signal]) / 2 + 0.5
    return np.average(wins, weights=np.outer(weights[is_signal], weights[~is_signal]))


def rates_by_cuts(scores, is_signal, weights):
    passing = scores >= np.append(np.inf, np.unique(scores)[::-1])[:, None]
    return [passing[:, who] @ weights[who] / weights[who].sum() for who in (~is_signal, is_signal)]


@pytest.mark.parametrize("weighting", WEIGHTS)
def test_the_area_the_curve_and_the_rejection_follow_their_definitions(weighting):
    for seed in range(30):
        events = scored_events(seed, weighting)
        roc, (false, true) = Roc(*events), rates_by_cuts(*events)
        assert roc.auc() == pytest.approx(area_by_pairs(*events), abs=1e-12)
        if weighting != "signed":
            wanted = metrics.roc_auc_score(events[1], events[0], sample_weight=events[2])
            assert roc.auc() == pytest.approx(wanted, abs=1e-12)
        curve = roc.curve()
        for point in zip(curve.false, curve.true, strict=True):
            assert np.isclose(np.transpose([false, true]), point, rtol=1e-6, atol=0).all(1).any()
        assert curve.false[-1] == curve.true[-1] == 1
        end = np.argmax(true >= 0.8137)
        passing = np.interp(0.8137, true[end - 1 : end + 1], false[end - 1 : end + 1])
        assert roc.rejection(0.8137) == (pytest.approx(1 / passing, rel=1e-9), False)


@pytest.mark.parametrize("weighting", WEIGHTS)
def test_counts_stand_for_a_resample(weighting):
    for seed in range(12):
        events = scored_events(seed, weighting)
        counts = np.random.default_rng(seed).poisson(size=300)
        roc, repeated = Roc(*events), Roc(*(column.repeat(counts) for column in events))
        assert roc.auc(counts) == pytest.approx(repeated.auc())
        for efficiency in (0.01, 0.7):
            assert roc.rejection(efficiency, counts) == pytest.approx(repeated.rejection(efficiency))


def test_where_no_background_passes_the_rejection_is_a_limit_from_the_next_event():
    scores, is_signal = np.array([9, 8, 7, 6, 5.0]), np.array([1, 1, 0, 0, 0], bool)
    assert Roc(scores, is_signal).rejection(0.9) == (6, True)
    assert Roc(scores, is_signal, np.array([1, 1, 0, 1, 999.0])).rejection(0.9) == (2000, True)


def test_an_efficiency_that_is_met_exactly_lets_no_further_background_pass():
    scores, is_signal = -np.arange(40.0), np.isin(np.arange(40), [*range(1, 8), *range(20, 38)])
    assert Roc(scores, is_signal).rejection(0.28) == (15, False)  # 0.28 * 25 rounds to above 7


def test_undefined_scores_and_weights_give_no_number():
    is_signal = np.array([True, False, False])
    for roc in (
        Roc(np.array([1, np.nan, 0]), is_signal),
        Roc(np.arange(3.0), is_signal, np.array([1, 1, -2])),
    ):
        assert np.isnan([roc.auc(), roc.rejection(0.5)[0], roc.curve().auc]).all()
    for name in ("rmse", "resolution"):
        assert np.isnan(measured(name, np.array([1, 1, 9.0]), np.ones(3), np.array([2, 2, -1.0])))


@pytest.mark.parametrize("scale", [1, 1e3, 1e30])
@pytest.mark.parametrize("classes", [2, 5])
def test_log_odds_are_each_logit_minus_the_others(classes, scale):
    logits = (scale * np.random.default_rng(0).normal(size=(200, classes)).round(1)).astype(np.float32)
    exact = logits.astype(float) - logits.max(1, keepdims=True)
    wanted = [exact[:, own] - logsumexp(np.delete(exact, own, 1), axis=1) for own in range(classes)]
    np.testing.assert_allclose(log_odds(logits).T, wanted, rtol=1e-12, atol=1e-12)


class Returned(nn.Module):
    """Returns its first inputs, in doubles if it adds an offset."""

    def __init__(self, outputs, offset=0.0):
        super().__init__()
        self.outputs, self.offset, self.unit = outputs, offset, nn.Linear(1, 1)

    def forward(self, x):
        values = x[:, : self.outputs] + 0 * self.unit(x[:, :1])
        return values.double() + self.offset if self.offset else values


def run_of(folder, task, model, outputs, targets, weights, **search):
    """Return the table's row for an untrained model, and the entries of the training and test events."""
    inputs = np.column_stack([outputs, np.linspace(1, 2, len(outputs))]).astype(np.float32)
    data = {"inputs": inputs, "targets": targets} | ({} if weights is None else {"weight": weights})
    space = {"task": task, "data": data, "model": model, "training": {"epochs": 0}, "search": search}
    results = search_serially(space, folder / "run")
    return results.rounds.iloc[0], results.split["train"], results.split["test"]


def interval(statistic, test):
    generator = np.random.RandomState(0)
    values = [statistic(test[generator.randint(len(test), size=len(test))]) for _ in range(1000)]
    return pytest.approx(np.quantile(values, [0.025, 0.975]).tolist(), rel=1e-5)


def figure_numbers(folder, run_cli):
    run_cli("report", folder / "run", "--figures", folder / "figures")
    return {path.stem: pd.read_csv(path) for path in folder.glob("figures/*.csv")}


@pytest.mark.parametrize(
    ("outputs", "offset", "scale", "weighting", "metric"),
    [
        (1, 0, 1, "none", "loss"),
        (1, 1e12, 1, "steep", "roc_auc"),
        (2, 0, 1e4, "signed", "roc_auc"),
        (3, 0, 300, "steep", "accuracy"),
    ],
)
def test_a_classifiers_table(tmp_path, outputs, offset, scale, weighting, metric):
    generator, classes = np.random.default_rng(0), max(2, outputs)
    labels = generator.integers(classes, size=600)
    returned = (scale * generator.normal(np.eye(classes)[labels, -outputs:])).astype(np.float32)
    weights = WEIGHTS[weighting](generator, returned[:, -1].astype(float))
    given = None if weighting == "none" else weights
    model = Returned(outputs, offset)
    row, train, test = run_of(tmp_path, "classification", model, returned, labels, given, metric=metric)

    def statistics(logits):
        losses = -log_softmax(logits, axis=1)[np.arange(600), labels]
        odds = [logits[:, own] - logsumexp(np.delete(logits, own, 1), axis=1) for own in range(classes)]
        return {
            "loss": lambda at: np.average(losses[at], weights=weights[at]),
            "accuracy": lambda at: np.average(logits[at].argmax(1) == labels[at], weights=weights[at]),
            "roc_auc": lambda at: np.mean(
                [area_by_pairs(odds[own][at], labels[at] == own, weights[at]) for own in range(classes)]
            ),
        }

    wanted = statistics(np.column_stack([np.zeros(600), returned.astype(float) + offset])[:, -classes:])
    for name, statistic in wanted.items():
        assert row[f"test_{name}"] == pytest.approx(statistic(test), rel=1e-5)
    assert [row[f"test_{metric}_low"], row[f"test_{metric}_high"]] == interval(wanted[metric], test)
    prior = np.tile(np.log(np.bincount(labels[train], weights[train])), (600, 1))
    assert row[f"baseline_test_{metric}"] == pytest.approx(statistics(prior)[metric](test), rel=1e-5)


def test_the_training_accuracy_is_weighted(tmp_path):
    scores, is_signal, weights = scored_events(1, "steep")
    data = {"inputs": np.column_stack([scores, scores]), "targets": is_signal.astype(int), "weight": weights}
    space = {
        "task": "classification",
        "data": data,
        "model": Returned(1),
        "training": {"epochs": 1, "lr": 0.1},
    }
    results = search_serially(space, tmp_path / "run")
    train, row = results.split["train"], results.epochs.iloc[0]
    is_right = ((scores > 0) == is_signal)[train]
    assert row["train_accuracy"] == pytest.approx(np.average(is_right, weights=weights[train]), rel=1e-5)
    assert row["train_correct"] == is_right.sum()


def test_a_class_named_signal_leads_the_rejection_and_the_figures_hold_weighted_numbers(tmp_path, run_cli):
    scores, is_signal, weights = scored_events(1, "steep", count=3000)
    weights[is_signal], names = 0.01, np.where(is_signal, "Signal", "ttbar")
    logits = np.column_stack([scores, 0 * scores]).astype(np.float32)
    row, _, test = run_of(tmp_path, "classification", Returned(2), logits, names, weights, metric="rejection")
    false, true, _ = metrics.roc_curve(
        is_signal[test], logits[test, 0], sample_weight=weights[test], drop_intermediate=False
    )
    assert row["test_rejection"] == pytest.approx(1 / false[np.argmax(true > 0.9 - 1e-9)], rel=1e-5)
    assert row["baseline_test_rejection"] == pytest.approx(1 / 0.9)
    numbers = figure_numbers(tmp_path, run_cli)
    confusion = metrics.confusion_matrix(~is_signal[test], scores[test] < 0, sample_weight=weights[test])
    np.testing.assert_allclose(numbers["confusion"]["events"], confusion.flat, rtol=1e-5)
    np.testing.assert_allclose(
        numbers["class_accuracy"]["y"], confusion.diagonal() / confusion.sum(1), rtol=1e-5
    )
    drawn = numbers["roc_0"]
    assert drawn["y"].max() == pytest.approx(1 / false[false > 0].min(), rel=1e-5) and drawn["y"].max() > 1e6
    for point in zip(1 / drawn["y"], drawn["x"], strict=True):
        assert np.isclose(np.transpose([false, true]), point, rtol=1e-5, atol=0).all(1).any()


@pytest.mark.parametrize(
    ("names", "signals"),
    [
        (["SIGNAL", "qcd"], [0]),
        (["qcd", "sig_200", "sig_500", "top"], [1, 2]),
        (["Higgs", "background"], [0]),
        (["isSignal", "not_signal"], [0]),
        (["QCD_bkg", "W", "top"], [1, 2]),
        (["Lambda", "Sigma0", "unassigned"], []),
        (["bkg_a", "bkg_b"], []),
        ([11, 13], []),
    ],
)
def test_names_tell_the_signal(names, signals):
    assert named_signals(names) == signals


@pytest.mark.parametrize("weighting", ["none", "steep", "signed"])
def test_a_regressors_table_and_figures(tmp_path, run_cli, weighting):
    generator = np.random.default_rng(0)
    truth = generator.uniform(1, 9, 1200).astype(np.float32).astype(float) * 2**20
    predicted = (truth * generator.normal(1.05, 0.1, 1200)).astype(np.float32).astype(float)
    weights, ratio = WEIGHTS[weighting](generator, truth), predicted / truth
    given = None if weighting == "none" else weights
    row, train, test = run_of(tmp_path, "regression", Returned(1), predicted, truth, given)

    def mean(values, at):
        return np.average(values[at], weights=weights[at])

    pair = {"y_true": truth[test], "y_pred": predicted[test], "sample_weight": weights[test]}
    wanted = {
        "mae": metrics.mean_absolute_error(**pair),
        "rmse": metrics.root_mean_squared_error(**pair),
        "relative_error": metrics.mean_absolute_percentage_error(**pair),
        "response": mean(ratio, test),
        "resolution": np.sqrt(mean(ratio**2, test) - mean(ratio, test) ** 2),
    }
    assert {name: row[f"test_{name}"] for name in wanted} == pytest.approx(wanted, rel=1e-5)
    assert [row["test_mae_low"], row["test_mae_high"]] == interval(
        lambda at: mean(abs(predicted - truth), at), test
    )
    assert row["baseline_test_mae"] == pytest.approx(mean(abs(truth - mean(truth, train)), test), rel=1e-5)
    if weighting == "steep":
        drawn = figure_numbers(tmp_path, run_cli)["response_0"]
        bins = np.array_split(test[np.argsort(truth[test])], len(drawn))
        np.testing.assert_allclose(
            drawn[["x", "y"]], [(mean(truth, at), mean(ratio, at)) for at in bins], rtol=1e-5
        )
