"""Run a shipped space, and print its rounds: quality.py NAME. The run stays in runs/NAME, and resumes."""

import sys

from common import ON_PAIRS, PAIRS, ROOT, SEARCH, SPACES, show, timed, write_space

import tune_sr

EXAMPLE = {
    "data": PAIRS,
    "model": {"name": "shares", "width": {"choice": [32, 64, 96]}},
    "training": {"epochs": 12, "batch_size": 32, "optimizer": "adam", "lr": {"loguniform": [1e-3, 1e-1]}},
    "search": {"trials": 8, "concurrency": 2},
    "pruning": {"sparsity": [0.5, 0.75, 0.875], "trials": 4, "training": {"epochs": 5}},
}
STRUCTURED = [
    "--set=pruning.structured=true",
    "--set=pruning.gradual=0",
    "--set=pruning.criterion=magnitude",
    "--set=pruning.method=lamp",
    "--set=pruning.training.lr={loguniform: [4e-3, 3e-2]}",
    "--set=pruning.sparsity=[0.6, 0.86, 0.93]",
]
STRUCTURED += ["--set=search.trials=2", "--set=training.epochs=8", "--set=pruning.training.epochs=5"]
JOBS = {
    "quickstart": [SPACES / "quickstart.yaml"],
    "example": [ROOT / "runs/example.yaml"],
    "calorimeter": [SPACES / "calorimeter.yaml", *ON_PAIRS, "--set=replicates=2"],
    "calorimeter_noisy": [SPACES / "calorimeter_noisy.yaml", f"--set=data.targets.files={PAIRS['targets']}"],
    "calorimeter_structured": [SPACES / "calorimeter.yaml", *ON_PAIRS, *STRUCTURED],
    "trigger": [SPACES / "trigger.yaml"],
    "jets": [SPACES / "jets.yaml"],
    "energy": [SPACES / "energy.yaml"],
    "singles": [SPACES / "singles.yaml"],
    "fashion_mnist": [SPACES / "fashion_mnist.yaml"],
    "tune_once": [SPACES / "calorimeter_tune_once.yaml", *ON_PAIRS, "--set=replicates=3"],
    "fashion_mnist_structured": [SPACES / "fashion_mnist_structured.yaml"],
}


def main(name: str) -> None:
    write_space(ROOT / "runs/example.yaml", EXAMPLE)
    seconds, printed = timed([*SEARCH, *JOBS[name], "--out", ROOT / "runs" / name])
    results = tune_sr.load(ROOT / "runs" / name)
    table = results.replicates
    if "test_accuracy" in table:
        table = table.assign(val=100 * table["val_accuracy"], test=100 * table["test_accuracy"])
    elif "test_relative_error" in table:
        table = table.assign(val=table["val_relative_error"], test=table["test_relative_error"])
    else:  # as ratios to the even split on the same events
        table = table.assign(
            **{
                s: table[f"{s}_misplaced_energy"] / table[f"baseline_{s}_misplaced_energy"]
                for s in ("val", "test")
            }
        )
    columns = {
        column: (column, "mean") for column in ("sparsity", "nonzero_weights", "val", "test", "latency_us")
    }
    if "test_energy_response" in table:
        columns["response"] = ("test_energy_response", "mean")
    summary = table.groupby("round").agg(
        **columns, test_std=("test", "std"), test_min=("test", "min"), test_max=("test", "max")
    )
    print(f"{name}: {seconds:.0f} s, {len(printed.splitlines())} lines printed")
    show(
        summary.assign(
            speed_up=summary["latency_us"][0] / summary["latency_us"],
            recommended=results.rounds["recommended"],
        )
    )


if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(JOBS):
        raise SystemExit(f"name one or more of: {', '.join(JOBS)}")
    for job in sys.argv[1:]:
        main(job)
