"""HGQ2 on given arrays, for a given CPU time, and then through alkaid: peer_hgq.py ARRAYS.npz SECONDS OUT

It runs in an environment of its own (see fpga.py), and follows the recipe of HGQ2's authors: one long
training under a rising penalty, with restarts of the learning rate, that keeps whatever it passes. The time
starts after its first epoch, so compiling is free, and so is alkaid. Like ours, its inputs enter already
rounded to the first layer's grid.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

os.environ |= {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}

import keras
import numpy as np
from alkaid.codegen import RTLModel
from alkaid.converter import trace_model
from alkaid.trace import FVArray, trace
from hgq.config import LayerConfigScope
from hgq.layers import QDense
from hgq.utils import trace_minmax

PENALTIES = (2e-6, 5e-4)
RESTARTS = 8
RATE = 5e-3
BATCH = 512
EPOCHS_BETWEEN_LOOKS = 5
YOSYS_OVER_ALKAID = 1.1  # Yosys counts about this many times alkaid's estimate.


def trained(arrays, seconds):
    """Return the model, and the weights that it passed which no smaller network beat on validation events."""
    keras.utils.set_random_seed(int(arrays["seed"]))
    with LayerConfigScope(enable_ebops=True, beta0=PENALTIES[0]):
        layers = [*(QDense(int(width), activation="relu") for width in arrays["widths"]), QDense(3)]
    model = keras.Sequential([keras.Input(arrays["train_x"].shape[1:]), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(RATE), loss, jit_compile=True, steps_per_execution=32)
    train, passed = (arrays["train_x"], arrays["train_y"]), []
    model.fit(*train, batch_size=BATCH, verbose=0)
    model.predict_on_batch(arrays["val_x"])
    started = time.process_time()
    while (progress := (time.process_time() - started) / seconds) < 1:
        within = progress * RESTARTS % 1
        model.optimizer.learning_rate.assign(RATE * (0.005 + (1 + math.cos(math.pi * within)) / 2))
        for layer in layers:
            layer._beta.assign(PENALTIES[0] * (PENALTIES[1] / PENALTIES[0]) ** progress)
        model.fit(*train, batch_size=BATCH, epochs=EPOCHS_BETWEEN_LOOKS, verbose=0)
        val_loss = float(loss(arrays["val_y"], model.predict_on_batch(arrays["val_x"])))
        passed.append((sum(int(layer.ebops) for layer in layers), val_loss, model.get_weights()))
    front = [one for one in passed if not any(size <= one[0] and value < one[1] for size, value, _ in passed)]
    print(f"{len(passed) * EPOCHS_BETWEEN_LOOKS} epochs", sorted(one[:2] for one in front))
    return model, [weights for *_, weights in sorted(front, key=lambda one: one[0])]


def circuit_of(model, arrays):
    """Return alkaid's logic for the model, the model's accuracies, and how often the two differ."""
    trace_minmax(model, arrays["train_x"], batch_size=len(arrays["train_x"]))
    rounding = model.layers[0].iq
    grid = (np.array(part, int).ravel() for part in rounding.quantizer.kif)
    logic, scores = trace(*trace_model(model, inputs=FVArray.from_kif(*grid))), {}
    for split in ("val", "test"):
        logits = model.predict_on_batch(arrays[f"{split}_x"])
        scores[split] = float((logits.argmax(1) == arrays[f"{split}_y"]).mean())
    in_gates = logic.predict(np.array(rounding(arrays["test_x"]), float), n_threads=1)
    scores["unequal"] = float((in_gates != logits).any(1).mean())
    return logic, scores


def main():
    arrays, out = dict(np.load(sys.argv[1])), Path(sys.argv[3])
    model, front = trained(arrays, float(sys.argv[2]))
    circuits = []
    for weights in front:
        model.set_weights(weights)
        logic, scores = circuit_of(model, arrays)
        circuits.append((YOSYS_OVER_ALKAID * max(logic.cost, 1), logic, scores))
        if circuits[-1][0] > max(arrays["sizes"]):
            break
    rows = []
    for place, size in enumerate(arrays["sizes"]):
        _, logic, scores = min(circuits, key=lambda one, size=size: abs(math.log(one[0] / size)))
        RTLModel(logic, out / f"hgq_{place}", "network", latency_cutoff=5, ternary_fuse=False).write()
        rows.append({"project": f"hgq_{place}"} | scores)
    (out / "hgq.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
