"""Build pandas tables from a run's records. docs/python.md lists the columns."""

import json
from functools import cached_property

import numpy as np
import pandas as pd

from tune_sr.results.intervals import interval_columns, paired_columns
from tune_sr.results.stored import StoredRun
from tune_sr.results.text import to_csv
from tune_sr.spec.settings import FROM_DENSE, GATE_COSTS
from tune_sr.store.records import Config, Cost, TrialRecord
from tune_sr.store.run import Experiment, Winner, lineage, total_epochs
from tune_sr.support.json_values import Json
from tune_sr.support.limits import dominators

Cells = dict[str, object]  # one row of a table, by column

_COSTS = [name for name in Cost.model_fields if name != "sha256"]
_WINNER_COLUMNS = ("round", "sparsity", "nonzero_weights")


class Tables:
    def __init__(self, stored: StoredRun) -> None:
        self.stored = stored
        self._metric = stored.metric.name
        self._val, self._test = f"val_{self._metric}", f"test_{self._metric}"
        progress = ("round", "trial", "status", "epochs", "best_epoch")
        self._trial_columns = (*progress, self._val, "node", "seconds", "reason")

    @cached_property
    def rounds(self) -> pd.DataFrame:
        table = self._chain(0)
        if self.stored.settings.replicates == 1 or table.empty:
            return table
        groups = self.replicates.groupby("round")
        spread = {"replicates": groups.size()}
        for name in (self._val, self._test):
            spread |= {f"{name}_mean": groups[name].mean(), f"{name}_std": groups[name].std()}
        return table.join(pd.DataFrame(spread), on="round")

    @cached_property
    def replicates(self) -> pd.DataFrame:
        chains = [self._chain(n).assign(replicate=n) for n in range(self.stored.settings.replicates)]
        begun = [chain for chain in chains if len(chain)]
        return leading(pd.concat(begun or chains[:1], ignore_index=True), "replicate")

    @cached_property
    def controls(self) -> pd.DataFrame:
        rows = [self._control_row(winner) for winner in self.stored.winners if winner.experiment.control]
        return leading(pd.DataFrame(rows), "control", "replicate", *_WINNER_COLUMNS, self._val, self._test)

    @cached_property
    def trials(self) -> pd.DataFrame:
        rows = [self._trial_row(one, record) for one, record in self.stored.trials if one.is_main]
        costs = self.stored.settings.search.costs
        table = leading(pd.DataFrame(rows), *self._trial_columns, *costs, "pareto")
        return table.assign(pareto=self._on_the_front(table))

    def _on_the_front(self, trials: pd.DataFrame) -> pd.Series:
        """Mark each round's Pareto-optimal trials, among those that ended with every objective."""
        objectives = trials[[self._val, *self.stored.settings.search.costs]].astype(float)
        objectives[self._val] = objectives[self._val].map(self.stored.metric.score)
        front = pd.Series(False, trials.index)
        for _, own in objectives[trials["status"] != "running"].dropna().groupby(trials["round"]):
            front[own.index] = dominators(own.to_numpy()) == 0
        return front

    @cached_property
    def extra_trials(self) -> pd.DataFrame:
        rows = [
            {"replicate": one.replicate, "control": one.control} | self._trial_row(one, record)
            for one, record in self.stored.trials
            if not one.is_main
        ]
        return leading(pd.DataFrame(rows), "replicate", "control", *self._trial_columns)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        rows = []
        for experiment, record in self.stored.trials:
            if experiment.is_main:
                place = {"round": experiment.round, "trial": record.number}
                rows += [place | row.flat() for row in record.epochs]
        table = pd.DataFrame(rows).drop(columns=["val_seconds", "epoch_seconds"], errors="ignore")
        return leading(table, "round", "trial", "epoch", "train_loss", "val_loss", self._val, "train_seconds")

    def save(self) -> None:
        """Write the tables into the run as CSV files."""
        names = ["rounds", "trials", "epochs"] + ["replicates"] * (self.stored.settings.replicates > 1)
        for name in names + [name for name in ("controls", "extra_trials") if len(getattr(self, name))]:
            self.stored.run.save_table(name, to_csv(getattr(self, name)))

    def _chain(self, replicate: int) -> pd.DataFrame:
        rows = [self._round_row(winner) for winner in self.stored.chain(replicate)]
        first = (*_WINNER_COLUMNS, "trial", "epoch", self._val, self._test, "recommended")
        return leading(pd.DataFrame(rows), *first)

    def _round_row(self, winner: Winner) -> Cells:
        experiment, baseline = winner.experiment, self.stored.baseline
        row = self._winner_row(winner)
        row[f"baseline_{self._val}"] = baseline.val.get(self._metric, np.nan) if baseline else np.nan
        row[f"baseline_{self._test}"] = baseline.test.get(self._metric, np.nan) if baseline else np.nan
        row["parent"] = np.nan if winner.parent is None else winner.parent
        row["selection_bias"] = winner.result.selection_bias
        row["recommended"] = experiment.round == self.stored.recommended(experiment.replicate)
        return row | hyperparameters(winner.result.config)

    def _control_row(self, winner: Winner) -> Cells:
        experiment = winner.experiment
        chain = self.stored.chain(experiment.replicate)
        answered = next(one.result for one in chain if one.experiment.round == experiment.round)
        row: Cells = {"control": experiment.control, "replicate": experiment.replicate}
        row |= self._winner_row(winner)
        row |= paired_columns(f"{self._test}_diff_to_round", self._metric, winner.result, answered)
        return row | hyperparameters(winner.result.config)

    def _winner_row(self, winner: Winner) -> Cells:
        result, cost = winner.result, self.stored.cost(winner)
        dense = self.stored.chain(winner.experiment.replicate)[0].result
        row: Cells = {
            "round": winner.experiment.round,
            "sparsity": result.sparsity,
            "nonzero_weights": result.nonzero_weights,
            "trial": result.trial,
            "epoch": result.epoch,
            "cumulative_epochs": self._cumulative_epochs(winner),
            self._val: result.val[self._metric],
            self._test: result.test.get(self._metric, np.nan),
        }
        row |= interval_columns(self._test, np.array(result.resampled, float))
        row |= paired_columns(f"{self._test}_diff", self._metric, result, dense)
        row |= {name: getattr(result, name) for name in ("parameters", "macs_dense", "macs_effective")}
        row |= {name: result.cost(name) for name in ("bops", *GATE_COSTS)}
        row["unprunable_weights"] = np.nan if result.unprunable is None else sum(result.unprunable.values())
        row |= {name: getattr(cost, name) if cost else result.measured.get(name, np.nan) for name in _COSTS}
        row |= {f"val_{name}": value for name, value in result.val.items()}
        if result.test:
            own, of_dense = (self.stored.task.further_metrics(one.details) for one in (result, dense))
            row |= {f"test_{name}": value for name, value in (result.test | own).items()}
            for name, interval in result.intervals.items():
                if name != self._metric:
                    row[f"test_{name}_diff"] = own[name] - of_dense.get(name, np.nan)
                    row |= {f"test_{name}_{end}": value for end, value in interval}
        return row | self.stored.task.columns(self.stored.summary)

    def _cumulative_epochs(self, winner: Winner) -> int:
        experiment = winner.experiment
        chain = self.stored.chain(experiment.replicate)
        if experiment.control:
            return total_epochs([chain[0], winner] if experiment.control in FROM_DENSE else [winner])
        return total_epochs(lineage(chain, experiment.round))

    def _trial_row(self, experiment: Experiment, record: TrialRecord) -> Cells:
        # What a trial reached before it diverged or failed stays in `epochs`, and does not rank it.
        best = None if record.status.broken else self.stored.metric.best_epoch(record.epochs)
        row: Cells = {
            "round": experiment.round,
            "trial": record.number,
            "status": record.status.value,
            "epochs": record.trained_epochs,
            "best_epoch": best.epoch if best else np.nan,
            self._val: best.val[self._metric] if best else np.nan,
            "node": record.node,
            "seconds": record.seconds,
            "reason": record.reason,
        }
        return row | record.costs | hyperparameters(record.config)


def leading(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return the table with these columns first. They are added if it lacks them."""
    return table.reindex(columns=list(dict.fromkeys([*columns, *table.columns])))


def hyperparameters(config: Config) -> Json:
    flat = config.flat().items()
    return {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in flat}
