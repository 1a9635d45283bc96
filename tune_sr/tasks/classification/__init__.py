"""Classification. Models, losses and metrics use class indices, and predictions use the user's labels."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tune_sr.data.decoding.labels import UNCLEAR
from tune_sr.data.inference.discovery import Discovery
from tune_sr.data.selection.request import Roles
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError, listing, suggest
from tune_sr.models.conv import ConvNetSettings
from tune_sr.models.deep_sets import DeepSetsSettings
from tune_sr.models.mlp import PerceptronSettings
from tune_sr.models.settings import BuiltIns
from tune_sr.spec.settings import EFFICIENCY, Mode, Settings
from tune_sr.spec.usercode import Code
from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Json
from tune_sr.tasks.base import Proposal, Task
from tune_sr.tasks.classification.classes import is_imbalanced, named_signals
from tune_sr.tasks.classification.details import ClassDetails
from tune_sr.tasks.classification.working_point import remarks_on, require_enough_events, signal_sets
from tune_sr.tasks.metric import Metric

if TYPE_CHECKING:
    from torch import Tensor

    from tune_sr.data.loading.events import Images
    from tune_sr.data.splitting.splits import Splits
    from tune_sr.models.losses import ModelWithLoss
    from tune_sr.models.stacking import StackedLoss
    from tune_sr.tasks.figures import Outcome, ReportSection
    from tune_sr.tasks.scorer import Scorer

MAX_CLASSES = 10_000
# Validation events outside the largest class. A network that misses a quarter of such events has a chance of
# over 5% to find all of fewer than these.
_FEWEST_RARE = 11


class Classification(Task):
    roles = Roles(inputs="features", targets="labels")
    models: ClassVar[BuiltIns] = {
        "mlp": PerceptronSettings,
        "cnn": ConvNetSettings,
        "deep_sets": DeepSetsSettings,
    }
    losses = ("cross_entropy",)
    metrics: ClassVar[Mapping[str, Mode]] = {
        "accuracy": "max",
        "roc_auc": "max",
        "rejection": "max",
        EFFICIENCY: "max",
        "loss": "min",
    }
    baseline_name = "most frequent class"
    draws_baseline = False

    def scorer(self, settings: Settings, summary: DataSummary, code: Code) -> "Scorer":
        from tune_sr.tasks.classification.efficiency import EfficiencyScorer
        from tune_sr.tasks.classification.scoring import ClassScorer

        kind = ClassScorer if settings.search.rate is None else EfficiencyScorer
        return kind(self.search_metric(settings, summary), settings, summary, code)

    def stacked_loss(self, trainee: "ModelWithLoss") -> "StackedLoss | None":
        from tune_sr.tasks.classification.stacked import stacked_loss

        return stacked_loss(trainee)

    def propose(self, found: Discovery) -> Proposal | None:
        if found.inputs and found.target and found.target.has_classes:
            return Proposal(found.inputs, found.target.source)
        return None

    def survey(self, splits: "Splits", summary: DataSummary, settings: Settings) -> DataSummary:
        """Find and count the classes in all splits, since a rare one may be missing from training."""
        layout = summary.targets
        if layout.size != 1:
            raise InputError(f"the targets {layout} are not one label for each event. Give integer codes.")
        labels = [split.all_labels() for split in splits]
        codes = np.unique(np.concatenate(labels))
        if not 2 <= len(codes) <= MAX_CLASSES or (codes != np.round(codes)).any():
            raise InputError(
                f"the labels in {layout.names[0]} take the values {listing(codes, 5)}. A classifier needs "
                f"2 to {MAX_CLASSES:,} integer codes. Check data.targets.branch."
            )
        indices = [np.searchsorted(codes, own) for own in labels]
        fitted = {
            f"{name}_classes": np.bincount(own, minlength=len(codes)).tolist()
            for name, own in zip(splits._fields, indices, strict=True)
        }
        sums = np.bincount(indices[0], splits.train.all_weights(), len(codes))
        fitted["class_shares"] = (sums / sums.sum()).tolist()
        can_rank = (np.bincount(indices[1], splits.validation.all_weights()) > 0).sum() > 1
        if not can_rank and settings.search.metric in ("roc_auc", "rejection"):
            raise InputError(
                f"search.metric: {settings.search.metric} needs validation events of two classes, each with "
                "weights that sum to more than zero. Add events, or raise data.split.validation."
            )
        is_uneven = is_imbalanced(sums) or is_imbalanced(np.bincount(indices[0]))
        fitted["imbalanced"] = [float(can_rank and is_uneven)]
        summary = replace(summary, classes=[int(code) for code in codes])
        fitted["signal_classes"] = named_signals(summary.class_names)
        summary = replace(summary, fitted=summary.fitted | fitted)
        signal, names = settings.search.rejection.signal, list(map(str, summary.class_names))
        if signal is not None and str(signal) not in names:
            raise InputError(
                f"search.rejection.signal: there is no class '{signal}'. {suggest(signal, names)}"
            )
        if rate := settings.search.rate:
            named = zip(splits._fields[1:], indices[1:], splits[1:], strict=True)
            held_out = {name: (own, split.all_weights()) for name, own, split in named if len(split)}
            require_enough_events(rate, signal_sets(summary, settings.search.rejection), held_out)
        return summary

    def search_metric(self, settings: Settings, summary: DataSummary | None = None) -> Metric:
        """Default to the AUC for imbalanced classes, where accuracy rewards ignoring the rare ones.

        An AUC may be perfect although a network gives no event the rare label. The loss notices that.
        """
        metric = super().search_metric(settings)
        if settings.search.rate is None and (metric.code or "").endswith(f":{EFFICIENCY}"):
            metric = replace(metric, name=EFFICIENCY)  # without a rate, no built-in metric has that name
        elif metric.name == EFFICIENCY:  # it takes few values, and often reaches 1
            metric = replace(metric, ties_by_loss=True)
        if summary is None or summary.fitted.get("imbalanced") != [1]:
            return metric
        if not settings.search.metric:
            counts = summary.fitted["validation_classes"]
            are_few = sum(counts) - max(counts) < _FEWEST_RARE
            metric = Metric("roc_auc", "max", has_blind_spot=True, rests_on_few_events=are_few)
        return replace(metric, ties_by_loss=True)

    def cautions(self, summary: DataSummary) -> list[str]:
        found = []
        for split, events in summary.events.items():
            counts = zip(summary.class_names, summary.fitted.get(f"{split}_classes", []), strict=False)
            absent = [name for name, count in counts if not count]
            if events and absent:
                found.append(f"the {split} split has no event of the class {listing(absent, 10)}.")
        spellings = defaultdict(list)
        for name in map(str, summary.class_names):
            spellings[unicodedata.normalize("NFKC", name).casefold().strip(" .")].append(name)
        for names in spellings.values():
            if len(names) > 1:
                found.append(
                    f"the labels {listing(map(ascii, names))} are spelt nearly alike, "
                    "and count as different classes."
                )
        return found

    def describe_targets(self, summary: DataSummary) -> str:
        return f"{summary.targets}, {len(summary.classes)} classes: {listing(summary.class_names, 10)}"

    def output_size(self, summary: DataSummary) -> int:
        return len(summary.classes)

    def output_names(self, summary: DataSummary) -> list[str]:
        return ["probabilities"]

    def outputs(self, summary: DataSummary, returned: "Images") -> tuple["Tensor", ...]:
        from tune_sr.tasks.classification.scoring import logits_of

        assert not isinstance(returned, list)
        # The reshaping is for a model that squeezes away the axis of a lone event.
        return (logits_of(returned).reshape(-1, len(summary.classes)).softmax(1),)

    def describe_outputs(self, summary: DataSummary) -> str:
        return f"probabilities of the classes {summary.class_names}"

    def predicted_branches(self, summary: DataSummary, outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        (probabilities,) = outputs
        codes = np.array(summary.class_names)[probabilities.argmax(1)]
        codes[np.isnan(probabilities).any(1)] = "" if summary.targets.texts else UNCLEAR
        return {summary.targets.names[0]: codes, "probabilities": probabilities}

    def unit(self, metric: str, settings: Settings) -> str | None:
        return "fraction" if metric == "accuracy" or (metric == EFFICIENCY and settings.search.rate) else None

    def further_metrics(self, details: Json) -> Metrics:
        return {"rejection": ClassDetails.model_validate(details).rejection}

    def remarks(self, summary: DataSummary, details: Json) -> list[str]:
        found = ClassDetails.model_validate(details)
        remarks = remarks_on(found.working_point, summary) if found.working_point else []
        if found.rejection_is_limit:
            remarks.append("The rejection is a lower limit: too few background events pass to measure it.")
        return remarks

    def report(self, outcome: "Outcome") -> Iterator["ReportSection"]:
        from tune_sr.tasks.classification.figures import classes_section

        yield classes_section(outcome)


TASK = Classification()
