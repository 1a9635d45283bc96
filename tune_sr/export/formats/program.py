"""A torch.export program that takes its branches by name."""

import inspect
import io
import keyword
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.export.formats.base import Format, Written, quietly
from tune_sr.export.graph import Graph, Runtime
from tune_sr.export.trained import Trained


def _write(trained: Trained, _: str) -> Written:
    graph, buffer = trained.graph, io.BytesIO()
    keywords = _keywords(graph, trained.example)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in keywords}
    with quietly():
        module = _by_keyword(graph, list(keywords))
        program = torch.export.export(module, (), keywords, dynamic_shapes=shapes, strict=False)
        torch.export.save(program, buffer, extra_files=trained.description.properties())
    return Written(buffer.getvalue(), _runtime(buffer.getvalue(), graph))


def _keywords(graph: Graph, branches: Sequence[np.ndarray]) -> dict[str, Tensor]:
    return dict(zip(_identifiers(graph.input_names), map(torch.tensor, branches), strict=True))


def _identifiers(names: Sequence[str]) -> list[str]:
    """Return a Python argument for each branch. One that is reserved or taken gets underscores at its end."""
    found: dict[str, None] = {}
    reserved = {"self", "torch", *keyword.kwlist}  # the program is Python code that calls torch
    for name in names:
        spelt = unicodedata.normalize("NFKC", name)  # as Python reads a name, such as µ
        own = re.sub(r"^(?=\d)", "_", "".join(c if f"_{c}".isidentifier() else "_" for c in spelt))
        while own in found or own in reserved or (own != name and own in names):
            own += "_"
        found[own] = None
    return list(found)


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


def _runtime(content: bytes, graph: Graph) -> Runtime:
    with quietly():
        module = torch.export.load(io.BytesIO(content)).module()

    @torch.no_grad()
    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = module(**_keywords(graph, branches))
        return [outputs.numpy()] if isinstance(outputs, Tensor) else [output.numpy() for output in outputs]

    return run


FORMAT = Format(writers=(_write,))
