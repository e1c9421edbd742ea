"""Recognising matmul, scale, mask, softmax and matmul as the attention operator, however a model writes them."""

import math
from dataclasses import dataclass, replace

from tvm import relax

from tcsched._compiler.graph.attention import ATTENTION, AttentionCall, Step
from tcsched._compiler.graph.exprs import RESHAPES, dtype_of, is_float, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_LONGEST_CHAIN = 16
_STEPS = (*RESHAPES, "astype", "multiply", "divide", "add", "subtract", "where", "tanh")
NOT_A_STEP = (
    "its scores pass through {}, which is neither a constant scale, nor a soft cap before the masks, nor a mask."
)
MIXED_DTYPES = "its matmuls' operands are {}, and a kernel takes only float16."


@dataclass(frozen=True, eq=False)
class WrittenOut:
    """What leads from the first matmul of an attention to the left operand of the second."""

    steps: tuple[Step, ...]
    variables: tuple[Expr, ...]  # all that it binds; the first is that matmul
    obstacle: str = ""  # why the operator cannot take its place


def as_attention(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    if (found := written_out(graph, var, call)) is None or found.obstacle:
        return None
    query, transposed_key = graph.value(found.variables[0]).args
    return AttentionCall(query, transposed_key, call.args[1], found.steps, dtype_of(var)).as_call()


def unflattened_softmax(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """ONNX's version converter makes a matrix of a softmax's rows, and gives the result its shape again."""
    softmax = graph.call(call.args[0], "nn.softmax") if op_name(call) in RESHAPES else None
    if softmax is None or (scores := graph.operand(softmax.args[0], *RESHAPES)) is None:
        return None
    shape, rows = shape_of(var), shape_of(softmax)
    if not shape or not rows or softmax.attrs.axis % len(rows) != len(rows) - 1:
        return None
    is_undone = same_shape(shape_of(scores), shape) and same_shape(rows[-1:], shape[-1:])
    return relax.op.nn.softmax(scores, -1) if is_undone else None


def decompose_attention(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    return AttentionCall.of(call).decomposed(graph.builder, var.name)[-1] if op_name(call) == ATTENTION else None


def written_out(graph: Graph, var: Expr, second: Expr) -> WrittenOut | None:
    """The attention whose second matmul is this binding, if there is one."""
    if op_name(second) != "matmul" or any(len(shape_of(arg) or ()) < 2 for arg in second.args):
        return None
    found = _probabilities(graph, second.args[0])
    if found is None or found.obstacle:
        return found
    inside = {*found.variables, var}
    others = [second.args[1], *(each for step in found.steps for each in step.operands if isinstance(each, relax.Var))]
    if any(each in inside for each in others) or not all(
        isinstance(own, relax.DataflowVar) and inside.issuperset(graph.users(own)) for own in found.variables
    ):
        reason = "the model also uses its scores or probabilities, which a fused kernel never stores."
        return replace(found, obstacle=reason)
    dtypes = sorted(set(map(dtype_of, second.args)))
    return replace(found, obstacle=MIXED_DTYPES.format(" and ".join(dtypes))) if len(dtypes) > 1 else found


def _probabilities(graph: Graph, result: Expr) -> WrittenOut | None:
    """A softmax of scores, perhaps with zeros in place of its NaNs."""
    after, var = _through_casts_and_reshapes(graph, result)  # the steps after the softmax, last first
    passed = after  # those, and the variables that only put zeros in
    if (zeroing := graph.call(var, "where")) is not None:
        zeros = graph.call(zeroing.args[1], "broadcast_to")
        if graph.scalar(zeroing.args[1] if zeros is None else zeros.args[0]) != 0:
            return None
        between, softmax_var = _through_casts_and_reshapes(graph, zeroing.args[2])
        if not same_shape(shape_of(var), shape_of(zeroing.args[2])):
            return None
        after, passed, var = [*after, *between], [*after, var, *between], softmax_var
    softmax = graph.call(var, "nn.softmax")
    if softmax is None or shape_of(var) is None or softmax.attrs.axis % var.ty.ndim != var.ty.ndim - 1:
        return None
    logits, passed, zeroed = softmax.args[0], [*passed, var], "none"
    if zeroing is not None:
        nan_test = _nan_test(graph, zeroing.args[0], passed)
        if (test := nan_test or _empty_row_test(graph, zeroing.args[0], logits)) is None:
            return None
        passed, zeroed = [*passed, *test], "nan" if nan_test else "empty"
    scores = _scores(graph, logits, _LONGEST_CHAIN)
    if scores is None or not all(_keeps_rows(each, scores.variables[0]) for each in (logits, result)):
        return None
    steps = (Step("softmax", (zeroed,), 0, var.name), *(_step(each, graph.value(each), 0) for each in reversed(after)))
    return WrittenOut((*scores.steps, *steps), (*scores.variables, *passed), scores.obstacle)


def _scores(graph: Graph, var: Expr, depth: int) -> WrittenOut | None:
    call = graph.value(var)
    name = op_name(call)
    if name in ("", ATTENTION) or not depth or len(shape_of(var) or ()) < 2 or not is_float(dtype_of(var)):
        return None
    if name == "matmul":
        is_of_matrices = all(len(shape_of(arg) or ()) >= 2 for arg in call.args)
        return WrittenOut((Step("matmul", (dtype_of(var),), 0, var.name),), (var,)) if is_of_matrices else None
    # A search through other operators only finds the reason for a refusal, so it is kept short.
    left = depth - 1 if name in _STEPS else min(depth - 1, 3)
    for position, arg in enumerate(call.args):
        is_whole = _keeps_rows(arg, var) if name in RESHAPES else same_shape(shape_of(arg), shape_of(var))
        if isinstance(arg, relax.Var) and is_whole and (before := _scores(graph, arg, left)) is not None:
            obstacle = before.obstacle or ("" if name in _STEPS else NOT_A_STEP.format(name))
            return WrittenOut((*before.steps, _step(var, call, position)), (*before.variables, var), obstacle)
    return None


def _step(var: Expr, call: Expr, position: int) -> Step:
    if (name := op_name(call)) in RESHAPES:
        return Step("reshape", (var.ty.shape,), 0, var.name)
    operands = [dtype_of(var)] if name == "astype" else [arg for at, arg in enumerate(call.args) if at != position]
    return Step(name, tuple(operands), position, var.name)


def _through_casts_and_reshapes(graph: Graph, var: Expr) -> tuple[list[Expr], Expr]:
    passed = []
    while (call := graph.call(var, "astype", *RESHAPES)) is not None and _keeps_rows(call.args[0], var):
        passed.append(var)
        var = call.args[0]
    return passed, var


def _keeps_rows(one: Expr, other: Expr) -> bool:
    shapes = [(shape_of(each) or ())[-2:] for each in (one, other)]
    return len(shapes[0]) == 2 and same_shape(*shapes) and is_float(dtype_of(one)) and is_float(dtype_of(other))


def _nan_test(graph: Graph, test: Expr, probabilities: list[Expr]) -> list[Expr] | None:
    """The test's variables, if `test` picks the probabilities that are NaN."""
    if (is_nan := graph.call(test, "isnan")) is None:
        return None
    casts, tested = _through_casts_and_reshapes(graph, is_nan.args[0])
    return [test, *casts] if any(map(tested.same_as, probabilities)) else None


def _empty_row_test(graph: Graph, test: Expr, logits: Expr) -> list[Expr] | None:
    """The test's variables, if `test` picks the rows of `logits` that hold nothing but −∞."""
    if (negated := graph.call(test, "logical_not")) is not None:  # not any(not ...)
        found = _any(graph, negated.args[0])
        if found is None or (inner := graph.call(found[1][-1], "logical_not")) is None:
            return None
        rows, passed, test = found[0], [test, *found[1]], inner.args[0]
    elif (rows := graph.call(test, "min")) is not None:
        passed, test = [test], rows.args[0]
    else:
        return None
    if not rows.attrs.keepdims or list(rows.attrs.axis or ()) not in ([-1], [rows.ty.ndim - 1]):
        return None
    equal = graph.call(test, "equal")
    if equal is None or graph.scalar(equal.args[1]) != -math.inf or not equal.args[0].same_as(logits):
        return None
    return [*passed, test]


def _any(graph: Graph, var: Expr) -> tuple[Expr, list[Expr]] | None:
    """If `var` is a maximum of booleans or a count above zero: the reduction, and the variables back to them."""
    if (rows := graph.call(var, "max")) is not None:
        return rows, [var, rows.args[0]]
    above = graph.call(var, "greater")
    if above is None or graph.scalar(above.args[1]) != 0 or (rows := graph.call(above.args[0], "sum")) is None:
        return None
    ones = graph.call(rows.args[0], "astype")
    return None if ones is None or dtype_of(ones) != "int32" else (rows, [var, above.args[0], *rows.args, *ones.args])
