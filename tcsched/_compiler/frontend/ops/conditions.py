"""The condition of a branch. One that follows from the sizes of axes is an expression that the host evaluates."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped
from tcsched._compiler.frontend.values import bound_value, current_builder
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    array_in,
    dims_of,
    dtype_of,
    is_constant,
    is_one,
    is_static,
    op_name,
    same_shape,
    shape_of,
    simplified,
    size_of,
)
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.sizes import truth

_MOST_ELEMENTS = 64
_DTYPES = ("bool", "int32", "int64")
_ELEMENTWISE: dict[str, Callable[..., PrimExpr]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul},
    **{"equal": tirx.EQ, "not_equal": tirx.NE, "less": tirx.LT, "less_equal": tirx.LE},
    **{"greater": tirx.GT, "greater_equal": tirx.GE, "where": tirx.Select},
    **{"logical_and": tirx.And, "logical_or": tirx.Or, "logical_xor": tirx.NE, "logical_not": tirx.Not},
}
_REDUCTIONS: dict[str, Callable[..., PrimExpr]] = {"sum": operator.add, "min": tirx.min, "max": tirx.max}


def as_condition(value: Expr) -> bool | Expr:
    """Of a tensor with one element, or an expression in sizes: a bool, such an expression, or a tensor with no axes.

    It is a bool if it is a constant, or if the ranges of the axes or the branches around it settle it.
    """
    relations = current_builder().relations
    if not tvm.ir.is_prim_expr(value):
        if is_static(dims_of(value)) and size_of(dims_of(value)) != 1:
            raise ValueError(f"its condition has the shape {dims_of(value)}, and must have one element")
        if is_constant(value):
            return bool(array_in(value).item())
        if (on_host := _Evaluator().elements(value)) is None:
            flag = _source_of(value)
            return relations.taken.get(tvm_ffi.StructuralKey(flag), flag)
        value = on_host.item()
    condition = relations.simplified(relations.restated(truth(value)))
    if isinstance(condition, int):
        return bool(condition)
    return relations.taken.get(tvm_ffi.StructuralKey(condition), condition)


def as_flag(condition: Expr) -> Expr:
    """What `as_condition` gave, as Relax's `If` takes it."""
    return condition if tvm.ir.is_prim_expr(condition) else reshaped(as_dtype(condition, "bool"), [])


def host_number(tensor: Expr) -> Dim | None:
    """The one element of a tensor of integers, if it follows from sizes."""
    if dtype_of(tensor) == "bool" or not is_one(size_of(dims_of(tensor))):
        return None
    return None if (found := _Evaluator().elements(tensor)) is None else simplified(found.item())


def _source_of(tensor: Expr) -> Expr:
    """Two branches on one tensor may each reshape it."""
    while op_name(call := bound_value(tensor)) in RESHAPES:
        tensor = call.args[0]
    return tensor


class _Evaluator:
    """Exporters compare shapes with the operators of tensors."""

    def __init__(self) -> None:
        self.elements = functools.cache(self._elements)

    def _elements(self, tensor: Expr) -> np.ndarray | None:
        """Expressions of int64 or bool, or None unless the tensor is a few numbers that follow from sizes."""
        shape, dtype = shape_of(tensor), dtype_of(tensor)
        if dtype not in _DTYPES or shape is None or not is_static(shape) or not 0 < math.prod(shape) <= _MOST_ELEMENTS:
            return None
        call = tensor if is_constant(tensor) else bound_value(tensor)
        if is_constant(call):
            return _each(lambda number: tirx.const(number, _held_as(dtype)), array_in(call).astype(object))
        if (name := op_name(call)) == "arange" and same_shape(shape, [1]):
            return _each(lambda _: as_index(call.args[0]).astype("int64"), np.zeros(1))
        if name not in (*_ELEMENTWISE, *_REDUCTIONS, *RESHAPES, "astype", "concat"):
            return None
        given = call.args if name in _ELEMENTWISE else call.args[:1]
        if name == "concat":
            given = (call.args[0] if isinstance(call.args[0], relax.Tuple) else bound_value(call.args[0])).fields
        operands = [each for each in map(self.elements, given) if each is not None]
        if len(operands) != len(given):
            return None
        if name == "concat":
            return np.concatenate(operands, call.attrs.axis)
        if name in _REDUCTIONS:
            if math.prod(shape) != 1 or dtype == "bool":
                return None
            return _each(lambda _: functools.reduce(_REDUCTIONS[name], operands[0].flat), np.zeros(shape))
        if name == "astype":
            return _each(truth if dtype == "bool" else lambda x: x.astype("int64"), *operands)
        return _each(_ELEMENTWISE[name], *operands) if name in _ELEMENTWISE else operands[0].reshape(shape)


def _held_as(dtype: str) -> str:
    return dtype if dtype == "bool" else "int64"


def _each(function: Callable[..., PrimExpr], *arrays: Any) -> np.ndarray:
    spread = np.broadcast_arrays(*arrays)
    result = np.empty(spread[0].shape, object)
    for at in np.ndindex(result.shape):
        result[at] = function(*(each[at] for each in spread))
    return result
