"""The place of a trial in its training, in the terms that a model's own training code asks for."""

from dataclasses import dataclass


@dataclass
class Clock:
    epochs: int = 1
    batches: int = 1  # in each epoch
    rank: int = 0
    workers: int = 1
    step: int = 0  # the optimiser steps that are done; the epoch loop sets it before each one

    @property
    def epoch(self) -> int:
        return self.step // self.batches

    @property
    def batch(self) -> int:
        return self.step % self.batches
