"""Every metric of super-resolution equals a plain formula, written here event by event."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import problem_of, showers
from sklearn.metrics import roc_auc_score

from tune_sr.data.layout import Layout
from tune_sr.data.loading.batches import Loader
from tune_sr.spec.training import Training
from tune_sr.tasks.bootstrap import Chosen, draws
from tune_sr.tasks.super_resolution.peaks import compare_peaks
from tune_sr.tasks.super_resolution.physics import Physics
from tune_sr.training.evaluation import evaluate

EVENTS, LAYERS, ROWS, COLUMNS = 60, 3, 6, 5
RADII = (0, 1, 2, 4, 7, 11)
STEPS = list(itertools.product((-1, 0, 1), repeat=2))
WEIGHTS = {
    "none": lambda generator: None,
    "steep": lambda generator: np.exp(-generator.uniform(0, 40, EVENTS)),
    "negative": lambda generator: generator.uniform(-0.3, 1, EVENTS),
}
GRIDS = {"flat": {}, "periodic": {"periodic": ("rows",)}, "cylinder": {"periodic": ("rows",), "radii": RADII}}


def images(generator, parts, scale, is_rounded):
    """Return predicted and true (events, parts, layers, rows, columns). A few events of each are empty."""
    shape = (EVENTS, parts, LAYERS, ROWS, COLUMNS)
    truth = generator.exponential(2, shape) ** 2 * (generator.random(shape) < 0.2)
    predicted = truth * generator.uniform(0.5, 1.5, shape) + generator.normal(0, 0.5, shape)
    truth[:3], predicted[2:5] = 0, 0
    return [((side.round() if is_rounded else side) * scale).astype("f4") for side in (predicted, truth)]


def centre_and_width(image, axis, periodic=(), radii=()):
    """Of one event's (rows, columns); axis 0 is the row's, or y on a cylinder."""
    if not image.any():
        return math.nan, math.nan
    places = np.indices(image.shape)[axis] + 0.5
    if radii:
        angle = (np.indices(image.shape)[0] + 0.5) / ROWS * 2 * math.pi - math.pi
        places = (np.sin, np.cos)[axis](angle) * np.convolve(radii, [0.5, 0.5], "valid")
    elif periodic and axis == 0:
        angle = places / ROWS * 2 * math.pi
        centre = math.atan2((image * np.sin(angle)).sum(), (image * np.cos(angle)).sum()) / 2 / math.pi * ROWS
        distance = np.min([np.abs(places - centre + turn) for turn in (-ROWS, 0, ROWS)], axis=0)
        return centre % ROWS, math.sqrt(np.average(distance**2, weights=image))
    centre = np.average(places, weights=image)
    return centre, math.sqrt(np.average((places - centre) ** 2, weights=image))


def separation(model, truth, edges):
    """Both are lists of (value, weight)."""
    counts = np.zeros((2, 30))
    for own, entries in zip(counts, (model, truth), strict=True):
        for value, weight in entries:
            if not math.isnan(value):
                own[sum(value >= edge for edge in edges[1:-1])] += weight
    first, second = (own.clip(0) / own.clip(0).sum() for own in counts)
    return sum((a - b) ** 2 / (a + b) for a, b in zip(first, second, strict=True) if a + b) / 2


def plain_metrics(predicted, truth, weights, threshold, brightest, grid):
    def mean(values):
        defined = np.isfinite(values)
        return np.average(values[defined], weights=weights[defined])

    def misplaced(layers):
        wrong, true = (
            np.abs(one[:, :, layers]).sum((1, 2, 3, 4)) for one in (difference, truth.astype(float))
        )
        return mean(wrong) / mean(true) / 2

    difference = predicted.astype(float) - truth
    found = {f"misplaced_energy_L{n + 1}": misplaced([n]) for n in range(LAYERS)}
    for part, name in enumerate("ab" if truth.shape[1] > 1 else ""):
        own, true = (one[:, part].reshape(EVENTS, -1).astype(float) for one in (predicted, truth))
        found[f"misplaced_energy_{name}"] = mean(np.abs(own - true).sum(1)) / mean(np.abs(true).sum(1)) / 2
        found[f"energy_response_{name}"] = mean(own.sum(1)) / mean(true.sum(1))
    found["misplaced_energy_resolved"] = misplaced([0, 2])
    sides = []
    for cells in (predicted.sum(1), truth.sum(1)):
        side = {"layers": cells.sum((2, 3), float), "occupancy": (cells >= threshold).sum((1, 2, 3))}
        side["energy"] = side["layers"].sum(1)
        for axis, name in enumerate(("row", "column")):
            moments = [centre_and_width(event.clip(0).sum(0, float), axis, **grid) for event in cells]
            side[f"centroid_{name}"], side[f"width_{name}"] = np.transpose(moments)
        lit = (event[event >= threshold] for event in cells)
        side["spectrum"] = [
            (float(cell), weight) for own, weight in zip(lit, weights, strict=True) for cell in own
        ]
        sides.append(side)
    model, true = sides
    response = model["energy"] / np.where(true["energy"], true["energy"], np.nan)
    found["energy_response"] = mean(model["energy"]) / mean(true["energy"])
    found["response_error"] = abs(mean(response) - 1)
    found["energy_resolution"] = math.sqrt(max(0, mean((response - mean(response)) ** 2)))
    wrong = np.abs(model["layers"] - true["layers"]).sum(1)
    found["layer_energy_error"] = mean(wrong) / mean(np.abs(true["layers"]).sum(1))
    found["occupancy_error"] = mean(np.abs(model["occupancy"] - true["occupancy"])) / mean(true["occupancy"])
    for name in ("centroid", "width"):
        rows, columns = (
            np.abs(model[f"{name}_{axis}"] - true[f"{name}_{axis}"]) for axis in ("row", "column")
        )
        if name == "centroid" and set(grid) == {"periodic"}:
            rows = np.minimum(rows, ROWS - rows)
        found[f"{name}_error"] = math.sqrt(max(0, mean(rows**2 + columns**2)))
    for name in set(true) - {"layers", "spectrum"}:
        edges = np.linspace(np.nanmin(true[name]), np.nanmax(true[name]), 31)
        found[f"{name}_separation"] = separation(
            *(zip(side[name], weights, strict=True) for side in sides), edges
        )
    edges = np.geomspace(threshold, brightest, 31)
    return found | {"spectrum_separation": separation(model["spectrum"], true["spectrum"], edges)}


@pytest.mark.parametrize("weighting", WEIGHTS)
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    ("parts", "scale", "is_rounded"), [(1, 1.0, True), (2, 2.0**-70, False), (1, 2.0**119, False)]
)
def test_each_observable_equals_its_formula(weighting, grid, parts, scale, is_rounded):
    generator = np.random.default_rng([parts, is_rounded, len(grid), len(weighting)])
    (predicted, truth), weights = images(generator, parts, scale, is_rounded), WEIGHTS[weighting](generator)
    layout = Layout(("a", "b")[:parts], ((LAYERS, ROWS, COLUMNS),) * parts, parts=parts)
    radii = (RADII,) * LAYERS if grid == "cylinder" else ()
    physics = Physics(layout, scale, 90 * scale, GRIDS[grid].get("periodic", ()), radii, copied=(1,))
    events = physics.per_event(predicted.reshape(EVENTS, -1), truth.reshape(EVENTS, -1))
    events |= {} if weights is None else {"weight": weights}
    weights = np.ones(EVENTS) if weights is None else weights
    wanted = plain_metrics(predicted, truth, weights, scale, 90 * scale, GRIDS[grid])
    found = physics.details(events).physics
    contest = physics.contest(events)
    if contest.ranks is not None:
        wins = (1 + np.sign(np.subtract.outer(*contest.ranks))) / 2
        wanted["classifier_auc"] = min(1, weights @ wins @ weights / weights.sum() ** 2)
    assert set(found) - set(wanted) <= {"peaks_found", "classifier_auc"}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-5, abs=1e-7)


def plain_peaks(image, is_periodic):
    """Return the height and the middle of each patch of equal cells that no neighbour exceeds."""
    found, seen = [], set()
    for start in np.ndindex(image.shape):
        if start in seen or image[start] < max(0.2 * image.max(), 1e-9):
            continue
        patch, is_peak = [start], True
        seen.add(start)
        for (row, column), down, across in ((cell, *step) for cell in patch for step in STEPS):
            other = ((row + down) % len(image) if is_periodic else row + down, column + across)
            if 0 <= other[0] < image.shape[0] and 0 <= other[1] < image.shape[1]:
                is_peak &= image[other] <= image[start]
                if image[other] == image[start] and other not in seen:
                    seen.add(other)
                    patch.append((row + down, column + across))
        found += [(image[start], np.mean(patch, axis=0))] if is_peak else []
    return [place for _, place in sorted(found, key=lambda peak: -peak[0])]


@pytest.mark.parametrize("is_periodic", [False, True])
def test_peaks_equal_a_flood_fill(is_periodic):
    def apart(first, second):
        rows, columns = np.abs(first - second)
        return min(rows % 12, -rows % 12) if is_periodic else rows, columns

    generator = np.random.default_rng(0)
    truth = (generator.integers(1, 7, (300, 12, 5)) * (generator.random((300, 12, 5)) < 0.12)).astype("f4")
    model = np.maximum(truth, np.roll(truth, 1, 1) * (generator.random(truth.shape) < 0.5))
    distances, flags = compare_peaks(model, truth, ("rows",) * is_periodic)
    for own, true, distance, flag in zip(model, truth, distances, flags, strict=True):
        own, true = plain_peaks(own, is_periodic), plain_peaks(true, is_periodic)
        if len(true) < 2:
            assert np.isnan(distance) and not flag
            continue
        near = np.array([[max(apart(a, b)) <= 1 + 1e-9 for b in true] for a in own])
        assert distance == pytest.approx(math.hypot(*apart(*true[:2])))
        assert flag == (len(own) == len(true) and near.any(0).all() and near.any(1).all())
    assert 0.2 < flags.mean() < 0.95


def test_a_coarse_cell_beside_a_brighter_one_is_no_peak():
    truth = np.zeros((1, 2, 12), np.float32)
    truth[0, 0, [1, 2, 8]] = 5, 9, 7
    even = truth.reshape(1, 2, 6, 2).mean((1, 3)).repeat(2, 1)[:, None].repeat(2, 1)
    assert compare_peaks(even, truth, ())[1].all()


@pytest.mark.parametrize("energy", [1e-3, 50.0, 1e20])
def test_showers_of_one_energy_are_not_separated_by_rounding(energy):
    shares = np.random.default_rng(0).dirichlet(np.ones(16), (2, 200))
    physics = Physics(Layout(("E",), ((4, 4),)), energy / 100, energy)
    model, truth = (energy * shares).astype("f4")
    assert physics.metric("energy_separation", physics.per_event(model, truth)) == 0
    assert physics.metric("energy_separation", physics.per_event(1.01 * model, truth)) == 1


def test_a_histogram_keeps_the_lightest_events():
    physics, cells = Physics(Layout(("E",), ((1, 1),)), 1.0, 100.0), np.float32([[1], [50], [100]])
    events = physics.per_event(cells, cells) | {"weight": np.array([1, 1e-20, 1e-30])}
    histogram = physics.details(events).histograms["energy"]
    np.testing.assert_allclose(np.array(histogram.truth)[[0, 14, 29]], [1, 1e-20, 1e-30])
    np.testing.assert_allclose(np.array(histogram.variances.truth)[[0, 14, 29]], [1, 1e-40, 1e-60])


def scored_even_split(folder, fine, weights, loss="l1"):
    """Return the scorer, what it keeps of each training event, and those events' entries."""
    np.savez(folder / "x.npz", fine=fine, w=np.ones(len(fine)) if weights is None else weights)
    data = {"inputs": {"coarsen": [2, 1]}, "targets": str(folder / "x.npz")}
    problem = problem_of(showers(data=data | ({} if weights is None else {"weight": "w"})))
    scorer, train = problem.scorer, problem.open_splits().train
    evaluator = scorer.thorough_evaluator(scorer.baseline(train), Training(loss=loss), Loader())
    return scorer, evaluate(evaluator, train, 7), train.indices


