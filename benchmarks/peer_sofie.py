"""Build an ONNX export with ROOT's SOFIE, for c_networks.py.

conda-forge builds ROOT without SOFIE's ONNX parser. So a ROOT macro hands SOFIE the file's operators one by
one, as that parser does. If SOFIE lacks an operator, it gets only the part of the network behind it.
"""

import copy
import ctypes
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
from common import timed

from tune_sr.export.targets.c.literals import braces, floats
from tune_sr.export.targets.onnx import runtime

# The arguments of each operator's constructor. `a` has the node's attributes, and `x` its inputs and output.
OPERATORS = {
    **{
        name: (f"BasicBinary<float, EBasicBinaryOperator::{name}>", lambda a, x: x)
        for name in ("Add", "Sub", "Mul", "Div")
    },
    **{
        name: (f"Reduce<EReduceOpMode::{name}>", lambda a, x: [a["keepdims"], "{}", *x])
        for name in ("ReduceSum", "ReduceMean")
    },
    "MatMul": ("Gemm<float>", lambda a, x: [1, int(len(x) > 3), 0, 0, *x]),
    "Relu": ("Relu<float>", lambda a, x: x),
    "Clip": ("Clip<float>", lambda a, x: [x[0], x[3], x[1], x[2]]),
    "Softmax": ("Softmax", lambda a, x: [a["axis"], *x]),
    "Reshape": ("Reshape", lambda a, x: ["ReshapeOpMode::Reshape", 0, *x]),
    "Pad": ("Pad<float>", lambda a, x: [*x[:3], '""', x[3], '"constant"']),
    "Conv": (
        "Conv<float>",
        lambda a, x: [
            *('"NOTSET"', braces(a["dilations"]), a["group"]),
            *(braces(a[name]) for name in ("kernel_shape", "pads", "strides")),
            *x,
        ],
    ),
}
CALLER = """#include <numeric>
#include "network.hxx"
// The code needs only this of ROOT's libraries, whose C++ runtime clashes with the one that torch loads.
size_t TMVA::Experimental::SOFIE::ConvertShapeToLength(const std::vector<size_t> &shape) {{
    return std::accumulate(shape.begin(), shape.end(), size_t(1), std::multiplies<>());
}}
extern "C" void predict(const float *const *x, float *output) {{
    static TMVA_SOFIE_network::Session session;
    const auto result = session.infer({arguments});
    std::copy(result.begin(), result.end(), output);
}}
"""


def readable_nodes(graph):
    """Return the nodes that SOFIE has and that lead to none that it lacks. A bias joins its MatMul."""
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(4, np.int64), "same"))
    constants, ahead, nodes = {one.name for one in graph.initializer}, set(), []
    for node in reversed(graph.node):
        if node.op_type not in OPERATORS or node.output[0] in ahead:
            ahead |= set(node.input)
        elif node.op_type == "MatMul" and nodes[0].op_type == "Add" and nodes[0].input[1] in constants:
            nodes[0] = onnx.helper.make_node("MatMul", [*node.input, nodes[0].input[1]], nodes[0].output)
        elif node.op_type == "Conv" and any(
            one.op_type == "Conv" and one.input[0] == node.input[0] for one in nodes
        ):
            # SOFIE names a convolution's buffers after its input, and fails if two of them share one.
            copied = onnx.helper.make_node("Reshape", [node.input[0], "same"], [f"{node.output[0]}_input"])
            nodes[:0] = copied, copy.deepcopy(node)
            nodes[1].input[0] = copied.output[0]
        else:
            nodes.insert(0, node)
    return nodes


def macro_for(graph, nodes, shapes):
    lines = ['RModel model("network", "");']
    for name, shape in shapes.items():
        lines.append(
            f'model.AddInputTensorInfo("{name}", ETensorType::FLOAT, std::vector<size_t>{braces(shape)});'
        )
        lines.append(f'model.AddInputTensorName("{name}");')
    for tensor in (one for one in graph.initializer if any(one.name in node.input for node in nodes)):
        array = onnx.numpy_helper.to_array(tensor)
        kind, values = ("float", floats(array)) if array.dtype.kind == "f" else ("int64_t", array.ravel())
        lines.append(f"{{ static {kind} values[] = {braces(values)};")
        lines.append(
            f'model.AddInitializedTensor<{kind}>("{tensor.name}", {braces(array.shape)}, values); }}'
        )
    for node in nodes:
        kind, arguments = OPERATORS[node.op_type]
        attributes = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        given = ", ".join(
            map(str, arguments(attributes, [f'"{name}"' for name in (*node.input, *node.output)]))
        )
        lines.append(f"model.AddOperator(std::unique_ptr<ROperator>(new ROperator_{kind}({given})));")
    lines.append(f'model.AddOutputTensorNameList({{"{graph.output[0].name}"}});')
    lines += ["model.Generate(Options::kNoWeightFile);", "model.OutputGenerated();"]
    headers = {"RModel", *(f"ROperator_{kind.split('<')[0]}" for kind, _ in OPERATORS.values())}
    includes = [f'#include "TMVA/{name}.hxx"' for name in sorted(headers)]
    return "\n".join(
        [*includes, "using namespace TMVA::Experimental::SOFIE;", "void write_code() {", *lines, "}"]
    )


def sofie_calls(root, content, batches, flags):
    """Return a call for each of these equal batches, and whether SOFIE computes the whole network.

    `root` is the folder of ROOT's installation, which brings OpenBLAS. `content` is the ONNX file.
    """
    model = onnx.load_from_string(content)
    nodes, names = readable_nodes(model.graph), [one.name for one in model.graph.input]
    made = {name for node in nodes for name in node.output} | {one.name for one in model.graph.initializer}
    starts = list(dict.fromkeys(name for node in nodes for name in node.input if name not in made))
    del model.graph.output[1:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in starts)
    results = list(map(runtime(model.SerializeToString(), names), batches))
    shapes = {name: array.shape for name, array in zip(starts, results[0][1:], strict=True)}
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "write_code.C").write_text(macro_for(model.graph, nodes, shapes))
        arguments = ", ".join(f"x[{number}]" for number in range(len(starts)))
        Path(folder, "caller.cpp").write_text(CALLER.format(arguments=arguments))
        paths = {"PATH": f"{root}/bin{os.pathsep}{os.environ['PATH']}", "CONDA_PREFIX": str(root)}
        timed([root / "bin/root", "-b", "-l", "-q", "write_code.C"], cwd=folder, env=os.environ | paths)
        linked = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lblas"]
        options = [*flags, "-O3", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include"]
        timed(["g++", *options, "caller.cpp", "-o", "network.so", *linked], cwd=folder)
        predict = ctypes.CDLL(str(Path(folder, "network.so"))).predict
    calls = []
    for wanted, *inputs in results:
        found, pointers = (
            np.zeros_like(wanted),
            (ctypes.c_void_p * len(inputs))(*(x.ctypes.data for x in inputs)),
        )
        pointers.arrays = inputs  # The arrays must outlive their addresses.
        calls.append(functools.partial(predict, pointers, found.ctypes.data_as(ctypes.c_void_p)))
        calls[-1]()
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    return calls, set(starts) <= set(names)
