"""Train the compared round's mask from newly initialised weights."""

from tune_sr.compression import carryover
from tune_sr.compression.parts import copy_frozen
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan
from tune_sr.training.checkpoint import load_winner


def plan(control: Comparison) -> Plan:
    models, dense = control.planner.models, control.chain[0]
    fresh = models.reinitialised(dense.result.config.model, control.seed)
    copy_frozen(load_winner(models, dense).model, fresh)
    pattern = load_winner(models, control.chain[-1])
    return control.search_from(carryover.transplanted(pattern, fresh, models.example()))
