"""Decide which checkpoints a trial keeps, and which one it can resume from."""

from dataclasses import dataclass

from tune_sr.store.records import CheckpointFile, Status, TrialRecord
from tune_sr.store.run import Run
from tune_sr.study.search.ranking import Ranking


@dataclass(frozen=True)
class Retention:
    run: Run
    ranking: Ranking
    rewind_epoch: int  # the epoch that later rounds rewind to, or 0
    every_epoch: bool

    def is_intact(self, record: TrialRecord, until: int) -> bool:
        """Return whether the checkpoints that a trial needs after `until` epochs can all be read."""
        needed = [record.checkpoint(epoch) for epoch in self._needed_epochs(record, until)]
        return all(checkpoint and self.run.read_checkpoint(checkpoint) for checkpoint in needed)

    def can_resume(self, record: TrialRecord, checkpoint: CheckpointFile) -> bool:
        if checkpoint.epoch >= record.config.epochs or not self.run.read_checkpoint(checkpoint):
            return False
        return self.is_intact(record, checkpoint.epoch)

    def unneeded(self, record: TrialRecord) -> list[CheckpointFile]:
        """Return the checkpoints to delete. A running trial keeps its last two, in case one is damaged."""
        latest = record.checkpoints[-2 if record.status == Status.RUNNING else -1 :]
        epochs = {epoch for one in latest for epoch in self._needed_epochs(record, one.epoch)}
        older = [one for one in record.checkpoints if one not in latest]
        return [one for one in older if one.samples or not (self.every_epoch or one.epoch in epochs)]

    def _needed_epochs(self, record: TrialRecord, until: int) -> set[int]:
        """Return the best of the first `until` epochs, and the rewind epoch if it is among them."""
        best = self.ranking.best_epoch(record, until)
        rewind = {self.rewind_epoch} if 0 < self.rewind_epoch <= until else set()
        return rewind if best is None else rewind | {best}
