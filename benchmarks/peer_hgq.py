"""HGQ2 on given arrays, for a given CPU time: peer_hgq.py ARRAYS.npz SECONDS OUT.json

It runs in an environment of its own (see fixed_point.py), and follows the recipe of HGQ2's authors: one long
training under a rising penalty, with restarts of the learning rate, that keeps whatever it passes.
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
from hgq.config import LayerConfigScope
from hgq.layers import QDense

PENALTIES = (2e-7, 5e-4)
RESTARTS = 12
RATE = 5e-3
BATCH = 512
EPOCHS_BETWEEN_LOOKS = 5


def significant_bits(weights):
    digits = (np.abs(np.frexp(weights.astype(float))[0]) * 2.0**53).astype(np.int64)
    return np.where(digits != 0, 54 - np.frexp(digits & -digits)[1], 0)


def bops(layers):
    """As tune_sr counts them: no biases and no signs, and of a weight only its significant bits."""
    total = 0
    for layer in layers:
        _, integer, fraction = (np.asarray(part).ravel() for part in layer.iq.quantizer.kif)
        total += (
            significant_bits(np.asarray(layer.qkernel)) * np.maximum(integer + fraction, 0)[:, None]
        ).sum()
    return int(total)


def main():
    arrays, seconds = np.load(sys.argv[1]), float(sys.argv[2])
    keras.utils.set_random_seed(0)
    with LayerConfigScope(enable_ebops=True, beta0=PENALTIES[0]):
        layers = [*(QDense(int(width), activation="relu") for width in arrays["widths"]), QDense(3)]
    model = keras.Sequential([keras.Input(arrays["train_x"].shape[1:]), *layers])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(RATE), loss, jit_compile=True, steps_per_execution=32)
    train = arrays["train_x"], arrays["train_y"]
    passed, epochs = [], 0
    while (progress := time.process_time() / seconds) < 1:
        within = progress * RESTARTS % 1
        model.optimizer.learning_rate.assign(RATE * (0.005 + (1 + math.cos(math.pi * within)) / 2))
        for layer in layers:
            layer._beta.assign(PENALTIES[0] * (PENALTIES[1] / PENALTIES[0]) ** progress)
        model.fit(*train, batch_size=BATCH, epochs=EPOCHS_BETWEEN_LOOKS, verbose=0)
        epochs += EPOCHS_BETWEEN_LOOKS
        row = {"epochs": epochs, "bops": bops(layers)}
        for split in ("val", "test"):
            right = model.predict_on_batch(arrays[f"{split}_x"]).argmax(1) == arrays[f"{split}_y"]
            row[f"{split}_accuracy"] = float(right.mean())
        passed.append(row)
    Path(sys.argv[3]).write_text(json.dumps(passed))


main()
