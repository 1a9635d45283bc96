"""Write a graph as an ONNX model. torch's exporter writes each operation that `operators` lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tune_sr.errors import require
from tune_sr.export.targets.base import quietly
from tune_sr.export.targets.onnx.operators import OPERATORS
from tune_sr.graph.nodes import Graph, Node, PerEvent
from tune_sr.graph.ops import Kind

# onnxruntime 1.15, which experiments' software still has, refuses the newer versions that torch would write.
OPSET, IR_VERSION = 18, 8


class OnnxWriter:
    """The ONNX model of a graph. A call adds one ONNX node, and returns the name of its result."""

    operators = OPERATORS
    events: int | str = "events"  # This is the length of the first axis, or its name if it may vary.

    def __init__(
        self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], example: Sequence[Tensor]
    ) -> None:
        self.onnx = require("onnx", "onnx", "ONNX export")
        self.graph, self.inputs, self.outputs, self._example = graph, inputs, outputs, example
        self.node = graph.inputs[0]  # It is being written.
        self.dtype = torch.float32  # Plain numbers among the operands get this type.
        self._taken, self._count = {*inputs, *outputs}, 0
        self._nodes: list[Any] = []
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._names = {(node, node.type.dtype): name for node, name in zip(graph.inputs, inputs, strict=True)}
        self._values: dict[Node, Tensor] = {}

    def _new_name(self, stem: str) -> str:
        self._count += 1
        name = f"{stem.lower()}_{self._count}"
        return self._new_name(stem) if name in self._taken else name

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        names, result = list(map(self._operand, operands)), self._new_name(operator)
        while names and not names[-1]:
            names.pop()
        node = self.onnx.helper.make_node(operator, names, [result], f"to_{result}", **attributes)
        self._nodes.append(node)
        return result

    def _operand(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.read(value, value.type.dtype)
        if value is None or isinstance(value, str):
            return value or ""
        if isinstance(value, PerEvent):
            return self("Mul", self("Shape", self.inputs[0], end=1), [value.count])
        if isinstance(value, list) and PerEvent in map(type, value):
            return self("Concat", *(one if isinstance(one, PerEvent) else [one] for one in value), axis=0)
        dtype = torch.int64 if isinstance(value, list) else self.dtype
        return self.constant(torch.tensor(value, dtype=dtype))

    def constant(self, values: Tensor) -> str:
        """Return the name of an initializer. Equal ones are stored once."""
        array = values.detach().numpy()
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.onnx.numpy_helper.from_array(array, self._new_name("constant"))
        return self._constants[key].name

    def parameter(self, values: Node | Tensor) -> str:
        """Return the name of a layer's weight or bias."""
        return self.constant(values) if isinstance(values, Tensor) else self._operand(values)

    def filled(self, shape: Any, value: Any) -> str:
        element = self.onnx.numpy_helper.from_array(torch.tensor([value], dtype=self.dtype).numpy())
        return self("ConstantOfShape", shape, value=element)

    def read(self, node: Node, dtype: torch.dtype) -> str:
        """Return the name of a node's tensor in this number type."""
        if node.op == "constant":
            return self.constant(node.value.to(dtype))
        if (node, dtype) not in self._names:
            self._names[node, dtype] = self("Cast", node, to=self.element_type(dtype))
        return self._names[node, dtype]

    def element_type(self, dtype: torch.dtype) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)

    def _write(self, node: Node) -> str:
        self.node, self.dtype = node, node.type.dtype
        if node.op == "cast":
            return self.read(node["self"], self.dtype)
        operands = [value for name, value in node.arguments.items() if name != "alpha" or node.op == "elu"]
        entry = self.operators.get(node.op)
        if node.kind is Kind.ELEMENTWISE and not node.op.startswith("bitwise"):
            if self.dtype is torch.bool and node.op != "where":  # A comparison works in its operands' type.
                samples = {x: torch.empty([0] * len(x.shape), dtype=x.type.dtype) for x in node.sources}
                self.dtype = torch.result_type(*(samples.get(x, x) for x in operands[:2]))
            typed = set(node.sources) - {node.arguments.get("condition")}
            operands = [self.read(x, self.dtype) if x in typed else x for x in operands]
            entry = None if self.dtype is torch.bool else entry  # ONNX has no arithmetic on flags.
        name = self(entry, *operands) if isinstance(entry, str) else entry and entry(self, *operands)
        return name or self._as_gather(node) or self._by_torch(node)

    def _as_gather(self, node: Node) -> str | None:
        """Write a movement within each event as a table of positions."""
        moved = [source for source in node.sources if not source.is_constant or node.op == "overwrite"]
        if node.kind is not Kind.MOVEMENT or not moved or any(one.type.dtype != self.dtype for one in moved):
            return None
        if not all(one.type.is_by_event for one in (node, *moved)):
            return None
        sizes = [one.type.size for one in moved]
        parts = torch.arange(2 * sum(sizes)).view(2, -1).split(sizes, 1)
        given = {one: part.reshape(2, *one.shape[1:]) for one, part in zip(moved, parts, strict=True)}
        first, second = node.compute({one: one.value for one in node.sources if one.is_constant} | given, 2)
        if not torch.equal(first + sum(sizes), second):
            return None
        flat = self("Concat", *(self("Flatten", one) for one in moved), axis=1)
        return self("Gather", flat, self.constant(first.int()), axis=1)

    def _by_torch(self, node: Node) -> str:
        """Export one operation with torch, and copy its ONNX nodes in."""
        self._values = self._values or self.graph.values(self._example)
        sources = [x for x in dict.fromkeys([self.graph.inputs[0], *node.sources]) if x.op != "constant"]

        def compute(*given: Tensor) -> Tensor:
            constants = {one: one.value.detach() for one in node.sources if one.op == "constant"}
            return node.compute(constants | dict(zip(sources, given, strict=True)), given[0].shape[0])

        axes = [[axis for axis, length in enumerate(one.shape) if length is None] for one in sources]
        part = exported_by_torch(compute, [self._values[one].clone() for one in sources], axes)
        part = self.onnx.compose.add_prefix_graph(part.graph, f"{self._new_name('torch')}_")
        for entry, source in zip(part.input, sources, strict=True):
            self._nodes.append(self.onnx.helper.make_node("Identity", [self._operand(source)], [entry.name]))
        self._constants |= {(one.name,): one for one in part.initializer}
        self._nodes += part.node
        return part.output[0].name

    def model(self) -> Any:
        """Return the graph as a ModelProto."""
        helper, graph = self.onnx.helper, self.graph
        for node in graph.nodes:
            if node.op != "constant":
                self._names[node, node.type.dtype] = self._write(node)
        renamed: dict[str, str] = {}
        for node, name in zip(graph.outputs, self.outputs, strict=True):
            own = self._operand(node)
            is_fresh = own not in renamed and own not in self.inputs and node.op != "constant"
            renamed[own if is_fresh else self("Identity", own)] = name
        for names in (names for one in self._nodes for names in (one.input, one.output)):
            names[:] = [renamed.get(name, name) for name in names]

        def declared(node: Node, name: str) -> Any:
            shape = [self.events, *node.shape[1:]]
            return helper.make_tensor_value_info(name, self.element_type(node.type.dtype), shape)

        read = {name for one in self._nodes for name in one.input}
        inputs, outputs = map(declared, graph.inputs, self.inputs), map(declared, graph.outputs, self.outputs)
        constants = [one for one in self._constants.values() if one.name in read]
        body = helper.make_graph(self._nodes, "network", list(inputs), list(outputs), constants)
        domains = sorted({one.domain for one in self._nodes} | {""})
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
        return helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tune-sr")


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def exported_by_torch(
    function: Callable[..., Any], example: Sequence[Tensor], axes: Sequence[Sequence[int]], **names: Any
) -> Any:
    """Return a ModelProto from torch's exporter, which takes seconds. These axes of the inputs may vary."""
    require("onnxscript", "onnx", "ONNX export")
    shapes = (tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes),)
    with quietly():
        program: Any = torch.onnx.export(
            _FunctionModule(function).eval(),
            tuple(example),
            dynamic_shapes=shapes,
            dynamo=True,
            opset_version=OPSET,
            verbose=False,
            **names,
        )
    model = program.model_proto
    if any(entry.version > OPSET for entry in model.opset_import if not entry.domain):
        raise ValueError(f"it needs operators that are newer than opset {OPSET}")
    model.ir_version, parts = IR_VERSION, model.graph
    for part in (parts, *parts.node, *parts.input, *parts.output, *parts.value_info, *parts.initializer):
        part.ClearField("metadata_props")  # They came with version 10, and hold the paths of source files.
    return model
