"""Building small ONNX models, and running them and their imported modules on the CPU."""

import numpy as np
import onnx
import onnxruntime
import tvm
from onnx import helper, numpy_helper
from tvm import relax

from tcsched._compiler.graph.exprs import GEMMS, dtype_of, op_name
from tcsched._compiler.graph.rewrite import inspect, rewrite
from tcsched._compiler.passes import run_stages
from tcsched._compiler.transform.attention import decompose_attention


class Net:
    """An ONNX graph in the making. An operator's input is a value's name, an array (a weight) or None."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.weights, self.inputs, self.feeds = opset, [], [], [], {}

    def input(self, name, array, shape=None):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, array.shape if shape is None else shape))
        self.feeds[name] = np.asarray(array)
        return name

    def weight(self, array, name=None):
        self.weights.append(numpy_helper.from_array(np.asarray(array), name or f"w{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, op, *inputs, outputs=1, **attributes):
        names = ["" if one is None else one if isinstance(one, str) else self.weight(one) for one in inputs]
        results = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def model(self, *outputs):
        infos = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, infos, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def normal(*shape, seed=0, dtype="float32", scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def on_cpu(mod):
    """The module as a function from arrays to a list of arrays, by TVM's own definitions."""
    machine = relax.VirtualMachine(tvm.compile(run_stages(mod, "precision"), "llvm"), tvm.cpu())

    def run(*arrays):
        result = machine["main"](*(tvm.runtime.tensor(np.asarray(array, order="C")) for array in arrays))
        return [one.numpy() for one in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

    return run


def operators(mod):
    names = []
    inspect(mod, lambda _, __, value: names.append(op_name(value)))
    return names


def gemm_dtypes(mod):
    """The dtypes of each GEMM's two operands and its result. An attention has two GEMMs."""
    found = []

    def look(_, var, value):
        if op_name(value) in GEMMS:
            found.append(tuple(map(dtype_of, (*value.args, var))))

    inspect(rewrite(mod, decompose_attention), look)
    return found


def assert_all_close(got, expected, tolerance=1e-5):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
