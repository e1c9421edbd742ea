"""The views and the elementwise work around a GEMM. Each step adds operators on `x`, or raises DoesNotFit."""

import functools

import numpy as np
import torch
import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import size_of
from tests.compiler.fallback.random_graphs import bounds, references
from tests.compiler.fallback.random_graphs.graph import require
from tests.compiler.fallback.random_graphs.operators import BINARY, UNARY, copy

op = relax.op

# The start, the end and the step of a slice of n elements, where `least` is Python's min or TVM's. Some may be empty.
_SLICES = (
    *[lambda n, least: (n - n % 8, n, 1)] * 3,
    lambda n, least: (0, n % 8, 1),
    lambda n, least: (0, (n + 1) // 2, 1),
    lambda n, least: (n // 2, n, 1),
    lambda n, least: (least(n, 1), n, 1),
    lambda n, least: (n - least(n, 3), n, 1),
    lambda n, least: (0, least(n, 8), 1),
    lambda n, least: (0, n, 2),
)


def apply(g, name, *operands):
    return g.add(name, *(UNARY | BINARY)[name], *operands)


def astype(g, x, dtype):
    return x if x.dtype == dtype else g.add("astype", lambda x: op.astype(x, dtype), lambda x: x, x)


def unflatten(g, x, axis, inner):
    """The axis becomes two, of which the second has `inner` elements."""
    dims = [*x.dims[:axis], x.dims[axis] // inner, inner, *x.dims[axis + 1 :]]
    return copy(
        g, "reshape", lambda x: op.reshape(x, dims), lambda x: x.unflatten(axis, (x.shape[axis] // inner, inner)), x
    )


def flatten(g, x, axis):
    """The axis and the next become one."""
    dims = [*x.dims[:axis], size_of(x.dims[axis : axis + 2]), *x.dims[axis + 2 :]]
    return copy(g, "reshape", lambda x: op.reshape(x, dims), lambda x: x.flatten(axis, axis + 1), x)


def columns(g, x, widths):
    """The consecutive parts of the last axis, by a split or by slices."""
    ends, axis = np.cumsum(widths).tolist(), x.rank - 1
    parts = g.builder.emit(op.split(x.expr, ends[:-1], axis)) if g.chance(0.6) else None

    def part(number):
        start, end = ends[number] - widths[number], ends[number]

        def build(x):
            return op.strided_slice(x, [axis], [start], [end]) if parts is None else parts[number]

        return copy(g, "split", build, lambda x: x[..., start:end], x)

    return list(map(part, range(len(widths))))


def dynamic_slice(g, x, axis=None):
    axes = [axis for axis, dim in enumerate(x.dims) if not isinstance(dim, int)] if axis is None else [axis]
    require(axes)
    axis, ends = g.choice(*axes), g.choice(*_SLICES)
    start, end, step = ends(x.dims[axis], tvm.tirx.min)

    def evaluate(x):
        return x[(*[slice(None)] * axis, slice(*ends(x.shape[axis], min)))]

    return copy(
        g,
        "strided_slice",
        lambda x: op.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True),
        evaluate,
        x,
    )


def _channel_shape(g, x):
    """That of a tensor with a value for each element of the last axis, or of an image's second."""
    axis = 1 if x.rank > 2 and (x.name.startswith("conv") or g.chance(0.3 if x.rank > 3 else 0.1)) else x.rank - 1
    require(x.rank and x.is_static(axis))
    return [x.dims[axis], *[1] * (x.rank - 1 - axis)]


def per_channel(g, x):
    name, other = g.choice("add", "add", "add", "subtract", "multiply"), g.weight(_channel_shape(g, x), x.dtype)
    return apply(g, name, *g.choice((x, other), (x, other), (other, x)))


def by_constant(g, x):
    name = g.choice("multiply", "multiply", "divide", "add", "maximum", "minimum")
    return apply(g, name, x, g.scalar(g.choice(0.5, 0.3, 2, -1.5, 3), x.dtype))


def by_run_time_scalar(g, x):
    other = g.run_time_scalar(1, x.dtype, [1] * g.choice(0, 1, 1, x.rank))
    if x.rank and x.is_static(-1) and g.chance(0.25):  # as dynamic quantization scales a result
        other = apply(g, "multiply", other, g.weight(x.dims[-1:], x.dtype))
        return apply(g, g.choice("multiply", "add"), x, other)
    name = g.choice("add", "subtract", "subtract", "multiply", "multiply", "divide")
    return apply(g, name, *((other, x) if name != "divide" and g.chance(0.25) else (x, other)))


def residual(g, x):
    """With an earlier value or a new tensor, which may be broadcast, and may have the other float dtype."""
    dtype = x.dtype if g.chance(0.8) else g.choice("float16", "float32")
    name, other = g.choice("add", "add", "add", "subtract", "multiply"), astype(g, g.broadcasting_to(x, dtype), x.dtype)
    return apply(g, name, *g.choice((x, other), (x, other), (other, x)))


def activation(g, x):
    name = g.choice("relu", "relu", "clip", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "negative")
    if name != "sigmoid":
        return apply(g, name, x)
    build, evaluate = UNARY[name]
    # An epilogue's has an absolute error, as docs/numerics.md allows.
    return g.add(name, build, lambda x: bounds.inexact(evaluate(x), 4, of=1), x)


def masked(g, x):
    return g.add(
        "where", op.where, references.where, g.broadcasting_to(x, "bool"), x, g.scalar(g.choice(0, -4), x.dtype)
    )


def cancelling_constants(g, x):
    """Rounding to whole numbers or sixteenths, by way of a large float32 constant. No float is wider to keep it in."""
    large, adds_negative = g.choice(12582912.0, 786432.0), g.chance(0.5)

    def build(x):
        shifted = x + relax.const(large, "float32")
        return shifted + relax.const(-large, "float32") if adds_negative else shifted - relax.const(large, "float32")

    def evaluate(x):
        # A multiplication before it may be fused with the addition, and so not be rounded. Its error allows for that.
        return bounds.monotonic(lambda x: (x + large).float() - large, x)

    return g.add("cancelling constants", build, evaluate, astype(g, x, "float32"))


def batch_norm(g, x):
    require(x.rank > 2 and x.is_static(1))
    channels, along = x.dims[1:2], functools.partial(bounds.moved, lambda each: each.reshape(-1, *[1] * (x.rank - 2)))
    is_constant = g.chance(g.constant_share)
    statistics = [
        g.parameter(
            channels, x.dtype, lambda generator, shape: generator.uniform(0.5, 1.5, shape), is_constant=is_constant
        )
        for _ in range(4)
    ]

    def build(x, *statistics):
        return g.builder.emit(op.nn.batch_norm(x, *statistics, 1, references.EPSILON, training=False))[0]

    def evaluate(x, *statistics):
        gamma, beta, mean, variance = map(along, statistics)
        scale = gamma.value * (variance.value + references.EPSILON).rsqrt()
        result = bounds.monotonic(lambda x: (x - mean.value) * scale + beta.value, x)
        # It may be computed as written, or as one multiplication and one addition.
        return bounds.inexact(result, 4, of=(x.magnitude + mean.magnitude) * torch.abs(scale) + beta.magnitude)

    return g.add("batch_norm", build, evaluate, x, *statistics)
