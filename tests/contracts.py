"""What the contract suites run over. They follow the registries, so a new task or model joins by itself."""

import numpy as np

from tune_sr.tasks import TASKS, task_named

MODELS = [(task, model) for task in TASKS for model in task_named(task).models]


def space_for(folder, task, **sections):
    """Small data for any task, made to suit the roles of its two sides. The targets can be learnt."""
    generator, events = np.random.default_rng(0), 160
    kind = generator.integers(3, size=events)
    fine = generator.exponential(0.3, (events, 2, 6, 6)) * (generator.random((events, 2, 6, 6)) < 0.4)
    fine[np.arange(events), :, 2 * kind] += 3
    branches = {
        "coarse": fine.reshape(events, 2, 3, 2, 3, 2).sum((3, 5)),
        "fine": fine,
        "features": fine,
        "labels": np.array([-5, 22, 211])[kind],
        "numbers": 1.0 + kind,
    }
    np.savez(folder / "events.npz", **branches)
    roles = task_named(task).roles
    targets = "numbers" if roles.targets == "features" else roles.targets
    path = str(folder / "events.npz")
    return {
        "task": task,
        "data": {
            "inputs": {"files": path, "branch": roles.inputs},
            "targets": {"files": path, "branch": targets},
        },
        "training": {"epochs": 4, "batch_size": 16, "lr": 0.01},
    } | sections
