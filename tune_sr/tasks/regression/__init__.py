"""Regression: one or a few numbers for each event, such as its energy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tune_sr.data.inference.discovery import Discovery
from tune_sr.data.selection.request import Roles
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.models.conv import ConvNetSettings
from tune_sr.models.deep_sets import DeepSetsSettings
from tune_sr.models.mlp import PerceptronSettings
from tune_sr.models.settings import BuiltIns
from tune_sr.spec.settings import Mode, Settings
from tune_sr.spec.usercode import Code
from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Json
from tune_sr.tasks.base import Proposal, Task
from tune_sr.tasks.metric import Metric
from tune_sr.tasks.regression.details import METRICS, RegressionDetails

if TYPE_CHECKING:
    from torch import Tensor

    from tune_sr.data.loading.events import Images
    from tune_sr.data.splitting.splits import Splits
    from tune_sr.models.factory import ModelFactory
    from tune_sr.models.losses import ModelWithLoss
    from tune_sr.models.stacking import StackedLoss
    from tune_sr.tasks.figures import Outcome, ReportSection
    from tune_sr.tasks.scorer import Scorer


class Regression(Task):
    roles = Roles(inputs="features", targets="numbers")
    models: ClassVar[BuiltIns] = {
        "mlp": PerceptronSettings,
        "cnn": ConvNetSettings,
        "deep_sets": DeepSetsSettings,
    }
    losses = ("l1", "mse", "huber")
    metrics: ClassVar[Mapping[str, Mode]] = dict.fromkeys((*METRICS, "loss"), "min")
    ideals: ClassVar[Mapping[str, float]] = {"response": 1.0}
    weights_need = ("target_mean", "target_spread", "target_is_log")
    baseline_name = "training mean"
    draws_baseline = False

    def scorer(self, settings: Settings, summary: DataSummary, code: Code) -> "Scorer":
        from tune_sr.tasks.regression.scoring import NumberScorer

        return NumberScorer(self.search_metric(settings, summary), settings, summary, code)

    def stacked_loss(self, trainee: "ModelWithLoss") -> "StackedLoss | None":
        from tune_sr.tasks.regression.stacked import stacked_loss

        return stacked_loss(trainee)

    def propose(self, found: Discovery) -> Proposal | None:
        if found.inputs and found.target and not found.target.has_classes:
            return Proposal(found.inputs, found.target.source)
        return None

    def survey(self, splits: "Splits", summary: DataSummary, settings: Settings) -> DataSummary:
        from tune_sr.tasks.regression.scaling import fit_scaling

        return replace(summary, fitted=fit_scaling(splits, settings, self.search_metric(settings).name))

    def search_metric(self, settings: Settings, summary: DataSummary | None = None) -> Metric:
        """Also watch the loss if there are several targets, since the largest dominates their mean error."""
        has_several = summary is not None and summary.targets.size > 1
        metric = super().search_metric(settings)
        return replace(metric, has_blind_spot=has_several and not settings.search.metric)

    def model_factory(self, settings: Settings, summary: DataSummary, code: Code) -> "ModelFactory":
        from tune_sr.tasks.regression.scaling import Scaling

        return replace(super().model_factory(settings, summary, code), finish=Scaling.of(summary).attach)

    def describe_targets(self, summary: DataSummary) -> str:
        if "target_mean" not in summary.fitted:
            return f"{summary.targets}, learnt without scaling"
        form = "as standardised logarithms" if summary.fitted["target_is_log"][0] else "standardised"
        return f"{summary.targets}, learnt {form}"

    def describe_weights(self, summary: DataSummary) -> str | None:
        if "target_mean" not in summary.fitted:
            return None
        linear = f"output * {summary.fitted['target_spread']} + {summary.fitted['target_mean']}"
        prediction = f"exp({linear})" if summary.fitted["target_is_log"][0] else linear
        return f"These weights give scaled targets. The prediction is {prediction}."

    def outputs(self, summary: DataSummary, returned: "Images") -> tuple["Tensor", ...]:
        assert not isinstance(returned, list)
        return tuple(summary.targets.branches(returned.reshape(-1, summary.targets.size)))

    def predicted_branches(self, summary: DataSummary, outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        plain = [output.reshape(-1) if output[0].size == 1 else output for output in outputs]
        return super().predicted_branches(summary, plain)

    def unit(self, metric: str, settings: Settings) -> str | None:
        if metric in ("mae", "rmse"):
            return settings.data.unit or "the target's unit"
        return "ratio" if metric in METRICS else None

    def further_metrics(self, details: Json) -> Metrics:
        targets = RegressionDetails.model_validate(details).targets
        if len(targets) == 1:
            return {}
        return {f"{name}_{target}": own.metrics[name] for target, own in targets.items() for name in METRICS}

    def report(self, outcome: "Outcome") -> Iterator["ReportSection"]:
        from tune_sr.tasks.regression.figures import response_section

        yield response_section(outcome)


TASK = Regression()
