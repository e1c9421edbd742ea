"""Operators that are given by a formula for one element, as in `te.compute`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, te, tirx

from tcsched._graph.exprs import dims_of, dtype_of, is_float
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor, Var


def compute(
    builder: relax.BlockBuilder,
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
    symbols = [var for var in variables_in([extents, formula]) if not any(map(var.same_as, trial))]

    def define(tensors: list[Tensor], own_symbols: list[Var]) -> Tensor:
        own = dict(zip(symbols, own_symbols, strict=True))
        own_extents = [substituted(extent, own) for extent in extents]
        axes = [te.reduce_axis((as_index(0), extent), "k") for extent in own_extents[len(shape) :]]

        def at(*index: Var) -> PrimExpr:
            value = substituted(element([*index, *(axis.var for axis in axes)], *tensors), own)
            return _reducer(reduction)(value, axis=axes) if axes else value

        return te.compute(own_extents[: len(shape)], at, name=name)

    return builder.emit(builder.call_te(define, list(operands), symbols, primfunc_name_hint=name))


def as_index(extent: Dim) -> PrimExpr:
    return tirx.IntImm("int64", extent) if isinstance(extent, int) else extent


def clamped(index: PrimExpr, extent: Dim) -> PrimExpr:
    return tirx.max(tirx.min(index, as_index(extent) - 1), as_index(0))


def variables_in(node: Any) -> list[Var]:
    found: dict[Var, None] = {}
    tvm_ffi.structural_walk(node, (tvm.ir.Var, lambda var: found.setdefault(var)), order="post")
    return list(found)


def substituted(expr: PrimExpr, values: dict[Var, PrimExpr]) -> PrimExpr:
    if not values:
        return expr
    return tvm_ffi.structural_map(expr, (tvm.ir.Var, lambda var: values.get(var, var)), order="post")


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
