"""The share of two cores' time that goes into training and validation, start-up and report included.

The peer is a plain Optuna loop on two processes over this package's own epoch loop, with as many trials.
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path

from common import PAIRS, SEARCH, job_of, problem_of, show, timed, write_space

EPOCHS, DENSE, LATER, ROUNDS = 6, 8, 4, 3
SPACE = {
    "data": PAIRS,
    "training": {"epochs": EPOCHS},
    "search": {"trials": DENSE, "early_stopping": "none"},
    "pruning": {"rounds": ROUNDS, "trials": LATER},
}
TRIALS = DENSE + ROUNDS * LATER


def peer_process(folder: str) -> float:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    from tune_sr.store.run import Experiment, Run
    from tune_sr.training.job import Start
    from tune_sr.training.worker import Worker

    problem, rows = problem_of(f"{folder}/space.yaml"), []
    worker = Worker(problem, Start(Experiment(Run(Path(folder, "peer")), 0)))

    def objective(asked: optuna.Trial) -> float:
        job = job_of(problem, asked.number, lr=asked.suggest_float("lr", 3e-3, 3e-2, log=True))
        rows.extend(worker.advance(job).row for _ in range(EPOCHS))
        return rows[-1].val["misplaced_energy"]

    storage = JournalStorage(JournalFileBackend(f"{folder}/journal"))
    optuna.create_study(study_name="peer", storage=storage, load_if_exists=True).optimize(
        objective, TRIALS // 2
    )
    return sum(row.train_seconds + row.val_seconds for row in rows)


def main(folder: str) -> None:
    from tune_sr.store.run import Run

    path = write_space(Path(folder, "space.yaml"), SPACE)
    problem_of(path)  # both find the events decoded
    wall, _ = timed([*SEARCH, path, "--out", f"{folder}/run"])
    rows = [
        row for one in Run(f"{folder}/run").experiments() for trial in one.trials() for row in trial.epochs
    ]
    peer_wall, printed = timed([sys.executable, __file__, folder])
    found = {
        "tune_sr": (sum(row.train_seconds + row.val_seconds for row in rows), wall),
        "Optuna": (float(printed), peer_wall),
    }
    shares = {name: busy / (2 * seconds) for name, (busy, seconds) in found.items()}
    show(
        [
            {"": name, "s/trial": busy / TRIALS, "wall s": seconds, "share": shares[name]}
            for name, (busy, seconds) in found.items()
        ]
    )
    print(f"{shares['tune_sr'] / shares['Optuna']:.0%} of the peer's share")


if __name__ == "__main__":
    if sys.argv[1:]:
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(sum(pool.map(peer_process, [sys.argv[1]] * 2)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch)
