"""Decide which checkpoints a trial keeps, and which one it can resume from."""

from collections.abc import Sequence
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

    def rewound_together(self, stack: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Take a stack back to the last epoch from which all can resume, and return the trials that ran then.

        Their last digits depend on who else is in the stack, so those that have ended since are among them.
        """
        running = [record for record in stack if record.status == Status.RUNNING]
        for epoch in [*(one.epoch for one in reversed(running[0].checkpoints)), 0]:
            # A trial that broke has no row for the epoch in which it did.
            ran = [one for one in stack if one in running or len(one.epochs) + one.status.broken > epoch]
            if all((own := one.checkpoint(epoch)) and self.can_resume(one, own) for one in ran):
                break
        for record in ran:
            record.checkpoints = [one for one in record.checkpoints if one.epoch <= epoch]
        return ran

    def unneeded(self, record: TrialRecord, previous: Sequence[CheckpointFile] = ()) -> list[CheckpointFile]:
        """Return the checkpoints to delete. A trial keeps its last, and `previous` to fall back to."""
        latest = [*previous, *record.checkpoints[-1:]]
        epochs = {epoch for one in latest for epoch in self._needed_epochs(record, one.epoch)}
        older = [one for one in record.checkpoints if one not in latest]
        return [one for one in older if one.samples or not (self.every_epoch or one.epoch in epochs)]

    def _needed_epochs(self, record: TrialRecord, until: int) -> set[int]:
        """Return the best of the first `until` epochs, and the rewind epoch if it is among them."""
        best = self.ranking.best_epoch(record, until)
        rewind = {self.rewind_epoch} if 0 < self.rewind_epoch <= until else set()
        return rewind if best is None else rewind | {best}
