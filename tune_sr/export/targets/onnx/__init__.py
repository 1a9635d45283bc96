"""The ONNX target. onnxruntime runs what was written."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tune_sr.errors import require
from tune_sr.export.branches import Runtime
from tune_sr.export.targets.base import FileTarget, Written
from tune_sr.export.targets.onnx.writer import OnnxWriter, exported_by_torch
from tune_sr.export.trained import Trained


def _from_graph(trained: Trained, _: str) -> Written:
    require("onnx", "onnx", "ONNX export")
    model, example = trained.model, list(map(torch.tensor, trained.example))
    writer = OnnxWriter(trained.runtime_graph, model.input_names, model.output_names, example)
    content = described(writer.model(), trained)
    return Written(content, runtime(content, model.input_names), usage=trained.size_note)


def _by_torch(trained: Trained, _: str) -> Written:
    """Export the whole model with torch, which serves code that depends on the size of the batch."""
    model, example = trained.model, list(map(torch.tensor, trained.example))
    names = {"input_names": model.input_names, "output_names": model.output_names}
    content = described(exported_by_torch(model, example, [[0]] * len(example), **names), trained)
    return Written(content, runtime(content, model.input_names))


def described(model: Any, trained: Trained) -> bytes:
    """Return the bytes of a ModelProto, with the export's description among its metadata."""
    for key, value in trained.description.properties().items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


@functools.cache
def _onnxruntime() -> Any:
    """Import onnxruntime, and give all sessions one memory arena. Each would hold hundreds of megabytes."""
    library = require("onnxruntime", "onnx", "ONNX export")
    memory = library.OrtMemoryInfo(
        "Cpu", library.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, library.OrtMemType.DEFAULT
    )
    with contextlib.suppress(RuntimeError):  # The calling program has registered an arena already.
        library.create_and_register_allocator(memory, library.OrtArenaCfg(0, -1, -1, -1))
    return library


def runtime(content: bytes, input_names: Sequence[str]) -> Runtime:
    """Return a function that runs an ONNX file on one thread."""
    library = _onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = library.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    read = {entry.name for entry in session.get_inputs()}

    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        named = zip(input_names, branches, strict=True)
        return session.run(None, {name: branch for name, branch in named if name in read})

    return run


TARGET = FileTarget(writers=(_from_graph, _by_torch))
