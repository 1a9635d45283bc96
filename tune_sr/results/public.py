"""The object that `tune_sr.load` and `tune_sr.search` return."""

import html
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tune_sr.results import overview
from tune_sr.results.stored import StoredRun
from tune_sr.results.tables import Tables
from tune_sr.store.run import Run

if TYPE_CHECKING:
    import optuna
    from torch import nn


class Results:
    """A run as it stands when a table is first asked for. Load it again to follow a running search."""

    def __init__(self, run: Run, *, trust_code: bool = False) -> None:
        self._stored = StoredRun(run, trust_code=trust_code)
        self._tables = Tables(self._stored)

    def __repr__(self) -> str:
        return f"<tune_sr results of {self._stored.run.location}>"

    def _repr_html_(self) -> str:
        table = overview.rounds_table(self._tables, wide=True).to_html(index=False)
        lines = [overview.verdict(self._tables), *overview.cautions(self._tables)]
        return table + "".join(f"<p>{html.escape(line)}</p>" for line in lines)

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """One row for each complete round."""
        return self._tables.rounds

    @cached_property
    def replicates(self) -> pd.DataFrame:
        """The rounds of every replicate. Replicate 0 is the chain of `rounds`."""
        return self._tables.replicates

    @cached_property
    def controls(self) -> pd.DataFrame:
        """One row for each complete control."""
        return self._tables.controls

    @cached_property
    def trials(self) -> pd.DataFrame:
        """One row for each trial of the rounds."""
        return self._tables.trials

    @cached_property
    def extra_trials(self) -> pd.DataFrame:
        """The trials of the controls and of further replicates."""
        return self._tables.extra_trials

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """One row for each epoch of `trials`."""
        return self._tables.epochs

    @cached_property
    def split(self) -> dict[str, np.ndarray]:
        """The entry numbers, in file order, of the `train`, `validation` and `test` events.

        Entries that `data.cut` removes keep their numbers, and are in no split. A split with files of its own
        is numbered within those files.
        """
        return self._stored.entries_by_split()

    def model(self, round: int | None = None, *, control: str | None = None) -> "nn.Module":
        """Return a round's winner as a plain module in eval mode, with its zeros in place.

        A quantised winner has rounded weights, and hooks that round each layer's input.

        Args:
            round: Counted from 0, the dense network. By default the recommended round.
            control: The winner of this control, such as "narrow", in place of the round's own.
        """
        from tune_sr.training.checkpoint import load_winner

        winner = self._stored.winner(round, control)
        return load_winner(self._stored.models, winner).deployed()

    def study(self, round: int = 0) -> "optuna.Study":
        """Return a copy of a round's trials as an Optuna study, for Optuna's plots and importances.

        Args:
            round: Counted from 0, the dense network.
        """
        from tune_sr.results.studies import study_of

        return study_of(self._stored, round)

    def space(self, round: int | None = None) -> dict[str, Any]:
        """Return a winner's settings as a space without distributions that `tune_sr.search` takes.

        `model` and `training` are the dense winner's, and `pruning.training` holds this round's values.

        Args:
            round: Counted from 0, the dense network. By default the recommended round.
        """
        from tune_sr.results.studies import space_of

        return space_of(self._stored, self._stored.winner(round))
