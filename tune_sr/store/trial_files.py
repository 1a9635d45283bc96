"""Read and write a trial's record.

The record is saved after every epoch. To keep that write small, a running trial's earlier epochs are moved
into part files, each written once. A trial that has ended is one file again.
"""

from tune_sr.errors import redacted
from tune_sr.store.files import Files
from tune_sr.store.records import CheckpointFile, EpochRow, TrialPart, TrialRecord

PART_EPOCHS = 16


def _part_name(stem: str, number: int) -> str:
    return f"{stem}.part_{number:04}.json"


def read(files: Files, stem: str) -> TrialRecord | None:
    record = files.read_record(f"{stem}.json", TrialRecord)
    if record:
        _redact(record)
    if record is None or not record.parts:
        return record
    epochs, checkpoints = list[EpochRow](), list[CheckpointFile]()
    for number in range(record.parts):
        part = files.read_record(_part_name(stem, number), TrialPart)
        if part is None:  # the trial has just ended, or else the part is lost and it resumes before that
            again = files.read_record(f"{stem}.json", TrialRecord)
            if again != record:
                return read(files, stem)
            return record.model_copy(update={"epochs": epochs, "checkpoints": checkpoints, "parts": number})
        epochs += part.epochs
        checkpoints += part.checkpoints
    record.epochs = epochs + record.epochs
    record.checkpoints = sorted(checkpoints + record.checkpoints, key=lambda one: (one.epoch, one.samples))
    return record


def _redact(record: TrialRecord) -> None:
    """Hide the URL tokens that an error in the user's code may have repeated."""
    record.reason = record.reason and redacted(record.reason)
    record.traceback = record.traceback and redacted(record.traceback)


def write(files: Files, stem: str, record: TrialRecord) -> None:
    _redact(record)
    parts, record.parts = record.parts, 0
    files.write_record(f"{stem}.json", record)
    for number in range(parts):
        files.remove(_part_name(stem, number))


def write_latest(files: Files, stem: str, record: TrialRecord, every_epoch: bool) -> None:
    """Save a running trial. With `every_epoch`, checkpoints are permanent and move into the parts too."""

    def is_aside(checkpoint: CheckpointFile) -> bool:
        return every_epoch and not checkpoint.samples and checkpoint.epoch <= record.parts * PART_EPOCHS

    while len(record.epochs) > (record.parts + 1) * PART_EPOCHS:
        first = record.parts * PART_EPOCHS
        record.parts += 1
        part = TrialPart(
            epochs=record.epochs[first : first + PART_EPOCHS],
            checkpoints=[one for one in record.checkpoints if one.epoch > first and is_aside(one)],
        )
        files.write_record(_part_name(stem, record.parts - 1), part)
    latest = {
        "epochs": record.epochs[record.parts * PART_EPOCHS :],
        "checkpoints": [one for one in record.checkpoints if not is_aside(one)],
    }
    files.write_record(f"{stem}.json", record.model_copy(update=latest))
