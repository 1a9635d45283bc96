"""The search that `init` writes: the sections `model`, `training`, `search` and `pruning`, as YAML.

The ranges were chosen on validation events. docs/init.md explains them, and docs/benchmarks.md measures them.
"""

import math
from itertools import pairwise

from tune_sr.data.statistics.summary import DataSummary
from tune_sr.spec.settings import Settings
from tune_sr.tasks.base import Task

_MOST_COLUMNS = 1000  # of a table
_MOST_CELLS = 200  # of flat arrays that are taken for a table's columns
_MANY_EVENTS = 10_000  # from which wider tables train in larger batches
_LARGE_TABLE = 50_000  # training events, from which a larger network pays
_MANY_OUTPUTS = 10  # classes or targets, beyond which a network must be wider
_USUAL_WORK = 14_000 * 4500  # training events times weights, up to which a table gets the whole search
_USUAL_PARTICLES = 700_000  # training events times padded slots, for which sets train for 30 epochs
_KEPT_WEIGHTS = (64_000, 16_000, 4000, 1000, 500, 250)
_COMMENT_COLUMN = 38

Line = tuple[str, str]  # a line of YAML, and its comment
_GRADUAL: Line = ("  gradual: 0.6", "a round loses its weights over this share of its training")


def recipe(task: Task, settings: Settings, summary: DataSummary) -> str:
    """Return the YAML that follows the `data` section."""
    if _slots(summary) > len(summary.sets) and "deep_sets" in task.models:
        lines = _for_sets(task, settings, summary)
    elif task.default_model(summary) == "mlp" and _is_table(summary):
        lines = _for_a_table(task, settings, summary)
    else:
        lines = _for_images(summary)
    return "".join(f"{text:<{_COMMENT_COLUMN - 2}}  # {why}\n" if why else f"{text}\n" for text, why in lines)


def _is_table(summary: DataSummary) -> bool:
    inputs = summary.inputs
    if summary.tabular:
        return inputs.size <= _MOST_COLUMNS
    return inputs.size <= _MOST_CELLS and all(len(shape) < 2 for shape in inputs.shapes)


def _for_images(summary: DataSummary) -> list[Line]:
    has_cheap_events = summary.tabular and sum(summary.events.values()) > _MANY_EVENTS
    return [
        ("# model: {name: my_model.py:MyNet}", "your own; left out, a built-in one is chosen for the data"),
        ("training:", ""),
        ("  epochs: 10", ""),
        *[("  batch_size: 256", "")] * has_cheap_events,
        ("  lr: {loguniform: [1e-3, 3e-2]}", "any value under model and training may be a distribution"),
        ("search:", ""),
        ("  trials: 6", "for the dense network"),
        ("pruning:", ""),
        ("  sparsity: [0.5, 0.75, 0.875]", "cumulative, one round each"),
        ("  trials: 1", "with the last winner's values: one long trial beats several short ones"),
    ]


def _for_a_table(task: Task, settings: Settings, summary: DataSummary) -> list[Line]:
    """Return a wide search of a small perceptron, which gets shorter as the table gets larger."""
    events, outputs = summary.events["train"], task.output_size(summary)
    widths = [
        128 if events > 10 * _LARGE_TABLE else 64,
        64 if events > _LARGE_TABLE or outputs > _MANY_OUTPUTS else 32,
    ]
    weights = sum(a * b for a, b in pairwise([summary.inputs.size, *widths, outputs]))
    work = max(1.0, events * weights / _USUAL_WORK)
    trials = 48 if work < 1.5 else 32 if work < 3 else 24 if work < 30 else 12
    epochs = max(12, round(60 / math.sqrt(work)))
    kept = [count for count in _KEPT_WEIGHTS if 1.2 * count <= weights]
    penalty = min(10 / events, 3e-3)  # like a prior, it matters less the more events there are
    if summary.classes:
        transforms, dropout = "robust, log", "{uniform: [0, 0.3]}"
    else:  # a regression's precision suffers from a warped input, and from noise
        transforms, dropout = "log, linear", "{choice: [0, 0.1]}"
    metric, tolerance = _metric_and_tolerance(task.search_metric(settings, summary).name, summary)
    return [
        ("model:", "or your own, as in {name: my_model.py:MyNet}"),
        ("  name: mlp", ""),
        (f"  widths: {widths}", ""),
        *[("  standardize: each", "every column has its own scale")] * (not summary.tabular),
        (
            f"  transform: {{choice: [{transforms}]}}",
            "any value under model and training may be a distribution",
        ),
        ("  activation: {choice: [silu, relu]}", "for an FPGA, write relu"),
        (f"  dropout: {dropout}", ""),
        ("training:", ""),
        (f"  epochs: {epochs}", ""),
        (f"  batch_size: {_batch_size(events)}", ""),
        ("  lr: {loguniform: [8e-3, 8e-2]}", ""),
        ("  weight_decay: {loguniform: [1e-4, 1e-1]}", ""),
        (
            f"  l1: {{loguniform: [{_short(penalty / 50)}, {_short(penalty)}]}}",
            "silences useless inputs and units",
        ),
        ("search:", ""),
        (f"  trials: {trials}", "for the dense network"),
        (f"  early_stopping: {{grace: {epochs // 2}}}", "the best penalties look poor at first"),
        *metric,
        ("pruning:", ""),
        (f"  # The rounds keep {', '.join(map(str, kept))} of the {weights} weights.", ""),
        (f"  sparsity: {[_sparsity(count, weights) for count in kept]}", ""),
        _GRADUAL,
        (f"  trials: {trials // 4}", "in each round"),
        *tolerance,
    ]


