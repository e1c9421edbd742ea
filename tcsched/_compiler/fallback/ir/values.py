"""Scalar expressions. Equal ones are the same object, so a kernel computes each once.

There is no algebraic simplification: floats are computed as the model wrote them. float16 and bfloat16 are storage
types. An operation on them is done in float32 and rounded.
"""

import itertools
import math
import weakref
from typing import Any, TypeAlias

from tcsched._base.dtypes import itemsize
from tcsched._compiler.graph.exprs import is_float

HALVES = ("float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *INTEGERS, *HALVES, "float32", "float64")
_PREDICATES = ("equal", "not_equal", "less", "less_equal")

_serial_numbers = itertools.count()
_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Value]" = weakref.WeakValueDictionary()


class Value:
    """An operation on `args`, which are values, indices or plain data."""

    __slots__ = ("__weakref__", "args", "dtype", "high", "low", "op", "serial")

    def __init__(self, op: str, dtype: str, args: tuple[Any, ...], low: int = 0, high: int = 0) -> None:
        self.op, self.dtype, self.args = op, dtype, args
        self.low, self.high = low, high  # the range of a factor of an index
        self.serial = next(_serial_numbers)

    def __add__(self, other: "Operand") -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return apply("divide", self, other)


Operand: TypeAlias = Value | float


def value(op: str, dtype: str, *args: Any, low: int = 0, high: int = 0) -> Value:
    key = (op, dtype, args)
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Value(op, dtype, args, low, high)
    return found


def accumulator_dtype(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def limits(dtype: str) -> tuple[Any, Any]:
    """The least and the greatest value, which for floats are the infinities."""
    if is_float(dtype):
        return -math.inf, math.inf
    bits = 1 if dtype == "bool" else 8 * itemsize(dtype)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.startswith("int") else (0, 2**bits - 1)


def constant(number: float, dtype: str) -> Value:
    if dtype in HALVES:
        return cast(constant(number, "float32"), dtype)
    # As text, since -0.0 == 0.0 and a NaN equals nothing.
    text = float(number).hex() if is_float(dtype) else str(int(bool(number) if dtype == "bool" else number))
    return value("constant", dtype, text)


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def cast(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if "float32" not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        rounds_once = (x.dtype, dtype) == ("float64", "float16")
        x = x if rounds_once else cast(x, "float32")
    return value("cast", dtype, x)


def widened(x: Value) -> Value:
    return cast(x, accumulator_dtype(x.dtype))


def apply(op: str, *operands: Operand) -> Value:
    """One of the operations that `cuda.syntax` lists. Numbers take the dtype that the operation is done in."""
    dtype = next(each.dtype for each in operands if isinstance(each, Value))
    wide = accumulator_dtype(dtype)
    args = [cast(each, wide) if isinstance(each, Value) else constant(each, wide) for each in operands]
    return value(op, "bool", *args) if op in _PREDICATES else cast(value(op, wide, *args), dtype)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Both sides are computed, so a load that may be out of bounds needs a guard of its own."""
    if condition is TRUE or if_true is if_false:
        return if_true
    return if_false if condition is FALSE else value("select", if_true.dtype, condition, if_true, if_false)


def all_of(*conditions: Value) -> Value:
    return _joined("logical_and", conditions, TRUE, FALSE)


def any_of(*conditions: Value) -> Value:
    return _joined("logical_or", conditions, FALSE, TRUE)


def _joined(op: str, conditions: tuple[Value, ...], neutral: Value, decisive: Value) -> Value:
    result = neutral
    for each in dict.fromkeys(conditions):
        if each is decisive:
            return decisive
        if each is not neutral:
            result = each if result is neutral else value(op, "bool", result, each)
    return result


def negated(condition: Value) -> Value:
    return FALSE if condition is TRUE else TRUE if condition is FALSE else value("logical_not", "bool", condition)


def is_nan(x: Value) -> Value:
    return apply("not_equal", x, x) if is_float(x.dtype) else FALSE
