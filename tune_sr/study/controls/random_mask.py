"""Keep as many of the dense winner's weights in each layer as the compared round, but at random."""

from tune_sr.compression import carryover
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan
from tune_sr.training.checkpoint import load_winner


def plan(control: Comparison) -> Plan:
    models = control.planner.models
    example, weights = models.example(), control.planner.dense_weights(control.chain[0])
    pattern = carryover.randomised(load_winner(models, control.chain[-1]), weights, example, control.seed)
    return control.search_from(carryover.transplanted(pattern, weights, example))
