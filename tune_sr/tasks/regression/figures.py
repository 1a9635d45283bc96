"""A regressor's part of the report."""

from collections.abc import Iterator

import numpy as np

from tune_sr.support.plot_style import GREY, Panel, legend, panel
from tune_sr.tasks.figures import Outcome, ReportSection
from tune_sr.tasks.regression.details import RegressionDetails

_MOST_TARGETS = 6


def response_section(outcome: Outcome) -> ReportSection:
    note = f"On the {outcome.held_out} events, in bins of equal counts. Bars are standard errors."
    return ReportSection("Response and resolution", _panels(outcome), note)


def _panels(outcome: Outcome) -> Iterator[Panel]:
    targets = RegressionDetails.model_validate(outcome.rounds[0].details).targets
    unit = f" [{outcome.settings.data.unit}]" if outcome.settings.data.unit else ""
    for number, target in enumerate(list(targets)[:_MOST_TARGETS]):
        is_relative = targets[target].is_relative
        compared = "predicted / true" if is_relative else "predicted − true"
        for kind, statistic in (("response" if is_relative else "bias", "mean"), ("resolution", "spread")):
            caption = f"{kind.capitalize()} of {target} against its true value."
            label = f"{statistic} of {compared}{'' if is_relative else unit}"
            made, axes = panel(f"{kind}_{number}", caption, f"true {target}{unit}", label)
            for series in outcome.series(baseline=False):
                bins = RegressionDetails.model_validate(series.details).targets[target].bins
                spread, events = np.array([(one.spread, one.events) for one in bins], float).T
                errors = spread / np.sqrt(np.maximum(events, 1) * (1 if statistic == "mean" else 2))
                values = [getattr(one, statistic) for one in bins]
                axes.errorbar([one.truth for one in bins], values, errors, **series.style)
            if statistic == "mean":
                axes.axhline(float(is_relative), color=GREY, linewidth=0.7)
            else:
                axes.set_ylim(bottom=0)
            legend(axes)
            yield made
