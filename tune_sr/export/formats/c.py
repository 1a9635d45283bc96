"""Plain C with its header, built by this machine's compiler."""

from tune_sr.export.c.compiler import NO_COMPILER, find_compiler
from tune_sr.export.c.library import build
from tune_sr.export.c.sources import Sources, generate
from tune_sr.export.formats.base import Format, Written
from tune_sr.export.trace.nodes import UnsupportedError
from tune_sr.export.trained import Trained
from tune_sr.models.network import lit_program


def sources_of(trained: Trained, name: str = "model") -> Sources:
    """Raises UnsupportedError for a model that C export does not serve."""
    graph = trained.graph
    if graph.noise_size:
        raise UnsupportedError("random numbers", "which C export lacks. ONNX takes them as an input.")
    return generate(lit_program(graph.model) or graph, trained.description, name, trained.events.dtype)


def _write(trained: Trained, name: str) -> Written:
    sources = sources_of(trained, name)
    compiler = find_compiler()
    return Written(
        content=sources.source.encode(),
        runtime=build(sources, compiler) if compiler else None,
        companions={".h": sources.header.encode()},
        why_not_run=None if compiler else NO_COMPILER,
        usage=f"Build it with -O2 -march=native, link with -lm, and call {sources.name}_predict.",
    )


FORMAT = Format(writers=(_write,))
