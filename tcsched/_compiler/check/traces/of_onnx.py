"""An ONNX model's layers in onnxruntime."""

import copy
import os
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from tcsched._compiler.check.references import OnnxSession, Source
from tcsched._compiler.check.runs import Calls
from tcsched._compiler.check.traces.base import Traced
from tcsched._compiler.frontend.onnx.definitions import node_name, opset_of, upgraded
from tcsched._compiler.frontend.onnx.functions import inlined
from tcsched._compiler.frontend.onnx.table import all_nodes

# How many of an operator's first inputs it multiplies.
_OPERANDS = {
    **dict.fromkeys(("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "FusedGemm"), 2),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), 3),
    "MatMulNBits": 1,
}
_OPSET_OF_WHERE, _OPSET_OF_CAST_LIKE = 9, 15
_OWN = "tcsched rounding"  # begins the names that are added to the graph


class OnnxTrace:
    def __init__(self, source: Source, calls: Calls) -> None:
        is_file = isinstance(source.model, str | os.PathLike)
        model = (
            onnx.load(source.model, "protobuf", load_external_data=False) if is_file else copy.deepcopy(source.model)
        )
        self._source, self._calls, self._model = source, calls, upgraded(inlined(model))
        graph = self._model.graph
        self._output_count = len(graph.output)
        self._outputs = {node_name(node): list(filter(None, node.output)) for node in graph.node}
        self.multiplying = {node_name(node) for node in all_nodes(graph.node) if node.op_type in _OPERANDS}
        self._flags: dict[str, str] = {}  # by layer, the input that makes it round
        self._session: tuple[object, OnnxSession] | None = None  # the last one, after what it was made for

    def run(self, layers: Collection[str], rounded: Collection[str] = ()) -> Iterator[Traced]:
        if unprepared := [name for name in rounded if name not in self._flags]:
            self._add_rounding(unprepared)
        outputs = {name: self._outputs[name] for name in layers if name in self._outputs}
        flags = {flag: np.array(name in rounded) for name, flag in self._flags.items()}
        session = self._session_for([each for own in outputs.values() for each in own])
        for values in session.run([inputs | flags for inputs in self._calls.inputs], self._calls.first_state):
            tensors = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
            results = {name: [tensors[each] for each in own if each in tensors] for name, own in outputs.items()}
            yield Traced(session.returned(values, self._output_count), results)

    def run_given(self, results: Sequence[Mapping[str, np.ndarray]]) -> Iterator[Traced]:
        model = copy.deepcopy(self._model)
        graph, read, own = model.graph, dict[str, str](), dict[str, str]()
        del graph.output[self._output_count :]
        for node in graph.node:
            if (name := node_name(node)) in results[0]:
                read[name], own[name] = node.output[0], f"{_OWN} of {node.output[0]}"
                node.output[0], code = own[name], helper.np_dtype_to_tensor_dtype(results[0][name].dtype)
                graph.input.append(helper.make_tensor_value_info(read[name], code, None))
                graph.output.add(name=own[name])
        flags = dict.fromkeys(self._flags.values(), np.array(False))
        pairs = zip(self._calls.inputs, results, strict=True)
        calls = [inputs | flags | {read[name]: given[name] for name in read} for inputs, given in pairs]
        session = OnnxSession(self._source, model, optimizes=False)
        for values in session.run(calls, self._calls.first_state):
            yield Traced(session.returned(values, self._output_count), {name: [values[own[name]]] for name in own})

    def _session_for(self, added: list[str]) -> OnnxSession:
        if self._session is None or self._session[0] != (added, len(self._flags)):
            self._session, outputs = None, self._model.graph.output
            del outputs[self._output_count :]
            given = {each.name for each in outputs}
            outputs.extend(onnx.ValueInfoProto(name=name) for name in added if name not in given)
            # onnxruntime's fusions of convolutions may remove a value though it is an output.
            self._session = (added, len(self._flags)), OnnxSession(self._source, self._model, optimizes=not added)
        return self._session[1]

    def _add_rounding(self, layers: list[str]) -> None:
        """An input turns each layer's rounding on, so that one session serves a whole search."""
        self._model = upgraded(self._model, _OPSET_OF_WHERE)
        graph, opset = self._model.graph, opset_of(self._model, _OPSET_OF_WHERE)
        flags = {name: f"{_OWN} {number}" for number, name in enumerate(layers, start=len(self._flags))}
        graph.input.extend(helper.make_tensor_value_info(flag, TensorProto.BOOL, []) for flag in flags.values())
        self._flags |= flags
        subgraphs = [each.g for node in all_nodes(graph.node) for each in node.attribute if each.HasField("g")]
        for number, each in enumerate((graph, *subgraphs)):
            for place in reversed(range(len(each.node))):
                if (node := each.node[place]).op_type in _OPERANDS and (flag := flags.get(node_name(node))):
                    for added in reversed([*_rounding_of_operands(node, flag, f"{flag} {number} {place}", opset)]):
                        each.node.insert(place, added)


def _rounding_of_operands(node: onnx.NodeProto, flag: str, prefix: str, opset: int) -> Iterator[onnx.NodeProto]:
    """The nodes that `node` is changed to read."""
    for at, operand in enumerate(node.input[: _OPERANDS[node.op_type]]):
        if operand:
            half, rounded, node.input[at] = (f"{prefix} {at} {step}" for step in ("half", "rounded", "chosen"))
            yield helper.make_node("Cast", [operand], [half], to=TensorProto.FLOAT16)
            if opset < _OPSET_OF_CAST_LIKE:
                yield helper.make_node("Cast", [half], [rounded], to=TensorProto.FLOAT)
            else:  # which also serves an attention that is partly float16 already
                yield helper.make_node("CastLike", [half, operand], [rounded])
            yield helper.make_node("Where", [flag, rounded, operand], [node.input[at]])
