"""Inlining a model's own functions."""

import collections
import graphlib
from collections.abc import Iterable

import onnx
import onnx.inliner

from tcsched._base.errors import Refused
from tcsched._compiler.frontend.limits import MOST_INLINED_NODES
from tcsched._compiler.frontend.onnx.definitions import all_nodes, node_name
from tcsched._compiler.frontend.signature import refusing

_Key = tuple[str, str, str]  # a function's domain, name and overload


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    sizes, total = _inlined_sizes(model.functions), 0
    for node in all_nodes(model.graph.node):
        if (total := total + sizes.get(_callee(node), 0)) > MOST_INLINED_NODES:
            raise Refused(
                f"cannot import node {node_name(node)!r}: with it, the model's functions come to more than "
                f"{MOST_INLINED_NODES:,} nodes once they are inlined."
            )
    with refusing("cannot inline the model's functions", (RuntimeError, onnx.checker.ValidationError)):
        return onnx.inliner.inline_local_functions(model)


def _inlined_sizes(functions: Iterable[onnx.FunctionProto]) -> dict[_Key, int]:
    """Forty functions that each call the next one twice are a small file, and a trillion nodes."""
    callees = {
        (each.domain, each.name, each.overload): collections.Counter(map(_callee, all_nodes(each.node)))
        for each in functions
    }
    sizes: dict[_Key, int] = {}
    try:
        for key in filter(callees.__contains__, graphlib.TopologicalSorter(callees).static_order()):
            sizes[key] = sum(calls * max(sizes.get(callee, 1), 1) for callee, calls in callees[key].items())
    except graphlib.CycleError as error:
        raise Refused(f"the model is malformed: its function {error.args[1][0][1]!r} calls itself.") from None
    return sizes


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload
