"""The model that draws its showers."""

import numpy as np
import pytest
import torch
import uproot
from c_programs import needs
from helpers import Interrupted, assert_same_run, merged, problem_of, search_serially, showers

import tune_sr
from tune_sr import InputError
from tune_sr.data.layout import parents
from tune_sr.data.loading import prepared
from tune_sr.data.loading.batches import Loader, mirrored
from tune_sr.data.loading.events import flatten
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained
from tune_sr.models.splits.mixture import OUTPUTS, Mixture
from tune_sr.models.splits.network import SplitsNetwork


def gridded(folder, fine, block, **changes):
    """A space on these fine images, whose inputs are the sums of blocks."""
    np.savez(folder / "fine.npz", fine=np.asarray(fine, np.float32))
    base = {
        "task": "super_resolution",
        "data": {"inputs": {"coarsen": list(block)}, "targets": str(folder / "fine.npz")},
        "model": {"name": "splits", "width": 16},
        "training": {"epochs": 2, "batch_size": 16, "lr": 0.01},
        "search": {"trials": 1, "concurrency": 1},
    }
    return merged(base, changes)


def sparse(*shape):
    generator = np.random.default_rng(0)
    return (0.05 + generator.exponential(1, shape)) * (generator.random(shape) < 0.3)


def untrained(space):
    """With six events."""
    problem = problem_of(space)
    model = problem.models.build(problem.task.models["splits"](width=16).model_dump(), 0).eval()
    return model, *problem.open_splits().train.take(np.arange(6))


@pytest.mark.parametrize("block", [(1, 2, 2), (1, 3, 5), (3, 1, 1), (2, 7, 1), (5, 2, 3), (1, 1, 8)])
@pytest.mark.parametrize("periodic", [[], ["rows"]])
def test_any_block_is_filled_with_its_energy_and_nothing_else(tmp_path, block, periodic):
    fine = sparse(30, *(2 * np.array(block)))
    model, inputs, _ = untrained(gridded(tmp_path, fine, block, data={"periodic": periodic}))
    inputs[0] *= 0
    inputs[1, :, 0] *= -1
    coarse, parent = flatten(inputs).double(), torch.tensor(parents(model.coarse, model.fine)[0])
    torch.manual_seed(0)
    draws = torch.stack([flatten(model(inputs)) for _ in range(20)]).double()
    assert (torch.zeros(20, *coarse.shape).double().index_add(2, parent, draws) == coarse).all()
    assert (draws[:, coarse[:, parent] == 0] == 0).all() and (draws * coarse[:, parent] >= 0).all()
    assert (draws != 0).any(0).any(0).all(), "every fine cell can be reached"
    assert (draws[:, coarse[:, parent] != 0] == 0).any()


def test_only_lit_cells_reach_the_network(tmp_path):
    model, inputs, _ = untrained(gridded(tmp_path, sparse(30, 2, 16, 16), (1, 2, 2)))
    inputs, rows = torch.zeros_like(inputs), []
    inputs[3, 1, 4, 4] = 5
    model.net[0].register_forward_hook(lambda layer, seen, output: rows.append(len(output)))
    assert model(inputs).sum() == 5 and sum(rows) in (2, 3)


@pytest.mark.parametrize("step", [0, 0.125])
def test_each_outcome_is_drawn_as_often_as_its_likelihood_says(step):
    mixture, draws = Mixture(0.125, step), 200_000
    outputs = torch.randn(1, OUTPUTS, generator=torch.Generator().manual_seed(1))
    noise = (torch.arange(draws) + 0.5) / draws
    first, second = mixture.draw(outputs.expand(draws, -1), torch.ones(draws), noise)
    assert (first + second == 1).all() and ((first == 0) | (first >= 0.125)).all()
    outcomes = torch.arange(9) / 8 if step else torch.tensor([0.0, 1.0])
    intervals = mixture.intervals(outcomes, 1 - outcomes)
    stated = (-mixture.nll(outputs.expand(len(outcomes), -1), intervals)).exp()
    torch.testing.assert_close((first == outcomes[:, None]).float().mean(1), stated, rtol=0, atol=1e-4)


def test_drawing_shows_the_network_what_training_on_that_shower_does():
    model, inputs, _ = untrained(showers(model={"name": "splits"}))
    seen = []
    hook = model.net[0].register_forward_pre_hook(lambda layer, features: seen.append(features[0]))
    drawn = flatten(model(tuple(part[:1] for part in inputs)))
    hook.remove()
    torch.testing.assert_close(model.observe(drawn).features / 255, torch.cat(seen) / 3, rtol=0, atol=0.003)


