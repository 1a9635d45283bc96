"""Train a dense built-in model from scratch, narrowed to about as many weights as the compared round has."""

import bisect

from tune_sr.compression.weights import matrices, size
from tune_sr.models.settings import ModelSettings, model_settings
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan


def plan(control: Comparison) -> Plan:
    models, wanted = control.planner.models, control.chain[-1].result.nonzero_weights
    settings = model_settings(models.built_ins, control.chain[0].result.config.model)
    assert isinstance(settings, ModelSettings)

    def weights(width: int) -> int:
        return size(matrices(models.build(settings.narrowed(width).model_dump())).values())

    above = 1 + bisect.bisect_left(range(1, settings.widest), wanted, key=weights)
    nearest = min({max(1, above - 1), above}, key=lambda width: abs(weights(width) - wanted))
    return control.search_from(None, settings.narrowed(nearest).model_dump())
