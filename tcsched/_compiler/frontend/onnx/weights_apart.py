"""Which of an ONNX model's initializers a checkpoint gives. ONNX does not tell parameters from other constants."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from tcsched._compiler.frontend.onnx.definitions import all_nodes
from tcsched._compiler.frontend.source_weights import SourceWeights, is_mask, is_symmetric_zero_point, may_be_learned
from tcsched._compiler.graph.exprs import array_in, dtype_of, is_known_dtype
from tcsched._tvm.aliases import Expr

# Whatever these read after their first input is learned, even a single number.
_LAYERS = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "PRelu", "BatchNormalization", "InstanceNormalization"),
    *("LayerNormalization", "GroupNormalization", "RMSNormalization"),
)
# Whatever these read after their first input decides a shape.
_SHAPING = ("Resize", "Upsample", "Reshape", "Expand", "Slice", "Pad", "Tile", "TopK", "Range", "Split")
# The input of each operator that is a quantized weight. A scale and a zero point follow it.
_QUANTIZED = {"QuantizeLinear": 0, "DequantizeLinear": 0, "QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}
_INT32_BIASES = {"DequantizeLinear": 0, "QLinearConv": 8, "QGemm": 6}
_ZERO_POINTS = {"MatMulInteger": 3, "ConvInteger": 3, "DynamicQuantizeMatMul": 3, "MatMulIntegerToFloat": 5}
_SCALES = {"DynamicQuantizeMatMul": 2, "MatMulIntegerToFloat": 3}


def lift_initializers(graph: onnx.GraphProto) -> None:
    """Those of subgraphs become the graph's own, but for any whose name stands for another value somewhere."""
    inner = [each.g for node in all_nodes(graph.node) for each in node.attribute if each.HasField("g")]
    taken = {name for node in all_nodes(graph.node) for name in node.output}
    taken |= {each.name for own in (graph, *inner) for each in own.input} | {each.name for each in graph.initializer}
    lifted: dict[str, onnx.TensorProto] = {}
    for tensor in (tensor for own in inner for tensor in own.initializer):
        if lifted.setdefault(tensor.name, tensor) != tensor:
            taken.add(tensor.name)
    graph.initializer.extend(tensor for name, tensor in lifted.items() if name not in taken)
    for own in inner:
        for index in reversed(range(len(own.initializer))):
            if own.initializer[index].name not in taken:
                del own.initializer[index]


def set_weights_apart(graph: onnx.GraphProto, constants: Mapping[str, Expr], source: SourceWeights) -> dict[str, Expr]:
    """The stored weights that take the place of initializers, by name.

    PyTorch's exporter keeps one of several equal parameters, and makes the others `Identity` nodes of it. In another
    checkpoint they differ, so each is a weight of its own, and its node is taken out of `graph`.
    """
    arrays = {name: array_in(each) for name, each in constants.items() if is_known_dtype(dtype_of(each))}
    copies = {node.output[0]: node.input[0] for node in graph.node if _is_copy(node, arrays)}
    learned = _learned(graph, arrays | {name: arrays[original] for name, original in copies.items()})
    read = {*(name for node in all_nodes(graph.node) for name in node.input), *(each.name for each in graph.output)}
    stored = {}
    for name, array in arrays.items():
        if name in learned:
            stored[name] = source.store([name], array)
        elif name in read:
            source.fix([name], array)
    for name, original in copies.items():
        if name in learned:
            stored[name] = source.store([name, original], arrays[original], tied=False)
        else:
            source.fix([name], arrays[original])
    for index in reversed(range(len(graph.node))):
        if _is_copy(graph.node[index], arrays) and graph.node[index].output[0] in stored:
            del graph.node[index]
    return stored


def _is_copy(node: onnx.NodeProto, arrays: Mapping[str, np.ndarray]) -> bool:
    return node.op_type == "Identity" and len(node.input) == len(node.output) == 1 and node.input[0] in arrays


def _learned(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> set[str]:
    nodes = list(all_nodes(graph.node))
    products = {name for node in nodes if node.op_type == "MatMul" for name in node.output}
    of_layers = {name for node in nodes if node.op_type in _LAYERS for name in node.input[1:]}
    biases = {name for node in nodes if node.op_type == "Add" and products & {*node.input} for name in node.input}
    scales, zero_points = _quantization_parameters(nodes, arrays)
    int32_biases = {name for node in nodes for name in _input(node, _INT32_BIASES)}

    def is_learned(name: str, array: np.ndarray) -> bool:
        if array.dtype == np.int32:
            return name in int32_biases
        if not may_be_learned(array):
            return False
        if name in zero_points:
            return not is_symmetric_zero_point(array.ravel())
        if name in of_layers or name in scales:
            return True
        return not is_mask(array) if array.size > 1 else name in biases and array.ndim == 1

    return {name for name, array in arrays.items() if is_learned(name, array)} - _shaping(graph, arrays)


def _quantization_parameters(
    nodes: list[onnx.NodeProto], arrays: Mapping[str, np.ndarray]
) -> tuple[set[str], set[str]]:
    """The scales and the zero points of weights. Those of activations are compiled into kernels."""
    scales = {name for node in nodes for name in _input(node, _SCALES)}
    zero_points = {name for node in nodes for name in _input(node, _ZERO_POINTS)}
    for node in nodes:
        if any(name in arrays for name in _input(node, _QUANTIZED)):
            scales.update(_input(node, _QUANTIZED, 1))
            zero_points.update(_input(node, _QUANTIZED, 2))
    # In onnxruntime's dynamic quantization only their names tie them to a weight.
    for weight in (name.removesuffix("_quantized") for name in arrays if name.endswith("_quantized")):
        scales.add(f"{weight}_scale")
        zero_points.add(f"{weight}_zero_point")
    return scales, zero_points


def _input(node: onnx.NodeProto, positions: Mapping[str, int], offset: int = 0) -> Iterator[str]:
    if node.op_type in positions:
        yield from node.input[positions[node.op_type] + offset :][:1]


def _shaping(graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray]) -> set[str]:
    """The values from which shapes are worked out while importing."""
    known, nodes = {"", *arrays}, list(all_nodes(graph.node))
    for node in nodes:
        if node.op_type in ("Shape", "Size") or known.issuperset(node.input):
            known.update(node.output)
    shaping = {name for node in nodes if node.op_type in _SHAPING for name in node.input[1:]} & known
    for node in reversed(nodes):
        if node.op_type not in ("Shape", "Size") and not (shaping - {""}).isdisjoint(node.output):
            shaping.update(node.input)
    return shaping
