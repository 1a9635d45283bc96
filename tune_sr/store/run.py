"""Read and write a run and its experiments."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tune_sr.errors import InputError
from tune_sr.spec.document import to_yaml
from tune_sr.store import migrations, readable, trial_files
from tune_sr.store.files import Files, LocalFiles, StorageError
from tune_sr.store.records import FORMAT_VERSION, Baseline, CheckpointFile, Costs, Header, Result, TrialRecord
from tune_sr.support.seeds import derive

HEADER, LOCK, LOG = "run.json", "lock.json", "log.txt"
_TOP_LEVEL = re.compile(
    r"split\.npz|log\.txt|code|experiments|staging|tensorboard|(baseline|costs|finished|written)\.json|"
    + readable.NAMES.pattern
)
_EXPERIMENT = re.compile(r"round_(\d+)(?:\.replicate_(\d+))?(?:\.([a-z_]+)\.after_(\d+))?")


def default_location(space: object) -> str:
    return str(Path("runs", Path(space).stem if isinstance(space, str | os.PathLike) else "space"))


def log_line(text: str) -> bytes:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n".encode(errors="replace")


def open_files(location: str | os.PathLike[str]) -> Files:
    text = os.fspath(location)
    if text.startswith("s3://"):
        from tune_sr.store.s3_files import S3Files  # botocore is slow to import

        return S3Files(text)
    if "://" in text:
        raise InputError(
            f"{text.partition('://')[0]}:// is not supported. A run is a folder or an s3:// URI."
        )
    return LocalFiles(Path(text))


class Run:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.files: Files = open_files(location)

    @property
    def location(self) -> str:
        return self.files.location

    def header(self) -> Header | None:
        header = self.files.read_json(HEADER)
        if header is None:
            return None
        version = header.get("format_version") if isinstance(header, dict) else None
        if not isinstance(version, int):
            raise InputError(f"{self.location}/run.json was not written by tune_sr. Name another folder.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.location} has the format version {version}, which is newer than this tune_sr's "
                f"({FORMAT_VERSION}). Upgrade tune_sr to open it."
            )
        return self.files.read_record(HEADER, Header, migrations.upgraded_header)

    def save_header(self, header: Header, space_text: str | None) -> None:
        self.files.write_record(HEADER, header)
        if space_text is not None:
            readable.write(self.files, "space.yaml", space_text.encode())

    def space_text(self) -> str:
        """Return the recorded space as YAML. space.yaml may have been edited, or hold a URL's token."""
        header = self.header()
        return to_yaml(header.space.model_dump(mode="json", exclude_none=True)) if header else ""

    def in_the_way(self) -> list[str]:
        """Return the files and folders that a new run would overwrite here."""
        return [name for name in self.files.names("") if _TOP_LEVEL.fullmatch(name)]

    def baseline(self) -> Baseline | None:
        return self.files.read_record("baseline.json", Baseline)

    def save_baseline(self, baseline: Baseline) -> None:
        self.files.write_record("baseline.json", baseline)

    def costs(self) -> Costs | None:
        return self.files.read_record("costs.json", Costs)

    def save_costs(self, costs: Costs) -> None:
        self.files.write_record("costs.json", costs)

    def split(self) -> bytes | None:
        return self.files.read("split.npz")

    def save_split(self, content: bytes) -> None:
        self.files.write("split.npz", content)

    def finished_trials(self) -> list[int] | None:
        """Return each round's number of trials if the search is finished, and else None."""
        return self.files.read_json("finished.json")

    def mark_finished(self, trials: list[int]) -> None:
        self.files.write_json("finished.json", trials)

    def reopen(self) -> None:
        self.files.remove("finished.json")

    def save_table(self, name: str, csv: str) -> None:
        readable.write(self.files, f"{name}.csv", csv.encode(errors="replace"))

    def save_report(self, html: str) -> None:
        readable.write(self.files, "report.html", html.encode(errors="replace"))

    def save_code(self, digest: str, root: Path, names: Iterable[str]) -> None:
        for name in names:
            self.files.upload(root / name, f"code/{digest}/{name}")

    def fetch_code(self, digest: str, names: Iterable[str], target: Path) -> None:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            self.files.download(f"code/{digest}/{name}", target / name)

    def stage(self, key: str, folder: Path) -> None:
        """Put a cache entry where a cluster's nodes can fetch it."""
        for path in folder.iterdir():
            self.files.upload(path, f"staging/{key}/{path.name}")

    def fetch_staged(self, key: str, target: Path) -> None:
        names = [name for name in self.files.names(f"staging/{key}") if not name.startswith(".")]
        if not names:
            raise StorageError(
                f"the decoded data ({key}) is gone from the cache. Run the same command again."
            )
        for name in names:
            self.files.download(f"staging/{key}/{name}", target / name)

    def unstage(self) -> None:
        self.files.remove_folder("staging")

    def read_checkpoint(self, checkpoint: CheckpointFile) -> bytes | None:
        """Return a checkpoint's bytes, or None if the file is missing or damaged."""
        content = self.files.read(checkpoint.file)
        return content if content and hashlib.sha256(content).hexdigest() == checkpoint.sha256 else None

    def experiments(self) -> list["Experiment"]:
        found = [match for name in self.files.names("experiments") if (match := _EXPERIMENT.fullmatch(name))]
        parsed = [Experiment(self, int(m[1]), int(m[2] or 0), m[3], int(m[4] or 0)) for m in found]
        return sorted(parsed, key=lambda one: (one.replicate, one.round, one.control or ""))

    def winners(self) -> list["Winner"]:
        """Return the complete experiments' winners, without the controls of a superseded round winner."""
        winners: list[Winner] = []
        best_trials = {}
        for experiment in self.experiments():  # a round comes before its controls
            winner = experiment.winner()
            if winner is None:
                continue
            place = (experiment.replicate, experiment.round)
            if not experiment.control:
                best_trials[place] = winner.result.trial
            elif best_trials.get(place) != experiment.after:
                continue
            winners.append(winner)
        return winners


