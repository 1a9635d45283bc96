"""Run `evaluate`: score a run's rounds on new events."""

import sys
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from tune_sr.errors import InputError, listing, printable
from tune_sr.predict.evaluation import evaluation_table
from tune_sr.predict.new_files import NewEvents, NewFiles, open_events, sample_in
from tune_sr.predict.scale_check import refuse_other_scales, refuse_other_target_scales
from tune_sr.results import text
from tune_sr.results.overview import metric_value, with_interval
from tune_sr.results.stored import StoredRun
from tune_sr.spec.paths import expand
from tune_sr.store.run import Run

_BINS = 5


def main(arguments: Namespace) -> None:
    stored = StoredRun(Run(arguments.run), trust_code=arguments.trust_code)
    numbers = arguments.round or [winner.experiment.round for winner in stored.chain()] or [0]
    winners = [stored.winner(number) for number in dict.fromkeys(numbers)]
    if arguments.edges and not arguments.bin:
        raise InputError("--edges needs the branch that they are about. Add --bin BRANCH.")
    if arguments.edges and (len(arguments.edges) < 2 or not (np.diff(arguments.edges) > 0).all()):
        raise InputError("--edges: give two or more rising numbers.")
    files = _files(arguments)
    sample = sample_in(stored, files)
    sources = [(one.files, one.tree) for one in (sample.samples or {}).values()]
    if not arguments.any_scale:  # before the cut, which is in the run's unit
        for paths, tree in sources or [(files.inputs, files.tree)]:
            refuse_other_scales(stored, paths, tree)
    new = open_events(stored, sample, arguments.bin)
    if not arguments.any_scale:
        refuse_other_target_scales(stored, new.split)
    bounds = None if new.binned is None else list(pairwise(arguments.edges or [])) or _bounds(new.binned)
    table = evaluation_table(stored, winners, new, bounds)
    if table.empty:
        raise InputError(f"--edges: no event's {arguments.bin} lies between them.")
    print(text.to_csv(table) if arguments.csv else _summary(stored, table, arguments.bin), end="")
    for note in _notes(stored, new, table):
        print(printable(note), file=sys.stderr if arguments.csv else sys.stdout)


def _files(arguments: Namespace) -> NewFiles:
    if not (arguments.input or arguments.sample):
        raise InputError("name the files to score with --input FILE, or with --sample NAME=FILE.")
    samples = []
    for given in arguments.sample:
        name, _, pattern = given.partition("=")
        if not pattern:
            raise InputError(f"--sample: write NAME=FILE, not '{given}'.")
        samples.append((name, expand([pattern], Path.cwd())))
    targets = expand(arguments.target, Path.cwd()) if arguments.target else None
    return NewFiles(expand(arguments.input or [], Path.cwd()), targets, samples, arguments.tree)


def _bounds(values: np.ndarray) -> list[tuple[float, float]]:
    """Return a bin for each value if there are few, and otherwise bins with equal numbers of events."""
    distinct = np.unique(values).tolist()
    if len(distinct) <= 2 * _BINS:
        return [(value, value) for value in distinct]
    return list(pairwise(np.unique(np.quantile(values, np.linspace(0, 1, _BINS + 1))).tolist()))


def _summary(stored: StoredRun, table: pd.DataFrame, branch: str | None) -> str:
    metric, lines = stored.metric.name, []
    for _, row in table.iterrows():
        line = {"round": f"{row['round']:.0f}", "nonzero weights": f"{row['nonzero_weights']:,.0f}"}
        if branch:
            line[branch] = " to ".join(dict.fromkeys(f"{row[end]:.6g}" for end in ("bin_low", "bin_high")))
            line["events"] = f"{row['events']:,.0f}"
        line[metric] = with_interval(row, metric)
        line["minus dense"] = with_interval(row, f"{metric}_diff", "+") if row["round"] else ""
        line[stored.task.baseline_name] = metric_value(row[f"baseline_{metric}"])
        for name in stored.task.ideals:
            if name != metric and name in table and table[name].notna().any():
                line[name] = with_interval(row, name)
        lines.append(line)
    return (
        f"{text.to_plain(pd.DataFrame(lines))}\n\nBrackets are 95% bootstrap intervals. "
        "--csv has every metric.\n"
    )


def _notes(stored: StoredRun, new: NewEvents, table: pd.DataFrame) -> list[str]:
    data, summary, split, events = stored.settings.data, stored.summary, new.split, len(new.split)
    cut = f" that pass the run's cut, {data.cut}" if data.cut else ""
    notes = [f"Scored on {events:,} events{cut}{', by their weights' if split.is_weighted else ''}."]
    if new.seen.trained or new.seen.validated:
        notes.append(
            f"Left out {new.seen.trained:,} events that the run was trained on, "
            f"and {new.seen.validated:,} that it chose its winners by."
        )
    if not new.seen.is_known:
        notes.append(
            "Warning: this run is from an earlier release, and its data files have changed or gone. "
            "So the events that it was trained on could not be left out."
        )
    if outside := events - table.groupby("round")["events"].sum().iloc[0]:
        notes.append(f"{outside:,} of them lie outside the edges.")
    present = set(split.all_labels().tolist()) if summary.classes else set()
    classes = zip(summary.classes, summary.class_names, strict=True)
    if absent := [name for code, name in classes if code not in present]:
        notes.append(
            f"Warning: there is no event of the class {listing(absent, 10)}, "
            "so the scores do not compare with the run's."
        )
    has_rate = stored.settings.search.rate is not None
    if table[stored.metric.name].isna().any():
        notes.append(
            "A score is blank where it is not defined, as for one class alone, "
            f"{'too little background for search.rate, ' * has_rate}or weights that sum to zero or less."
        )
    if has_rate and "bin_low" in table:
        notes.append("Each bin has its own cut, which search.rate of that bin's background passes.")
    return notes
