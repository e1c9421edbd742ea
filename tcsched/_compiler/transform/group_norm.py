"""Recognising a group norm that was exported as an instance norm between two reshapes, which hide the channels."""

import numpy as np
from tvm import relax

from tcsched._compiler.graph.exprs import as_constant, is_static, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr


def group_norm(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    norm = graph.call(call.args[0], "nn.instance_norm", "nn.group_norm") if op_name(call) == "reshape" else None
    if norm is None or (x := graph.operand(norm.args[0], "reshape")) is None:
        return None
    attrs, shape, grouped = norm.attrs, shape_of(x), shape_of(norm)
    if shape is None or grouped is None or len(shape) < 3 or not same_shape(shape, shape_of(var)):
        return None
    if attrs.channel_axis != 1 or [int(axis) % len(grouped) for axis in attrs.axes] != list(range(2, len(grouped))):
        return None
    channels, parts = shape[1], grouped[1]
    if not is_static([channels, parts]) or channels % parts or not same_shape(shape[:1], grouped[:1]):
        return None
    weights = [array for arg in norm.args[1:] if (array := graph.weight(arg)) is not None]
    if len(weights) != 2:
        return None
    gamma, beta = (as_constant(np.repeat(weight, channels // parts)) for weight in weights)
    groups, spatial = getattr(attrs, "num_groups", parts), list(range(2, len(shape)))
    return relax.op.nn.group_norm(x, gamma, beta, groups, 1, spatial, attrs.epsilon, attrs.center, attrs.scale)
