"""A winner, made ready for any format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tune_sr.compression.state import CompressedModel
from tune_sr.errors import InputError
from tune_sr.export.description import Description, Port, describe
from tune_sr.export.graph import Graph
from tune_sr.models.network import compacted
from tune_sr.results.stored import StoredRun
from tune_sr.store.run import Experiment, Winner
from tune_sr.support.archives import unpacked
from tune_sr.training.checkpoint import load_winner


@dataclass(frozen=True)
class Trained:
    stored: StoredRun
    winner: Winner
    compressed: CompressedModel  # as the checkpoint holds it
    reference: Graph  # of that model as it is deployed: what every export must agree with
    graph: Graph  # without dead units and unused inputs
    events: np.ndarray  # a few validation inputs, as (events, cells)
    bench: np.ndarray | None = None  # more of them, if it is quantised

    def require_quantized(self, kind: str) -> None:
        if self.compressed.grids is None:
            raise InputError(
                f"--format {kind} needs a network that was trained in fixed point, and "
                f"{self.winner.experiment.title} is in float. Search with `quantization` in the space, or "
                "choose a quantised round with --round."
            )

    @property
    def example(self) -> list[np.ndarray]:
        """Three events: a tracer takes an axis of length one for a constant."""
        return self.graph.branches(np.resize(self.events, (3, self.events.shape[1])))

    @cached_property
    def description(self) -> Description:
        shapes = [output.shape[1:] for output in self.reference.run(self.example)]
        size = self.graph.noise_size
        return describe(
            self.stored, self.winner, shapes, [Port(self.graph.input_names[-1], (size,))] if size else []
        )


def load_trained(stored: StoredRun, winner: Winner, events: np.ndarray | None = None) -> Trained:
    """By default with the validation events that the run has kept for this winner."""
    arrays = _kept_events(winner.experiment) if events is None else {"inputs": events}
    compressed = load_winner(stored.models, winner)
    model = compressed.deployed()
    return Trained(
        stored,
        winner,
        compressed,
        reference=Graph(model, stored.task, stored.summary),
        graph=Graph(compacted(model), stored.task, stored.summary),
        events=arrays["inputs"],
        bench=arrays.get("bench"),
    )


def _kept_events(experiment: Experiment) -> Mapping[str, np.ndarray]:
    pictures = experiment.pictures()
    if pictures is None:
        raise InputError(
            f"{experiment.run.location} lacks the events of {experiment.title}. Copy the whole run."
        )
    return unpacked(pictures)
