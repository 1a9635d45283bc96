import numpy as np
import pytest

from tune_sr.data.layout import Layout
from tune_sr.tasks.bootstrap import Chosen
from tune_sr.tasks.super_resolution.peaks import compare_peaks
from tune_sr.tasks.super_resolution.physics import Physics, separation_power

PHYSICS = Physics(Layout(("E",), ((2, 2, 4),)), threshold=1.0, brightest=1000.0)


def events(*hits):
    images = np.zeros((len(hits), 2, 2, 4), np.float32)
    for image, own in zip(images, hits, strict=True):
        for cell, energy in own.items():
            image[cell] = energy
    return images.reshape(len(hits), -1)


def test_the_observables_of_one_event():
    found = PHYSICS.observe(events({(0, 0, 0): 3, (1, 1, 2): 0.5, (0, 1, 2): 0.5}))
    # Weights ¾ and ¼, at rows 0.5 and 1.5 and at columns 0.5 and 2.5.
    wanted = {
        "energy": 4,
        "occupancy": 1,
        "centroid_row": 0.75,
        "centroid_column": 1,
        "width_row": 3**0.5 / 4,
        "width_column": 3**0.5 / 2,
    }
    assert {name: found[name][0] for name in wanted} == pytest.approx(wanted)
    assert found["layers"].tolist() == [[3.5, 0.5]]
    assert np.flatnonzero(found["spectrum"][0]).tolist() == [4]  # ten bins a decade, and log10(3) is 0.477


def test_the_errors_of_two_events_beside_an_empty_one():
    truth = events({(0, 0, 0): 10}, {(1, 0, 1): 10}, {})
    predicted = events({(0, 0, 0): 6, (1, 0, 2): 6}, {(1, 1, 1): 9}, {})
    rows = PHYSICS.per_event(predicted, truth)
    wanted = {
        "response_error": 0.05,  # responses of 1.2 and 0.9
        "energy_resolution": 0.15,
        "layer_energy_error": (4 + 6 + 1) / 20,
        "centroid_error": 1.0,  # one column, and one row
        "width_error": 0.5**0.5,  # one column, and none
        "occupancy_error": 0.5,
        "spectrum_separation": 1.0,
        "energy_separation": 1 / 6
        + 1 / 18,  # the truth fills (1, 0, 2) and the model (1, 1, 1) of three bins: ½(⅓ + 1/9)
        "occupancy_separation": 0.0,  # an overflow counts in the last bin
        "centroid_row_separation": 1 / 3,  # (1, 0) against (½, ½)
    }
    assert {name: PHYSICS.metric(name, rows) for name in wanted} == pytest.approx(wanted)
    assert PHYSICS.metric("centroid_column_separation", rows) == pytest.approx(1 / 3)
    assert PHYSICS.metric("width_column_separation", rows) == pytest.approx(1 / 3)
    assert PHYSICS.metric("width_row_separation", rows) == 0


def test_a_periodic_axis_wraps():
    wrapped = Physics(PHYSICS.layout, 1.0, 1000.0, ("columns",))
    rows = wrapped.per_event(events({(0, 0, 0): 1, (0, 0, 3): 1}), events({(0, 0, 3): 2}))
    assert rows["model_width_column"] == pytest.approx([0.5])
    assert wrapped.metric("centroid_error", rows) == pytest.approx(0.5)


def test_layers_of_different_sizes_share_one_scale():
    physics = Physics(Layout(("a", "b"), ((1, 4), (1, 2))), 1.0, 10.0)
    assert physics.observe(np.array([[1, 0, 0, 0, 0, 1]], np.float32))["centroid_column"] == pytest.approx(
        [(0.5 + 3) / 2]
    )


def test_separation_power():
    assert separation_power(np.array([1, 3]), np.array([2, 6])) == 0
    assert separation_power(np.array([1, 0]), np.array([0, 6])) == 1
    assert separation_power(np.array([3, 1]), np.array([1, 3])) == 0.25
    assert separation_power(np.zeros(2), np.array([1, 3])) == 1
    assert np.isnan(separation_power(np.zeros(2), np.zeros(2)))


def test_misplaced_energy_by_layer_and_without_the_copied_one():
    physics = Physics(Layout(("E",), ((2, 1, 2),)), 1.0, 10.0, copied=(1,))
    events = physics.per_event(np.array([[3, 1, 8, 4]], np.float32), np.array([[4, 0, 8, 4]], np.float32))
    names = ("misplaced_energy_L1", "misplaced_energy_L2", "misplaced_energy_resolved")
    assert [physics.metric(name, events) for name in names] == [0.25, 0, 0.25]


def test_peaks_are_found_if_they_are_as_many_and_within_a_cell():
    def image(*cells):
        values = np.zeros((1, 8, 8), np.float32)
        for row, column, energy in cells:
            values[0, row, column] = energy
        return values

    truth = image((1, 1, 9), (4, 5, 5), (7, 0, 1))
    models = [
        image((1, 2, 4), (1, 1, 4), (5, 5, 6)),
        image((1, 1, 9)),
        image((1, 1, 9), (4, 7, 5)),
        image((1, 1, 9), (4, 5, 5), (7, 0, 3)),
    ]
    distance, is_found = compare_peaks(np.concatenate(models), truth.repeat(4, 0), ())
    assert distance.tolist() == [5] * 4 and is_found.tolist() == [True, False, False, False]
    edges = image((0, 0, 9), (7, 0, 5))
    assert compare_peaks(edges, edges, ())[0] == 7 and np.isnan(compare_peaks(edges, edges, ("rows",))[0])


def test_resampling_by_sums_gives_what_resampling_the_events_does():
    generator = np.random.default_rng(0)
    truth = (generator.exponential(size=(40, 16)) ** 3).astype(np.float32)
    events = PHYSICS.per_event(truth * generator.uniform(0.5, 1.5, truth.shape).astype(np.float32), truth)
    events["weight"], indices = generator.uniform(-0.2, 2, 40), generator.integers(40, size=(3, 40))
    for name in set(PHYSICS.metrics) - {"classifier_auc"}:  # which is no function of sums
        if name.endswith("_separation"):
            assert PHYSICS._from_sums(name, events["weight"] @ PHYSICS._terms(name, events)) == pytest.approx(
                PHYSICS.metric(name, events)
            )
        else:
            direct = [PHYSICS.metric(name, Chosen(events, row)) for row in indices]
            assert PHYSICS.resampled([name], events, indices)[name] == pytest.approx(direct, nan_ok=True)
