"""The recorder: run a model eagerly, and return the operations that it called as a graph.

It listens to torch's dispatcher, where every way to write an operation arrives as one operator with named
arguments. It refuses nothing. An operation in place becomes a new node, as do the views that it changes.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tune_sr.graph import ops
from tune_sr.graph.nodes import Graph, Node, PerEvent, UnsupportedError, constant, substitute
from tune_sr.graph.types import TensorType, quantize
from tune_sr.support.nested import map_tensors, tensors_in

_FEW, _MANY = [0, 1, 2], [0, 1, 2, 0, 1, 2, 0]  # The two batches of `capture_any_batch` hold these events.
_READING_VALUES = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}


def _layout(tensor: Tensor) -> list[Any]:
    return [list(tensor.shape), list(tensor.stride()), tensor.storage_offset()]


def _memory(tensor: Tensor) -> Any:
    """Return an object that a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout is torch.strided and not tensor.is_nested else tensor


class _GraphRecorder(TorchDispatchMode):
    """Record each operator as a node. Tensors are held weakly, so a pass keeps none of them alive."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.escapes: list[str] = []
        self.running: list[str] = []
        self.is_paused = False
        self._called_as = ""
        self._known = WeakIdKeyDictionary()  # A tensor has its node, and the number of writes in that node.
        self._writes = WeakIdKeyDictionary()  # A memory has the node and the layout of each write into it.
        self._constants = WeakIdKeyDictionary()  # A memory has the constant nodes that hold it.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def bind(self, tensor: Tensor, node: Node) -> Node:
        self._known[tensor] = node, len(self._writes.get(_memory(tensor), ()))
        return node

    def node_of(self, tensor: Tensor) -> Node:
        """Return the node for the tensor's present values. A tensor that was never seen is a constant."""
        if tensor not in self._known:
            self.nodes.append(constant(tensor))
            self._known[tensor] = self.nodes[-1], 0
            self._constants.setdefault(_memory(tensor), []).append(self.nodes[-1])
        node, seen = self._known[tensor]
        for source, written in self._writes.get(_memory(tensor), [])[seen:]:
            place, size = _layout(tensor), _memory(tensor).nbytes() // tensor.element_size()
            arguments = {"self": node, "src": source, "place": place, "written": written, "size": size}
            node = source if place == written else self._add("overwrite", ops.overwrite, arguments, tensor)
        return self.bind(tensor, node)

    def escape(self, tensors: Any, how: str) -> None:
        """Note that Python code has read these tensors' values."""
        for node in map(self.node_of, tensors_in(tensors)):
            if not node.is_constant:
                self.escapes.append(f"the values of {node.called_as or 'its inputs'} in Python code ({how})")

    def _add(self, op: str, function: Any, arguments: dict[str, Any], result: Tensor) -> Node:
        origin = self._called_as or op, tuple(self.running)
        self.nodes.append(Node(op, arguments, TensorType.of(result), function, *origin))
        return self.nodes[-1]

    def record(self, op: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call the function, and add a node for each tensor that it returns."""
        read = substitute(arguments, lambda item: self.node_of(item) if isinstance(item, Tensor) else item)
        returned = function(**arguments)
        if op in ops.COPIES:
            self.bind(returned, read["self"])
            return returned
        if op == "_to_copy":
            op, function, read = "cast", ops.cast, {"self": read["self"], "dtype": returned.dtype}
        elif op in ops.RESHAPES and "dtype" not in read and not returned.is_nested:
            op, function = "reshape", ops.aten.reshape
            read = {"self": read["self"], "shape": [*returned.shape]}
        for place, result in enumerate(tensors_in(returned)):
            one = function if isinstance(returned, Tensor) else partial(_one_result, function, place)
            self.bind(result, self._add(op, one, read, result)).result = place
        return returned

    def _write(self, target: Tensor, result: Tensor) -> Tensor:
        """Copy a recorded result into a tensor, so that its views will read the result too."""
        if result.dtype != target.dtype:
            result = self.record("cast", ops.cast, {"self": result, "dtype": target.dtype})
        node, constants = self.node_of(result), self._constants.get(_memory(target), [])
        if not (constants and node.is_constant):  # A layer that constrains its weight keeps that weight.
            while constants:
                held = constants.pop().arguments
                held["value"] = held["value"].clone()
            self._writes.setdefault(_memory(target), []).append((node, _layout(target)))
            self.bind(target, node)
        return target.copy_(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        if not hasattr(func, "overloadpacket"):  # It is an operator that takes functions, such as `cond`.
            return self.record(func.name(), lambda given: func(*given, **(kwargs or {})), {"given": args})
        op, outer = func._schema.name.removeprefix("aten::"), self._called_as
        self._called_as = outer or op.strip("_")
        try:
            return self._dispatch(op, func, args, kwargs or {})
        finally:
            self._called_as = outer

    def _dispatch(self, op: str, func: Any, args: Any, kwargs: Any) -> Any:
        schema = func._schema.arguments
        given = dict(zip((one.name for one in schema), args, strict=False)) | kwargs
        arguments = {one.name: given.get(one.name, one.default_value) for one in schema}
        written = [arguments[one.name] for one in schema if one.alias_info and one.alias_info.is_write]
        functional = getattr(ops.aten, op[:-1], None) if op.endswith("_") else None
        if op in _READING_VALUES:
            self.escape(args, op)
            return func(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if written and functional and isinstance(args[0], Tensor) and not is_random:
            with self:
                result = functional(*args, **kwargs)
            if torch.Tag.inplace_view not in func.tags:
                return self._write(args[0], result)
            self.bind(func(*args, **kwargs), self.node_of(result))
            return args[0]
        with self:
            rewrite = None if written else ops.REWRITES.get(op)
            result = rewrite(*arguments.values()) if rewrite else NotImplemented
            if result is NotImplemented and op not in ops.OPS and op not in ops.RESHAPES | ops.COPIES:
                result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = self.record(f"{op} in place" if written else op, func, arguments)
            for tensor in tensors_in(written):
                self._write(tensor, tensor)
        return result


class _UncompiledRecorder(_GraphRecorder):
    """The recorder for a process that has loaded torch's compiler, which must not compile it."""

    __torch_dispatch__ = torch._disable_dynamo(vars(_GraphRecorder)["__torch_dispatch__"])


def _one_result(function: Callable[..., Any], place: int, /, **arguments: Any) -> Tensor:
    return list(tensors_in(function(**arguments)))[place]


class _PythonCalls(TorchFunctionMode):
    """Tell the recorder of the calls that never reach the dispatcher as one operator."""

    def __init__(self, recorder: _GraphRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "__dlpack__"):
            recorder.escape(args, name)
        if torch.is_grad_enabled():  # The model takes gradients within its forward.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
                return func(*args, **(kwargs or {}))
        if func not in (quantize, ops.take):
            return func(*args, **(kwargs or {}))
        recorder.is_paused = True
        try:
            return recorder.record(name, func, dict(inspect.signature(func).bind(*args).arguments))
        finally:
            recorder.is_paused = False


@torch.no_grad()
def capture(
    forward: Callable[[Any], Any], inputs: Any, watched: Mapping[str, nn.Module] | None = None
) -> Graph:
    """Return everything that `forward(inputs)` computes, with the shapes that it has for these inputs.

    `inputs` is a tensor or a list of them, and is left unchanged. Each node notes which of the `watched`
    modules were running.
    """
    recorder = _UncompiledRecorder() if "torch._dynamo" in sys.modules else _GraphRecorder()
    copies = map_tensors(inputs, torch.clone)
    starts = [recorder.bind(x, Node("input", {}, TensorType.of(x))) for x in tensors_in(copies)]

    def enter(name: str, *_: object) -> None:
        recorder.running.append(name)

    def leave(*_: object) -> None:
        recorder.running.pop()

    with ExitStack() as stack:
        for name, module in (watched or {}).items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(leave, prepend=True))
        # Below autograd, operators such as `linear` arrive whole. Inference mode would do the same, but a
        # tensor that the model caches in it could never be trained with.
        with torch._C._AutoDispatchBelowAutograd(), _PythonCalls(recorder), recorder:
            returned = forward(copies)
    outputs = [recorder.node_of(tensor) for tensor in tensors_in(returned)]
    return Graph(starts, outputs, recorder.nodes, recorder.escapes)