def training_batches(space):
    """Return the model, its training events, and a function that loads their halvings as a trial does."""
    problem = problem_of(space)
    model = problem.models.build(problem.task.models["splits"](width=16).model_dump(), 0)
    train, trainee = problem.open_splits().train, model.likelihood(Loader(), None)
    return model, train, lambda positions, flip: trainee.batch(train, positions, flip).halvings


def assert_true_halvings(model, train, load):
    for flip in range(4):
        positions = np.random.default_rng(flip).permutation(len(train))
        targets = flatten(mirrored(train.take(positions)[1], flip))
        wanted = model.observe(targets, torch.from_numpy(train.conditions(positions)))
        assert all(map(torch.equal, load(positions, flip), wanted))


@pytest.fixture
def small_shards(tmp_path, monkeypatch):
    """Return a function that counts the shards in a new cache."""
    monkeypatch.setattr(prepared, "SHARD_EVENTS", 10)
    monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "cache"))
    return lambda: len(list(tmp_path.glob("cache/*/index")))


def test_halvings_are_prepared_once_for_all_runs_on_the_same_events(tmp_path, small_shards, monkeypatch):
    fine = sparse(30, 2, 4, 6)
    fine[::7] = 0
    assert_true_halvings(*training_batches(gridded(tmp_path, fine, (1, 2, 3))))
    assert small_shards() == 3 * 4

    observe, events = SplitsNetwork.observe, []
    monkeypatch.setattr(SplitsNetwork, "observe", lambda *a: events.append(len(a[1])) or observe(*a))
    _, train, load = training_batches(gridded(tmp_path, fine, (1, 2, 3), training={"lr": 0.1}))
    for _ in range(3):
        load(np.arange(len(train)), 2)
    assert len(events) == 3 and max(events) <= 4, "only the few events of each shard's key"


def test_other_events_or_settings_never_get_cached_halvings(tmp_path, small_shards):
    fine = sparse(30, 2, 4, 6)
    fine[:20] = 0  # so the first events of a shard cannot tell these cases apart
    assert_true_halvings(*training_batches(gridded(tmp_path, fine, (1, 2, 3))))
    assert_true_halvings(*training_batches(gridded(tmp_path, fine[:, :, ::-1], (1, 2, 3))))
    for changes in ({"seed": 5}, {"data": {"periodic": ["rows"]}}):
        assert_true_halvings(*training_batches(gridded(tmp_path, fine, (1, 2, 3), **changes)))
    for angles in (np.arange(30.0), np.arange(30.0)[::-1]):
        targets = {"files": str(tmp_path / "fine.npz"), "branch": "fine"}
        space = gridded(tmp_path, fine, (1, 2, 3), data={"targets": targets, "conditions": ["angle"]})
        np.savez(targets["files"], fine=np.float32(fine), angle=angles)
        assert_true_halvings(*training_batches(space))


@pytest.mark.parametrize("obstacle", ["the limit", "a full disk", "a file in the way"])
def test_what_the_cache_cannot_take_is_prepared_at_each_step(
    tmp_path, small_shards, monkeypatch, capsys, obstacle
):
    batches = training_batches(gridded(tmp_path, sparse(30, 2, 4, 6), (1, 2, 3)))
    batches[2](np.arange(1), 0)
    if obstacle == "the limit":
        monkeypatch.setenv("TUNE_SR_CACHE_GB", "1e-6")
    elif obstacle == "a full disk":
        monkeypatch.setattr(prepared, "_LEFT_FREE", np.inf)
    else:
        monkeypatch.setenv("TUNE_SR_CACHE", str(tmp_path / "fine.npz"))
    assert_true_halvings(*batches)
    assert small_shards() == 1 and capsys.readouterr().out.count("Training is slower") == 1


def test_it_learns_a_choice_that_no_typical_shower_can_make(tmp_path):
    """One of two diagonals is lit, alike in both layers."""
    generator = np.random.default_rng(0)
    fine = np.where(generator.random((400, 1, 1, 1)) < 0.5, np.eye(2), 1 - np.eye(2)) * np.ones((2, 1, 1))
    space = gridded(tmp_path, fine, (1, 2, 2), training={"epochs": 25, "lr": 0.02})
    results = search_serially(space, tmp_path / "run")
    assert results.rounds["val_loss"][0] == pytest.approx(np.log(2) / 2, abs=0.04)
    torch.manual_seed(0)
    drawn = results.model(0)(torch.full((1000, 2, 1, 1), 2.0)).flatten(1)
    for diagonal in ([1, 0, 0, 1], [0, 1, 1, 0]):
        assert 0.42 < (drawn == torch.tensor(2 * diagonal)).all(1).float().mean() < 0.58


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    space = gridded(
        folder,
        sparse(400, 1, 6, 8),
        (1, 1, 2),
        training={"flips": True, "batch_size": 64},
        pruning={"sparsity": [0.6], "trials": 1, "gradual": 0.5},
        controls={"kinds": ["random_mask", "reinit", "narrow", "dense_longer"]},
    )
    return space, folder / "run", search_serially(space, folder / "run", publish=True)


