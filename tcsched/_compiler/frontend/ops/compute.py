"""Operators that are given by a formula for one element, as in `te.compute`."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import te, tirx

from tcsched._compiler.frontend.values import current_builder, emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor, Var
from tcsched._tvm.walks import nodes_in, substituted


def compute(
    name: str,
    shape: Sequence[Dim],
    element: Callable[..., PrimExpr],
    *operands: Expr,
    over: Sequence[Dim] = (),
    reduction: str = "add",
) -> Expr:
    """A tensor whose value at `index` is `element(index, *tensors)`, which may use the model's symbolic extents.

    With `over`, the index goes on into axes of those extents, and the elements along them are combined by `reduction`.
    """
    extents = [as_index(extent) for extent in (*shape, *over)]
    trial = [tirx.Var("i", "int64") for _ in extents]
    placeholders = [te.placeholder([*map(as_index, dims_of(each))], dtype_of(each)) for each in operands]
    formula = element(trial, *placeholders)
    variables = dict.fromkeys(nodes_in([extents, formula], tvm.ir.Var))
    symbols = [var for var in variables if not any(map(var.same_as, trial))]

    def define(tensors: list[Tensor], own_symbols: list[Var]) -> Tensor:
        own = dict(zip(symbols, own_symbols, strict=True))
        own_extents = [substituted(extent, own) for extent in extents]
        axes = [te.reduce_axis((as_index(0), extent), "k") for extent in own_extents[len(shape) :]]

        def at(*index: Var) -> PrimExpr:
            value = substituted(element([*index, *(axis.var for axis in axes)], *tensors), own)
            return _reducer(reduction)(value, axis=axes) if axes else value

        return te.compute(own_extents[: len(shape)], at, name=name)

    return emit(current_builder().call_te(define, list(operands), symbols, primfunc_name_hint=name))


def as_index(extent: Dim) -> PrimExpr:
    return tirx.IntImm("int64", extent) if isinstance(extent, int) else extent


def clamped(index: PrimExpr, extent: Dim) -> PrimExpr:
    return tirx.max(tirx.min(index, as_index(extent) - 1), as_index(0))


def neutral(reduction: str, dtype: str) -> float:
    """The value that "add", "mul", "max" or "min" passes over."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    low, high = (-math.inf, math.inf) if is_float(dtype) else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    return low if reduction == "max" else high


def combined(reduction: str, first: PrimExpr, second: PrimExpr) -> PrimExpr:
    return getattr(operator if reduction in ("add", "mul") else tirx, reduction)(first, second)


def _reducer(reduction: str) -> Callable[..., PrimExpr]:
    return te.comm_reducer(
        lambda first, second: combined(reduction, first, second),
        lambda dtype: tirx.const(neutral(reduction, str(dtype)), dtype),
        name=reduction,
    )
