"""The plan of one experiment: its starting network, its search space and its number of trials."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tune_sr.spec.distributions import Point, values_at
from tune_sr.spec.training import Training, with_numbers
from tune_sr.store.records import Config, Goal, TrialRecord
from tune_sr.store.run import Experiment
from tune_sr.support.json_values import Json
from tune_sr.training.job import Job, Start

if TYPE_CHECKING:  # it imports torch, which a launch puts off
    from tune_sr.study.search.own_sampler import OwnSampler


@dataclass(frozen=True)
class Plan:
    start: Start
    trials: int
    tree: Json  # the values to search, with their distributions
    first: Config | None = None  # the values to try first
    fine_tune_factor: float | None = None  # if set, the learning rate is constant, at this multiple
    scout_epochs: int | None = None  # if set, each trial but the last trains for at most this many epochs
    goal: Goal = field(default_factory=Goal)
    sampler: "OwnSampler | None" = None  # None for the built-in ones

    @property
    def experiment(self) -> Experiment:
        return self.start.experiment

    def job(self, record: TrialRecord, seed: int) -> Job:
        """Return the job that continues a trial from its latest checkpoint. `seed` is the space's."""
        training = Training.model_validate(record.config.training)
        if self.fine_tune_factor is not None:
            training = training.fine_tuned(self.fine_tune_factor)
        return Job(
            number=record.number,
            model=record.config.model,
            training=training,
            seed=self.experiment.seed(seed, record.number),
            resume=record.checkpoints[-1] if record.checkpoints else None,
            widths=record.config.widths,
        )


def config_at(tree: Json, point: Point) -> Config:
    """Return the values at a point. A key that it lacks takes its first option, or its range's middle."""
    values = values_at(tree, point)
    return Config(
        model=values["model"],
        training=with_numbers(values["training"]),
        quantization=values.get("quantization", {}),
    )
