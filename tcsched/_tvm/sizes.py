"""Sizes as TVM's expressions, and back."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from tcsched._base.sizes import Size, Symbolic, fold, symbol
from tcsched._tvm.aliases import Dim, PrimExpr

_OP_OF_NODE = {
    tirx.Add: "+",
    tirx.Sub: "-",
    tirx.Mul: "*",
    tirx.FloorDiv: "//",
    tirx.FloorMod: "%",
    tirx.Min: "min",
    tirx.Max: "max",
}


def axis_symbol(dim: PrimExpr) -> Size:
    if not isinstance(dim, tirx.Var):
        raise ValueError(f"{dim} is not integer arithmetic on the inputs' sizes")
    return symbol(dim.name)


def from_tir(dim: Dim, leaf: Callable[[PrimExpr], Size] = axis_symbol) -> Size:
    """`leaf` gives the size for a variable, and for any other part that is not integer arithmetic."""
    if isinstance(dim, int | tirx.IntImm):
        return int(dim)
    if type(dim) not in _OP_OF_NODE:
        return leaf(dim)
    return Symbolic(_OP_OF_NODE[type(dim)], (from_tir(dim.a, leaf), from_tir(dim.b, leaf)))


def as_tir(size: Size, extents: Mapping[str, PrimExpr], each: Callable[[PrimExpr], PrimExpr] = lambda x: x) -> PrimExpr:
    """An int64 expression, given the extents as such, or a bool one for a comparison.

    `each` may put a variable in the place of each operator's value.
    """

    def leaf(value: str | float) -> PrimExpr:
        if isinstance(value, str):
            return extents[value]
        return tirx.FloatImm("float64", value) if isinstance(value, float) else tirx.IntImm("int64", int(value))

    def node(op: str, *operands: PrimExpr) -> PrimExpr:
        if op == "select":
            return each(tirx.Select(truth(operands[0]), *map(_number, operands[1:])))
        return each(_FUNCTIONS[op](*map(truth if op in ("and", "or", "not") else _number, operands)))

    return fold(size, leaf, node)


def truth(x: PrimExpr) -> PrimExpr:
    return x if str(x.ty.dtype) == "bool" else _differ(x, 0)


def _number(x: PrimExpr) -> PrimExpr:
    return x if _is_real(x) else x.astype("int64")


def _real(x: PrimExpr) -> PrimExpr:
    return x.astype("float64")


def _is_real(*operands: PrimExpr) -> bool:
    return any(str(each.ty.dtype) == "float64" for each in operands)


def _differ(a: PrimExpr, b: Any) -> PrimExpr:
    """Unlike `!=`, it is false of a NaN, and it takes an integer and a float."""
    return tirx.any(a < b, a > b)


def _divide(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    # TVM refuses a constant divisor of 0, even where it is not selected.
    divisor = tirx.Select(truth(b), _real(b), tirx.FloatImm("float64", 1))
    return tirx.Select(truth(b), _real(a) / divisor, tirx.FloatImm("float64", 0))


def _floor_divide(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    if _is_real(a, b):
        return tirx.floor(_divide(a, b))
    # The host traps when it divides by 0, and TVM fails to lower nested divisions by numbers of unknown sign.
    return (a * _sign(b)) // tirx.max(tirx.max(b, -b), 1)


def _remainder(a: PrimExpr, b: PrimExpr) -> PrimExpr:
    if _is_real(a, b):
        return tirx.Select(truth(b), a - b * _floor_divide(a, b), tirx.FloatImm("float64", 0))
    return (a * _sign(b)) % tirx.max(tirx.max(b, -b), 1) * _sign(b)


def _sign(x: PrimExpr) -> PrimExpr:
    return tirx.max(tirx.min(x, 1), -1)


def _whole(rounding: Callable[[PrimExpr], PrimExpr]) -> Callable[[PrimExpr], PrimExpr]:
    return lambda x: rounding(x).astype("int64")


_FUNCTIONS: dict[str, Callable[..., PrimExpr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": _floor_divide,
    "%": _remainder,
    "min": lambda *operands: functools.reduce(tirx.min, operands),
    "max": lambda *operands: functools.reduce(tirx.max, operands),
    "==": lambda a, b: tirx.all(a <= b, a >= b),
    "!=": _differ,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "or": tirx.any,
    "and": tirx.all,
    "not": tirx.Not,
    "/": _divide,
    "**": lambda a, b: tirx.pow(_real(a), _real(b)),
    "abs": lambda x: tirx.max(x, -x),
    "round": _whole(tirx.nearbyint),
    "math.floor": _whole(tirx.floor),
    "math.ceil": _whole(tirx.ceil),
    "math.trunc": _whole(tirx.trunc),
    "torch.sym_float": _real,
    "torch._sym_sqrt": lambda x: tirx.sqrt(_real(x)),
}