@pytest.mark.parametrize("weighting", WEIGHTS)
@pytest.mark.parametrize(("loss", "scale"), [("l1", 2.0**80), ("mse", 2.0**70), ("huber", 1.0)])
def test_the_losses_and_the_misplaced_energy_equal_their_formulas(tmp_path, weighting, loss, scale):
    generator = np.random.default_rng(0)
    fine, weights = images(generator, 1, scale, False)[1][:, 0], WEIGHTS[weighting](generator)
    scorer, events, entries = scored_even_split(tmp_path, fine, weights, loss)
    fine, weights = fine[entries].astype(float), None if weights is None else weights[entries]
    residual = fine.reshape(-1, LAYERS, ROWS // 2, 2, COLUMNS).mean(3).repeat(2, 2) - fine
    formula = {"l1": torch.nn.L1Loss, "mse": torch.nn.MSELoss, "huber": torch.nn.HuberLoss}[loss]()
    losses = [float(formula(torch.tensor(event), torch.zeros(event.shape).double())) for event in residual]
    wrong, total = (np.average(np.abs(one).sum((1, 2, 3)), weights=weights) for one in (residual, fine))
    wanted = {"loss": np.average(losses, weights=weights), "misplaced_energy": wrong / total / 2}
    assert scorer.metrics(events) == pytest.approx(wanted, rel=1e-5)


def test_resamples_of_uneven_groups_equal_the_metrics_of_their_events(tmp_path):
    generator = np.random.default_rng(0)
    fine = generator.exponential(size=(120, 2, 4, 4)).astype("f4") ** 3
    scorer, events, _ = scored_even_split(tmp_path, fine, generator.uniform(0.1, 1, 120))
    events["group"] = generator.geometric(0.05, len(events["loss"]))
    names = ["centroid_error", "energy_resolution", "misplaced_energy_L2", "classifier_auc"]
    found, contest = scorer.bootstrap(events, names), scorer.physics.contest(events)
    first = list(itertools.islice(draws(events), 5))
    assert len({len(indices) for indices in first}) > 1
    for number, indices in enumerate(first):
        for name in names[:-1]:
            assert found[name][number] == pytest.approx(scorer.value(name, Chosen(events, indices)), abs=1e-9)
        labels, weights = np.repeat([1, 0], len(indices)), np.tile(events["weight"][indices], 2)
        auc = roc_auc_score(labels, contest.ranks[:, indices].ravel(), sample_weight=weights)
        widened = contest.auc() + 2**0.5 * (auc - contest.auc())
        assert found["classifier_auc"][number] == pytest.approx(min(widened, 1))
