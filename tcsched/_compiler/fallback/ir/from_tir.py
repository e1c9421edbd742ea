"""TVM's scalar expressions as ours, and our indices as sizes."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tvm

from tcsched._base.sizes import Size, Symbolic, maximum, product, symbol
from tcsched._compiler.fallback.ir import indices, values
from tcsched._compiler.fallback.ir.checks import is_zero
from tcsched._compiler.fallback.ir.indices import Index, as_value, choose, index, less
from tcsched._compiler.fallback.ir.values import Value, all_of, any_of, apply, cast, constant, negated
from tcsched._compiler.graph.checks import ZERO_DIVISOR
from tcsched._tvm.aliases import PrimExpr
from tcsched._tvm.sizes import as_tir
from tcsched._tvm.walks import nodes_in

Scalar: TypeAlias = Value | Index  # an index, if it is made of loop variables and sizes alone
Scope: TypeAlias = Mapping[Any, Any]  # the value of each of TVM's variables
Evaluator: TypeAlias = Callable[[Scope], Scalar]
LoadReader: TypeAlias = Callable[[PrimExpr, bool], Evaluator]  # of a load, and whether it is under a condition

# Keys of the scope of an expression that reads tensors: a function that gives what holds wherever it is evaluated,
# and `checks.checked` as a function of `(x, fails, failure)`.
CONDITION, CHECKED = "condition", "checked"

_DIVISIONS = ("Div", "Mod", "FloorDiv", "FloorMod")
_INDEX_DTYPES = ("int32", "int64")
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Mod": "mod"},
    **{"FloorDiv": "floor_divide", "FloorMod": "floor_mod", "Min": "minimum", "Max": "maximum"},
    **{"EQ": "equal", "NE": "not_equal", "LT": "less", "LE": "less_equal", "GT": "less", "GE": "less_equal"},
    **{"BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor"},
    **{"LShift": "left_shift", "RShift": "right_shift"},
}
_FUNCTIONS = {
    **{
        name: name
        for name in """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp10 exp2 floor fma hypot
        log log10 log1p log2 nextafter rsqrt sigmoid sin sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
    },
    **{"fabs": "abs", "fmod": "mod", "pow": "power", "nearbyint": "round", "round": "round"},
}
_ON_INDICES: dict[str, Callable[[Index, Index], Scalar]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"minimum": indices.minimum, "maximum": indices.maximum, "less": less},
    "less_equal": lambda a, b: less(a, b + 1),
    "equal": lambda a, b: all_of(less(a, b + 1), less(b, a + 1)),
    "not_equal": lambda a, b: any_of(less(a, b), less(b, a)),
}


class Untranslatable(Exception):
    """Left to the plain schedule."""


def dtype_of(expr: PrimExpr) -> str:
    dtype = str(getattr(expr.ty, "dtype", ""))
    if dtype not in values.DTYPES:
        raise Untranslatable(dtype)
    return dtype


def typed(x: Scalar, dtype: str) -> Value:
    if isinstance(x, Value):
        return cast(x, dtype)
    return as_value(x, dtype) if x.static is None else constant(x.constant, dtype)


