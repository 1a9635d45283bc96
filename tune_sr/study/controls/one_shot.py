"""Prune the dense winner to the compared round's sparsity in one step."""

from tune_sr.compression import carryover
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan
from tune_sr.training.checkpoint import load_winner


def plan(control: Comparison) -> Plan:
    planner, dense, sparsity = control.planner, control.chain[0], control.goal.sparsity
    weights, pattern = planner.dense_weights(dense), load_winner(planner.models, dense)
    if sparsity:  # a round may reduce only the bit widths
        keep = planner.weights_to_keep(sparsity, dense.result.config)
        probe = planner.probe(dense.result.config, control.experiment.title)
        pattern = carryover.pruned(pattern, keep, planner.settings.pruning, probe)
    return control.search_from(carryover.transplanted(pattern, weights, planner.models.example()))