@torch.no_grad()
def capture_any_batch(forward: Callable[..., Any], example: Sequence[Tensor]) -> Graph:
    """Return a graph that serves any number of events, by comparing the graphs of two batches.

    `example` holds three events for each input.
    """
    batches = [[tensor[events] for tensor in example] for events in (_FEW, _MANY)]
    forward(*(tensor.clone() for tensor in batches[0]))  # A model may fill a cache in its first call.
    recorded = (capture(lambda parts: forward(*parts), batch) for batch in batches)
    few, many = (Graph.between(graph.inputs, graph.outputs, graph.escapes) for graph in recorded)
    if [node.op for node in few.nodes] != [node.op for node in many.nodes]:
        raise UnsupportedError(next(iter(few.escapes), "code that depends on the size of the batch"))
    new: dict[Node, Node] = {}
    for one, other in zip([*few.inputs, *few.nodes], [*many.inputs, *many.nodes], strict=True):
        new[one] = _for_any_batch(one.reading(new), other)
    return Graph.between([new[node] for node in few.inputs], [new[node] for node in few.outputs], few.escapes)


def capture_shapes(forward: Callable[..., Any], shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> Graph:
    """Return the graph for any number of events, given only the shape that each input has for one event."""
    generator = torch.Generator().manual_seed(0)
    example = [torch.rand(len(_FEW), *shape, generator=generator, dtype=dtype) + 0.5 for shape in shapes]
    return capture_any_batch(forward, example)


def _for_any_batch(node: Node, larger: Node) -> Node:
    """Return the node with the lengths and the arguments marked that grew with the batch."""

    def merged(few: Any, many: Any) -> Any:
        if isinstance(few, list):
            return [merged(*pair) for pair in zip(few, many, strict=True)]
        is_same = few.shape == many.shape if isinstance(few, Tensor) else repr(few) == repr(many)
        if is_same or isinstance(few, Node):
            return few
        if type(few) is int and few * len(_MANY) == many * len(_FEW):
            return PerEvent(few // len(_FEW))
        raise ValueError("it is not proportional to the number of events")

    # An empty axis of a computed tensor is a count that happened to be zero.
    lengths = zip(node.shape, larger.shape, strict=False)
    shape = [few if few == many and (few or node.op == "constant") else None for few, many in lengths]
    if node.op == "reshape" and shape.count(None) <= 1:
        return node.changed(shape, shape=[-1 if length is None else length for length in shape])
    if node.op == "expand" and shape.count(None) == node["self"].shape.count(None):
        return node.changed(shape, size=[-1 if length is None else length for length in shape])
    try:
        return node.changed(shape, **{name: merged(node[name], larger[name]) for name in node.arguments})
    except ValueError:
        what = f"{node.called_as} with arguments that depend on the batch"
        what = what if node.called_as else "a tensor that was computed outside torch's own functions"
        return replace(node.changed(shape), op="opaque", function=None, called_as=what)
