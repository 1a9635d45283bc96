"""How real the showers of `splits` look, and how fast they come: sampled.py [RUN]

Without a run, it searches calorimeter_sampled.yaml on the 6,000 pairs, with 2,000 of them held out.
"""

import platform
import sys

import numpy as np
import torch
from common import ON_PAIRS, ROOT, SEARCH, SPACES, problem_of, show, timed
from torch import nn

import tune_sr
from tune_sr.data.loading.events import flatten
from tune_sr.export.check import export
from tune_sr.export.targets.c import sources_of
from tune_sr.export.targets.c.compiler import find_compiler, native_flags
from tune_sr.export.targets.c.library import build
from tune_sr.export.timing import TimedJob, one_by_one, runtime_job, taking_turns
from tune_sr.export.trained import load_trained
from tune_sr.tasks.super_resolution.classifier import Contest
from tune_sr.tasks.super_resolution.details import ShowerDetails, copied_layers
from tune_sr.tasks.super_resolution.texture import texture

BATCH, SECONDS = 256, 15
AVX2 = ("-O2", "-march=x86-64-v3")


def features(summary, images) -> np.ndarray:
    cells, faintest = flatten(images).numpy(), 0.999 * summary.faintest
    layers = sorted(set(range(len(summary.targets.layers))) - set(copied_layers(summary)))
    spectrum = np.array([faintest, summary.brightest])
    return texture(summary.targets, cells, np.flatnonzero(cells >= faintest), spectrum, layers)


def perceptron_auc(drawn: np.ndarray, true: np.ndarray) -> float:
    """A second opinion, in five folds. A fifth of the events that a network may see choose its epoch."""
    pairs = torch.tensor(np.stack([drawn, true]))
    pairs = ((pairs - pairs.mean((0, 1))) / pairs.std((0, 1)).clamp(min=1e-6)).clamp(-4, 4)
    signs, scores = torch.tensor([[1.0], [-1.0]]), torch.empty(2, len(true))
    torch.manual_seed(0)
    folds = torch.randperm(len(true)).chunk(5)
    for number, held_out in enumerate(folds):
        choosing, *fitted = torch.cat(folds[:number] + folds[number + 1 :]).chunk(5)
        net = nn.Sequential(nn.LazyLinear(128), nn.SiLU(), nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 1))

        def loss(events, net=net):
            return nn.functional.softplus(-signs * net(pairs[:, events])[..., 0]).mean()

        best, optimizer = loss(choosing).item() + 1, torch.optim.AdamW(net.parameters(), 1e-3)
        for _ in range(40):
            for events in torch.cat(fitted).split(32):
                optimizer.zero_grad()
                loss(events).backward()
                optimizer.step()
            if (now := loss(choosing).item()) < best:
                best, scores[:, held_out] = now, net(pairs[:, held_out])[..., 0].detach()
    return (scores[0, :, None] > scores[1]).float().mean().item()


def realism(results, splits) -> None:
    stored, rows = results._stored, []
    batches = [splits.test.take(positions) for positions in splits.test.chunks(most=BATCH)]
    true = np.concatenate([features(stored.summary, fine) for _, fine in batches])
    for row in results.rounds.to_dict("records"):
        model = results.model(row["round"])
        drawn = np.concatenate([features(stored.summary, model(coarse)) for coarse, _ in batches])
        details = ShowerDetails.model_validate(stored.winner(row["round"]).result.details)
        spectrum = details.histograms["spectrum"]
        names = ("loss", "classifier_auc", "classifier_auc_low", "classifier_auc_high", "spectrum_separation")
        rows.append(
            {"nonzero weights": row["nonzero_weights"]}
            | {name: row[f"test_{name}"] for name in (*names, "misplaced_energy")}
            | {"occupancy": sum(spectrum.model) / sum(spectrum.truth), "MLP": perceptron_auc(drawn, true)}
        )
    show(rows)
    others = splits.train.sample(len(true))
    others = np.concatenate([features(stored.summary, others.take(n)[1]) for n in others.chunks(most=BATCH)])
    contest = Contest.between(others, true, None)
    resamples = np.random.default_rng(0).integers(len(true), size=(1000, len(true)))
    low, high = np.quantile(contest.resampled(resamples), [0.025, 0.975])
    print(f"Geant4 against Geant4: {contest.auc():.3f} [{low:.3f}, {high:.3f}]", end="; ")
    print(f"by the MLP: {perceptron_auc(others, true):.3f}")


def speed(results, splits) -> None:
    """Only the C makes its random numbers within its time."""
    stored, compiler = results._stored, find_compiler()
    networks = [load_trained(stored, stored.winner(number)) for number in (0, len(results.rounds) - 1)]
    dense = networks[0].model
    batch = dense.branches(flatten(splits.test.take(np.arange(BATCH))[0]).numpy())
    slow = {
        "dense, in onnxruntime": export(networks[0], ".onnx").written.runtime,
        "dense, in torch": dense.run,
    }
    jobs, agreement = {name: runtime_job(run, [batch]) for name, run in slow.items()}, {}
    for trained in networks:
        sources, (wanted,) = sources_of(trained), trained.model.run(batch)
        for flags in (native_flags(compiler), *([AVX2] if platform.machine() == "x86_64" else [])):
            name, library = (
                f"{trained.winner.result.nonzero_weights} weights, C {flags[1]}",
                build(sources, compiler, flags),
            )
            room, events = library.new_list(), enumerate(one_by_one(batch, BATCH))
            jobs[name] = TimedJob([library.bind_list(event, *room, seed) for seed, event in events], BATCH)
            agreement[name] = (library(batch)[0] == wanted).reshape(BATCH, -1).all(1).mean()
    times = taking_turns(list(jobs.values()), SECONDS).T
    builds = len(agreement) // 2
    show(
        {
            "": name,
            "µs": np.median(own),
            "over dense onnxruntime": np.median(times[0] / own),
            "over dense C": np.median(times[2 + (n - 2) % builds] / own) if name in agreement else np.nan,
            "showers equal to torch's": agreement.get(name, np.nan),
        }
        for n, (name, own) in enumerate(zip(jobs, times, strict=True))
    )


def main(run: str | None = None) -> None:
    if run is None:
        run = str(ROOT / "runs/calorimeter_sampled")
        space = [SPACES / "calorimeter_sampled.yaml", *ON_PAIRS, "--set=data.split.test=0.3333"]
        print(f"The search took {timed([*SEARCH, *space, '--out', run])[0]:.0f} s.")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results, splits = tune_sr.load(run), problem_of(f"{run}/space.yaml").open_splits()
    realism(results, splits)
    speed(results, splits)


if __name__ == "__main__":
    main(*sys.argv[1:])
