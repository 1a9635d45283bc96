"""`sparsity: auto`, budgets, objectives and scouts; and a round as an Optuna study or as a space."""

import math
from types import SimpleNamespace

import optuna
import pytest
from helpers import Interrupted, assert_same_run, blobs, problem_of, search_serially, write_space
from hypothesis import given
from hypothesis import strategies as st

from tune_sr import InputError
from tune_sr.spec.distributions import walk
from tune_sr.spec.settings import Settings
from tune_sr.spec.space import search_tree
from tune_sr.study.chain.goals import Goals
from tune_sr.study.space import load_space
from tune_sr.tasks.metric import Metric

MODEL = {"name": "mlp", "widths": [32, 16]}  # 1,712 weights


def chain_for(error_at, cost_at=None, **search):
    """The rounds that `auto` takes, if the error and the cost are these functions of the share left."""
    settings = Settings(
        task="t", data={"inputs": "a", "targets": "b"}, pruning={"sparsity": "auto"}, search=search
    )
    goals, chain = Goals(settings, Metric("error", "min")), []
    while goal := goals.next(chain).goal:
        result = SimpleNamespace(
            **{
                "goal": goal,
                "val": {"error": error_at(goal.share)},
                "sparsity": goal.sparsity,
                "unprunable": {},
                "selection_bias": 0.0,
            },
            **{"bops": None, "macs_effective": 1, "config": SimpleNamespace(widths=None)},
            cost=lambda name, share=goal.share: cost_at(share),
        )
        chain.append(
            SimpleNamespace(result=result, parent=goal.parent, experiment=SimpleNamespace(round=len(chain)))
        )
        assert len(chain) < 20
    return [winner.result.goal for winner in chain]


@given(st.floats(0.3, 12))
def test_auto_ends_within_a_quarter_octave_of_the_cliff_and_never_builds_on_a_failure(cliff):
    goals = chain_for(lambda share: 1.0 if share >= 2**-cliff else 1.5)
    good = [-math.log2(goal.share) for goal in goals if goal.share >= 2**-cliff]
    assert cliff - 0.251 < max(good) and len(goals) <= 1 + cliff // 2 + 1 + 3
    assert all(goals[goal.parent].share >= 2**-cliff for goal in goals[1:])


@given(st.floats(0, 0.3), st.floats(0.5, 1), st.floats(0.001, 0.9))
def test_auto_meets_any_budget_above_the_fixed_cost(fixed, power, room):
    def cost_at(share):
        return fixed + (1 - fixed) * share**power

    limit = 1.25 * fixed + room * (1 - 1.25 * fixed)
    goals = chain_for(lambda share: 1 / share, cost_at, budget={"export_bytes": limit})
    assert 0.6 * limit < max(cost for goal in goals if (cost := cost_at(goal.share)) <= limit)


def test_auto_gives_up_on_a_cost_that_pruning_does_not_lower():
    assert len(chain_for(lambda share: 1.0, lambda share: 100, budget={"latency_us": 10})) == 2


def test_auto_finds_the_sparsest_round_shows_parents_and_resumes_exactly(tmp_path, run_cli):
    space = blobs(
        tmp_path,
        model=MODEL,
        pruning={"sparsity": "auto"},
        replicates=2,
        controls={"kinds": ["dense_longer"], "rounds": [3]},
    )
    results = search_serially(space, tmp_path / "run")
    rounds, best = results.rounds, results.rounds.query("recommended").iloc[0]
    within = rounds["val_accuracy"] >= 0.98 * rounds["val_accuracy"][0]
    assert not within.all() and best["sparsity"] == rounds["sparsity"][within].max() > 0.9
    assert within[rounds["parent"][1:]].all() and (rounds["parent"] < rounds["round"] - 1).any()
    assert results.replicates.groupby("round")["nonzero_weights"].nunique().eq(1).all()
    assert "parent" in run_cli("compare", tmp_path / "run")
    for stop in (3, 6):
        with pytest.raises(Interrupted):
            search_serially(space, tmp_path / "broken", stop_after=stop)
    assert_same_run(results, search_serially(space, tmp_path / "broken"))
    for change in ({"search": {"budget": {"parameters": 9}}}, {"pruning": {"sparsity": [0.5, 0.6, 0.7]}}):
        with pytest.raises(InputError, match="differs from this one"):
            search_serially(space | change, tmp_path / "run")