def evaluator(expr: PrimExpr, load: LoadReader | None = None, conditional: bool = False) -> Evaluator:
    """`expr` as a function of its variables. TVM's nodes are slow to read, and are read only here."""
    kind, dtype = type(expr).__name__, dtype_of(expr)

    def each(*parts: PrimExpr, conditional: bool = conditional) -> list[Evaluator]:
        return [evaluator(part, load, conditional) for part in parts]

    def call(function: Callable[..., Scalar], parts: list[Evaluator]) -> Evaluator:
        return lambda scope: function(*(part(scope) for part in parts))

    def only_if(condition: Evaluator, wanted: bool, part: PrimExpr) -> Evaluator:
        (evaluate,) = each(part, conditional=True)
        return functools.partial(_only_if, condition, wanted, evaluate) if load else evaluate

    if kind in ("IntImm", "FloatImm"):
        number = index(expr.value) if dtype in _INDEX_DTYPES else constant(expr.value, dtype)
        return lambda _: number
    if isinstance(expr, tvm.ir.Var):
        return functools.partial(_look_up, expr)
    if kind == "TensorLoad" and load:
        return load(expr, conditional)
    if kind in _BINARY:
        a, b = (expr.b, expr.a) if kind in ("GT", "GE") else (expr.a, expr.b)
        left, right = each(a, b)
        if kind in _DIVISIONS and not values.is_float(dtype) and nodes_in(b, tvm.ir.TensorLoad):
            right = functools.partial(_divisor, right)
        return call(functools.partial(_binary, _BINARY[kind], dtype_of(a)), [left, right])
    if kind in ("And", "Or"):
        (first,) = each(expr.a)
        return call(all_of if kind == "And" else any_of, [first, only_if(first, kind == "And", expr.b)])
    if kind == "Not":
        return call(negated, each(expr.a))
    if kind == "BitwiseNot":
        return call(lambda x: apply("bitwise_not", typed(x, dtype)), each(expr.a))
    if kind == "Cast":
        keeps_index = dtype in _INDEX_DTYPES
        return call(lambda x: x if keeps_index and isinstance(x, Index) else typed(x, dtype), each(expr.value))
    if kind == "Let":
        var, (bound, body) = expr.var, each(expr.value, expr.body)
        return lambda scope: body({**scope, var: bound(scope)})
    name = getattr(expr.op, "name", "").rpartition(".")[2] if kind == "Call" else ""
    if kind == "Select" or name == "if_then_else":
        condition, *sides = expr.args if name else (expr.condition, expr.true_value, expr.false_value)
        (test,) = each(condition)
        return call(functools.partial(_select, dtype), [test, *map(only_if, (test, test), (True, False), sides)])
    if name in _FUNCTIONS and values.is_float(dtype):
        return call(functools.partial(apply, _FUNCTIONS[name]), each(*expr.args))
    if name in ("isnan", "likely"):
        return call(values.is_nan if name == "isnan" else lambda x: x, each(*expr.args))
    raise Untranslatable(name or kind)


def _only_if(condition: Evaluator, wanted: bool, evaluate: Evaluator, scope: Scope) -> Scalar:
    """The condition is worked out only if a check needs it."""

    def holds() -> Value:
        test = typed(condition(scope), "bool")
        return all_of(scope[CONDITION](), test if wanted else negated(test))

    return evaluate({**scope, CONDITION: holds})


def _divisor(evaluate: Evaluator, scope: Scope) -> Scalar:
    x = evaluate(scope)
    return x if isinstance(x, Index) else scope[CHECKED](x, all_of(scope[CONDITION](), is_zero(x)), ZERO_DIVISOR)


def _look_up(var: PrimExpr, scope: Scope) -> Scalar:
    if (found := scope.get(var)) is None:
        raise Untranslatable(var.name)
    return found


def _binary(op: str, dtype: str, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, Index) and isinstance(b, Index):
        if op in _ON_INDICES:
            return _ON_INDICES[op](a, b)
        rounds_down = op in ("floor_divide", "floor_mod") or (op in ("divide", "mod") and a.low >= 0)
        if rounds_down and b.low >= 0:
            return a % b if op.endswith("mod") else a // b
        if rounds_down and b.high < 0 and op == "floor_divide":
            return (a * -1) // (b * -1)
    return apply(op, typed(a, dtype), typed(b, dtype))


def _select(dtype: str, condition: Value, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(if_true, Index) and isinstance(if_false, Index):
        return choose(condition, if_true, if_false)
    return values.select(condition, typed(if_true, dtype), typed(if_false, dtype))


def as_size(x: Index | Value, names: Mapping[Value, str]) -> Size:
    """An index that depends on dynamic extents alone, given the name of each."""
    if isinstance(x, Index):
        terms = (product([factor, *(as_size(each, names) for each in term)]) for term, factor in x.terms.items())
        return sum(terms) + x.constant
    return symbol(names[x]) if x.op == "size" else _AS_SIZE[x.op](*(as_size(each, names) for each in x.args))


def size_as_tir(size: Index, variables: Mapping[Value, PrimExpr]) -> PrimExpr:
    """An int64 expression, given each dynamic extent as one."""
    names = {extent: str(extent.serial) for extent in variables}
    return as_tir(as_size(size, names), {names[extent]: variable for extent, variable in variables.items()})


_AS_SIZE: dict[str, Callable[..., Size]] = {
    "quotient": lambda x, divisor: x // maximum(divisor, 1),
    "not_negative": lambda x: Symbolic(">=", (x, 0)),
    "select": lambda *operands: Symbolic("select", operands),
    "logical_and": lambda *operands: Symbolic("and", operands),
    "logical_or": lambda *operands: Symbolic("or", operands),
    "logical_not": lambda *operands: Symbolic("not", operands),
}
