"""Putting the work after an int8 GEMM into the form that a kernel's epilogue can hold."""

import numpy as np
from tvm import relax

from tcsched._compiler.graph.exprs import RESHAPES, as_constant, cast, dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.padding import follows_gemm
from tcsched._compiler.transform.int8.ranges import Bounds, bounds_of
from tcsched._compiler.transform.int8.tensors import along, combined, is_known, read
from tcsched._tvm.aliases import Expr

_INT8_RANGE = (-128, 127)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def integer_bias(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """An int32 bias in the accumulator's units is added to the accumulator, where adding it is exact."""
    if op_name(call) != "add" or dtype_of(var) != "float32":
        return None
    for real, bias in (call.args, call.args[::-1]):
        accumulator, counted = graph.operand(graph.operand(real, "multiply"), "astype"), _counted_bias(graph, bias)
        if accumulator is None or counted is None or dtype_of(accumulator) != "int32" or not follows_gemm(graph, real):
            continue
        (counts, unit), factor = counted, graph.value(real).args[1]
        if (scale := graph.constant(factor)) is None or not np.allclose(unit, scale, rtol=_FLOAT32_EPSILON, atol=0):
            continue
        # Quantizers let a bias use all of int32 where a channel's weights are tiny, and the accumulator needs room too.
        sums = zip(bounds_of(graph, accumulator), bounds_of(graph, counts), strict=True)
        if Bounds(*map(sum, sums)).fit("int32"):
            return relax.op.astype(accumulator + as_constant(counts), "float32") * factor
    return None


def _counted_bias(graph: Graph, expr: Expr) -> tuple[np.ndarray, np.ndarray] | None:
    """The int32 values of a dequantized constant, and the unit of each, in the shape of `expr`."""
    reshape = graph.call(expr, *RESHAPES)
    call = graph.call(expr if reshape is None else reshape.args[0], "dequantize")
    if call is None or dtype_of(call.args[0]) != "int32":
        return None
    counts, scale, zero_point = (read(graph, arg) for arg in call.args)
    if not all(map(is_known, (counts, scale, zero_point))) or zero_point.any():
        return None
    units = np.broadcast_to(along(graph, scale, call.attrs.axis, counts.ndim), counts.shape)
    return counts.reshape(shape_of(expr)), units.reshape(shape_of(expr))


def quantized_residual(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """A GEMM's result that is quantized only to be added to another int8 tensor stays in float32.

    It is divided, rounded, clamped and scaled back just as before, by steps that an epilogue can hold.
    """
    if op_name(call) != "add" or dtype_of(var) != "float32":
        return None
    for fresh, other in (call.args, call.args[::-1]):
        if _dequantized(graph, other) is None or not same_shape(shape_of(fresh), shape_of(other)):
            continue
        if graph.sole_user(fresh) is not None and (rounded := _rounded_in_float32(graph, fresh)) is not None:
            return relax.op.add(rounded, other)
    return None


def _rounded_in_float32(graph: Graph, dequantized: Expr) -> Expr | None:
    """The same values without an int8 tensor, if that is a GEMM's result and nothing else reads it."""
    if (own := _dequantized(graph, dequantized)) is None:
        return None
    data, scale, zero_point = own
    quantize = graph.call(data, "quantize")
    # PyTorch's `quantize` has another scale than its `dequantize`.
    if quantize is None or (theirs := _parameters(graph, quantize)) is None or theirs[1] != zero_point:
        return None
    real = quantize.args[0]
    if graph.sole_user(data) is None or dtype_of(real) != "float32" or not follows_gemm(graph, real):
        return None
    rounded, bounds = _rounded(graph, real, np.array(theirs[0], np.float32), np.array(zero_point))
    return relax.op.multiply(relax.op.clip(rounded, *(end - zero_point for end in bounds)), _real(scale))


def _real(value: float) -> Expr:
    return relax.const(value, "float32")


def _parameters(graph: Graph, call: Expr) -> tuple[float, float] | None:
    """The one positive scale and the one whole zero point of a `quantize` or a `dequantize`."""
    scale, zero_point = map(graph.scalar, call.args[1:])
    if scale is None or zero_point is None or scale <= 0 or not zero_point.is_integer():
        return None
    return scale, zero_point


def _dequantized(graph: Graph, expr: Expr) -> tuple[Expr, float, float] | None:
    call = graph.call(expr, "dequantize")
    if call is None or dtype_of(call.args[0]) != "int8" or (parameters := _parameters(graph, call)) is None:
        return None
    return call.args[0], *parameters


def spelled_out_quantize(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """`quantize` as the steps that the pass recognises as `requantize`."""
    if op_name(call) != "quantize" or dtype_of(var) != "int8" or not shape_of(var):
        return None
    scale, zero_point = (read(graph, arg) for arg in call.args[1:])
    if not (is_known(scale) and is_known(zero_point)):
        return None
    axis, rank = call.attrs.axis, var.ty.ndim
    scale, zero_point = (along(graph, one.astype(np.float32), axis, rank) for one in (scale, zero_point))
    rounded, bounds = _rounded(graph, graph.emit(cast(call.args[0], "float32")), scale, zero_point)
    shifted = combined(graph, "add", rounded, zero_point) if zero_point.any() else rounded
    return relax.op.astype(relax.op.clip(shifted, *bounds), "int8")


def _rounded(graph: Graph, real: Expr, scale: np.ndarray, zero_point: np.ndarray) -> tuple[Expr, tuple[int, ...]]:
    """`real / scale`, rounded, and the bounds to which it saturates once the zero point is added.

    PyTorch's `quantize` has a scale of 1, and the clip before it becomes those bounds if it narrows int8's range.
    """
    if scale.ndim or scale != 1:
        return graph.emit(relax.op.round(combined(graph, "divide", real, scale))), _INT8_RANGE
    clip, (low, high) = graph.call(real, "clip"), _INT8_RANGE
    if clip is not None and not zero_point.ndim and None not in (ends := [*map(graph.scalar, clip.args[1:])]):
        least, greatest = np.rint(np.array(ends, np.float32)) + zero_point
        if low <= least <= greatest <= high and float(zero_point).is_integer():
            real, low, high = clip.args[0], int(least), int(greatest)
    return graph.emit(relax.op.round(real)), (low, high)
