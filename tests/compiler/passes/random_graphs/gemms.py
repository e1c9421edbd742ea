"""Matmuls and convolutions, in the graph's precision. Each function adds some on `x`, or raises DoesNotFit."""

import math

import torch
from tvm import relax

from tests.compiler.fallback.random_graphs import bounds, image_operators
from tests.compiler.fallback.random_graphs.graph import require
from tests.compiler.fallback.random_graphs.operators import copy, transpose
from tests.compiler.passes.random_graphs import quantized
from tests.compiler.passes.random_graphs.steps import activation, apply, astype, columns, flatten

op = relax.op


def swapped(g, x):
    return transpose(g, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def product(a, b):
    return bounds.contracted(torch.matmul, a, b, a.value.shape[-1], bounds.TENSOR_CORE_ULPS)


def _stays_float32(g, a, columns):
    depth, rows = a.dims[-1], a.dims[-2:-1]
    if g.precision == "cast":  # tensor cores would not speed up a short sum or a dot product
        return (a.is_static(-1) and depth < 8) or all(str(extent) == "1" for extent in (*rows, columns))
    # An int8 sum of a run-time length could overflow.
    return a.dtype == "float32" and (g.precision == "float32" or not a.is_static(-1))


def matmul(g, a, b, out_dtype=None, evaluate=product):
    g.illegal += _stays_float32(g, a, b.dims[-1] if b.rank > 1 else 1)
    return g.add("matmul", lambda a, b: op.matmul(a, b, out_dtype=out_dtype), evaluate, a, b)


def operand(g, x, is_symmetric=False):
    if g.precision != "int8":
        return astype(g, x, g.dtype)
    is_ready = x.name == "dequantize" and not x.operands[1].rank and not is_symmetric
    return x if is_ready else quantized.pair(g, x, is_symmetric)


def _weight(g, dims, terms, output_axis, is_symmetric=False):
    if g.precision == "int8":
        return quantized.weight(g, dims, terms, output_axis, is_symmetric)
    if g.packs_weights and len(dims) == 2 and all(isinstance(dim, int) for dim in dims):
        return quantized.weight_only(g, dims, terms, output_axis)
    return g.weight(dims, g.dtype, terms)


def _with_bias(g, result, x, w, axis):
    if g.chance(0.5):
        return result
    channels, ones = result.dims[axis], [1] * (result.rank - 1 - axis)
    bias = quantized.bias(g, x, w, channels) or g.weight([channels], result.dtype)
    if ones:
        bias = copy(g, "reshape", lambda b: op.reshape(b, [channels, *ones]), lambda b: b.reshape(-1, *ones), bias)
    return apply(g, "add", *g.choice((result, bias), (result, bias), (bias, result)))


def require_rows(g, x):
    require(x.rank and g.can_declare(x.dims[-1]) and x.sizes[-1] <= 512 and g.is_small([*x.dims[:-1], 48]))


def linear(g, x, width, batch=()):
    """Of an `x` that is an operand already."""
    depth, terms = x.dims[-1], x.dims[-1] if x.is_static(-1) else 8
    if g.chance(0.4):
        w = swapped(g, _weight(g, [*batch, width, depth], terms, len(batch)))
    else:
        w = _weight(g, [*batch, depth, width], terms, len(batch) + 1)
    is_flattened = x.rank == 3 and not batch and g.chance(0.25)  # as the exporters write a linear layer
    result = matmul(g, flatten(g, x, 0) if is_flattened else x, w, "float32" if g.chance(0.15) else None)
    result = _with_bias(g, result, x, w, result.rank - 1)
    if not is_flattened:
        return result

    def evaluate(rows, x):
        return bounds.moved(lambda rows: rows.unflatten(0, x.value.shape[:2]), rows)

    return g.add("reshape", lambda rows, _: op.reshape(rows, [*x.dims[:2], width]), evaluate, result, x)


def dense(g, x):
    require_rows(g, x)
    return linear(g, operand(g, x), g.extent())


def batch_matmul(g, x):
    require_rows(g, x)
    require(x.rank > 2)
    batch = [dim if g.can_declare(dim) and g.chance(0.85) else 1 for dim in x.dims[:-2]]
    return linear(g, operand(g, x), g.extent(), batch)


def weight_first(g, x):
    """A weight times `x`, which sums over its rows."""
    require(x.rank > 1 and g.can_declare(x.dims[-2]) and x.sizes[-2] <= 130 and g.is_small([*x.dims, 4]))
    return matmul(g, _weight(g, [g.extent(), x.dims[-2]], max(x.sizes[-2], 1), 0), operand(g, x))


def gram(g, x):
    """`x` times its own transpose, so that a dynamic length is both sides of the result, or is summed over."""
    order = g.choice(1, -1)
    require(x.rank > 1 and g.is_small([*x.dims[:-2], *[x.dims[-2:][::order][0]] * 2]) and g.is_small(x.dims))
    x = operand(g, x)
    return matmul(g, *(x, swapped(g, x))[::order])


def einsum(g, x):
    require_rows(g, x)
    require(x.rank > 1 and g.precision != "int8")
    rows, has_columns_first = "abcde"[: x.rank - 1], g.chance(0.3)
    equation = f"{rows}k,nk->" + (f"n{rows}" if has_columns_first else f"{rows}n")
    x, w = operand(g, x), g.weight([g.extent(), x.dims[-1]], g.dtype, max(x.sizes[-1], 1))

    def evaluate(x, w):
        result = product(x, bounds.moved(torch.t, w))
        return bounds.moved(lambda each: each.movedim(-1, 0), result) if has_columns_first else result

    g.illegal += _stays_float32(g, x, w.dims[0])
    return g.add("einsum", lambda *pair: op.einsum(pair, equation), evaluate, x, w)


def projections(g, x, widths):
    """Several of one input: a matmul each, which the compiler may merge, or one that is split."""
    x = operand(g, x)
    return columns(g, linear(g, x, sum(widths)), widths) if g.chance(0.45) else [linear(g, x, each) for each in widths]


def gated(g, x):
    require_rows(g, x)
    gate, up = projections(g, x, [g.choice(8, 16, 16, 5)] * 2)
    return apply(g, "multiply", activation(g, gate), astype(g, up, gate.dtype))


def convolution(g, x):
    require(x.rank > 2 and x.is_static(1) and x.sizes[1] <= 64 and all(x.sizes[2:]))
    require(g.is_small([x.dims[0], 32, *x.dims[2:]]))
    taps, strides, padding, dilation = image_operators.window(g, x, may_dilate=True)
    channels, transposed = x.sizes[1], g.chance(0.15)
    groups = g.choice(*[1] * 6, math.gcd(channels, 2), math.gcd(channels, 4), max(channels // 4, 1), channels)
    require(channels % groups == 0 and math.prod(taps) <= 27)
    each, inputs = g.extent() if groups == 1 else g.choice(channels // groups, 8), channels // groups
    if transposed:
        padding = [min(side, 1) * (tap > 2) for side, tap in zip(padding, taps, strict=True)]
    x, dims = operand(g, x, transposed), [channels, each, *taps] if transposed else [each * groups, inputs, *taps]
    w = _weight(g, dims, math.prod(taps) * inputs, None if transposed else 0, transposed)
    skips_outputs = any(math.gcd(*pair) > 1 for pair in zip(strides, dilation, strict=True))
    is_depthwise, has_kernel = groups > 1 and inputs == 1, not transposed or (x.rank == 4 and not skips_outputs)
    if g.precision == "float32" or is_depthwise or not has_kernel:
        # A weight's zero point takes a second convolution, for the sums of the windows.
        g.illegal += 2 if w.name == "dequantize" and w.operands[2].evaluate(0).any() else 1
    options = {"padding": padding, "dilation": dilation, "groups": groups}
    result = image_operators.convolve(g, x, w, strides, transposed, bounds.TENSOR_CORE_ULPS, **options)
    return _with_bias(g, result, x, w, 1)
