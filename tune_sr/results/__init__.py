"""A run's tables, logs and report. Opening them needs neither Ray nor torch."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from tune_sr.data.facts import Facts
from tune_sr.errors import InputError, listing
from tune_sr.results import tables
from tune_sr.results.text import to_csv
from tune_sr.spec.settings import Settings
from tune_sr.store.records import Checkpoint, TrialRecord
from tune_sr.store.run import Experiment, Run

if TYPE_CHECKING:
    from torch import nn

    from tune_sr.problem import Problem


class Results:
    """A run as it stands when a table is first asked for. Load it again to follow a running search."""

    def __init__(self, run: Run) -> None:
        header = run.header()
        if header is None:
            raise InputError(
                f"{run.location} holds no run. Name the folder that `search` wrote, such as runs/space."
            )
        self._run, self._header = run, header
        self._settings, self._facts = (
            Settings.model_validate(header["space"]),
            Facts.from_json(header["facts"]),
        )

    def __repr__(self) -> str:
        return f"<tune_sr results of {self._run.location}>"

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row for each complete round."""
        return tables.with_spread(self._chain(0), self.replicates, self._settings)

    @cached_property
    def replicates(self) -> pd.DataFrame:
        """The rounds of every replicate. Replicate 0 is the chain of `rounds`."""
        chains = [self._chain(n).assign(replicate=n) for n in range(self._settings.replicates)]
        return tables.leading(
            pd.concat([c for c in chains if len(c)] or chains[:1], ignore_index=True), "replicate"
        )

    @cached_property
    def controls(self) -> pd.DataFrame:
        """One row for each complete control."""
        return tables.controls(self._winners, self._settings, self._costs)

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial of the rounds."""
        return tables.trials([pair for pair in self._records if _is_main(pair[0])], self._settings)

    @cached_property
    def extra_trials(self) -> pd.DataFrame:
        """The trials of the controls and of further replicates."""
        return tables.trials(
            [pair for pair in self._records if not _is_main(pair[0])], self._settings, extra=True
        )

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """One row for each epoch of `trials`."""
        return tables.epochs([pair for pair in self._records if _is_main(pair[0])], self._settings)

    def model(self, round: int | None = None) -> "nn.Module":
        """A round's winner, by default the recommended one: a plain module in eval mode, zeros in place."""
        _, result = self._winner(round)
        return self._problem.load(result["config"]["model"], Checkpoint(**result["checkpoint"])).model

    @cached_property
    def _problem(self) -> "Problem":
        from tune_sr.problem import Problem

        return Problem.of_run(self._run, self._header)

    @cached_property
    def _winners(self) -> list[tuple[Experiment, dict[str, Any]]]:
        return self._run.winners()

    @cached_property
    def _records(self) -> list[tuple[Experiment, TrialRecord]]:
        return [
            (experiment, record) for experiment in self._run.experiments() for record in experiment.trials()
        ]

    @cached_property
    def _costs(self) -> dict[str, Any]:
        return self._run.note("costs") or {}

    @cached_property
    def _baseline(self) -> dict[str, Any]:
        return self._run.note("baseline") or {}

    @cached_property
    def _finished(self) -> bool:
        return self._run.note("finished") is not None

    def _chain_winners(self, replicate: int = 0) -> list[tuple[Experiment, dict[str, Any]]]:
        return [pair for pair in self._winners if pair[0].replicate == replicate and not pair[0].control]

    def _chain(self, replicate: int) -> pd.DataFrame:
        return tables.rounds(self._chain_winners(replicate), self._settings, self._baseline, self._costs)

    def _winner(self, number: int | None) -> tuple[Experiment, dict[str, Any]]:
        chain = {experiment.round: (experiment, result) for experiment, result in self._chain_winners()}
        if not chain:
            raise InputError(f"{self._run.location} has no complete round yet. Let the search finish one.")
        if number is None:
            number = tables.recommended(list(chain.values()), self._settings)
        if number not in chain:
            raise InputError(
                f"{self._run.location} has no round {number}. Its complete rounds are: {listing(chain)}."
            )
        return chain[number]

    def _save_tables(self) -> None:
        for name in ("rounds", "trials", "epochs"):
            self._run.save_table(name, to_csv(getattr(self, name)))
        wanted = {
            "controls": len(self.controls),
            "replicates": self._settings.replicates > 1,
            "extra_trials": len(self.extra_trials),
        }
        for name in filter(wanted.get, wanted):
            self._run.save_table(name, to_csv(getattr(self, name)))


def _is_main(experiment: Experiment) -> bool:
    return not experiment.replicate and not experiment.control
