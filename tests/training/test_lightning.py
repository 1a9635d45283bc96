"""A model's own training_step, validation_step and configure_optimizers."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, Interrupted, assert_same_run, blobs, search_serially

from tune_sr import InputError

OWN = ROOT / "tests" / "data" / "own"


def space_of(folder, name="steps.py:Alike", arguments=None, **changes):
    space = blobs(folder, model={"name": f"{OWN}/{name}", **(arguments or {})})
    return space | changes | {"training": {"epochs": 3, "batch_size": 32} | changes.get("training", {})}


def by_lightnings_trainer(lit, schedule, train, val):
    """Return what Lightning logs in each epoch on these batches, and the weights after each."""
    rows, states = [], []

    class Keep(lit.lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.lr = trainer.optimizers[0].param_groups[0]["lr"]

        def on_train_epoch_end(self, trainer, model):
            rows.append(
                {name: float(one) for name, one in trainer.callback_metrics.items()} | {"lr": self.lr}
            )
            states.append({name: one.clone() for name, one in model.state_dict().items()})

    class Epochs:
        def __len__(self):
            return len(train) // 3

        def __iter__(self):
            yield from train[len(rows) * len(self) :][: len(self)]

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lit.lightning.Trainer(
        accelerator="cpu", max_epochs=3, num_sanity_val_steps=0, callbacks=Keep(), **quiet
    )
    trainer.fit(lit.Tagger(schedule=schedule), Epochs(), torch.utils.data.DataLoader(val, batch_size=None))
    return pd.DataFrame(rows), states


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schedule", ["plateau", "cycle"])
def test_a_lightning_module_trains_and_logs_as_under_lightnings_own_trainer(tmp_path, schedule):
    results = search_serially(space_of(tmp_path, "lit.py:Tagger", {"schedule": schedule}), tmp_path / "run")
    model, epochs = results.model(0), results.epochs
    lit = sys.modules[type(model).__module__]
    logged, states = by_lightnings_trainer(lit, schedule, lit.BATCHES["train"][-9:], lit.BATCHES["val"][-1:])
    torch.testing.assert_close(model.state_dict(), states[results.rounds.epoch[0] - 1], rtol=0, atol=0)
    columns = {"train/activity": "train_activity", "index": "train_index", "steps": "train_steps"}
    logged = logged.rename(columns=columns | {"val_loss": "val_own_loss"})
    assert len(logged.columns) == 7 and logged.lr.nunique() > 1 and "train_own_loss" not in epochs
    pd.testing.assert_frame_equal(epochs[logged.columns], logged, rtol=1e-5)
    assert results.trials["training.optimizer"][0] == "configure_optimizers"
    assert "training.lr" not in results.trials.dropna(axis=1)


def test_a_lightning_module_is_cut_quantised_and_exported_and_resumes_exactly(tmp_path, run_cli):
    pruning = {"sparsity": [0.4], "structured": True, "criterion": "taylor"}
    changes = {"pruning": pruning, "quantization": {"bits": 8}, "checkpoints": {"every_samples": 64}}
    space = space_of(tmp_path, "lit.py:Tagger", {"schedule": "cycle"}, training={"epochs": 2}, **changes)
    unbroken = search_serially(space, tmp_path / "unbroken")
    assert unbroken.model(1).head.in_features < 8 and unbroken.rounds.bops[1] > 0
    with pytest.raises(Interrupted):  # inside the last epoch
        search_serially(space, tmp_path / "broken", stop_after=7)
    assert_same_run(search_serially(space, tmp_path / "broken"), unbroken)
    run_cli("export", tmp_path / "broken", "--round", 1, "--output", tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("training", "rates"),
    [
        ({}, [0.25, 0.25, 0.125, 0.025]),
        ({"lr": 0.1}, [0.1, 0.1, 0.05, 0.01]),
        ({"optimizer": "adam", "lr": 0.02, "schedule": "constant"}, [0.02, 0.02, 0.02, 0.002]),
    ],
)
def test_the_space_overrules_the_models_rate_or_its_optimiser(tmp_path, training, rates):
    pruning = {
        "sparsity": [0.5],
        "carryover": "fine_tune",
        "fine_tune_factor": 0.1,
        "training": {"epochs": 1},
    }
    results = search_serially(space_of(tmp_path, training=training, pruning=pruning), tmp_path / "run")
    np.testing.assert_allclose(results.epochs.lr, rates)
    assert results.epochs.train_label.notna().all()


def test_it_gets_a_datasets_own_items_and_false_switches_it_off(tmp_path):
    space = space_of(tmp_path, training={"epochs": 1}) | {"data": {"dataset": f"{OWN}/mine.py:Stripes"}}
    assert 0.5 < search_serially(space, tmp_path / "own").epochs.train_label[0] < 1.5
    space["training"]["step"] = False
    results = search_serially(space, tmp_path / "off")
    assert "train_label" not in results.epochs and results.trials["training.optimizer"][0] == "adamw"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"name": "lit.py:Hooked"}, "on_train_epoch_end, optimizer_step, automatic_optimization = False"),
        ({"arguments": {"optimizers": 2}}, "must return one optimiser"),
        ({"arguments": {"monitor": "val_sise"}}, "'val_sise', which is not logged.*val_size"),
        ({"training": {"weight_decay": 0.1}}, "configure_optimizers sets it"),
        ({"training": {"class_weights": "balanced"}}, "class_weights: the model's training_step gets"),
        ({"model": {"choice": ["mlp", f"{OWN}/steps.py:Alike"]}}, "others have none"),
    ],
)
def test_what_would_be_skipped_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        search_serially(space_of(tmp_path, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_of_an_earlier_release_goes_on_without_the_models_methods(tmp_path):
    ignoring = space_of(tmp_path, training={"step": False})
    with pytest.raises(Interrupted):
        search_serially(ignoring, tmp_path / "old", stop_after=1)
    for path in (tmp_path / "old/run.json", *(tmp_path / "old").glob("experiments/*/trials/*.json")):
        stored = json.loads(path.read_text())
        del stored.get("space", stored.get("config"))["training"]["step"]
        path.write_text(json.dumps(stored | ({"format_version": 2} if "space" in stored else {})))
    resumed = search_serially(space_of(tmp_path), tmp_path / "old")
    assert resumed.epochs.val_loss.equals(search_serially(ignoring, tmp_path / "new").epochs.val_loss)


def test_event_weights_that_the_step_cannot_see_are_refused(tmp_path):
    space = space_of(tmp_path)
    space["data"]["weight"] = "abs(labels)"
    with pytest.raises(InputError, match=r"data.weight: the model's training_step gets \(inputs, targets\)"):
        search_serially(space, tmp_path / "run")
