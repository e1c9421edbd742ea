"""Normalisations. A weight or a bias may be None."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from tcsched._frontend.ops.tensors import as_dtype, like, reshaped, wide_dtype, widened
from tcsched._graph.exprs import dims_of, dtype_of, is_static, same_shape, size_of
from tcsched._tvm.aliases import Dim, Expr


def moments(builder: relax.BlockBuilder, x: Expr, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """The mean and the variance, with the axes kept and halves widened. It takes two passes, so it does not cancel."""
    x = widened(builder, x)
    mean = builder.emit(relax.op.mean(x, list(axes), keepdims=True))
    centred = builder.emit(x - mean)
    return mean, builder.emit(relax.op.mean(centred * centred, list(axes), keepdims=True))


def inverse_deviation(builder: relax.BlockBuilder, variance: Expr, epsilon: float) -> Expr:
    return builder.emit(like(variance, 1) / relax.op.sqrt(variance + like(variance, epsilon)))


def layer_norm(
    builder: relax.BlockBuilder, x: Expr, first_axis: int, weight: Expr | None, bias: Expr | None, epsilon: float
) -> Expr:
    """Over the axes from `first_axis` on. The weight and the bias broadcast to `x`."""
    axes = list(range(first_axis % x.ty.ndim, x.ty.ndim))
    shape = dims_of(x)[axes[0] :]
    if (operands := _for_relax(builder, x, shape, weight, bias)) is not None:
        return as_dtype(builder, relax.op.nn.layer_norm(*operands, axes=axes, epsilon=epsilon), dtype_of(x))
    return as_dtype(builder, _affine(builder, _standardised(builder, x, axes, epsilon), weight, bias), dtype_of(x))


def group_norm(
    builder: relax.BlockBuilder, x: Expr, groups: int, weight: Expr | None, bias: Expr | None, epsilon: float
) -> Expr:
    """Of [batch, channels, ...], with a weight and a bias for each channel. An instance norm has a group for each."""
    batch, channels, *spatial = shape = dims_of(x)
    if spatial and (operands := _for_relax(builder, x, [channels], weight, bias)) is not None:
        result = relax.op.nn.group_norm(*operands, groups, 1, list(range(2, len(shape))), epsilon)
        return as_dtype(builder, result, dtype_of(x))
    grouped = reshaped(builder, x, [batch, groups, size_of([channels // groups, *spatial])])
    result = reshaped(builder, _standardised(builder, grouped, [2], epsilon), shape)
    by_channel = [channels, *[1] * len(spatial)]
    weight, bias = (None if each is None else reshaped(builder, each, by_channel) for each in (weight, bias))
    return as_dtype(builder, _affine(builder, result, weight, bias), dtype_of(x))


def batch_norm(
    builder: relax.BlockBuilder,
    x: Expr,
    weight: Expr | None,
    bias: Expr | None,
    mean: Expr,
    variance: Expr,
    epsilon: float,
) -> Expr:
    """Of [batch, channels, ...], by the statistics that are given."""
    dtype, channels = dtype_of(x), dims_of(mean)
    weight, bias = _or_filled(weight, 1, channels, dtype), _or_filled(bias, 0, channels, dtype)
    operands = [x, weight, bias, mean, variance]
    if len(set(map(dtype_of, operands))) > 1:
        operands = [as_dtype(builder, each, wide_dtype(dtype)) for each in operands]
    result = builder.emit(relax.op.nn.batch_norm(*operands, axis=1, epsilon=epsilon, training=False))
    return as_dtype(builder, relax.TupleGetItem(result, 0), dtype)


def rms_norm(builder: relax.BlockBuilder, x: Expr, first_axis: int, weight: Expr | None, epsilon: float) -> Expr:
    """Over the axes from `first_axis` on."""
    wide, axes = widened(builder, x), list(range(first_axis % x.ty.ndim, x.ty.ndim))
    squares = builder.emit(relax.op.mean(wide * wide, axes, keepdims=True))
    result = builder.emit(wide * inverse_deviation(builder, squares, epsilon))
    return as_dtype(builder, _affine(builder, result, weight, None), dtype_of(x))


def _for_relax(
    builder: relax.BlockBuilder, x: Expr, shape: Sequence[Dim], weight: Expr | None, bias: Expr | None
) -> list[Expr] | None:
    """The operands as Relax's norms take them: whole, and all float16 or all float32. None if they cannot be."""
    given = [each for each in (weight, bias) if each is not None]
    if dtype_of(x) == "float64" or not is_static(shape) or not all(same_shape(dims_of(each), shape) for each in given):
        return None
    dtype = "float16" if {dtype_of(each) for each in (x, *given)} == {"float16"} else "float32"
    operands = (x, _or_filled(weight, 1, shape, dtype), _or_filled(bias, 0, shape, dtype))
    return [as_dtype(builder, each, dtype) for each in operands]


def _or_filled(given: Expr | None, value: float, shape: Sequence[int], dtype: str) -> Expr:
    return relax.const(np.full(shape, value), dtype) if given is None else given


def _standardised(builder: relax.BlockBuilder, x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    x = widened(builder, x)
    mean, variance = moments(builder, x, axes)
    return builder.emit((x - mean) * inverse_deviation(builder, variance, epsilon))


def _affine(builder: relax.BlockBuilder, x: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    dtype = dtype_of(x)
    x = x if weight is None else x * as_dtype(builder, weight, dtype)
    return x if bias is None else x + as_dtype(builder, bias, dtype)
