"""The target for the plain state dict of `results.model()`."""

import copy
import json
from collections import OrderedDict
from dataclasses import replace

import numpy as np

from tune_sr.compression.state import ModelState
from tune_sr.errors import InputError
from tune_sr.export.branches import BranchModel
from tune_sr.export.targets.base import FileTarget, Written
from tune_sr.export.trained import Trained
from tune_sr.training.checkpoint import from_bytes, to_bytes

_WEIGHTS_ALONE = (
    "These are the quantised weights alone. A model that loads them rounds no activation, so its outputs "
    "differ from the trained model's."
)


def _write(trained: Trained, _: str) -> Written:
    stored, state = trained.stored, trained.compressed.state()
    weights = OrderedDict(trained.compressed.deployed().state_dict())
    notes = [stored.task.describe_weights(stored.summary), state.grids and _WEIGHTS_ALONE]
    usage = " ".join(note for note in notes if isinstance(note, str)) or None
    # The metadata is an attribute, since no model would load it as a key.
    vars(weights)["metadata"] = trained.description.properties() | ({"usage": usage} if usage else {})
    if needed := stored.task.weights_need:
        fitted = {key: values for key, values in stored.summary.fitted.items() if key in needed}
        vars(weights)["metadata"]["fitted"] = json.dumps(fitted)
    content = to_bytes(weights)
    if state.seed is not None:
        _require_whole(trained, state)
    if state.grids:
        model = copy.deepcopy(trained.reference.network)
        model.load_state_dict(from_bytes(content))
    else:
        read_back = replace(state, model=from_bytes(content))
        model = stored.models.restore(trained.winner.result.config.model, read_back).model
    return Written(content, BranchModel(model, stored.task, stored.summary).run, usage=usage)


def _require_whole(trained: Trained, state: ModelState) -> None:
    """Refuse a model that a new instance would not become by loading its state dict."""
    stored, values = trained.stored, trained.winner.result.config.model
    whole, bare = (
        BranchModel(stored.models.restore(values, one).model, stored.task, stored.summary)
        for one in (state, replace(state, seed=(state.seed or 0) + 1, attributes={}))
    )
    branches = whole.branches(trained.events)
    for wanted, found in zip(whole.run(branches), bare.run(branches), strict=True):
        if not np.allclose(found, wanted, rtol=1e-4, atol=0, equal_nan=True):
            raise InputError(
                "a state dict cannot hold this model: it has random or trained values that are neither "
                "parameters nor persistent buffers, so a model that loads the file would compute something "
                "else. Export it as .onnx or .pt2, or keep those values in buffers (register_buffer)."
            )


TARGET = FileTarget(writers=(_write,), holds_graph=False)
