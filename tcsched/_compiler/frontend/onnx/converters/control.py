"""Branches."""

from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.extents import Value, as_tensor
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.checks import only_if
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, same_shape


def _branch(node: Node) -> list[Value]:
    """A condition on shapes is settled now. For one on data, both branches run and `where` picks."""
    branches = [node.attributes[key] for key in ("then_branch", "else_branch")]
    if (known := node.array(0)) is not None:
        return node.walk(branches[not known.item()], [], 1)
    condition, results = reshape(node, node.tensor(0), []), []
    for branch, is_taken in zip(branches, (condition, emit(op.logical_not(condition))), strict=True):
        with node.relations.unchanged(), only_if(is_taken):
            results.append(list(map(as_tensor, node.walk(branch, [], 1))))
    pairs = list(zip(*results, strict=True))
    if not all(same_shape(dims_of(one), dims_of(other)) for one, other in pairs):
        raise ValueError("its condition is not known while importing, and its branches give different shapes")
    return [op.where(condition, *pair) for pair in pairs]


CONVERTERS = {"If": Converter(_branch, "then_branch else_branch")}
