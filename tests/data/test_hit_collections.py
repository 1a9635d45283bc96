"""Several collections of hits, such as an ECal's and an HCal's, as the layers of one image."""

import awkward as ak
import numpy as np
import pytest
import uproot
from helpers import problem_of, search_serially, showers
from test_tables import write_ttree

import tune_sr
from tune_sr import InputError
from tune_sr.study.space import load_space

EVENTS, HITS = 60, 20
GENERATOR = np.random.default_rng(0)
AXES = GENERATOR.uniform(-1, 1, (EVENTS, 1)), np.linspace(-np.pi, np.pi, EVENTS)[:, None]


def collection(low, high, spread):
    """Return the energy, the radius, eta and phi of each hit."""
    angles = [axis + GENERATOR.uniform(-spread, spread, (EVENTS, HITS)) for axis in AXES]
    return [GENERATOR.exponential(size=(EVENTS, HITS)), GENERATOR.uniform(low, high, (EVENTS, HITS)), *angles]


INNER, OUTER = collection(1500, 1700, 0.02), collection(2000, 3000, 0.05)


@pytest.fixture
def path(tmp_path):
    def stored(energy, radius, eta, phi, **more):
        xyz = radius * np.cos(phi), radius * np.sin(phi), radius * np.sinh(eta)
        fields = {"energy": energy} | {f"position.{axis}": one for axis, one in zip("xyz", xyz, strict=True)}
        return ak.zip({name: ak.Array(values.tolist()) for name, values in (fields | more).items()})

    digitised = stored(0.5 * INNER[0], *INNER[1:], time=INNER[0])
    return str(
        write_ttree(tmp_path / "x.root", {"B": stored(*OUTER), "A": stored(*INNER), "Digi": digitised})
    )


def window(name, radii, bins, reach=0.16):
    edges = [radii, *[{"low": -reach, "high": reach, "bins": bins}] * 2]
    angles = {"coordinates": ["r", "eta", "phi"], "centre": ["eta", "phi"], "edges": edges}
    return {"value": f"{name}.energy", "position": f"{name}.position"} | angles


def space_of(path, hits):
    data = {"inputs": {"coarsen": [2, 2]}, "targets": {"files": path, "hits": hits}}
    return showers(data=data, training={"epochs": 1}, search={"trials": 1})


BOTH = [window("A", [1500, 1600, 1700], 16), window("B", [2000, 3000], 8)]


def test_the_collections_lie_in_one_window_that_moves_by_the_cells_of_both(path, run_cli, tmp_path):
    space = space_of(path, BOTH)
    search_serially(space, tmp_path / "run")
    run_cli("predict", tmp_path / "run", "--input", path, "--output", tmp_path / "p.root")
    written, images = (
        uproot.open(tmp_path / "p.root")["events"].arrays(library="np"),
        tune_sr.dataset(space)[:][1],
    )
    centres = [written[f"centre_{name}"][:, None] for name in ("eta", "phi")]
    for centre, axis in zip(centres, AXES, strict=True):
        np.testing.assert_allclose(centre / 0.08, np.round(centre / 0.08), atol=1e-6)
        assert np.abs(np.sin(centre - axis)).max() < 0.081
    for found, hits, (energy, radius, *angles) in zip(images, BOTH, (INNER, OUTER), strict=True):
        eta, phi = (
            (own - centre + np.pi) % (2 * np.pi) - np.pi for own, centre in zip(angles, centres, strict=True)
        )
        edges = [hits["edges"][0], *[np.linspace(-0.16, 0.16, found.shape[-1] + 1)] * 2]
        wanted = [
            np.histogramdd((radius[n], eta[n], phi[n]), edges, weights=energy[n])[0] for n in range(EVENTS)
        ]
        np.testing.assert_allclose(found, wanted, rtol=1e-5)
        np.testing.assert_allclose(written[hits["value"]].sum((1, 2, 3)), energy.sum(1), rtol=1e-5)


def test_collections_on_one_grid_are_layers_and_not_parts(path):
    summary = problem_of(space_of(path, [window("A", [1500, 1700], 8), BOTH[1]])).summary
    assert summary.targets.parts == 1 and len(summary.inputs.layers) == 2


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (BOTH[0], "a 'value' branch of its own"),
        (BOTH[1] | {"centre": ["eta"]}, "the same 'centre'"),
        (window("B", [2000, 3000], 8, reach=0.173), "Make these multiples of each other"),
        (BOTH[1] | {"outside": "keep"}, r"hits.*1.*outside"),
    ],
)
def test_collections_that_share_no_window_are_refused(path, second, message):
    with pytest.raises(InputError, match=message):
        problem_of(space_of(path, [BOTH[0], second]))


def test_init_stacks_the_calorimeters_and_leaves_out_their_digitised_copy(
    path, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "Other collections of hits: Digi" in run_cli("init", path)
    assert [one.value for one in load_space("space.yaml").settings.data.targets.hits] == [
        "A.energy",
        "B.energy",
    ]
    images = tune_sr.dataset("space.yaml")[:][1]
    np.testing.assert_allclose(images.sum((0, 2, 3, 4)), [INNER[0].sum(), OUTER[0].sum()], rtol=0.03)


def test_init_stacks_the_boxes_of_a_test_beam(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        f"{name}_{field}": ak.Array(values.tolist())
        for name, (energy, depth, *places) in (("hcal", OUTER), ("ecal", INNER))
        for field, values in zip(("E", "z", "x", "y"), (energy, depth, *places), strict=True)
    }
    run_cli("init", write_ttree(tmp_path / "beam.root", columns))
    images = tune_sr.dataset("space.yaml")[:][1]
    np.testing.assert_allclose(images.sum((0, 2, 3, 4)), [INNER[0].sum(), OUTER[0].sum()], rtol=1e-5)
