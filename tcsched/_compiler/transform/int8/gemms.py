"""Quantized GEMMs as int8 × int8, with their zero points taken out of the accumulator.

    Σ (x − zx)(w − zw)  =  Σ x·w  −  zx · Σ (w − zw)  −  zw · Σ x

With constant weights the second term is a bias, and weights are mostly symmetric, so that the third is absent.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.deferred import is_weight
from tcsched._compiler.graph.exprs import CONVOLUTIONS, cast, dtype_of, is_static, op_name, rebuilt, shape_of
from tcsched._compiler.graph.layouts import spatial_letters
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.operands import WIDEST_DIFFERENCE, Operand, read_operand, summed_weight_axes
from tcsched._compiler.transform.int8.padding import border_sums, padded_with_zero_point, should_pad
from tcsched._compiler.transform.int8.ranges import bounds_of
from tcsched._compiler.transform.int8.tensors import (
    Tensor,
    as_expr,
    combined,
    is_scalar,
    is_zero,
    reshaped,
    shape,
    summed,
)
from tcsched._tvm.aliases import Expr

# Half of int32 is for the accumulator, and half for a bias.
_ACCUMULATOR_LIMIT = 2**30 - 1


def int8_gemm(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if (name != "matmul" and name not in CONVOLUTIONS) or any(shape_of(one) is None for one in (var, *call.args)):
        return None
    if all(dtype_of(arg) == "int8" for arg in call.args) or dtype_of(var) not in ("int32", "float16", "float32"):
        return None
    result = _matmul(graph, call) if name == "matmul" else _convolution(graph, var, call)
    return None if result is None else cast(result, dtype_of(var))


def _scaled(graph: Graph, accumulator: Expr, x_scale: Tensor, w_scale: Tensor) -> Expr:
    scale = combined(graph, "multiply", x_scale, w_scale)
    return combined(graph, "multiply", graph.emit(cast(accumulator, "float32")), scale)


def _operands(graph: Graph, call: Expr, x_axes: Sequence[int], w_axes: Sequence[int]) -> tuple[Operand, Operand] | None:
    x, w = read_operand(graph, call.args[0], x_axes), read_operand(graph, call.args[1], w_axes)
    if x is None or w is None or (x.scale is None) != (w.scale is None):
        return None
    if dtype_of(call) == "int32":  # the model's sum wraps around, and ours does so alike
        return (x, w) if x.scale is None else None
    # The model's own float accumulator cannot overflow, so ours must not.
    is_8_bit = _has_int8_zero_point(graph, x) and _has_int8_zero_point(graph, w)
    return (x, w) if is_8_bit and not _may_overflow(w, w_axes) else None


def _has_int8_zero_point(graph: Graph, operand: Operand) -> bool:
    """ONNX's always are. Relax allows wider ones."""
    return bounds_of(graph, operand.zero_point).fit("int8")


def _may_overflow(w: Operand, axes: Sequence[int]) -> bool:
    lengths = [shape(w.data)[axis] for axis in axes]
    if not is_static(lengths):
        return True
    if math.prod(lengths) * WIDEST_DIFFERENCE**2 <= _ACCUMULATOR_LIMIT:
        return False
    return not w.is_known or w.centred_sums(axes, np.abs).max() * WIDEST_DIFFERENCE > _ACCUMULATOR_LIMIT


def _int32_gemm(graph: Graph, call: Expr, x: Tensor, w: Tensor, **changes: object) -> Expr:
    return graph.emit(rebuilt(call, [as_expr(x), as_expr(w)], out_dtype=tvm.DataType("int32"), **changes))


def _less(graph: Graph, accumulator: Expr, zero_point: Tensor, sums: Tensor) -> Expr:
    """`accumulator − zero_point × sums`, written as a sum, which an epilogue can hold."""
    known, other = (sums, zero_point) if is_weight(sums) else (zero_point, sums)
    negated = combined(graph, "subtract", np.array(0, np.int32), known)
    return combined(graph, "add", accumulator, combined(graph, "multiply", other, negated))


def _centred_sums(graph: Graph, w: Operand, axes: Sequence[int]) -> Tensor:
    if w.is_weight:
        return w.centred_sums(axes).astype(np.int32)
    if is_zero(w.zero_point):
        return summed(graph, w.data, axes)
    wide = graph.emit(relax.op.astype(as_expr(w.data), "int32"))
    return summed(graph, combined(graph, "subtract", wide, w.zero_point), axes)


