"""Converting a graph, node by node."""

import copy
from collections import ChainMap
from collections.abc import MutableMapping, Sequence

import numpy as np
import onnx
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.limits import MOST_PARTS
from tcsched._compiler.frontend.onnx.arithmetic import evaluated, fold
from tcsched._compiler.frontend.onnx.branches import CapturedValues, add_if
from tcsched._compiler.frontend.onnx.definitions import (
    all_nodes,
    attribute_value,
    function_body,
    node_name,
    operator_name,
    output_dtypes,
    schema_of,
)
from tcsched._compiler.frontend.onnx.extents import (
    Extents,
    Stacked,
    SubByteTensor,
    Value,
    as_tensor,
    dtype_of_value,
    settled,
    shape_of_value,
)
from tcsched._compiler.frontend.onnx.node import Node, with_halves_widened
from tcsched._compiler.frontend.onnx.squeeze import in_both_branches, names_no_axes, whether_one
from tcsched._compiler.frontend.onnx.steps import EndOfBranch, Steps
from tcsched._compiler.frontend.onnx.table import CONVERTERS, IF, defaults_of, is_converted, require_supported
from tcsched._compiler.frontend.onnx.weights import sub_byte_tensors, weights_of
from tcsched._compiler.frontend.ops.branches import Branch
from tcsched._compiler.frontend.ops.tensors import as_dtype
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.signature import CONVERSION_ERRORS, cause
from tcsched._compiler.frontend.values import current_builder, emit, has_shape
from tcsched._compiler.graph.exprs import dims_of
from tcsched._compiler.graph.layers import begin_layer
from tcsched._tvm.aliases import Expr


