"""Normalisations. A weight or a bias may be None."""

from collections.abc import Callable, Sequence

from tvm import relax

from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, reshaped, wide_dtype, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, same_shape, size_of
from tcsched._tvm.aliases import Dim, Expr


def moments(x: Expr, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """The mean and the variance, with the axes kept and halves widened. It takes two passes, so it does not cancel."""
    x = widened(x)
    mean, variance = (each(x, list(axes), keepdims=True) for each in (relax.op.mean, relax.op.variance))
    return emit(mean), emit(variance)


def mean_and_inverse_deviation(x: Expr, axes: Sequence[int], epsilon: float) -> tuple[Expr, Expr]:
    mean, variance = moments(x, axes)
    return mean, emit(like(variance, 1) / relax.op.sqrt(variance + like(variance, epsilon)))


def layer_norm(x: Expr, first_axis: int, weight: Expr | None, bias: Expr | None, epsilon: float) -> Expr:
    """Over the axes from `first_axis` on. The weight and the bias broadcast to `x`."""
    return _along_rows(relax.op.nn.layer_norm, x, first_axis, epsilon, weight, bias)


def rms_norm(x: Expr, first_axis: int, weight: Expr | None, epsilon: float) -> Expr:
    """Over the axes from `first_axis` on. The weight broadcasts to `x`."""
    return _along_rows(relax.op.nn.rms_norm, x, first_axis, epsilon, weight)


def group_norm(x: Expr, groups: int, weight: Expr | None, bias: Expr | None, epsilon: float) -> Expr:
    """Of [batch, channels, ...], with a weight and a bias for each channel. An instance norm has a group for each."""
    batch, channels, *spatial = shape = dims_of(x)
    if spatial and is_static([channels, groups]):
        operands = _operands(x, [channels], weight, bias)
        result = relax.op.nn.group_norm(*operands, groups, 1, list(range(2, len(shape))), epsilon)
        return as_dtype(result, dtype_of(x))
    grouped = reshaped(widened(x), [batch, groups, size_of([channels // groups, *spatial])])
    result = reshaped(layer_norm(grouped, 2, None, None, epsilon), shape)
    by_channel = [channels, *[1] * len(spatial)]
    weight, bias = (None if each is None else reshaped(each, by_channel) for each in (weight, bias))
    return as_dtype(_affine(result, weight, bias), dtype_of(x))


def batch_norm(x: Expr, weight: Expr | None, bias: Expr | None, mean: Expr, variance: Expr, epsilon: float) -> Expr:
    """Of [batch, channels, ...], by the statistics that are given."""
    dtype, channels = dtype_of(x), dims_of(mean)
    operands = [x, *_or_neutral([weight, bias], channels, dtype), mean, variance]
    if len(set(map(dtype_of, operands))) > 1:
        operands = [as_dtype(each, wide_dtype(dtype)) for each in operands]
    result = emit(relax.op.nn.batch_norm(*operands, axis=1, epsilon=epsilon, training=False))
    return as_dtype(relax.TupleGetItem(result, 0), dtype)


def _along_rows(norm: Callable[..., Expr], x: Expr, first_axis: int, epsilon: float, *parameters: Expr | None) -> Expr:
    """Relax's norm takes a weight and a bias that have the shape of a row. Any others are applied after it."""
    axes = list(range(first_axis % x.ty.ndim, x.ty.ndim))
    row = dims_of(x)[axes[0] :]
    if all(each is None or same_shape(dims_of(each), row) for each in parameters):
        result = norm(*_operands(x, row, *parameters), axes=axes, epsilon=epsilon)
    else:
        plain = _along_rows(norm, widened(x), first_axis, epsilon, *[None] * len(parameters))
        result = _affine(plain, *parameters)
    return as_dtype(result, dtype_of(x))


def _operands(x: Expr, shape: Sequence[Dim], *parameters: Expr | None) -> list[Expr]:
    """As Relax's norms take them: none left out, and all of one dtype."""
    are_float16 = all(each is None or dtype_of(each) == "float16" for each in (x, *parameters))
    dtype = "float16" if are_float16 else wide_dtype(dtype_of(x))
    return [as_dtype(each, dtype) for each in (x, *_or_neutral(parameters, shape, dtype))]


def _or_neutral(parameters: Sequence[Expr | None], shape: Sequence[Dim], dtype: str) -> list[Expr]:
    """A weight, and perhaps a bias. Ones and zeros stand for those that are None."""
    pairs = zip(parameters, (1, 0), strict=False)
    return [expanded(relax.const(fill, dtype), shape) if each is None else each for each, fill in pairs]


def _affine(x: Expr, weight: Expr | None, bias: Expr | None = None) -> Expr:
    dtype = dtype_of(x)
    x = x if weight is None else x * as_dtype(weight, dtype)
    return x if bias is None else x + as_dtype(bias, dtype)
