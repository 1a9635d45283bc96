"""A model as a graph of named branches in physical units, in ONNX or torch.export."""

import contextlib
import functools
import inspect
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.data.events import flatten
from tune_sr.data.facts import Facts
from tune_sr.errors import require

Runtime = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Graph(nn.Module):
    """Takes the input branches. Returns the target branches, or a classifier's probabilities."""

    def __init__(self, model: nn.Module, facts: Facts) -> None:
        super().__init__()
        self.model, self.facts = model, facts
        self.input_names = list(facts.inputs.names)
        targets = [f"predicted_{name}" if name in self.input_names else name for name in facts.targets.names]
        self.output_names = ["probabilities"] if facts.classes else targets
        self.eval()

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        if len(set(self.facts.inputs.shapes)) > 1:
            output = self.model(list(branches))
        else:
            output = self.model(torch.stack(branches, dim=1) if len(branches) > 1 else branches[0])
        if self.facts.classes:
            return (output.softmax(1),)
        return (
            (output,) if len(self.output_names) == 1 else tuple(self.facts.targets.branches(flatten(output)))
        )

    @torch.no_grad()
    def run(self, branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self(*map(torch.tensor, branches))]


def branches_of(cells: np.ndarray, facts: Facts) -> list[np.ndarray]:
    return [np.ascontiguousarray(branch) for branch in facts.inputs.branches(cells)]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def to_onnx(graph: Graph, example: Sequence[np.ndarray], *, traced: bool = True) -> bytes:
    """Tracing takes a fraction of a second. torch's newer exporter takes many, and knows more operators."""
    require("onnx", "onnx", "ONNX export")
    inputs = tuple(map(torch.tensor, example))
    buffer: Any = io.BytesIO()
    names: dict[str, Any] = {"input_names": graph.input_names, "output_names": graph.output_names}
    with _quietly():
        if not traced:
            require("onnxscript", "onnx", "ONNX export")
            shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
            program = torch.onnx.export(graph, inputs, dynamic_shapes=shapes, verbose=False, **names)
            assert program is not None
            return program.model_proto.SerializeToString()
        axes = {name: {0: "events"} for name in (*graph.input_names, *graph.output_names)}
        # Folding would write out the index tables of `shares` in full. The runtime folds them as it loads.
        torch.onnx.export(
            graph,
            inputs,
            buffer,
            dynamo=False,
            dynamic_axes=axes,
            do_constant_folding=False,
            opset_version=18,
            **names,
        )
    return buffer.getvalue()


@functools.cache
def _onnxruntime() -> Any:
    """With one memory arena for all sessions: each of its own would hold hundreds of megabytes."""
    library = require("onnxruntime", "onnx", "ONNX export")
    memory = library.OrtMemoryInfo(
        "Cpu", library.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, library.OrtMemType.DEFAULT
    )
    with contextlib.suppress(RuntimeError):  # the calling program has registered one already
        library.create_and_register_allocator(memory, library.OrtArenaCfg(0, -1, -1, -1))
    return library


def onnx_runtime(content: bytes, graph: Graph) -> Runtime:
    """On one thread."""
    library = _onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 1, 1, 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = library.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    read = {entry.name for entry in session.get_inputs()}
    return lambda branches: session.run(
        None, {n: b for n, b in zip(graph.input_names, branches, strict=True) if n in read}
    )


def _keywords(graph: Graph, branches: Sequence[np.ndarray]) -> dict[str, Tensor]:
    return {
        re.sub(r"\W|^(?=\d)", "_", name): torch.tensor(b)
        for name, b in zip(graph.input_names, branches, strict=True)
    }


def _by_keyword(graph: Graph, names: Sequence[str]) -> nn.Module:
    """The graph as a module whose arguments are its branches. torch.export reads them off the signature."""

    class ByKeyword(nn.Module):
        def forward(self, **branches: Tensor) -> Tensor | tuple[Tensor, ...]:
            outputs = self.get_submodule("network")(*(branches[name] for name in names))
            return outputs[0] if len(outputs) == 1 else outputs

    arguments = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)
    ]
    vars(ByKeyword.forward)["__signature__"] = inspect.Signature(arguments)
    module = ByKeyword()
    module.add_module("network", graph)
    return module


def to_program(graph: Graph, example: Sequence[np.ndarray]) -> bytes:
    keywords, buffer = _keywords(graph, example), io.BytesIO()
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in keywords}
    with _quietly():
        torch.export.save(
            torch.export.export(_by_keyword(graph, list(keywords)), (), keywords, dynamic_shapes=shapes),
            buffer,
        )
    return buffer.getvalue()


def program_runtime(content: bytes, graph: Graph) -> Runtime:
    with _quietly():
        module = torch.export.load(io.BytesIO(content)).module()

    @torch.no_grad()
    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = module(**_keywords(graph, branches))
        return [output.numpy() for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    return run
