"""Functions that return a simpler graph with the same outputs, or that measure a graph.

constants       compute what depends on no input, and drop operations that change nothing
normalisation   fold batch normalisation and constant scalings into the layers beside them
dead_units      remove the units and the inputs that pruning has cut off
ranges          infer the fixed-point type of each tensor
per_event       rewrite a graph for targets that compute one event at a time
numbering       follow elements through movements, for `per_event`
composites      formulas for the operations that `per_event` computes from simpler ones
count           count the multiply-accumulates
"""

from tune_sr.graph.nodes import Graph
from tune_sr.graph.passes.constants import fold_constants
from tune_sr.graph.passes.dead_units import remove_dead_units
from tune_sr.graph.passes.normalisation import fold_normalisation


def simplify(graph: Graph, gather_below: float = 1.0) -> Graph:
    """Run the passes that every export wants. `remove_dead_units` explains `gather_below`."""
    return fold_constants(remove_dead_units(fold_normalisation(fold_constants(graph)), gather_below))