@dataclass(frozen=True)
class Experiment:
    """One Tune experiment: a round, or a control for the round's winning trial, whose number is `after`."""

    run: Run
    round: int
    replicate: int = 0
    control: str | None = None
    after: int = 0

    @property
    def is_main(self) -> bool:
        """Whether this is a round of the first replicate, and not a control."""
        return not self.replicate and not self.control

    @property
    def name(self) -> str:
        replicate = f".replicate_{self.replicate}" if self.replicate else ""
        control = f".{self.control}.after_{self.after}" if self.control else ""
        return f"round_{self.round}{replicate}{control}"

    @property
    def title(self) -> str:
        replicate = f"replicate {self.replicate}, " if self.replicate else ""
        control = f", control {self.control}" if self.control else ""
        return f"{replicate}round {self.round}{control}"

    def seed(self, base: int, trial: int) -> int:
        return derive(base, self.replicate, self.round, self.control, trial)

    def _path(self, name: str) -> str:
        return f"experiments/{self.name}/{name}"

    def _trial_stem(self, number: int) -> str:
        return self._path(f"trials/{number:04}")

    def trial(self, number: int) -> TrialRecord | None:
        return trial_files.read(self.run.files, self._trial_stem(number))

    def trials(self) -> list[TrialRecord]:
        names = self.run.files.names(self._path("trials"))
        numbers = sorted(int(match[1]) for name in names if (match := re.fullmatch(r"(\d+)\.json", name)))
        return [record for number in numbers if (record := self.trial(number))]

    def save_trial(self, record: TrialRecord) -> None:
        trial_files.write(self.run.files, self._trial_stem(record.number), record)

    def remove_trial(self, number: int) -> None:
        """Delete the record of a trial that has not begun."""
        self.run.files.remove(f"{self._trial_stem(number)}.json")

    def save_progress(self, record: TrialRecord, *, every_epoch: bool) -> None:
        """Save a running trial that has only gained epochs since it was last saved."""
        trial_files.write_latest(self.run.files, self._trial_stem(record.number), record, every_epoch)

    def trial_log(self, number: int) -> str:
        return self._path(f"logs/trial_{number:04}.txt")

    def winner(self) -> "Winner | None":
        """Return the winner, or None until the experiment is complete."""
        upgrade = partial(migrations.upgraded_result, round_=self.round, read_header=self.run.header)
        result = self.run.files.read_record(self._path("result.json"), Result, upgrade)
        return Winner(self, result) if result else None

    def save_result(self, result: Result) -> None:
        self.run.files.write_record(self._path("result.json"), result)

    def pictures(self) -> bytes | None:
        return self.run.files.read(self._path("events.npz"))

    def save_pictures(self, content: bytes) -> None:
        self.run.files.write(self._path("events.npz"), content)

    def resamples(self) -> bytes | None:
        return self.run.files.read(self._path("resamples.npz"))

    def save_resamples(self, content: bytes) -> None:
        self.run.files.write(self._path("resamples.npz"), content)

    def save_checkpoint(self, number: int, epoch: int, samples: int, content: bytes) -> CheckpointFile:
        """Write a checkpoint under a unique name, so that a worker that outlives its launch harms nothing."""
        name = self._path(f"checkpoints/trial_{number:04}.epoch_{epoch}.{uuid.uuid4().hex[:8]}.pt")
        self.run.files.write(name, content)
        return CheckpointFile(
            file=name, sha256=hashlib.sha256(content).hexdigest(), epoch=epoch, samples=samples
        )

    def remove_checkpoints_except(self, kept: Iterable[CheckpointFile]) -> None:
        files = {checkpoint.file for checkpoint in kept}
        for name in self.run.files.names(self._path("checkpoints")):
            if (path := self._path(f"checkpoints/{name}")) not in files:
                self.run.files.remove(path)


def total_epochs(winners: Sequence["Winner"]) -> int:
    """Sum the epochs that the winners' trials trained for."""
    return sum(winner.result.trained_epochs for winner in winners)


def lineage(chain: Sequence["Winner"], round_: int | None) -> list["Winner"]:
    """Return a round's ancestors, the dense round first, followed by the round itself."""
    return [] if round_ is None else [*lineage(chain, chain[round_].parent), chain[round_]]


@dataclass(frozen=True)
class Winner:
    experiment: Experiment
    result: Result

    @property
    def parent(self) -> int | None:
        """The number of the round that this one started from, or None for round 0."""
        return self.result.goal.parent

    def is_intact(self) -> bool:
        needed = filter(None, (self.result.checkpoint, self.result.rewind_checkpoint))
        return all(self.experiment.run.read_checkpoint(checkpoint) for checkpoint in needed)
