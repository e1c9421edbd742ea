"""A `Squeeze` that names no axes. Where a dynamic axis may be 1, it is an `If` with the same node in both branches."""

import onnx
from tvm import tirx

from tcsched._compiler.frontend.onnx.definitions import node_name, operator_name
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.conditions import as_condition
from tcsched._tvm.aliases import Dim, PrimExpr


def names_no_axes(node: onnx.NodeProto) -> bool:
    has_axes = any(node.input[1:]) or any(each.ints for each in node.attribute)
    return operator_name(node) == "Squeeze" and not has_axes


def whether_one(extent: Dim) -> bool | PrimExpr:
    """A bool if the ranges of the axes, or the branches around, settle it."""
    return as_condition(tirx.EQ(as_index(extent), as_index(1)))


def in_both_branches(node: onnx.NodeProto) -> onnx.NodeProto:
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    branch = onnx.GraphProto(node=[node], output=outputs)
    return onnx.helper.make_node("If", [], node.output, node_name(node), then_branch=branch, else_branch=branch)
