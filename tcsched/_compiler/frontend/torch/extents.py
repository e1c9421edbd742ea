"""PyTorch's symbolic sizes, which are SymPy expressions, as TVM's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from tvm import tirx

from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.graph.exprs import simplified
from tcsched._tvm.aliases import Dim, PrimExpr

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class DataDependent(ValueError):
    def __init__(self) -> None:
        super().__init__("its shape depends on the model's data")


def _real(value: PrimExpr) -> PrimExpr:
    return value.astype("float64")


def _chained(function: Callable[[PrimExpr, PrimExpr], PrimExpr]) -> Callable[..., PrimExpr]:
    return lambda *terms: functools.reduce(function, terms)


# By the name of the class, since PyTorch's are private.
_FUNCTIONS: dict[str, Callable[..., PrimExpr]] = {
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "Max": _chained(tirx.max),
    "Min": _chained(tirx.min),
    "Abs": tirx.abs,
    "Identity": lambda value: value,
    "ToFloat": _real,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), tirx.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda one, other: _real(one) / _real(other)),
    **dict.fromkeys(("Pow", "FloatPow"), lambda base, exponent: tirx.pow(_real(base), _real(exponent))),
    "OpaqueUnaryFn_sqrt": lambda value: tirx.sqrt(_real(value)),
    "OpaqueUnaryFn_log": lambda value: tirx.log(_real(value)),
    "OpaqueUnaryFn_log2": lambda value: tirx.log2(_real(value)),
    "FloorToInt": lambda value: tirx.floor(value).astype("int64"),
    "CeilToInt": lambda value: tirx.ceil(value).astype("int64"),
    "TruncToInt": lambda value: tirx.trunc(value).astype("int64"),
    "RoundToInt": lambda value: tirx.nearbyint(value).astype("int64"),
    "Equality": lambda one, other: tirx.all(one <= other, one >= other),
    "Unequality": lambda one, other: tirx.any(one < other, one > other),
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "And": tirx.all,
    "Or": tirx.any,
    "Not": tirx.Not,
}


class SymbolicSizes:
    """`symbols` gives each of PyTorch's symbols in terms of the model's axes, which `relations` relates."""

    def __init__(self, relations: Relations) -> None:
        self.relations = relations
        self.symbols: dict[sympy.Symbol, Dim] = {}
        self._sizes: dict[sympy.Expr, Dim] = {}

    def within(self, relations: Relations) -> "SymbolicSizes":
        """The same symbols for a branch, which has relations of its own."""
        inner = SymbolicSizes(relations)
        for symbol, value in self.symbols.items():
            inner.symbols[symbol] = value if isinstance(value, float) else relations.restated(value)
        return inner

    def knows(self, value: Any) -> bool:
        return not isinstance(value, SYMBOLIC) or value.node.expr.free_symbols <= self.symbols.keys()

    def learn(self, size: Any, value: Dim) -> None:
        """A size that PyTorch takes to depend on data is known once that data is a weight, or has been read back."""
        if not self.knows(size) and size.node.expr.is_Symbol:
            self.symbols[size.node.expr] = value

    def value(self, value: Any) -> Dim | float:
        if not isinstance(value, SYMBOLIC):
            return value
        if not self.knows(value):
            raise DataDependent
        result = simplified(self._converted(value.node.expr))
        result = result.value if isinstance(result, tirx.FloatImm) else result
        return bool(result) if isinstance(value, torch.SymBool) and isinstance(result, int) else result

    def shape(self, example: torch.Tensor) -> list[Dim]:
        return [size if isinstance(size, int) else self._size(size) for size in example.shape]

    def _size(self, size: torch.SymInt) -> Dim:
        """PyTorch takes a dynamic axis to be at least 2, so n − 2 is a size to it. Here the axis may be 1."""
        if (expr := size.node.expr) not in self._sizes:
            extent = self.value(size)
            is_not_negative = (
                self.relations.proves_not_negative(extent)
                or self.relations.require(extent, ">=", 0)
                or (expr.is_nonnegative and not isinstance(extent, int))
            )
            self._sizes[expr] = extent if is_not_negative else simplified(tirx.max(as_index(extent), as_index(0)))
        return self._sizes[expr]

    def _converted(self, expr: sympy.Basic) -> PrimExpr:
        name = type(expr).__name__
        if expr.is_Symbol:
            value = self.symbols[expr]
            return tirx.const(value, "float64") if isinstance(value, float) else as_index(value)
        if name in ("BooleanTrue", "BooleanFalse"):
            return tirx.const(bool(expr), "bool")
        if expr.is_Number:
            return as_index(int(expr)) if expr.is_Integer else tirx.const(float(expr), "float64")
        if name in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
            return _FUNCTIONS["Mul"](*[self._converted(expr.args[0])] * int(expr.args[1]))
        if name in ("FloorToInt", "CeilToInt", "TruncToInt") and (exact := _as_fraction(expr.args[0])) is not None:
            top, bottom = map(self._converted, exact.as_numer_denom())
            if name != "TruncToInt" or exact.is_nonnegative:
                return (top + bottom - 1) // bottom if name == "CeilToInt" else top // bottom
        if name not in _FUNCTIONS:
            raise ValueError(f"the size {expr} cannot be computed")
        return _FUNCTIONS[name](*map(self._converted, expr.args))


def _as_fraction(expr: sympy.Basic) -> sympy.Basic | None:
    """A float that is one exact operation on an integer, such as 2.0 × n. Sizes made so can be compared as integers."""
    name = type(expr).__name__
    if name == "IntTrueDiv" and expr.args[1].is_positive:
        return expr.args[0] / expr.args[1]
    if name == "ToFloat":
        return expr.args[0]
    factor, rest = expr.as_coeff_Mul()
    if factor.is_Float and (float(factor) * 1024).is_integer() and type(rest).__name__ == "ToFloat":
        return sympy.Rational(float(factor)) * rest.args[0]
    return None
