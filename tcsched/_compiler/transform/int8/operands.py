"""Reading a GEMM's operand as int8 values, a zero point and a scale."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcsched._compiler.graph.blocks import blocks_of, elementwise
from tcsched._compiler.graph.deferred import Weight, is_weight
from tcsched._compiler.graph.exprs import dtype_of, is_float, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.signed import EIGHT_BIT, dequantize_of_8_bits, is_zero_point_of, signed
from tcsched._compiler.transform.int8.tensors import (
    Tensor,
    along,
    combined,
    converted,
    is_known,
    is_zero,
    read,
    reshaped,
    shape,
    varying_axes,
)
from tcsched._tvm.aliases import Expr

_NO_ZERO_POINT = np.array(0, np.int32)
_WIDE_INTEGERS = ("int16", "int32")
WIDEST_DIFFERENCE = 255


@dataclass(frozen=True, eq=False)
class Operand:
    """It stands for `(data − zero_point) × scale`. The last two broadcast to `data`; an integer has no scale."""

    data: Tensor
    zero_point: Tensor
    scale: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(shape(self.data))

    def centred_sums(self, axes: Collection[int], function: Callable[[np.ndarray], Any] = lambda x: x) -> Weight:
        """Σ function(data − zero_point) in int64, with the summed axes kept. Both must be weights."""
        if not self.is_known:
            return np.sum(function(self.data.astype(np.int32) - self.zero_point), tuple(axes), np.int64, keepdims=True)
        sums = np.zeros([1 if axis in axes else size for axis, size in enumerate(self.data.shape)], np.int64)
        zero_point = np.broadcast_to(self.zero_point, self.data.shape)
        for block in blocks_of(self.data.shape):
            part = function(self.data[block].astype(np.int32) - zero_point[block])
            place = tuple(slice(None) if axis in axes else each for axis, each in enumerate(block))
            sums[place] += part.sum(tuple(axes), np.int64, keepdims=True)
        return sums

    @property
    def is_known(self) -> bool:
        return is_known(self.data) and is_known(self.zero_point)

    @property
    def is_weight(self) -> bool:
        return is_weight(self.data) and is_weight(self.zero_point)


def summed_weight_axes(gemm: Expr) -> list[int]:
    if op_name(gemm) == "matmul":
        return [max(gemm.args[1].ty.ndim - 2, 0)]
    return [axis for axis, letter in enumerate(gemm.attrs.kernel_layout) if letter != "O"]


def read_operand(graph: Graph, expr: Expr, summed_axes: Collection[int]) -> Operand | None:
    """None unless `expr` is an 8-bit tensor whose scale and zero point do not change along the axes that are summed."""
    operand = _real(graph, expr) if is_float(dtype_of(expr)) else _integer(graph, expr, summed_axes)
    if operand is None:
        return None
    for values in (operand.zero_point, operand.scale):
        if values is not None and not varying_axes(values, operand.rank).isdisjoint(summed_axes):
            return None
    return _recentred(operand)


def _real(graph: Graph, expr: Expr) -> Operand | None:
    if (call := dequantize_of_8_bits(graph, expr)) is None:
        return _by_token(graph, expr)
    data = call.args[0]
    if is_float(dtype_of(call.args[2])) and not is_zero_point_of(graph, call.args[2], dtype_of(data)):
        return None
    scale, zero_point = (along(graph, read(graph, arg), call.attrs.axis, data.ty.ndim) for arg in call.args[1:])
    return Operand(*signed(graph, data, zero_point), converted(graph, scale, "float32"))


def _by_token(graph: Graph, expr: Expr) -> Operand | None:
    """A matrix that is dequantized row by row, and whose rows are then laid out along several axes."""
    matrix, dims = dequantize_of_8_bits(graph, graph.operand(expr, "reshape")), shape_of(expr)
    if matrix is None or not dims or not same_shape(shape(matrix)[1:], dims[-1:]) or int(matrix.attrs.axis) % 2:
        return None
    if (rows := _real(graph, matrix)) is None:
        return None
    parts = (rows.zero_point, rows.scale)
    by_token = (reshaped(graph, each, [*dims[:-1], 1]) if shape(each) else each for each in parts)
    return Operand(reshaped(graph, rows.data, dims), *by_token)


def _integer(graph: Graph, expr: Expr, summed_axes: Collection[int]) -> Operand | None:
    if dtype_of(expr) in EIGHT_BIT:
        return Operand(*signed(graph, expr, _NO_ZERO_POINT))
    if dtype_of(expr) not in _WIDE_INTEGERS:
        return None
    if (array := graph.constant(expr)) is not None:
        return _from_centred(array, summed_axes)
    zero_point = _NO_ZERO_POINT
    if (narrow := graph.operand(expr, "astype")) is not None and dtype_of(narrow) == "int16":
        expr = narrow  # as in pt2e's reference representation
    difference = graph.call(expr, "subtract")
    if difference is not None and dtype_of(expr) == "int16" and not _is_small(graph, difference.args[1]):
        return None  # it may wrap around
    if difference is not None and same_shape(shape_of(difference.args[0]), shape_of(expr)):
        expr, zero_point = difference.args[0], read(graph, difference.args[1])
        if is_known(zero_point) and (zero_point == zero_point.flat[0]).all():
            zero_point = np.asarray(zero_point.flat[0])
        if (array := graph.constant(expr)) is not None:
            weights = _from_centred(array, summed_axes)
            return weights and replace(weights, zero_point=combined(graph, "add", weights.zero_point, zero_point))
    if (data := graph.operand(expr, "astype")) is None or dtype_of(data) not in EIGHT_BIT:
        return None
    return Operand(*signed(graph, data, zero_point))


def _is_small(graph: Graph, zero_point: Expr) -> bool:
    values = graph.constant(zero_point)
    return values is not None and bool((abs(values.astype(np.int32)) <= WIDEST_DIFFERENCE).all())


def _from_centred(values: np.ndarray, summed_axes: Collection[int]) -> Operand | None:
    """Widened weights whose zero point has been folded in. Any zero point will do that brings them back into int8."""
    if not values.size:
        return None
    low, high = (extreme(tuple(summed_axes), keepdims=True).astype(np.int64) for extreme in (values.min, values.max))
    if (high - low).max() > WIDEST_DIFFERENCE:
        return None
    zero_point = np.clip(0, -128 - low, 127 - high).astype(np.int32)
    return Operand(elementwise(np.add, [values, zero_point], "int8"), zero_point)


def _recentred(operand: Operand) -> Operand:
    """Weights that fit int8 without their zero point need no correction at run time."""
    if not operand.is_known:
        return operand
    if is_zero(operand.zero_point):
        return replace(operand, zero_point=_NO_ZERO_POINT)
    if operand.centred_sums(range(operand.rank), lambda centred: (centred < -128) | (centred > 127)).any():
        return operand
    # Each difference fits, so it is right even if the zero point wraps around.
    return replace(operand, data=operand.data - operand.zero_point.astype(np.int8), zero_point=_NO_ZERO_POINT)
