"""A run and its experiments."""

import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune_sr.errors import InputError
from tune_sr.seeds import derive
from tune_sr.store.files import Files, StorageError, open_files
from tune_sr.store.records import Checkpoint, TrialRecord

FORMAT_VERSION = 1
LOCK = "lock.json"
_TOP_LEVEL = re.compile(
    r"space\.yaml|log\.txt|report\.html|code|experiments|staging|tensorboard|(baseline|costs|finished)\.json"
    r"|(rounds|trials|epochs|controls|replicates|extra_trials)\.csv"
)
_EXPERIMENT = re.compile(r"round_(\d+)(?:\.replicate_(\d+))?(?:\.([a-z_]+)\.after_(\d+))?")


def default_location(space: object) -> str:
    return str(Path("runs", Path(space).stem if isinstance(space, str | os.PathLike) else "space"))


class Run:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.files: Files = open_files(location)

    @property
    def location(self) -> str:
        return self.files.location

    def header(self) -> dict[str, Any] | None:
        """The space, the facts of the data and the code that the run was started with."""
        header = self.files.read_json("run.json")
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
        return header

    def save_header(self, header: dict[str, Any], space_text: str) -> None:
        self.files.write_json("run.json", header | {"format_version": FORMAT_VERSION})
        self.files.write("space.yaml", space_text.encode())

    def in_the_way(self) -> list[str]:
        """What a new run would overwrite here."""
        return [name for name in self.files.names("") if _TOP_LEVEL.fullmatch(name)]

    def note(self, name: str) -> Any:
        """A record about the whole run: 'baseline', 'costs' or 'finished'."""
        return self.files.read_json(f"{name}.json")

    def save_note(self, name: str, value: Any) -> None:
        self.files.write_json(f"{name}.json", value)

    def reopen(self) -> None:
        self.files.remove("finished.json")

    def log(self, text: str) -> None:
        self.files.append(
            "log.txt", f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n".encode(errors="replace")
        )

    def save_table(self, name: str, csv: str) -> None:
        self.files.write(f"{name}.csv", csv.encode(errors="replace"))

    def save_report(self, html: str) -> None:
        self.files.write("report.html", html.encode(errors="replace"))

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
        self.files.remove("staging")

    def board(self, folder: str, name: str) -> str:
        """The name of a TensorBoard event file."""
        return f"tensorboard/{folder}/events.out.tfevents.{name}"

    def read_checkpoint(self, checkpoint: Checkpoint) -> bytes | None:
        """None if it is missing or damaged."""
        content = self.files.read(checkpoint.file)
        return content if content and hashlib.sha256(content).hexdigest() == checkpoint.sha256 else None

    def experiments(self) -> list["Experiment"]:
        found = [match for name in self.files.names("experiments") if (match := _EXPERIMENT.fullmatch(name))]
        parsed = [Experiment(self, int(m[1]), int(m[2] or 0), m[3], int(m[4] or 0)) for m in found]
        return sorted(parsed, key=lambda one: (one.replicate, one.round, one.control or ""))

    def winners(self) -> list[tuple["Experiment", dict[str, Any]]]:
        """The complete experiments and their results, less the controls of winners since beaten."""
        found = [(one, result) for one in self.experiments() if (result := one.result())]
        current = {(one.replicate, one.round, result["trial"]) for one, result in found if not one.control}
        return [
            pair for pair in found if not (e := pair[0]).control or (e.replicate, e.round, e.after) in current
        ]


@dataclass(frozen=True)
class Experiment:
    """One Tune experiment: a round, or a control that answers a round's winner (trial number `after`)."""

    run: Run
    round: int
    replicate: int = 0
    control: str | None = None
    after: int = 0

    @property
    def name(self) -> str:
        replicate = f".replicate_{self.replicate}" if self.replicate else ""
        return f"round_{self.round}{replicate}" + (
            f".{self.control}.after_{self.after}" if self.control else ""
        )

    @property
    def title(self) -> str:
        replicate = f"replicate {self.replicate}, " if self.replicate else ""
        return f"{replicate}round {self.round}" + (f", control {self.control}" if self.control else "")

    def seed(self, base: int, trial: int) -> int:
        return derive(base, self.replicate, self.round, self.control, trial)

    def _path(self, name: str) -> str:
        return f"experiments/{self.name}/{name}"

    def _trial_path(self, number: int) -> str:
        return self._path(f"trials/{number:04}.json")

    def trial(self, number: int) -> TrialRecord | None:
        values = self.run.files.read_json(self._trial_path(number))
        return TrialRecord.from_json(values) if values else None

    def trials(self) -> list[TrialRecord]:
        names = self.run.files.names(self._path("trials"))
        numbers = sorted(int(match[1]) for name in names if (match := re.fullmatch(r"(\d+)\.json", name)))
        return [record for number in numbers if (record := self.trial(number))]

    def save_trial(self, record: TrialRecord) -> None:
        self.run.files.write_json(self._trial_path(record.number), record.to_json())

    def log_trial(self, number: int, text: str) -> None:
        self.run.files.append(self._path(f"logs/trial_{number:04}.txt"), text.encode(errors="replace"))

    def result(self) -> dict[str, Any] | None:
        """The winner and its measurements. An experiment is complete once it has them."""
        return self.run.files.read_json(self._path("result.json"))

    def save_result(self, result: dict[str, Any]) -> None:
        self.run.files.write_json(self._path("result.json"), result)

    def is_intact(self, result: dict[str, Any]) -> bool:
        needed = filter(None, (result["checkpoint"], result["rewind_checkpoint"]))
        return all(self.run.read_checkpoint(Checkpoint(**values)) for values in needed)

    def pictures(self) -> bytes | None:
        return self.run.files.read(self._path("events.npz"))

    def save_pictures(self, content: bytes) -> None:
        self.run.files.write(self._path("events.npz"), content)

    def save_checkpoint(self, number: int, epoch: int, samples: int, content: bytes) -> Checkpoint:
        """Every write has a name of its own, so a worker that outlived its launch can harm nothing."""
        name = self._path(f"checkpoints/trial_{number:04}.epoch_{epoch}.{uuid.uuid4().hex[:8]}.pt")
        self.run.files.write(name, content)
        return Checkpoint(name, hashlib.sha256(content).hexdigest(), epoch, samples)

    def remove_checkpoints_except(self, kept: Iterable[Checkpoint]) -> None:
        files = {checkpoint.file for checkpoint in kept}
        for name in self.run.files.names(self._path("checkpoints")):
            if (path := self._path(f"checkpoints/{name}")) not in files:
                self.run.files.remove(path)