def test_it_goes_through_rounds_controls_and_the_report(run):
    _, out, results = run
    rounds = results.rounds
    assert rounds["sparsity"].tolist() == pytest.approx([0, 0.6], abs=0.01) and len(results.controls) == 4
    assert rounds[["val_loss", "test_loss", "test_classifier_auc", "latency_us"]].notna().all(axis=None)
    assert (rounds["test_classifier_auc_low"] < rounds["test_classifier_auc_high"]).all()
    page = (out / "report.html").read_text()
    assert "What pruning costs in realism" in page and "Several showers that round" in page


def test_the_default_tolerance_suits_a_likelihood(run):
    assert run[2]._stored.settings.pruning.tolerance == 0.002


def test_it_resumes_exactly(run, tmp_path):
    for reports in (1, 2):
        with pytest.raises(Interrupted):
            search_serially(run[0], tmp_path / "run", stop_after=reports)
    assert_same_run(search_serially(run[0], tmp_path / "run"), search_serially(run[0], tmp_path / "whole"))


@pytest.mark.parametrize(
    "changes",
    [
        {"pruning": {"sparsity": [0.5], "structured": True, "gradual": None}},
        {"quantization": {"bits": 8}},
        {"search": {"metric": "classifier_auc"}},
    ],
    ids=str,
)
def test_it_works_with(run, tmp_path, run_cli, changes):
    space = merged({key: value for key, value in run[0].items() if key != "controls"}, changes)
    assert search_serially(space, tmp_path / "run").rounds["test_loss"].notna().all()
    for name in ("m.onnx", "m.c"):
        run_cli("export", tmp_path / "run", "--output", tmp_path / name, "--round", 1)
    fine = run[1].parent / "fine.npz"
    run_cli("predict", tmp_path / "run", "--input", fine, "--output", tmp_path / "p.root", "--round", 1)


def test_a_seed_gives_the_same_showers_however_the_events_are_cut_up(run, tmp_path, run_cli, monkeypatch):
    fine = np.load(run[1].parent / "fine.npz")["fine"][:60]

    def drawn(parts, seed):
        files = [tmp_path / f"{len(parts)}_{number}.npz" for number in range(len(parts))]
        for path, part in zip(files, parts, strict=True):
            np.savez(path, fine=part)
        output = tmp_path / f"{len(list(tmp_path.iterdir()))}.root"
        run_cli("predict", run[1], "--input", *files, "--output", output, "--seed", seed)
        return uproot.open(output)["EventTree"]["fine"].array(library="np")

    whole = drawn([fine], 7)
    assert (drawn([fine], 8) != whole).any((1, 2, 3)).all()
    twice = drawn([fine, fine], 7)
    assert (twice[:60] == whole).all() and (twice[60:] != whole).any((1, 2, 3)).all()
    monkeypatch.setattr("tune_sr.predict.predictions.CHUNK_CELLS", 7 * (48 + 24))
    assert (drawn(np.split(fine, [1, 23]), 7) == whole).all()


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_export_takes_its_random_numbers_as_an_input(run, suffix):
    stored, model = run[2]._stored, run[2].model(1)
    runtime = export(load_trained(stored, stored.winner(1)), suffix).written.runtime
    inputs = tune_sr.dataset(run[0])[:][0]
    for batch in (inputs[:37], inputs[:1], 0 * inputs[:2]):
        noise = torch.rand(len(batch), 48, generator=torch.Generator().manual_seed(0))
        (found,) = runtime([batch.numpy(), noise.numpy()])
        np.testing.assert_allclose(found, model(batch, noise), rtol=1e-3, atol=1e-4)


def test_new_events_are_scored(run, run_cli):
    assert "classifier_auc" in run_cli("evaluate", run[1], "--input", run[1].parent / "fine.npz")


def test_c_is_exported_and_timed(run, run_cli, tmp_path):
    needs("cc")
    assert "m_draw" in run_cli("export", run[1], "--output", tmp_path / "m.c")
    assert run[2].rounds["latency_c_single_us"].notna().all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "splits"}, "training": {"loss": "l1"}}, "by its likelihood alone"),
        ({"training": {"loss": "likelihood"}}, "Use model.name: splits"),
        ({"model": {"name": {"grid": ["splits", "shares"]}}}, "Search it apart"),
        ({"search": {"metric": "classifier_auc"}}, "needs 50 validation events"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        problem_of(showers(**changes))


def test_negative_targets_are_refused(tmp_path):
    with pytest.raises(InputError, match="draws no negative energies"):
        search_serially(gridded(tmp_path, sparse(30, 1, 4, 4) - 0.01, (1, 2, 2)), tmp_path / "run")