def _slots(summary: DataSummary) -> int:
    """Return the number of particles that an event has room for, in all of its sets."""
    shapes = dict(zip(summary.inputs.names, summary.inputs.shapes, strict=True))
    return sum(shapes[names[0]][0] for names in summary.sets)


def _for_sets(task: Task, settings: Settings, summary: DataSummary) -> list[Line]:
    """Return a search of `deep_sets`. It has few trials, since a particle costs as much as a row."""
    events = summary.events["train"]
    epochs = round(30 / math.sqrt(events * _slots(summary) / _USUAL_PARTICLES))
    metric, tolerance = _metric_and_tolerance(task.search_metric(settings, summary).name, summary)
    return [
        ("model:", "or your own, as in {name: my_model.py:MyNet}"),
        ("  name: deep_sets", "it ignores the lists' order: if that has a meaning, use mlp"),
        ("  width: 32", ""),
        (f"  depth: {3 if events > _MANY_EVENTS else 2}", "layers for each particle"),
        *[("  transform: {choice: [log, linear]}", "")] * (not summary.classes),
        ("training:", ""),
        (f"  epochs: {min(60, max(8, epochs))}", ""),
        (f"  batch_size: {min(256, max(32, _batch_size(events // 4)))}", ""),
        (
            f"  lr: {{loguniform: {'[8e-3, 4e-2]' if summary.classes else '[3e-3, 3e-2]'}}}",
            "any value under model and training may be a distribution",
        ),
        ("  weight_decay: {loguniform: [1e-2, 3e-1]}", ""),
        ("search:", ""),
        ("  trials: 8", "for the dense network"),
        *metric,
        ("pruning:", ""),
        ("  sparsity: [0.5, 0.75, 0.875]", "cumulative, one round each"),
        _GRADUAL,
        ("  trials: 2", "in each round"),
        *tolerance,
    ]


def _metric_and_tolerance(default_metric: str, summary: DataSummary) -> tuple[list[Line], list[Line]]:
    """Return lines for `search` and for `pruning`. Two classes get the AUC, as accuracy is noisier."""
    why = "how far the recommended round may trail the dense one, relatively"
    if not summary.classes:
        return [], []
    if default_metric == "roc_auc":  # naming it would switch off the safeguards for rare classes
        return [], [("  tolerance: 0.002", why)]
    if len(summary.classes) == 2 and min(summary.fitted["validation_classes"]) > 0:
        return [("  metric: roc_auc", "")], [("  tolerance: 0.002", why)]
    return [], [("  tolerance: 0.01", why)]


def _batch_size(events: int) -> int:
    """Return a power of two that gives an epoch enough steps, and no needless ones."""
    if events > _LARGE_TABLE:
        return 512 if events < 10 * _LARGE_TABLE else 1024
    return min(256, max(16, 2 ** (events // 16).bit_length() // 2))


def _sparsity(kept: int, weights: int) -> float:
    """Return a sparsity with few digits that leaves exactly this many weights."""
    rounded = (round(1 - kept / weights, digits) for digits in range(1, 16))
    return next(value for value in rounded if weights - round(value * weights) == kept)


def _short(number: float) -> str:
    return f"{number:.0e}".replace("e-0", "e-")
