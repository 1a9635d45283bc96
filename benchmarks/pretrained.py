"""A published ResNet-18, pruned with and without pruning.multiple_of. It needs huggingface_hub."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from common import SEARCH, SPACES, show, timed
from huggingface_hub import hf_hub_download

import tune_sr
from tune_sr.export.check import export
from tune_sr.export.timing import runtime_job, taking_turns
from tune_sr.export.trained import load_trained

weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
rows, jobs = [], []
with tempfile.TemporaryDirectory() as folder:
    command = [*SEARCH, SPACES / "resnet18.yaml", f"--set=search.initial_weights.file={weights}"]
    timed([*command, "--set=pruning={rounds: 0}", "--out", Path(folder, "dense")])
    for multiple in (1, 16):
        out = shutil.copytree(Path(folder, "dense"), Path(folder, str(multiple)))
        timed([*command, f"--set=pruning.multiple_of={multiple}", "--out", out])
        results = tune_sr.load(out)
        for winner in results._stored.chain()[bool(rows) :]:
            trained = load_trained(results._stored, winner)
            batch = trained.model.branches(np.resize(trained.events, (256, trained.events.shape[1])))
            jobs.append(runtime_job(export(trained, ".onnx").written.runtime, [batch]))
            rows.append(
                {
                    "multiple_of": multiple if winner.experiment.round else "dense",
                    "weights": winner.result.nonzero_weights,
                    "test_accuracy": winner.result.test["accuracy"],
                }
            )
times = np.median(taking_turns(jobs, 10), axis=0)
show(row | {"µs": own, "faster by": times[0] / own} for row, own in zip(rows, times, strict=True))
