"""Converting a graph, node by node."""

from collections import ChainMap

import numpy as np
import onnx
from tvm import relax

from tcsched._errors import Refused
from tcsched._frontend.onnx import operators, quantized
from tcsched._frontend.onnx.extents import Value, as_array, as_tensor, fold
from tcsched._frontend.onnx.node import Converter, Node, stock
from tcsched._frontend.signature import CONVERSION_ERRORS, Signature, cause
from tcsched._frontend.values import has_shape
from tcsched._graph.exprs import dims_of, dtype_of, is_constant, named_constant
from tcsched._tvm.aliases import Expr
from tcsched._tvm.onnx_converters import STOCK_OPERATORS

# TVM's table knows no domains. These of its operators are onnxruntime's, and its Attention is not the standard one.
_STOCK_CONTRIB = ("Attention", "BiasGelu", "EmbedLayerNormalization", "FastGelu", "Gelu", "SkipLayerNormalization")

_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(STOCK_OPERATORS, stock),
    **{f"com.microsoft.{op}": stock for op in _STOCK_CONTRIB},
    **operators.CONVERTERS,
    **quantized.CONVERTERS,
}


def operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def node_name(node: onnx.NodeProto) -> str:
    """A node need not have a name; then its first output tells it from the others."""
    return node.name or next(iter(node.output), "")


def is_supported(node: onnx.NodeProto) -> bool:
    return operator_name(node) in _CONVERTERS or operator_name(node) == "If"


class Walker:
    """Emits a graph's nodes into the builder's current block."""

    def __init__(self, builder: relax.BlockBuilder, signature: Signature, opset: int) -> None:
        self._builder, self._signature, self._opset = builder, signature, opset
        self._values: ChainMap[str, Value] = ChainMap(dict(signature.inputs))

    def outputs_of(self, graph: onnx.GraphProto) -> list[Value]:
        return [self._tensor(value) for value in self._walk(graph)]

    def _walk(self, graph: onnx.GraphProto) -> list[Value]:
        self._values = self._values.new_child({tensor.name: _weight(tensor) for tensor in graph.initializer})
        for node in graph.node:
            self._add(node)
        outputs = [self._value(info.name, "the graph's output") for info in graph.output]
        self._values = self._values.parents
        return outputs

    def _add(self, node: onnx.NodeProto) -> None:
        where = f"node {node_name(node)!r} ({operator_name(node)})"
        inputs = [self._value(name, where) if name else None for name in node.input]
        try:
            results = self._convert(node, inputs)
        except Refused:
            raise
        except CONVERSION_ERRORS as error:
            described = ", ".join(_describe(value) for value in inputs if value is not None)
            raise Refused(f"cannot import {where} with inputs {described or 'none'}: {cause(error)}") from error
        if any(node.output[len(results) :]):
            raise Refused(f"cannot import {where}: only {len(results)} of its outputs can be computed.")
        self._values.update(zip(node.output, results, strict=False))

    def _convert(self, node: onnx.NodeProto, inputs: list[Value]) -> list[Value]:
        attributes = {attribute.name: _attribute_value(attribute) for attribute in node.attribute}
        if operator_name(node) == "If":
            return self._branch(inputs[0], attributes["then_branch"], attributes["else_branch"])
        result = fold(operator_name(node), inputs, attributes)
        if result is None:
            ready = Node(
                node.op_type, inputs, attributes, len(node.output), self._opset, self._builder, self._signature
            )
            result = _CONVERTERS[operator_name(node)](ready)
        if isinstance(result, list):
            return list(map(self._bound, result))
        result = self._bound(result)
        gives_sequence = node.op_type.startswith(("Sequence", "Optional")) or node.op_type.endswith("ToSequence")
        if gives_sequence or not isinstance(getattr(result, "ty", None), relax.TupleType):
            return [result]
        if isinstance(result, relax.Tuple):
            return list(result.fields)
        return [self._bound(relax.TupleGetItem(result, index)) for index in range(len(result.ty.fields))]

    def _bound(self, value: Value) -> Value:
        if not isinstance(value, relax.Expr) or is_constant(value):
            return value
        value = self._builder.normalize(value)
        return value if isinstance(value, relax.Var | relax.Tuple) else self._builder.emit(value)

    def _branch(self, condition: Value, then_graph: onnx.GraphProto, else_graph: onnx.GraphProto) -> list[Value]:
        """A condition on shapes is settled now. For one on data, both branches run and `where` picks."""
        if (known := as_array(condition)) is not None:
            return self._walk(then_graph if known.item() else else_graph)
        pairs = list(zip(self.outputs_of(then_graph), self.outputs_of(else_graph), strict=True))
        if any(_describe(one) != _describe(other) for one, other in pairs):
            raise ValueError("its branches give tensors of different shapes")
        return [self._bound(relax.op.where(relax.op.reshape(condition, []), *pair)) for pair in pairs]

    def _value(self, name: str, reader: str) -> Value:
        if name not in self._values:
            raise Refused(f"the model is malformed: {reader} reads {name!r}, which nothing before it defines.")
        return self._values[name]

    def _tensor(self, value: Value) -> Value:
        return as_tensor(self._builder, value) if isinstance(value, np.ndarray) else value


def _weight(tensor: onnx.TensorProto) -> Expr:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise Refused(f"the data of weight {tensor.name!r} is in another file, and not loaded. Pass the model's path.")
    try:
        return named_constant(onnx.numpy_helper.to_array(tensor), tensor.name)
    except CONVERSION_ERRORS as error:
        raise Refused(f"cannot read the weight {tensor.name!r}: {cause(error)}") from error


def _attribute_value(attribute: onnx.AttributeProto) -> object:
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(value) if isinstance(value, list) else value


def _describe(value: Value) -> str:
    if isinstance(value, np.ndarray):
        return f"int64{list(value.shape)}"
    return f"{dtype_of(value)}{dims_of(value)}" if isinstance(value, relax.Expr) and has_shape(value) else "?"
