"""The plain state dict of `results.model()`."""

from collections import OrderedDict
from dataclasses import replace

from tune_sr.export.formats.base import Format, Written
from tune_sr.export.graph import Graph
from tune_sr.export.trained import Trained
from tune_sr.training.checkpoint import from_bytes, to_bytes


def _write(trained: Trained, _: str) -> Written:
    stored, state = trained.stored, trained.compressed.state()
    weights = OrderedDict(state.model)
    usage = stored.task.describe_weights(stored.summary)
    # As a key, no model would load it.
    vars(weights)["metadata"] = trained.description.properties() | ({"usage": usage} if usage else {})
    content = to_bytes(weights)
    read_back = replace(state, model=from_bytes(content))
    model = stored.models.restore(trained.winner.result.config.model, read_back).model
    return Written(content, Graph(model, stored.task, stored.summary).run, usage=usage)


FORMAT = Format(writers=(_write,), holds_graph=False)
