"""A classifier's part of the report."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from tune_sr.support.plot_style import GREY, LINES, MARKERS, Panel, legend, logarithmic, panel
from tune_sr.tasks.classification.classes import signal_classes
from tune_sr.tasks.classification.details import ClassDetails
from tune_sr.tasks.figures import Outcome, ReportSection

_MOST_CLASSES = 12


def classes_section(outcome: Outcome) -> ReportSection:
    return ReportSection("Classes", _panels(outcome), f"On the {outcome.held_out} events.")


def _panels(outcome: Outcome) -> Iterator[Panel]:
    rounds = [ClassDetails.model_validate(result.details) for result in outcome.rounds]
    confusions = np.array([details.confusion for details in rounds], float)
    with np.errstate(invalid="ignore"):
        accuracy = confusions.diagonal(axis1=1, axis2=2) / confusions.sum(2)
    signals = signal_classes(outcome.summary, outcome.settings.search.rejection)
    names = outcome.summary.class_names
    losing_most = np.argsort(np.nan_to_num(accuracy[-1] - accuracy[0])).tolist()
    chosen = sorted(losing_most, key=lambda index: index not in signals)[:_MOST_CLASSES]
    shown = {index: names[index] for index in sorted(chosen)}
    yield _accuracy(accuracy, shown)
    yield _confusion(confusions[outcome.recommended], shown, outcome)
    for index in sorted(shown, key=lambda index: index not in signals):
        if str(index) in rounds[0].roc:
            yield _roc(outcome, index, names[index])


def _accuracy(accuracy: np.ndarray, shown: dict[int, int | str]) -> Panel:
    caption = "Accuracy of each class. Pruning often costs one class first."
    made, axes = panel("class_accuracy", caption, "round", "accuracy [fraction]")
    for place, (index, code) in enumerate(shown.items()):
        line = LINES[place % len(LINES)]
        axes.plot(accuracy[:, index], marker=MARKERS[place], linestyle=line, label=f"class {code}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(axes)
    return made


def _confusion(confusion: np.ndarray, shown: dict[int, int | str], outcome: Outcome) -> Panel:
    is_weighted = outcome.summary.mean_weight is not None
    caption = f"Confusion matrix of round {outcome.recommended}, in {'weighted ' * is_weighted}events."
    made, axes = panel("confusion", caption, "predicted class", "true class")
    matrix = confusion[np.ix_(list(shown), list(shown))]
    axes.imshow(matrix, cmap="Blues", aspect="auto", interpolation="none")
    for (row, column), count in np.ndenumerate(matrix):
        colour = "white" if count > matrix.max() / 2 else "black"
        text = format(count, ".3g" if is_weighted else ".0f")
        axes.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
    for set_ticks in (axes.set_xticks, axes.set_yticks):
        set_ticks(range(len(shown)), [str(code) for code in shown.values()])
    numbers = [(shown[true], shown[found], confusion[true, found]) for true in shown for found in shown]
    return replace(made, numbers=pd.DataFrame(numbers, columns=["true", "predicted", "events"]))


def _roc(outcome: Outcome, index: int, code: int | str) -> Panel:
    caption = f"ROC curve of class {code} against the rest."
    made, axes = panel(f"roc_{index}", caption, "efficiency [fraction]", "rejection [1 / fraction]")
    for series in outcome.series(baseline=False):
        curve = ClassDetails.model_validate(series.details).roc[str(index)]
        false, true = np.array(curve.false), np.array(curve.true)
        style = series.styled(marker="", label=f"{series.label}, AUC {curve.auc:.3f}")
        axes.plot(true[false > 0], 1 / false[false > 0], **style)
    point = ClassDetails.model_validate(outcome.rounds[0].details).working_point
    if point and [index] in point.signals:
        axes.axhline(1 / point.rate, color=GREY, linewidth=0.6, label=f"background rate {point.rate:g}")
    logarithmic(axes, "y")
    legend(axes)
    return made
