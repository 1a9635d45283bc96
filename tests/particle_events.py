"""Events with two sets of particles, a single number and an ordered list."""

import awkward as ak
import numpy as np
import uproot

EVENTS = 600
BRANCHES = ["pt", "charge", "mu_pt", "met", "layers"]
TRACKS, MUONS = ["pt", "charge"], ["mu_pt"]


def write_events(path):
    """Tracks and muons, often none. The class shows in the tracks' charges, and `total` is their momentum."""
    generator = np.random.default_rng(0)
    label, tracks, muons = (generator.integers(high, size=EVENTS) for high in (2, 7, 3))
    columns = {
        "pt": generator.uniform(1, 50, tracks.sum()),
        "charge": 1.0 * (generator.random(tracks.sum()) < np.repeat(0.05 + 0.9 * label, tracks)),
    }
    lists = {name: ak.unflatten(own, tracks) for name, own in columns.items()}
    lists["mu_pt"] = ak.unflatten(generator.exponential(20, muons.sum()), muons)
    lists["layers"] = ak.unflatten(generator.random(3 * EVENTS), np.full(EVENTS, 3))
    numbers = {"met": generator.exponential(30, EVENTS), "label": label}
    with uproot.recreate(path) as file:
        file.mkrntuple("events", lists | numbers | {"total": ak.sum(lists["pt"], 1) + numbers["met"]})
    return str(path)


def space_of(file, target="label", length=6, fill=0, **sections):
    inputs = {"files": file, "branch": BRANCHES, "fill": fill}
    return {
        "task": "classification" if target == "label" else "regression",
        "data": {
            "inputs": inputs | {"length": dict.fromkeys(TRACKS + MUONS, length) | {"layers": 3}},
            "targets": {"files": file, "branch": target},
        },
        "model": {"name": "deep_sets", "width": 8},
        "training": {"epochs": 3, "batch_size": 32, "lr": 0.02},
    } | sections
