"""Train the dense network from its start, for as many epochs as the compared round has had in all."""

from tune_sr.spec.space import search_tree, trial_count
from tune_sr.store.run import total_epochs
from tune_sr.study.controls.comparison import Comparison
from tune_sr.study.search.plan import Plan


def plan(control: Comparison) -> Plan:
    settings, dense = control.planner.settings, control.chain[0].result.config
    training = search_tree(settings, 0, total_epochs(control.chain))["training"]
    start = control.planner.first_start(control.experiment)
    trials = trial_count(settings, control.experiment.round)
    return Plan(start, trials, dense.model_dump() | {"training": training}, first=dense)
