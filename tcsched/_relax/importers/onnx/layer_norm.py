"""Recognising layer normalisation, which exporters spell out in nine operators before opset 17.

As one operator it is one launch, and a float16 model's squares are taken in float32, where they cannot overflow.
"""

from tvm import relax

from tcsched._relax.graph import Expr, Graph, dtype_of, op_name, same_shape, shape_of


def layer_norm(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    shape = shape_of(var)
    if op_name(call) != "add" or dtype_of(var) not in ("float16", "float32") or not shape:
        return None
    scaled, beta = graph.call(call.args[0], "multiply"), call.args[1]
    found = None if scaled is None else _standardised(graph, scaled.args[0])
    if scaled is None or found is None:
        return None
    (x, epsilon), gamma = found, scaled.args[1]
    if same_shape(shape_of(x), shape) and all(same_shape(shape_of(one), shape[-1:]) for one in (gamma, beta)):
        return relax.op.nn.layer_norm(x, gamma, beta, [len(shape) - 1], epsilon)
    return None


def _standardised(graph: Graph, expr: Expr) -> tuple[Expr, float] | None:
    """x and ε, if `expr` is (x − mean) / √(variance + ε) along the last axis."""
    if (quotient := graph.call(expr, "divide")) is None:
        return None
    deviation = quotient.args[0]
    centring, root = graph.call(deviation, "subtract"), graph.call(quotient.args[1], "sqrt")
    if centring is None or root is None or (padded := graph.call(root.args[0], "add")) is None:
        return None
    x, averaged, squares = centring.args[0], _averaged(graph, centring.args[1]), _averaged(graph, padded.args[0])
    square = None if squares is None else graph.call(squares, "multiply")
    epsilon = None if shape_of(padded.args[1]) else graph.scalar(padded.args[1])
    if averaged is None or square is None or epsilon is None:
        return None
    return (x, epsilon) if averaged.same_as(x) and all(arg.same_as(deviation) for arg in square.args) else None


def _averaged(graph: Graph, expr: Expr) -> Expr | None:
    """The tensor that `expr` is the mean of, along the last axis."""
    mean = graph.call(expr, "mean")
    if mean is None or not mean.attrs.keepdims or mean.attrs.axis is None:
        return None
    return mean.args[0] if list(map(int, mean.attrs.axis)) in ([-1], [mean.ty.ndim - 1]) else None
