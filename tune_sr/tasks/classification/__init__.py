"""Classification. Models, losses and metrics see class indices; users' codes come back in predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tune_sr.data.discover import Discovery
from tune_sr.data.select import Roles
from tune_sr.data.summary import DataSummary
from tune_sr.errors import InputError, listing
from tune_sr.models.conv import ConvNetSettings
from tune_sr.models.mlp import PerceptronSettings
from tune_sr.models.settings import BuiltIns
from tune_sr.spec.settings import Mode, Settings
from tune_sr.spec.usercode import Code
from tune_sr.tasks.base import Proposal, Task

if TYPE_CHECKING:
    from torch import Tensor

    from tune_sr.data.events import Images
    from tune_sr.data.splits import Splits
    from tune_sr.tasks.figures import Outcome, ReportSection
    from tune_sr.tasks.scorer import Scorer

MAX_CLASSES = 10_000


class Classification(Task):
    roles = Roles(inputs="features", targets="labels")
    models: ClassVar[BuiltIns] = {"mlp": PerceptronSettings, "cnn": ConvNetSettings}
    losses = ("cross_entropy",)
    metrics: ClassVar[Mapping[str, Mode]] = {"accuracy": "max", "roc_auc": "max", "loss": "min"}
    baseline_name = "most frequent class"
    draws_baseline = False

    def scorer(self, settings: Settings, summary: DataSummary, code: Code) -> "Scorer":
        from tune_sr.tasks.classification.scoring import ClassScorer

        return ClassScorer(self, settings, summary, code)

    def propose(self, found: Discovery) -> Proposal | None:
        return Proposal(found.images[0].source, found.labels) if found.labels else None

    def survey(self, splits: "Splits", summary: DataSummary) -> DataSummary:
        """The label codes of all splits: a rare class may be missing from the training events."""
        layout = summary.targets
        if layout.size != 1:
            raise InputError(f"the targets {layout} are not one label for each event. Give integer codes.")
        labels = [split.labels(chunk) for split in splits for chunk in split.chunks()]
        codes = np.unique(np.concatenate(labels))
        if not 2 <= len(codes) <= MAX_CLASSES or (codes != np.round(codes)).any():
            raise InputError(
                f"the labels in {layout.names[0]} take the values {listing(codes, 5)}. A classifier needs "
                f"2 to {MAX_CLASSES:,} integer codes. Check data.targets.branch."
            )
        return replace(summary, classes=[int(code) for code in codes])

    def describe_targets(self, summary: DataSummary) -> str:
        return f"{summary.targets}, {len(summary.classes)} classes"

    def output_size(self, summary: DataSummary) -> int:
        return len(summary.classes)

    def output_names(self, summary: DataSummary) -> list[str]:
        return ["probabilities"]

    def outputs(self, summary: DataSummary, returned: "Images") -> tuple["Tensor", ...]:
        assert not isinstance(returned, list)
        return (returned.softmax(1),)

    def describe_outputs(self, summary: DataSummary) -> str:
        return f"probabilities of the classes {summary.classes}"

    def predicted_branches(self, summary: DataSummary, outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
        (probabilities,) = outputs
        codes = np.array(summary.classes)[probabilities.argmax(1)]
        return {summary.targets.names[0]: codes, "probabilities": probabilities}

    def unit(self, metric: str, settings: Settings) -> str | None:
        return "fraction" if metric == "accuracy" else None

    def report(self, outcome: "Outcome") -> Iterator["ReportSection"]:
        from tune_sr.tasks.classification.figures import classes_section

        yield classes_section(outcome)


TASK = Classification()
