"""Tell the user how many events pass the cuts, what they weigh, and what is left out."""

from dataclasses import replace

import numpy as np

from tune_sr.data.decoding.labels import UNCLEAR
from tune_sr.data.selection.pairs import Pair
from tune_sr.data.selection.request import Request
from tune_sr.data.storage.cache import cached
from tune_sr.errors import listing

_MOST_CLASSES = 20


def cutflow(pairs: dict[str, Pair]) -> list[str]:
    lines = []
    for name, pair in pairs.items():
        sample = "" if name == "main" else f" of data.{name}"
        if pair.kept is not None:
            lines.append(f"Cut:     {len(pair.kept):,} events{sample} before, {len(pair.inputs):,} after")
        first = pair.file_sets[0]
        if first.name:
            lines += _by_sample(pair)
        elif pair.kept is not None and first.targets and first.targets.role == "labels":
            lines += _by_class(first.targets, pair)
        if pair.weights is not None:
            weights = pair.weights.column
            effective = weights.sum() ** 2 / max(weights @ weights, 1e-300)
            lines.append(
                f"Weights: those{sample} sum to {weights.sum():.6g}, {np.mean(weights < 0):.1%} are "
                f"negative, and they are worth {effective:,.0f} unweighted events"
            )
        if pair.inputs.passed_over:
            lines.append(
                f"Passed:  over {listing(pair.inputs.passed_over, 10)}{sample}: a wildcard takes no event "
                "number, index, weight or extra. To use one as an input, write its whole name"
            )
        for side, events in (("inputs", pair.inputs), ("targets", pair.targets)):
            if events.dropped.outside:
                share = events.dropped.percentage
                lines.append(f"Dropped: {share} of the energy of the {side}{sample} lies outside the image")
    return lines


def _by_sample(pair: Pair) -> list[str]:
    lines, start = [], 0
    for one in pair.file_sets:
        tree = f" of the tree {one.tree}" if one.tree else ""
        line = f"Sample:  {one.name}: {one.entries:,} events{tree}"
        line += "" if one.kept is None else f" before the cut, {one.events:,} after"
        if pair.weights is not None:
            total = pair.weights.column[start : start + one.events].sum()
            line += f", weighted by {1 if one.weight is None else one.weight} to a sum of {total:.6g}"
        lines.append(line)
        start += one.events
    return lines


def _by_class(request: Request, pair: Pair) -> list[str]:
    texts = pair.targets.layout.texts
    labels = cached(replace(request, texts=texts, lenient=True)).column
    lines = []
    for code, count in list(zip(*np.unique(labels, return_counts=True), strict=True))[:_MOST_CLASSES]:
        title = "no class" if code == UNCLEAR else f"class {texts[code] if texts else code}"
        lines.append(f"         {title}: {count:,} before, {np.sum(pair.targets.column == code):,} after")
    return lines
