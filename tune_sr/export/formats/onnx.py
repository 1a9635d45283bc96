"""ONNX, run by onnxruntime."""

import contextlib
import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tune_sr.errors import require
from tune_sr.export.formats.base import Format, Written, quietly
from tune_sr.export.graph import Graph, Runtime
from tune_sr.export.trained import Trained

# onnxruntime 1.15, which experiments' software still has, refuses the newer versions that torch would write.
_OPSET, _IR_VERSION = 18, 8


def _by_tracing(trained: Trained, _: str) -> Written:
    """It takes a fraction of a second."""
    onnx = require("onnx", "onnx", "ONNX export")
    graph = trained.graph
    buffer: Any = io.BytesIO()
    with quietly():
        torch.onnx.export(
            graph,
            tuple(map(torch.tensor, trained.example)),
            buffer,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamo=False,
            dynamic_axes={name: {0: "events"} for name in (*graph.input_names, *graph.output_names)},
            do_constant_folding=False,  # it would write index tables out in full; the runtime folds them
            opset_version=_OPSET,
        )
    return _written(onnx.load_from_string(buffer.getvalue()), trained)


def _by_torch_export(trained: Trained, _: str) -> Written:
    """torch's newer exporter takes many seconds, and knows more operators."""
    require("onnxscript", "onnx", "ONNX export")
    graph, inputs = trained.graph, tuple(map(torch.tensor, trained.example))
    with quietly():
        program = torch.onnx.export(
            graph,
            inputs,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),),
            dynamo=True,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    if any(entry.version > _OPSET for entry in model.opset_import if not entry.domain):
        raise ValueError(f"it needs operators that are newer than opset {_OPSET}")
    model.ir_version = _IR_VERSION
    parts = model.graph
    for part in (parts, *parts.node, *parts.input, *parts.output, *parts.value_info, *parts.initializer):
        part.ClearField("metadata_props")  # these came with version 10, and hold the paths of source files
    return _written(model, trained)


def _written(model: Any, trained: Trained) -> Written:
    for key, value in trained.description.properties().items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    return Written(content, _runtime(content, trained.graph))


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


def _runtime(content: bytes, graph: Graph) -> Runtime:
    """On one thread."""
    library = _onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = library.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    read = {entry.name for entry in session.get_inputs()}

    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        named = zip(graph.input_names, branches, strict=True)
        return session.run(None, {name: branch for name, branch in named if name in read})

    return run


FORMAT = Format(writers=(_by_tracing, _by_torch_export))
