"""The plain state dict of `results.model()`."""

import copy
import json
from collections import OrderedDict
from dataclasses import replace

from tune_sr.export.formats.base import Format, Written
from tune_sr.export.graph import Graph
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
    # As a key, no model would load it.
    vars(weights)["metadata"] = trained.description.properties() | ({"usage": usage} if usage else {})
    if needed := stored.task.weights_need:
        fitted = {key: values for key, values in stored.summary.fitted.items() if key in needed}
        vars(weights)["metadata"]["fitted"] = json.dumps(fitted)
    content = to_bytes(weights)
    if state.grids:
        model = copy.deepcopy(trained.reference.model)
        model.load_state_dict(from_bytes(content))
    else:
        read_back = replace(state, model=from_bytes(content))
        model = stored.models.restore(trained.winner.result.config.model, read_back).model
    return Written(content, Graph(model, stored.task, stored.summary).run, usage=usage)


FORMAT = Format(writers=(_write,), holds_graph=False)
