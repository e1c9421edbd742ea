"""Recognising gelu and silu, however a model spells them.

Exporters write an activation as several operators, in many orders. Each value that depends on one variable x alone is
expanded into a polynomial in x and in one term such as erf(p(x)), and the coefficients are compared. Like terms are
never collected, since in floats `(x + c) - c` is not x.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

from tvm import relax

from tcsched._base.dtypes import BITS
from tcsched._compiler.graph.exprs import cast, dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

# Coefficients by the power of x and the power of the inner function.
Polynomial: TypeAlias = dict[tuple[int, int], float]

_X: Polynomial = {(1, 0): 1.0}
_INNER: Polynomial = {(0, 1): 1.0}
_HALF_X_TIMES_ONE_PLUS_INNER: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_TANH_FACTOR = math.sqrt(2 / math.pi)
_TANH_ARGUMENT: Polynomial = {(1, 0): _TANH_FACTOR, (3, 0): _TANH_FACTOR * 0.044715}
# Each activation's inner function, that function's argument, and the whole.
_ACTIVATIONS = (
    (relax.op.nn.gelu, "erf", {(1, 0): math.sqrt(0.5)}, _HALF_X_TIMES_ONE_PLUS_INNER),
    (relax.op.nn.gelu_tanh, "tanh", _TANH_ARGUMENT, _HALF_X_TIMES_ONE_PLUS_INNER),
    (relax.op.nn.silu, "sigmoid", _X, {(1, 1): 1.0}),
)
_INNER_FUNCTIONS = {name for _, name, _, _ in _ACTIVATIONS}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "square", "negative", "astype")
# An irrational coefficient is the product of up to two constants, each rounded to the model's dtype.
_TOLERANCES = {"float16": 2.0**-10, "float32": 2.0**-21}
_MOST_OPERATORS = 16


@dataclass(frozen=True)
class _Formula:
    polynomial: Polynomial
    inner: tuple[str, Polynomial, float] | None = None  # the function, and its argument with that one's tolerance
    tolerance: float = 0.0  # that of the narrowest dtype that it is computed in


def recognise_activations(graph: Graph, var: Expr, value: Expr) -> Expr | None:
    if op_name(value) not in ("add", "multiply", "divide") or dtype_of(var) not in _TOLERANCES:
        return None
    ancestors = _ancestors(graph, value)
    if not any(graph.call(ancestor, *_INNER_FUNCTIONS) is not None for ancestor in ancestors):
        return None
    for x in ancestors:
        formula = _formula(graph, value, x, _MOST_OPERATORS) if same_shape(shape_of(x), shape_of(var)) else None
        if formula is None or formula.inner is None:
            continue
        function, found, tolerance = formula.inner
        for activation, name, argument, whole in _ACTIVATIONS:
            is_close = _close(found, argument, 0 if argument == _X else tolerance)
            if function == name and formula.polynomial == whole and is_close:
                wider = max(dtype_of(x), dtype_of(var), key=BITS.__getitem__)
                return cast(graph.emit(activation(cast(x, wider))), dtype_of(var))
    return None


def _ancestors(graph: Graph, value: Expr) -> list[Expr]:
    """The nearest variables from which arithmetic alone leads to `value`."""
    found: list[Expr] = []
    calls = [value]
    while calls and len(found) < _MOST_OPERATORS:
        for arg in calls.pop(0).args:
            if isinstance(arg, relax.Var) and dtype_of(arg) in _TOLERANCES and not any(map(arg.same_as, found)):
                found.append(arg)
                if (call := graph.call(arg, *_ARITHMETIC, *_INNER_FUNCTIONS)) is not None:
                    calls.append(call)
    return found


def _formula(graph: Graph, expr: Expr, x: Expr, depth: int) -> _Formula | None:
    if expr.same_as(x):
        return _Formula(_X)
    if (scalar := graph.scalar(expr)) is not None:
        return _Formula({(0, 0): scalar})
    call = graph.call(expr, *_ARITHMETIC, *_INNER_FUNCTIONS)
    if call is None or not depth or dtype_of(call) not in _TOLERANCES:
        return None
    args = []
    for arg in call.args:
        if (formula := _formula(graph, arg, x, depth - 1)) is None:
            return None
        args.append(formula)
    inners = [arg.inner for arg in args if arg.inner]
    tolerance = max(_TOLERANCES[dtype_of(call)], *(arg.tolerance for arg in args))
    if op_name(call) in _INNER_FUNCTIONS:
        return None if inners else _Formula(_INNER, (op_name(call), args[0].polynomial, tolerance))
    polynomial = _apply(op_name(call), args[0].polynomial, args[-1].polynomial)
    if polynomial is None or any(inner != inners[0] for inner in inners):
        return None
    return _Formula(polynomial, inners[0] if inners else None, tolerance)


def _apply(name: str, first: Polynomial, last: Polynomial) -> Polynomial | None:
    constant = last.get((0, 0)) if len(last) == 1 else None
    if name == "astype":
        return first
    if name in ("multiply", "square"):
        return _product(first, last)
    if name == "negative":
        return _product(first, {(0, 0): -1.0})
    if name == "divide":
        return _product(first, {(0, 0): 1 / constant}) if constant else None
    if name == "power":
        square = _product(first, first)
        return square and {2.0: square, 3.0: _product(square, first)}.get(constant or 0.0)
    sign = 1 if name == "add" else -1
    return None if first.keys() & last.keys() else first | {powers: sign * each for powers, each in last.items()}


def _product(first: Polynomial, second: Polynomial) -> Polynomial | None:
    result = {
        (x_power + other_x_power, inner_power + other_inner_power): coefficient * other
        for (x_power, inner_power), coefficient in first.items()
        for (other_x_power, other_inner_power), other in second.items()
    }
    return result if len(result) == len(first) * len(second) else None


def _close(found: Polynomial, wanted: Polynomial, tolerance: float) -> bool:
    are_close = (math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)
    return found.keys() == wanted.keys() and all(are_close)