def _matmul(graph: Graph, call: Expr) -> Expr | None:
    x_rank, w_rank = (arg.ty.ndim for arg in call.args)
    x_axes, w_axes = [x_rank - 1], summed_weight_axes(call)
    operands = _operands(graph, call, x_axes, w_axes)
    if operands is None:
        return None
    x, w = operands
    if 1 in (x_rank, w_rank):
        x, w = _as_matrix(graph, x, [1, -1]), _as_matrix(graph, w, [-1, 1])
        x_axes, w_axes = [x.rank - 1], [w.rank - 2]
    accumulator = _int32_gemm(graph, call, x.data, w.data)
    if not is_zero(x.zero_point):
        sums = _centred_sums(graph, w, w_axes)
        if x.scale is None or is_scalar(x.scale):
            accumulator = _less(graph, accumulator, x.zero_point, sums)
        else:  # No epilogue takes a difference, so it joins the kernel that scales each row, and is never stored.
            accumulator = combined(graph, "subtract", accumulator, combined(graph, "multiply", x.zero_point, sums))
    if not is_zero(w.zero_point):
        accumulator = _less(graph, accumulator, w.zero_point, summed(graph, x.data, x_axes))
    result = accumulator if x.scale is None else _scaled(graph, accumulator, x.scale, w.scale)
    return reshaped(graph, result, shape(call)) if 1 in (x_rank, w_rank) else result


def _as_matrix(graph: Graph, operand: Operand, dims: list[int]) -> Operand:
    """A vector has one scale and one zero point, since its only axis is summed."""
    return operand if operand.rank > 1 else replace(operand, data=reshaped(graph, operand.data, dims))


def _convolution(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    attrs = call.attrs
    if spatial_letters(call) is None or not is_static(shape(call.args[1])):
        return None
    w_axes = summed_weight_axes(call)
    operands = _operands(graph, call, range(call.ty.ndim), w_axes)
    if operands is None:
        return None
    x, w = operands

    def per_channel(values: Tensor) -> Tensor:
        """From along the weights' output axis to along the output's channel axis."""
        return reshaped(graph, values, [] if is_scalar(values) else [-1 if c == "C" else 1 for c in attrs.out_layout])

    if op_name(call).endswith("transpose") and not _suits_transposed(x, w, attrs.groups):
        return None
    has_border = any(attrs.padding) and not is_zero(x.zero_point)
    data, changes = x.data, {}
    if has_border and should_pad(graph, var, x, w):
        if not _has_int8_zero_point(graph, x):
            return None
        data, changes, has_border = padded_with_zero_point(graph, call, x), {"padding": [0] * len(attrs.padding)}, False

    accumulator = _int32_gemm(graph, call, data, w.data, **changes)
    if not is_zero(x.zero_point):
        sums = border_sums(call, w) if has_border else per_channel(_centred_sums(graph, w, w_axes))
        accumulator = _less(graph, accumulator, x.zero_point, sums)
    if not is_zero(w.zero_point):
        accumulator = _less(graph, accumulator, per_channel(w.zero_point), _window_sums(graph, call, data, changes))
    return accumulator if x.scale is None else _scaled(graph, accumulator, per_channel(x.scale), per_channel(w.scale))


def _suits_transposed(x: Operand, w: Operand, groups: int) -> bool:
    """The taps that meet an output change from one to the next, so no bias could hold a zero point's share."""
    is_symmetric = is_zero(x.zero_point) and is_zero(w.zero_point)
    return is_symmetric and (groups == 1 or w.scale is None or is_scalar(w.scale))


def _window_sums(graph: Graph, call: Expr, data: Tensor, changes: dict[str, list[int]]) -> Expr:
    """Σ x over what each output sees: the same convolution, with one channel of ones for each group."""
    attrs = call.attrs
    sizes = dict(zip(attrs.kernel_layout, shape(call.args[1]), strict=True))
    ones = np.ones([attrs.groups if letter == "O" else size for letter, size in sizes.items()], np.int8)
    sums = _int32_gemm(graph, call, data, ones, **changes)
    if attrs.groups in (1, sizes["O"]):
        return sums
    return graph.emit(relax.op.repeat(sums, sizes["O"] // attrs.groups, attrs.out_layout.index("C")))
