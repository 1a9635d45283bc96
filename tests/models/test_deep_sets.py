"""`deep_sets`: neither the order of the particles nor the padding changes an answer."""

from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import torch
import uproot
import yaml
from helpers import problem_of, search_serially
from particle_events import MUONS, TRACKS, space_of, write_events

from tune_sr import InputError
from tune_sr.export.check import export
from tune_sr.export.trained import load_trained
from tune_sr.models.network import fit


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("sets") / "events.root")


def events_of(space):
    train = problem_of(space).open_splits().train
    return train.take(np.arange(len(train)))[0]


def test_lists_with_equal_lengths_are_a_set_and_one_of_constant_length_is_none(file):
    assert problem_of(space_of(file)).summary.sets == [TRACKS, MUONS]
    space = space_of(file)
    space["data"]["inputs"] = {"files": file, "branch": "met"}
    with pytest.raises(InputError, match="deep_sets needs lists of particles"):
        problem_of(space)


def test_it_computes_what_a_loop_over_the_real_particles_does(file):
    space = space_of(file, fill=-999.9)
    problem, events = problem_of(space), [branch[:20] for branch in events_of(space)]
    model = problem.models.build(space["model"] | {"batch_norm": False})
    fit(model, problem.open_splits().train)
    stored = uproot.open(file)["events"].arrays()[problem.open_splits().train.indices]

    def of_one(event):
        numbers = model.numbers(model.standardise(torch.tensor([event["met"], *event["layers"]])))
        sums = []
        for own, names, mean_count in zip(model.sets, (TRACKS, MUONS), (4, 1), strict=True):
            particles = torch.tensor([event[name] for name in names], dtype=torch.float32).t()
            hidden = own.layers[0](own.standardise(particles)).relu()
            context = own.context[0](torch.cat([hidden.sum(0) / mean_count, numbers]))
            sums.append((own.layers[1](hidden) + context).relu().sum(0) / mean_count)
        return model.head(torch.cat([*sums, numbers]))

    wanted = torch.stack([of_one(event) for event in stored[:20].tolist()])
    gradients = torch.autograd.grad(wanted.square().sum(), list(model.parameters()))
    for mode in (model.train, model.eval):
        found = mode()(events)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(torch.autograd.grad(found.square().sum(), model.parameters()), gradients)
    real = torch.tensor(ak.flatten(stored["pt"]), dtype=torch.float32)[:, None].expand(-1, 2)
    standardised = model.sets[0].standardise(real)[:, 0]
    assert [standardised.mean(), standardised.std()] == pytest.approx([0, 1], abs=0.01)


@pytest.fixture(scope="module")
def rounds(file, tmp_path_factory):
    """A float, a fixed and a learned round, each with fewer units, for two paddings of the same events."""
    sections = {
        "pruning": {"sparsity": [0.2, 0.4], "structured": True},
        "quantization": {"bits": ["float", 12, "learned"]},
    }
    spaces = space_of(file, **sections), space_of(file, length=40, fill=-999, **sections)
    return [(space, search_serially(space, tmp_path_factory.mktemp("run") / "run")) for space in spaces]


def test_the_padding_changes_neither_the_training_nor_its_scales(rounds):
    (_, short), (_, long) = rounds
    assert (short.rounds["val_accuracy"] > 0.8).all() and short.model(2).head[0].in_features < 24
    for number in (0, 1):  # Learned widths have a limit on `bops`, which counts every slot.
        states = (results.model(number).state_dict() for results in (short, long))
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_trained_model_takes_any_order_and_any_padded_length(rounds, number):
    space, results = rounds[0]
    model, events = results.model(number), events_of(space)
    order = torch.rand(len(events[0]), 50, generator=torch.Generator().manual_seed(0)).argsort(1)
    mixed = [torch.nn.functional.pad(lists, (0, 44)).gather(1, order) for lists in events[:3]] + events[3:]
    tolerance = 0 if number else 1e-5
    torch.testing.assert_close(model(mixed), model(events), rtol=0, atol=tolerance)
    assert not torch.allclose(model([*events[:4], events[4].flip(1)]), model(events))


def test_a_quantised_round_with_several_sets_is_exported(rounds):
    stored = rounds[1][1]._stored
    for number, kind in ((1, ".onnx"), (2, ".onnx"), (2, ".c")):
        assert export(load_trained(stored, stored.winner(number)), kind).deviation < 1e-6


def test_a_regression_learns_a_sum_over_the_particles(file, tmp_path):
    space = space_of(file, "total", training={"epochs": 25, "batch_size": 32, "lr": 0.02})
    space["model"] |= {"transform": "linear"}
    spread = np.std(uproot.open(file)["events"]["total"].array())
    assert search_serially(space, tmp_path / "run").rounds["test_mae"][0] < 0.05 * spread


def test_init_chooses_it_only_for_lists_that_vary_in_length(file, run_cli, tmp_path):
    run_cli("init", file, "--target", "label")
    assert yaml.safe_load(Path("space.yaml").read_text())["model"]["name"] == "deep_sets"
    assert "Sets:    charge, pt; mu_pt" in run_cli("check", "space.yaml")
    with uproot.recreate(tmp_path / "layers.root") as layers:
        layers.mkrntuple("events", uproot.open(file)["events"].arrays(["layers", "met", "label"]))
    run_cli("init", tmp_path / "layers.root", "--force")
    assert yaml.safe_load(Path("space.yaml").read_text())["model"]["name"] == "mlp"