class Walker:
    """Emits a graph's nodes into the function that is being built."""

    def __init__(self, relations: Relations, opset: int, values: dict[str, Value]) -> None:
        self._relations, self._opset = relations, opset
        self._values: ChainMap[str, Value] = ChainMap(values)
        self._repeats = 1
        self._names_layers = False  # a function body's nodes belong to the layer that it defines

    def outputs_of(self, graph: onnx.GraphProto) -> list[Expr]:
        """Of the model's own graph, whose inputs and weights are among the values."""
        self._names_layers = True
        values = self._walk(graph.node, [info.name for info in graph.output], sub_byte_tensors(graph, self._values))
        return [self._output(info.name, value) for info, value in zip(graph.output, values, strict=True)]

    def _output(self, name: str, value: Value) -> Expr:
        if isinstance(value, tuple):
            return relax.Tuple([self._output(name, each) for each in value])
        if isinstance(value, Stacked):
            raise Refused(
                f"the output {name!r} is a sequence, so its length must be fixed, and the limit is {MOST_PARTS:,}."
            )
        if isinstance(value, SubByteTensor):
            raise Refused(f"the output {name!r} is a tensor of {value.dtype}, which cannot be compiled.")
        if not isinstance(value, relax.Expr | Extents):
            raise Refused(f"the output {name!r} is an empty optional, which cannot be compiled.")
        return as_tensor(value)

    def _subgraph(self, graph: onnx.GraphProto, inputs: list[Value], steps: int) -> list[Value]:
        given = weights_of(graph) | dict(zip((info.name for info in graph.input), inputs, strict=False))
        given |= sub_byte_tensors(graph, given)
        inner = copy.copy(self)  # a loop may walk its body again after a refusal
        inner._repeats *= steps
        return inner._walk(graph.node, [info.name for info in graph.output], given)

    def _walk(self, nodes: Sequence[onnx.NodeProto], outputs: list[str], given: dict[str, Value]) -> list[Value]:
        self._values = self._values.new_child(given)
        steps = Steps(nodes, outputs)
        while steps:
            self.advance(steps)
        results = [self._value(name, "the graph's output") if name else None for name in outputs]
        self._values = self._values.parents
        return results

    def advance(self, steps: Steps) -> None:
        """Convert the next step. An If may take some of those after it too."""
        step = steps.pop()
        if isinstance(step, EndOfBranch):
            results = [self._value(name, "a branch's output") for name in step.input]
            self._values.update(step.shadowed | dict(zip(step.output, results, strict=True)))
            return
        if self._names_layers:
            inner = (node_name(node) for node in all_nodes([step]) if node is not step)
            begin_layer(current_builder(), node_name(step), inner)
        if operator_name(step) == IF:
            add_if(step, [self._value(name, f"node {node_name(step)!r} (If)") for name in step.input], self, steps)
        elif (condition := self._open_question(step)) is not None:
            add_if(in_both_branches(step), [condition], self, steps)
        else:
            self._add(step, tuple(map(steps.is_needed, step.output)))

    def _open_question(self, node: onnx.NodeProto) -> Expr | None:
        """A condition that decides the rank of the node's result, and that only a call can settle."""
        x = self._values.get(node.input[0]) if names_no_axes(node) and node.input else None
        answers = map(whether_one, dims_of(x) if isinstance(x, relax.Expr) and has_shape(x) else ())
        return next((each for each in answers if not isinstance(each, bool)), None)

    def enter(self, graph: onnx.GraphProto, outputs: Sequence[str], steps: Steps) -> None:
        """The nodes of this branch are the next steps, and its results will have these names."""
        weights = weights_of(graph)
        names = (*weights, *(name for node in graph.node for name in node.output))
        shadowed = {name: self._values[name] for name in names if name in self._values and steps.is_needed(name)}
        self._values.update(weights | sub_byte_tensors(graph, weights))
        steps.push([*graph.node, EndOfBranch([info.name for info in graph.output], list(outputs), shadowed)])

    def in_branch(self, branch: Branch) -> "Walker":
        inner = copy.copy(self)
        inner._relations, inner._values = branch.relations, ChainMap({}, CapturedValues(self._values, branch))
        return inner

    @property
    def own_values(self) -> MutableMapping[str, Value]:
        """Those that the graph or the branch being walked has defined."""
        return self._values.maps[0]

    def _add(self, proto: onnx.NodeProto, used: tuple[bool, ...]) -> None:
        op = operator_name(proto)
        where = f"node {node_name(proto)!r} ({op})"
        inputs = [self._value(name, where) if name else None for name in proto.input]
        try:
            attributes = defaults_of(op, self._opset) | {one.name: attribute_value(one) for one in proto.attribute}
            node = Node(
                node_name(proto),
                op,
                inputs,
                attributes,
                used,
                self._opset,
                self._relations,
                self._subgraph,
                self._repeats,
            )
            results = evaluated(proto, node, [settled(emit(result)) for result in self._convert(proto, node)])
        except Refused:
            raise
        except CONVERSION_ERRORS as error:
            described = ", ".join(self._describe(value) for value in inputs if value is not None)
            raise Refused(f"cannot import {where} with inputs {described or 'none'}: {_reason(error)}") from error
        results += [None] * (len(used) - len(results))
        for name, is_used, result in zip(proto.output, used, results, strict=False):
            if is_used and result is None:
                raise Refused(f"cannot import {where}: its output {name!r} cannot be computed.")
            self._values[name] = result

    def _convert(self, proto: onnx.NodeProto, node: Node) -> list[Value]:
        narrow = next((value for value in node.inputs if isinstance(value, SubByteTensor)), None)
        if narrow and not (is_converted(proto, self._opset) and CONVERTERS[node.op].takes_sub_byte):
            raise ValueError(f"a tensor of {narrow.dtype} can only be dequantized")
        if not is_converted(proto, self._opset):
            return self._by_definition(proto, node)
        result = fold(node)
        result = CONVERTERS[node.op].convert(node) if result is None else result
        return result if isinstance(result, list) else [result]

    def _by_definition(self, proto: onnx.NodeProto, node: Node) -> list[Value]:
        """The operator's function body. It is several steps, so half precision is computed in float32."""
        schema, wide = schema_of(node.op, node.opset), with_halves_widened(node)
        body, opset = function_body(proto, schema, list(map(_type_proto, wide.inputs)))
        given = dict.fromkeys(body.input) | dict(zip(body.input, wide.inputs, strict=False))
        outputs = [name if node.uses(index) else "" for index, name in enumerate(body.output)]
        inner = Walker(self._relations, opset, {})
        inner._repeats = self._repeats
        try:
            require_supported(body.node, opset)
            results = inner._walk(body.node, outputs, given)
        except Refused as error:
            raise ValueError(f"in its definition, {error}") from error
        if wide is node:
            return results
        types = {name: _type_proto(value) for name, value in zip(proto.input, node.inputs, strict=True) if name}
        declared = output_dtypes(proto, schema, types)
        pairs = zip(proto.output, results, strict=False)
        return [None if result is None else as_dtype(as_tensor(result), declared[name]) for name, result in pairs]

    def _value(self, name: str, reader: str) -> Value:
        if name not in self._values:
            raise Refused(f"the model is malformed: {reader} reads {name!r}, which nothing before it defines.")
        return self._values[name]

    def _describe(self, value: Value) -> str:
        if isinstance(value, Extents | SubByteTensor) or (isinstance(value, relax.Expr) and has_shape(value)):
            return f"{dtype_of_value(value)}[{', '.join(map(self._relations.text, shape_of_value(value)))}]"
        return "a sequence" if isinstance(value, tuple | Stacked) else "?"


def _type_proto(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, tuple):
        return onnx.helper.make_sequence_type_proto(_type_proto(value[0] if value else None))
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of_value(value)))
    shape = [extent if isinstance(extent, int) else None for extent in shape_of_value(value)]
    return onnx.helper.make_tensor_type_proto(code, shape)


def _reason(error: Exception) -> str:
    """An assertion's or a lookup's own text means nothing to one who has not read the code."""
    if isinstance(error, KeyError):
        return f"it lacks the attribute, or cannot take the value, {error}"
    if isinstance(error, AssertionError | AttributeError | IndexError) or "Check failed" in str(error):
        return "its inputs and attributes are not of a form that is supported"
    return cause(error)
