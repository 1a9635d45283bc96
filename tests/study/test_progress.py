"""What a running search shows: the time that is left, and the best trials."""

import heapq
import io
import re
import sys
from itertools import pairwise

import pytest
from helpers import blobs, search_serially

from tune_sr.cli.progress import Terminal
from tune_sr.spec.settings import Asha
from tune_sr.store.records import Config, Status, TrialRecord
from tune_sr.study.progress.forecast import Forecast
from tune_sr.study.progress.pace import Pace
from tune_sr.study.progress.workload import Workload
from tune_sr.study.space import completed, load_space

EPOCHS, PAUSE = 40, 5.0


def simulated_reports(trials, stack, every, stops, start):
    """Yield (time, trial, epoch, seconds, has_ended) for two workers, whose stacks report every few epochs.

    An epoch takes 0.8 s and 0.2 s for each trial. With `stops`, half of the trials end at each of two rungs.
    """
    workers = [start, start + 0.3]
    for first in range(0, trials, stack):
        now = heapq.heappop(workers)
        lengths = {n: (EPOCHS, 10, 20, 10)[n % 4] if stops else EPOCHS for n in range(first, first + stack)}
        for before, epoch in pairwise(sorted({1, *range(0, max(lengths.values()) + 1, every)})):
            running = [n for n, length in lengths.items() if length >= epoch]
            seconds = (epoch - before) * (0.8 + 0.2 * len(running))
            now += seconds
            yield from (
                (now + 1e-4 * n, n, epoch, seconds / len(running), epoch == lengths[n]) for n in running
            )
        heapq.heappush(workers, now)


@pytest.mark.parametrize(("stack", "every"), [(1, 1), (16, 5)])
@pytest.mark.parametrize("stops", [False, True])
def test_the_time_left_is_right_for_lone_trials_and_for_stacks(tmp_path, stack, every, stops):
    stopping = Asha(name="asha" if stops else "none")
    search, pruning = {"trials": 64, "early_stopping": stopping.name}, {"rounds": 2, "trials": 32}
    space = load_space(blobs(tmp_path, training={"epochs": EPOCHS}, search=search, pruning=pruning))
    forecast, now, estimates, ends = Forecast(completed(space, "mlp"), ()), 0.0, [], []
    for number, trials in enumerate((64, 32, 32)):
        forecast.begin((0, number, None), Workload(trials, EPOCHS, stopping), [], now)
        records, config = {}, Config(model={}, training={"epochs": EPOCHS})
        reports = sorted(simulated_reports(trials, stack, every, stops, now + PAUSE))
        for place, (now, trial, epoch, seconds, has_ended) in enumerate(reports):
            record = records.setdefault(trial, TrialRecord(number=trial, point={}, config=config))
            record.status = Status.COMPLETE if has_ended else Status.RUNNING
            forecast.pace.report(record, epoch, seconds, now)
            if place % 37 == 0 and (left := forecast.time_left(list(records.values()), now)):
                estimates.append((number, now, left))
        ends.append(now)
    assert len(estimates) > 10
    for number, then, left in estimates:
        length = ends[number] - [0, *ends][number]
        assert left.experiment == pytest.approx(ends[number] - then, abs=0.3 * length)
        assert left.search == pytest.approx(ends[-1] + PAUSE - then, abs=0.3 * ends[-1])


def test_the_first_reports_of_a_resumed_stack_give_no_pace():
    pace = Pace(Workload(8, EPOCHS, Asha()), resumed=range(8))
    for number in range(8):
        status = Status.RUNNING if number % 2 else Status.STOPPED
        config = Config(model={}, training={"epochs": EPOCHS})
        pace.report(TrialRecord(number=number, point={}, config=config, status=status), 20, 1, now=number)
    assert not pace.is_known


def test_early_stopping_shortens_the_expected_trial():
    assert Workload(1, 40, Asha()).expected(40) == 40  # it takes three trials to stop one
    assert Workload(10**6, 40, Asha()).expected(40) == pytest.approx(10 + 10 / 2 + 20 / 4, rel=1e-3)
    assert Workload(10**6, 40, Asha()).expected(40, done=10) == pytest.approx(10 + 20 / 2, rel=1e-3)
    assert Workload(4, 40, Asha(name="none"), scout_epochs=3).of_new_trials(4) == 3 * 3 + 40


def test_many_trials_print_few_lines_and_the_log_has_them_all(tmp_path, capsys):
    space = blobs(tmp_path, model="mlp", training={"lr": {"loguniform": [1e-4, 0.1]}}, search={"trials": 20})
    trials = search_serially(space, tmp_path / "run").trials
    printed, log = capsys.readouterr().out, (tmp_path / "run/log.txt").read_text()
    leaders = trials.sort_values("val_accuracy", ascending=False, kind="stable")["trial"][:3].tolist()
    assert list(map(int, re.findall(r"^  trial (\d+)", printed, re.MULTILINE))) == leaders
    assert len(set(re.findall(r"  trial (\d+) +(?:complete|stopped)", log))) == 20
    for text in (printed, log):
        assert re.search(
            r"time left: about \d+ \w+ for the round, \d+ \w+ for the search; best val_acc", text
        )


def test_a_terminal_redraws_its_lines_within_its_width(monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", screen := Screen())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "30")
    with Terminal() as terminal:
        terminal.show(lambda: ["[bold]time left", "x" * 99])
    assert "[bold]time left" in screen.getvalue() and "x" * 29 in screen.getvalue()
    assert "x" * 30 not in screen.getvalue()