@pytest.mark.parametrize("pruning", [{}, {"structured": True}], ids=str)
def test_auto_stops_where_the_network_can_get_no_smaller(tmp_path, pruning, capsys):
    space = blobs(
        tmp_path,
        model={"widths": [8]},
        pruning={"sparsity": "auto", "tolerance": 10, "kept_gain": 0} | pruning,
    )
    rounds = search_serially(space, tmp_path / "run").rounds
    assert (
        rounds["nonzero_weights"].iloc[-1] == (39 if pruning else 2)
        and "cannot be made much smaller" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("budget", "changes", "least", "rounds"),
    [
        ({"nonzero_weights": 100}, {"pruning": {"sparsity": "auto", "exclude": "net.6"}}, 100, 3),
        ({"parameters": 500}, {"pruning": {"sparsity": "auto", "structured": True}}, 400, 2),
        ({"bops": 2000}, {"quantization": "learned"}, 1200, 3),
        ({"bops": 8000}, {"quantization": {"bits": [8, 4]}}, 6400, None),
        ({"export_bytes_compressed": 5000}, {}, 3500, None),
    ],
)
def test_auto_goes_straight_for_a_budget(tmp_path, budget, changes, least, rounds):
    space = blobs(tmp_path, model=MODEL, search={"budget": budget}, pruning={"sparsity": "auto"}) | changes
    table, ((name, limit),) = search_serially(space, tmp_path / "run").rounds, budget.items()
    assert least <= table.query("recommended")[name].item() <= limit and rounds in (len(table), None)


def test_a_budget_chooses_the_best_round_within_it_or_names_the_nearest(tmp_path, run_cli):
    def search(limit):
        space = blobs(
            tmp_path,
            model=MODEL,
            search={"budget": {"nonzero_weights": limit}, "metric": "loss"},
            pruning={"sparsity": [0.5, 0.9, 0.99]},
        )
        return search_serially(space, tmp_path / "run")

    rounds = search(900).rounds
    assert (
        rounds["recommended"].idxmax() == rounds["val_loss"][1:].idxmin() and rounds["recommended"].sum() == 1
    )
    results = search(10)
    nearest = "No round is within the budget. The nearest is round 3, with nonzero_weights 17 (limit 10)."
    assert not results.rounds["recommended"].any() and nearest in run_cli("compare", tmp_path / "run")
    assert nearest in run_cli("export", tmp_path / "run", "--output", tmp_path / "m.pt", status=2)
    run_cli("report", tmp_path / "run")
    assert "the nearest is round 3" in (tmp_path / "run/report.html").read_text()


def test_without_pruning_the_winner_is_the_best_architecture_within_the_budget(tmp_path):
    search = {"budget": {"parameters": 200}, "metric": "loss"}
    results = search_serially(
        blobs(tmp_path, model={"widths": [{"grid": [2, 4, 64]}]}, search=search), tmp_path / "run"
    )
    assert results.trials["val_loss"].idxmin() == 2 and results.rounds["parameters"][0] <= 200


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    space = blobs(
        folder,
        model={"widths": [{"int": [1, 12]}], "transform": {"choice": ["log", "sqrt"]}},
        training={"epochs": 4, "lr": {"loguniform": [1e-3, 0.1]}},
        search={"objectives": ["loss", "parameters"], "trials": 12},
        pruning={"sparsity": [0.5, 0.8], "trials": 3, "scout_epochs": 1},
    )
    return folder / "run", search_serially(space, folder / "run")


def test_the_front_is_marked_and_drawn_and_optuna_finds_the_same(front, run_cli, tmp_path):
    trials, study = front[1].trials.query("round == 0"), front[1].study(0)
    assert trials["parameters"].tolist() == [40 * int(widths[1:-1]) + 3 for widths in trials["model.widths"]]
    assert {one.number for one in study.best_trials} == set(trials.query("pareto")["trial"])
    assert 1 < trials["pareto"].sum() < 12 and "stopped" in set(trials["status"])
    assert [one.params["model.transform"] for one in study.trials] == trials["model.transform"].tolist()
    run_cli("report", front[0], "--output", tmp_path / "r.html")
    assert "Filled marks are on their round" in (tmp_path / "r.html").read_text()


