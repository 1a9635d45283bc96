"""The target for a torch.export program, which takes its branches by name."""

import inspect
import io
import keyword
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tune_sr.export.branches import BranchModel, Runtime
from tune_sr.export.targets.base import FileTarget, Written, quietly
from tune_sr.export.trained import Trained
from tune_sr.graph.nodes import Graph
from tune_sr.models.network import BuiltInModel


class _GraphModule(nn.Module):
    """A module that runs a graph, and holds its constants as buffers."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        constants = [node for node in graph.nodes if node.op == "constant"]
        self._graph = Graph.between([*graph.inputs, *constants], graph.outputs)
        for number, node in enumerate(constants):
            self.register_buffer(f"constant_{number}", node.value.detach().clone())

    def forward(self, *branches: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._graph.run([*branches, *self._buffers.values()]))  # type: ignore[list-item]


def smallest_module(trained: Trained) -> nn.Module:
    """Return a built-in network without its dead units. A user's model keeps its modules and parameters."""
    is_built_in = isinstance(trained.model.network, BuiltInModel)
    return _GraphModule(trained.runtime_graph) if is_built_in else trained.model


def _write(trained: Trained, _: str) -> Written:
    model, buffer, network = trained.model, io.BytesIO(), smallest_module(trained)
    keywords = _keywords(model, trained.example)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in keywords}
    with quietly():
        module = _by_keyword(network, list(keywords))
        program = torch.export.export(module, (), keywords, dynamic_shapes=shapes, strict=False)
        torch.export.save(program, buffer, extra_files=trained.description.properties())
    usage = None if network is model else trained.size_note
    return Written(buffer.getvalue(), _runtime(buffer.getvalue(), model), usage=usage)


def _keywords(model: BranchModel, branches: Sequence[np.ndarray]) -> dict[str, Tensor]:
    return dict(zip(_identifiers(model.input_names), map(torch.tensor, branches), strict=True))


def _identifiers(names: Sequence[str]) -> list[str]:
    """Return a Python argument for each branch. One that is reserved or taken gets underscores at its end."""
    found: dict[str, None] = {}
    reserved = {"self", "torch", *keyword.kwlist}  # The program is Python code that calls torch.
    for name in names:
        spelt = unicodedata.normalize("NFKC", name)  # Python reads a name such as µ in this form.
        own = re.sub(r"^(?=\d)", "_", "".join(c if f"_{c}".isidentifier() else "_" for c in spelt))
        while own in found or own in reserved or (own != name and own in names):
            own += "_"
        found[own] = None
    return list(found)


def _by_keyword(network: nn.Module, names: Sequence[str]) -> nn.Module:
    """Return a module that takes the branches by name. torch.export reads the names off its signature."""

    class ByKeyword(nn.Module):
        def forward(self, **branches: Tensor) -> Tensor | tuple[Tensor, ...]:
            outputs = self.get_submodule("network")(*(branches[name] for name in names))
            return outputs[0] if len(outputs) == 1 else outputs

    arguments = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)
    ]
    vars(ByKeyword.forward)["__signature__"] = inspect.Signature(arguments)
    module = ByKeyword()
    module.add_module("network", network)
    return module


def _runtime(content: bytes, model: BranchModel) -> Runtime:
    with quietly():
        module = torch.export.load(io.BytesIO(content)).module()

    @torch.no_grad()
    def run(branches: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = module(**_keywords(model, branches))
        return [outputs.numpy()] if isinstance(outputs, Tensor) else [output.numpy() for output in outputs]

    return run


TARGET = FileTarget(writers=(_write,))
