"""Super-resolution: predict an event's fine image from its coarse image."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

from tune_sr.data.inference.discovery import Discovery, ImageSet, smallest_factor
from tune_sr.data.layout import blocks
from tune_sr.data.selection.request import Roles
from tune_sr.data.statistics.summary import DataSummary
from tune_sr.errors import InputError
from tune_sr.models.residual import ResidualSettings
from tune_sr.models.settings import BuiltIns
from tune_sr.models.shares import SharesSettings
from tune_sr.models.splits import SplitsSettings
from tune_sr.spec.data import name_shorthand
from tune_sr.spec.document import Mistake
from tune_sr.spec.settings import Mode, Plots, Settings
from tune_sr.spec.space import draws, training_sections
from tune_sr.spec.usercode import Code
from tune_sr.store.records import Metrics
from tune_sr.support.json_values import Json
from tune_sr.tasks.base import Proposal, Task
from tune_sr.tasks.super_resolution.details import (
    CLASSIFIER_AUC,
    ENERGY_RESPONSE,
    FEWEST_TO_CLASSIFY,
    PEAKS_FOUND,
    PHYSICS_METRICS,
    RESOLVED,
    ShowerDetails,
    copied_names,
)
from tune_sr.tasks.super_resolution.remarks import describe_calibration, remarks_on

if TYPE_CHECKING:
    from tune_sr.data.splitting.splits import Splits
    from tune_sr.tasks.figures import BoardImage, Outcome, ReportSection
    from tune_sr.tasks.scorer import Scorer

_LIKELIHOOD = "likelihood"
_LIKELIHOOD_TOLERANCE = 0.002
_UNITS = {
    "misplaced_energy": "fraction",
    RESOLVED: "fraction",
    ENERGY_RESPONSE: "ratio",
    PEAKS_FOUND: "fraction",
    "centroid_error": "cells",
    "width_error": "cells",
}


class SuperResolution(Task):
    roles = Roles(inputs="coarse", targets="fine")
    models: ClassVar[BuiltIns] = {"shares": SharesSettings, "cnn": ResidualSettings, "splits": SplitsSettings}
    losses = ("l1", "mse", "huber", _LIKELIHOOD)
    metrics: ClassVar[Mapping[str, Mode]] = {
        **dict.fromkeys(("misplaced_energy", "loss", RESOLVED, *PHYSICS_METRICS, CLASSIFIER_AUC), "min"),
        PEAKS_FOUND: "max",
    }
    ideals: ClassVar[Mapping[str, float]] = {CLASSIFIER_AUC: 0.5}
    baseline_name = "even split"

    def scorer(self, settings: Settings, summary: DataSummary, code: Code) -> "Scorer":
        from tune_sr.tasks.super_resolution.drawn import DrawnScorer
        from tune_sr.tasks.super_resolution.scoring import ImageScorer

        kind = DrawnScorer if self._samplers(settings) else ImageScorer
        return kind(self.search_metric(settings, summary), settings, summary, code)

    def _model_names(self, settings: Settings) -> set[str]:
        models = (name_shorthand(draw.values) or {} for draw in draws(settings.model, ("model",)))
        return {str(model.get("name")) for model in models}

    def _samplers(self, settings: Settings) -> set[str]:
        return self._model_names(settings) & {name for name, kind in self.models.items() if kind.is_sampler}

    def default_loss(self, settings: Settings) -> str:
        return _LIKELIHOOD if self._samplers(settings) else super().default_loss(settings)

    def default_metric(self, settings: Settings) -> str:
        return "loss" if self._samplers(settings) else super().default_metric(settings)

    def default_tolerance(self, settings: Settings) -> float:
        """Tighten the tolerance for a likelihood, most of which is the showers' own randomness."""
        is_likelihood = self._samplers(settings) and self.search_metric(settings).name == "loss"
        return _LIKELIHOOD_TOLERANCE if is_likelihood else super().default_tolerance(settings)

    def check(self, settings: Settings) -> None:
        samplers = self._samplers(settings)
        if samplers and samplers != self._model_names(settings):
            raise Mistake(
                ("model",),
                f"{min(samplers)} trains by its likelihood, which the others lack. Search it apart, "
                f"and compare the runs by {CLASSIFIER_AUC}.",
            )
        for key, section in training_sections(settings).items():
            for values, locate in draws(section, key):
                if samplers and values.get("loss") not in (None, _LIKELIHOOD):
                    problem = f"{min(samplers)} trains by its likelihood alone. Remove 'loss'."
                    raise Mistake(locate(("loss",)), problem)
                if not samplers and values.get("loss") == _LIKELIHOOD:
                    problem = "needs a model that draws its showers. Use model.name: splits."
                    raise Mistake(locate(("loss",)), problem)

    def propose(self, found: Discovery) -> Proposal | None:
        if found.target and found.target.is_stated:
            return None
        if len(found.images) == 1:
            return _from_fine_images(found.images[0])
        if len(found.images) != 2:
            return None
        coarse, fine = found.images
        if blocks(coarse.layout, fine.layout) is None:
            raise InputError(
                f"{coarse.layout} and {fine.layout} do not nest. Write the space by hand: "
                "a flat list needs its `shape`, and grids without a whole ratio need your own model."
            )
        return Proposal(coarse.source, fine.source)

    def survey(self, splits: "Splits", summary: DataSummary, settings: Settings) -> DataSummary:
        from tune_sr.data.statistics.marked_targets import refuse_marked_targets
        from tune_sr.tasks.super_resolution.survey import survey_showers

        refuse_marked_targets(splits, self.roles.targets)
        if settings.search.metric == CLASSIFIER_AUC and len(splits.validation) < FEWEST_TO_CLASSIFY:
            raise InputError(
                f"search.metric: {CLASSIFIER_AUC} needs {FEWEST_TO_CLASSIFY} validation events, and there "
                f"are {len(splits.validation)}. Add events, or raise data.split.validation."
            )
        return survey_showers(splits.train, summary, settings.data)

    def describe_targets(self, summary: DataSummary) -> str:
        return f"{summary.targets}{describe_calibration(summary)}"

    def default_model(self, summary: DataSummary) -> str:
        return "cnn" if SharesSettings.objection(summary) else "shares"

    def unit(self, metric: str, settings: Settings) -> str | None:
        if settings.data.cylinder is not None and _UNITS.get(metric) == "cells":
            return "mm"
        if metric != "loss":
            return _UNITS.get(metric)
        of_losses = {"l1": settings.data.cell_unit, "mse": f"{settings.data.cell_unit}²", _LIKELIHOOD: "nats"}
        return of_losses.get(str(settings.training.get("loss")), "own units")

    def further_metrics(self, details: Json) -> Metrics:
        return ShowerDetails.model_validate(details).physics

    def columns(self, summary: DataSummary) -> Json:
        return {"copied_layers": copied_names(summary)}

    def remarks(self, summary: DataSummary, details: Json) -> list[str]:
        return remarks_on(summary, ShowerDetails.model_validate(details))

    def report(self, outcome: "Outcome") -> Iterator["ReportSection"]:
        from tune_sr.tasks.super_resolution.displays import events_section
        from tune_sr.tasks.super_resolution.figures import physics_section
        from tune_sr.tasks.super_resolution.realism import realism_sections

        model = self.models.get(outcome.rounds[0].config.model["name"])
        yield physics_section(outcome, conserving=model is not None and model.conserves_energy)
        yield from realism_sections(outcome)
        yield events_section(outcome)

    def board_images(self, pictures: bytes | None, summary: DataSummary, plots: Plots) -> list["BoardImage"]:
        from tune_sr.tasks.super_resolution.pictures import board_images

        return board_images(pictures, summary, plots)


def _from_fine_images(fine: ImageSet) -> Proposal:
    block = fine.coarsen or [smallest_factor(axis) for axis in zip(*fine.layout.layers, strict=True)]
    cells = "the blocks in `coarsen`" if isinstance(block[0], list) else f"{'×'.join(map(str, block))} cells"
    guess = f"There is one kind of image and no label, so the inputs will be sums of {cells}."
    return Proposal({"coarsen": block}, fine.source, fine.further, guess)


TASK = SuperResolution()
