"""The C target: a source file and its header, which this machine's compiler builds for the check.

rounding            spells out fixed-point rounding in operations that C has
stages              lowers a graph to stages of numbered units
network             packs the weights into tables, and writes the calls of the kernels in templates/layers.h
events, hit_cells   run a network on whole events, or on each nonzero cell
halvings            draws showers as `splits` does
tensors/            runs networks on the particles or the pixels of an event
sources             writes the two files
library             builds them, and calls the result
"""

from tune_sr.export.targets.base import FileTarget, Written
from tune_sr.export.targets.c.compiler import NO_COMPILER, find_compiler
from tune_sr.export.targets.c.library import build
from tune_sr.export.targets.c.sources import Sources, generate
from tune_sr.export.trained import Trained
from tune_sr.models.network import cell_program, walk_program


def sources_of(trained: Trained, name: str = "model") -> Sources:
    """Return the C for a winner. Raises UnsupportedError for a model that this target does not serve."""
    network = trained.model.network
    return generate(
        lambda: cell_program(network) or walk_program(network) or trained.graph, trained.description, name
    )


def _write(trained: Trained, name: str) -> Written:
    sources, compiler = sources_of(trained, name), find_compiler()
    functions = f"{sources.name}_predict" + (f", or {sources.name}_draw with a seed" if sources.draws else "")
    return Written(
        content=sources.source.encode(),
        runtime=build(sources, compiler) if compiler else None,
        companions={".h": sources.header.encode()},
        why_not_run=None if compiler else NO_COMPILER,
        usage=f"Build it with -O2 -march=native, link with -lm, and call {functions}.",
    )


TARGET = FileTarget(writers=(_write,))
