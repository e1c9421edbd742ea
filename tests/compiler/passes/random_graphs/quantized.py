"""QDQ pairs and quantized weights."""

import functools
import math

import numpy as np
import torch
from tvm import relax

from tests.compiler.fallback.random_graphs import bounds
from tests.compiler.fallback.random_graphs.graph import require
from tests.compiler.fallback.random_graphs.operators import transpose
from tests.compiler.passes.random_graphs.steps import apply, astype

op = relax.op


def _parameters(g, is_symmetric=False):
    """A scale that suits the data, which is sometimes known only at run time, and a zero point."""
    step = g.choice(0.5, 1, 4, 4) if g.data == "integers" else g.choice(0.037, 0.0625, 0.11, 0.25)
    scale = g.run_time_scalar(step, "float32") if g.chance(0.12) else g.scalar(step, "float32")
    zero_point = (
        (0, "int8") if is_symmetric else g.choice(*[(0, "int8")] * 3, (-7, "int8"), (-128, "int8"), (120, "uint8"))
    )
    return scale, g.scalar(*zero_point)


def quantize(g, x, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)

    def evaluate(x, scale, zero_point):
        steps = bounds.monotonic(torch.div, x, scale)
        if math.log2(scale.value) % 1:  # the division may be a multiplication, and join the one before it
            steps = bounds.inexact(steps, 2)
        counts = bounds.monotonic(lambda steps: (steps.round() + zero_point.value).clamp(limits.min, limits.max), steps)
        return bounds.Bounded(counts.value.nan_to_num(), counts.error.masked_fill(x.value.isnan(), math.inf))

    build = functools.partial(op.quantize, out_dtype=zero_point.dtype)
    return g.add("quantize", build, evaluate, astype(g, x, "float32"), scale, zero_point)


def dequantize(g, counts, scale, zero_point, axis=-1):
    shape = [-1, *[1] * (counts.rank - 1 - axis % counts.rank)] if scale.rank else []

    def evaluate(counts, scale, zero_point):
        return bounds.monotonic(
            lambda each: (each - zero_point.value.reshape(shape)) * scale.value.reshape(shape), counts
        )

    result = g.add("dequantize", functools.partial(op.dequantize, axis=axis), evaluate, counts, scale, zero_point)
    if scale.name == "constant":
        g.units[result] = scale.evaluate(0)
    return result


def pair(g, x, is_symmetric=False):
    require(x.rank)
    parameters = _parameters(g, is_symmetric)
    return dequantize(g, quantize(g, x, *parameters), *parameters)


def counts(g, dims, is_constant=None):
    most = 2 if g.data == "integers" else 127
    return g.parameter(
        dims, "int8", lambda generator, shape: generator.integers(-most, most + 1, shape), is_constant=is_constant
    )


def weight(g, dims, terms, axis, is_symmetric=False):
    """With one scale, or one for each index along `axis`, if that is given."""
    shape = [dims[axis]] if axis is not None and isinstance(dims[axis], int) and g.chance(0.5) else []
    unit, zero = 1 if g.data == "integers" else terms**-0.5 / 73, 0 if is_symmetric else g.choice(0, 0, 0, 0, 3)
    scale = g.parameter(
        shape, "float32", lambda generator, shape: unit * generator.choice((1, 2), shape), is_constant=True
    )
    return dequantize(g, counts(g, dims), scale, g.constant(np.full(shape, zero, "int8")), axis or 0)


def weight_only(g, dims, terms, axis):
    """int8 times a float16 scale for each index along `axis`. It is a power of two, so no product is rounded."""
    unit = 1 if g.data == "integers" else 2.0 ** round(math.log2(terms**-0.5 / 73))
    shape = [dim if each == axis else 1 for each, dim in enumerate(dims)]
    scale = g.parameter(shape, "float16", lambda generator, shape: unit * generator.choice((1, 2), shape))
    return apply(g, "multiply", astype(g, counts(g, dims), "float16"), scale)


def bias(g, x, w, channels):
    """int32 in the units of the accumulator, as quantizers write it. None if those are not constant."""
    w = w.operands[0] if w.name == "permute_dims" else w
    if x not in g.units or w not in g.units:
        return None
    units, most = g.constant(np.asarray(g.units[x] * g.units[w])), 5 if g.data == "integers" else 3000
    values = g.parameter(
        [channels], "int32", lambda generator, shape: generator.integers(-most, most, shape), is_constant=True
    )
    return dequantize(g, values, units, g.constant(np.zeros(units.sizes, "int32")), 0)


def residual(g, x):
    """A result that is quantized, and added to another quantized tensor."""
    require(x.rank and all(map(g.can_declare, x.dims)))
    twins = [node for node in g.nodes if node.name == "dequantize" and str(node.dims) == str(x.dims) and node is not x]
    if twins and g.chance(0.4):
        other = g.choice(*twins)
    else:
        scale, zero_point = _parameters(g)[0], g.scalar(g.choice(0, 0, 5), "int8")
        other = dequantize(g, counts(g, x.dims, is_constant=False), scale, zero_point)
    total = apply(g, "add", *g.random.sample([pair(g, x), other], 2))
    total = apply(g, "relu", total) if g.chance(0.3) else total
    return pair(g, total) if g.chance(0.4) else total


def output(g, x):
    require(x.rank)
    return quantize(g, x, *_parameters(g))


def integer_matmul(g, x):
    """As dynamic quantization writes it: an int32 product, times a run-time scalar and a constant for each column."""
    require(x.rank and x.is_static(-1) and x.sizes[-1] <= 130)
    scale, zero_point = _parameters(g)
    x, depth, width = quantize(g, x, scale, zero_point), x.dims[-1], g.extent()
    w = counts(g, [depth, width]) if g.chance(0.6) else transpose(g, counts(g, [width, depth]), [1, 0])
    is_centred = x.dtype == "uint8" or g.chance(0.5)

    def build(x, w, zero_point):
        if is_centred:
            return op.matmul(op.astype(x, "int32") - op.astype(zero_point, "int32"), op.astype(w, "int32"))
        return op.matmul(x, w, out_dtype="int32")

    def evaluate(x, w, zero_point):
        return bounds.Bounded((x.value - zero_point.value * is_centred) @ w.value, _spread(x, w))

    product = g.add("matmul", build, evaluate, x, w, zero_point)
    if g.chance(0.15):
        return product
    unit = 1 if g.data == "integers" else depth**-0.5 / 73
    factor = apply(g, "multiply", scale, g.constant(np.float32(unit) * (1 + np.arange(width, dtype="float32") % 2)))
    return apply(g, "multiply", astype(g, product, "float32"), factor)


def _spread(x, w):
    """An integer product adds no error of its own."""
    return (x.finite_error @ w.value.abs()).masked_fill(x.undecided.any(-1, keepdim=True), math.inf)