def test_scouts_are_short_and_the_last_trial_takes_the_best_ones_values(front):
    for _, trials in front[1].trials.query("round > 0").groupby("round"):
        assert trials["training.epochs"].tolist() == [1, 1, 4]
        assert trials["training.lr"].iloc[-1] == trials["training.lr"][trials["val_loss"][:2].idxmin()]


def test_a_study_has_the_trials_with_their_curves_and_serves_optunas_tools(blob_run):
    results = blob_run[2]
    study, first = results.study(), results.rounds.iloc[0]
    assert study.direction.name == "MAXIMIZE" and study.best_value == first["val_accuracy"]
    assert study.trials[first["trial"]].params == {
        name: first[name] for name in ("model.dropout", "training.lr")
    }
    assert list(study.trials[0].intermediate_values.values()) == results.epochs["val_accuracy"][:2].tolist()
    assert optuna.visualization.matplotlib.plot_optimization_history(study).has_data()
    with pytest.raises(InputError, match="no trial in round 7"):
        results.study(7)


def test_a_winners_space_has_no_distribution_and_runs_from_any_folder(tmp_path, run_cli):
    (tmp_path / "mine.py").write_text("def size(weight):\n    return weight.abs()\n")
    pruning = {
        "sparsity": "auto",
        "criterion": "mine.py:size",
        "trials": 2,
        "training": {"lr": {"uniform": [0.02, 0.03]}},
    }
    space = blobs(
        tmp_path,
        model={"widths": [{"choice": [8, 9]}]},
        quantization={"bits": {"int": [5, 7]}},
        pruning=pruning,
        search={"trials": 2, "budget": {"nonzero_weights": 20}},
    )
    results = search_serially(write_space(tmp_path / "s.yaml", space), tmp_path / "run")
    path = tmp_path / "elsewhere" / "best.yaml"
    run_cli("export", tmp_path / "run", "--output", path)
    settings = load_space(path).settings
    assert settings == load_space(results.space()).settings
    assert not [found for number in (0, 1) for found in walk(search_tree(settings, number))]
    again = search_serially(path, tmp_path / "again").rounds
    for row, columns in ((0, ["model.widths", "training.lr"]), (-1, ["training.lr", "quantization.bits"])):
        assert again.iloc[row][columns].tolist() == results.rounds.iloc[row][columns].tolist()
    assert again["nonzero_weights"].iloc[-1] <= 20 and "pruning" not in results.space(0)
    assert "would overwrite" in run_cli("export", tmp_path / "run", "--output", tmp_path / "s.yaml", status=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"search": {"budget": {"weights": 5}}}, "Did you mean 'nonzero_weights'"),
        ({"search": {"budget": {"parameters": 0}}}, "greater than 0"),
        ({"search": {"budget": {"bops": 5}}}, "only a quantised network has bops"),
        ({"search": {"objectives": ["parameters", "accuracy"]}}, "the first must be the metric"),
        ({"search": {"objectives": ["acuracy", "parameters"]}}, "objectives.*Did you mean 'accuracy'"),
        ({"search": {"objectives": ["accuracy", "loss"]}}, "'loss' is no cost"),
        ({"search": {"objectives": ["accuracy"], "metric": "loss"}}, "Remove this key"),
        ({"search": {"callbacks": ["mlflow"]}}, "names no code"),
        ({"pruning": {"sparsity": "automatic"}}, "a list of numbers or 'auto'"),
        ({"pruning": {"sparsity": "auto", "trials": [1, 2]}}, "Give one number"),
        ({"pruning": {"rounds": 1, "regrow": 0.3, "structured": True}}, "unstructured pruning only"),
    ],
)
def test_aims_that_make_no_sense_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        problem_of(blobs(tmp_path, **changes))
