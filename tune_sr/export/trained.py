"""A winner, made ready for any export target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from tune_sr.compression.parts import without_training_parts
from tune_sr.compression.state import CompressedModel
from tune_sr.compression.weights import size
from tune_sr.errors import InputError
from tune_sr.export.branches import BranchModel
from tune_sr.export.description import Description, Port, describe
from tune_sr.graph.capture import capture_any_batch
from tune_sr.graph.nodes import Graph
from tune_sr.graph.passes import simplify
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Experiment, Winner
from tune_sr.support.archives import unpacked
from tune_sr.training.checkpoint import load_winner

_GATHER_BELOW = 0.5  # If more of the inputs are read, gathering them costs a runtime more than it saves.


@dataclass(frozen=True)
class Trained:
    stored: StoredRun
    winner: Winner
    compressed: CompressedModel  # It is as the checkpoint holds it.
    reference: BranchModel  # Every export must agree with this deployed model.
    model: BranchModel  # It is exported, and lacks the parameters that only training uses.
    events: np.ndarray  # These are a few validation inputs, as (events, cells).
    bench: np.ndarray | None = None  # A quantised round keeps more of them, for its test bench.

    def require_quantized(self, kind: str) -> None:
        if self.compressed.grids is None:
            raise InputError(
                f"--format {kind} needs a network that was trained in fixed point, and "
                f"{self.winner.experiment.title} is in float. Search with `quantization` in the space, or "
                "choose a quantised round with --round."
            )

    @property
    def example(self) -> list[np.ndarray]:
        """The branches of three events. A tracer would take an axis of length one for a constant."""
        return self.model.branches(np.resize(self.events, (3, self.events.shape[1])))

    @cached_property
    def graph(self) -> Graph:
        """The model's graph as it was recorded, for any number of events."""
        return capture_any_batch(self.model, list(map(torch.tensor, self.example)))

    @cached_property
    def runtime_graph(self) -> Graph:
        """The graph for a general runtime, without dead units and unused inputs."""
        return simplify(self.graph, _GATHER_BELOW)

    @property
    def size_note(self) -> str:
        """A sentence that says how many weights are left in the layers of `runtime_graph`."""
        weights = [node["weight"].value for node in self.runtime_graph.layers() if node["weight"].is_constant]
        # A layer may run repeatedly.
        distinct = {weight.detach().numpy().tobytes(): weight for weight in weights}
        return f"Without dead units, its layers hold {size(distinct.values()):,} weights."

    @cached_property
    def description(self) -> Description:
        shapes = [output.shape[1:] for output in self.reference.run(self.example)]
        noise = [Port(self.model.input_names[-1], (self.model.noise_size,))] if self.model.noise_size else []
        scored = len(shapes) - len(self.model.further_names)
        found = describe(self.stored, self.winner, shapes[:scored], noise)
        return replace(found, outputs=(*found.outputs, *map(Port, self.model.further_names, shapes[scored:])))


def load_trained(stored: StoredRun, winner: Winner, events: np.ndarray | None = None) -> Trained:
    """Load a winner, by default with the validation events that the run has kept for it."""
    arrays = _kept_events(winner.experiment) if events is None else {"inputs": events}
    compressed = load_winner(stored.models, winner)
    model = compressed.deployed()
    return Trained(
        stored,
        winner,
        compressed,
        reference=BranchModel(model, stored.task, stored.summary, arrays["inputs"]),
        model=BranchModel(without_training_parts(model), stored.task, stored.summary, arrays["inputs"]),
        events=arrays["inputs"],
        bench=arrays.get("bench"),
    )


def _kept_events(experiment: Experiment) -> Mapping[str, np.ndarray]:
    if (pictures := experiment.pictures()) is not None:
        return unpacked(pictures)
    raise InputError(f"{experiment.run.location} lacks the events of {experiment.title}. Copy the whole run.")
