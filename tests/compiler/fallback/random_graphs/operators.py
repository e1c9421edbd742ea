"""What the graphs are drawn from. Each function adds an operator on `x`, or raises DoesNotFit."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional
from tvm import relax, te

from tcsched._compiler.graph.exprs import size_of
from tests.compiler.fallback.random_graphs import bounds, references
from tests.compiler.fallback.random_graphs.bounds import monotonic, moved
from tests.compiler.fallback.random_graphs.graph import MOST_ELEMENTS, require
from tests.compiler.fallback.random_graphs.references import EPSILON, gated, library

op, nn = relax.op, relax.op.nn


def _exactly(function):
    return functools.partial(monotonic, function)


UNARY = {
    "negative": (op.negative, _exactly(torch.neg)),
    "abs": (op.abs, lambda x: bounds.sloped(torch.abs, x, 1)),
    "relu": (nn.relu, _exactly(torch.relu)),
    "clip": (lambda x: op.clip(x, -0.5, 2.0), _exactly(lambda x: x.clamp(-0.5, 2))),
    "leaky_relu": (lambda x: nn.leakyrelu(x, 0.25), _exactly(lambda x: functional.leaky_relu(x, 0.25))),
    "floor": (op.floor, _exactly(torch.floor)),
    "sqrt": (op.sqrt, _exactly(torch.sqrt)),
    "square": (op.square, lambda x: monotonic(torch.mul, x, x)),
    "rsqrt": (op.rsqrt, references.rsqrt),
    "exp": (op.exp, library(torch.exp, 2)),
    "log": (op.log, library(torch.log, 1)),
    "erf": (op.erf, library(torch.erf, 2)),
    "tanh": (op.tanh, library(torch.tanh, 2)),
    "sigmoid": (op.sigmoid, library(torch.sigmoid, 4)),
    "sin": (op.sin, lambda x: bounds.inexact(bounds.sloped(torch.sin, x, 1), 2)),
    "gelu": (nn.gelu, gated(functional.gelu, 1.13)),
    "gelu_tanh": (nn.gelu_tanh, gated(functools.partial(functional.gelu, approximate="tanh"), 1.13)),
    "silu": (nn.silu, gated(functional.silu, 1.1)),
}
BINARY = {
    "add": (op.add, _exactly(torch.add)),
    "subtract": (op.subtract, _exactly(torch.sub)),
    "multiply": (op.multiply, _exactly(torch.mul)),
    "divide": (op.divide, references.divide),
    "maximum": (op.maximum, _exactly(torch.maximum)),
    "minimum": (op.minimum, _exactly(torch.minimum)),
}
_COMPARISONS = {"greater": torch.gt, "greater_equal": torch.ge, "less": torch.lt, "less_equal": torch.le}


def unary(g, x):
    name = g.choice(*UNARY, "relu", "gelu", "silu")
    if name in ("sqrt", "rsqrt", "log") and g.chance(0.8):
        x = g.add("abs", *UNARY["abs"], x)
    return g.add(name, *UNARY[name], x)


def binary(g, x):
    name, other = g.choice(*BINARY, "add", "add", "multiply"), g.broadcasting_to(x, x.dtype)
    return g.add(name, *BINARY[name], *g.choice((x, other), (x, other), (other, x)))


def cast(g, x):
    dtype = "float16" if x.dtype == "float32" else "float32"
    return g.add("astype", lambda x: op.astype(x, dtype), lambda x: x, x)


def _mask(g, x):
    if g.chance(0.5):
        return g.broadcasting_to(x, "bool")
    if g.chance(0.2):
        return g.add("isnan", op.isnan, lambda x: bounds.decided(monotonic(torch.isnan, x)), x)
    name = g.choice(*_COMPARISONS)
    compare = _exactly(_COMPARISONS[name])
    return g.add(
        name, getattr(op, name), lambda *pair: bounds.decided(compare(*pair)), x, g.broadcasting_to(x, x.dtype)
    )


def where(g, x):
    mask = _mask(g, x)
    if g.chance(0.3):
        name = g.choice("logical_and", "logical_or", "logical_xor")
        mask = g.add(name, getattr(op, name), _exactly(getattr(torch, name)), mask, _mask(g, x))
    fill = g.constant(np.array(g.choice(0, -np.inf), x.dtype)) if g.chance(0.6) else g.broadcasting_to(x, x.dtype)
    return g.add("where", op.where, references.where, mask, x, fill)


def copy(g, name, build, function, *operands):
    return g.add(name, build, functools.partial(moved, function), *operands)


def _axis(g, x):
    require(x.rank)
    return g.choice(x.rank - 1, g.random.randrange(x.rank), g.random.randrange(x.rank))


def _may_grow(x, factor):
    require(math.prod(x.sizes) * factor <= MOST_ELEMENTS)


def transpose(g, x, axes=None):
    require(x.rank > 1)
    axes = axes or g.random.sample(range(x.rank), x.rank)
    return copy(g, "permute_dims", lambda x: op.permute_dims(x, axes), lambda x: x.permute(axes), x)


def reshape(g, x):
    axis, dims = _axis(g, x), x.dims
    if axis and g.chance(0.5):
        dims[axis - 1 : axis + 1] = [size_of(dims[axis - 1 : axis + 1])]
        return copy(g, "reshape", lambda x: op.reshape(x, dims), lambda x: x.flatten(axis - 1, axis), x)
    require(x.rank < 5)
    factor = g.choice(*(size for size in (1, 2, 3, 4, 8) if (dims[axis] if x.is_static(axis) else 1) % size == 0))
    parts = g.choice([factor, -1], [-1, factor])
    dims[axis : axis + 1] = [dims[axis] // factor if part == -1 else part for part in parts]
    return copy(g, "reshape", lambda x: op.reshape(x, dims), lambda x: x.unflatten(axis, parts), x)


def sliced(g, x):
    axis, start, short, step = _axis(g, x), g.choice(0, 0, 1, 3, 8), g.choice(0, 1, 4), g.choice(1, 1, 2, 3)
    require(start + short < x.sizes[axis])
    end = x.dims[axis] - short
    return copy(
        g,
        "strided_slice",
        lambda x: op.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True),
        lambda x: x[(*[slice(None)] * axis, slice(start, -short or None, step))],
        x,
    )


def split(g, x):
    """The two halves, as a gated linear unit takes them."""
    axis = _axis(g, x)
    require(x.is_static(axis) and x.sizes[axis] % 2 == 0)
    parts = g.builder.emit(op.split(x.expr, 2, axis))
    halves = [copy(g, "split", lambda _, i=i: parts[i], lambda x, i=i: x.chunk(2, axis)[i], x) for i in range(2)]
    return g.add("multiply", *BINARY["multiply"], *halves) if g.chance(0.5) else halves[1]


def concat(g, x):
    axis, parts = _axis(g, x), [x]
    _may_grow(x, 3)
    for _ in range(g.choice(1, 1, 2)):
        dims = x.dims
        dims[axis] = g.extent(x.sizes[axis])
        parts.append(g.input(dims, x.dtype) if all(map(g.can_declare, dims)) and g.chance(0.7) else unary(g, x))
    g.random.shuffle(parts)
    return copy(g, "concat", lambda *parts: op.concat(parts, axis), lambda *parts: torch.cat(parts, axis), *parts)


def pad(g, x):
    axis, mode = _axis(g, x), g.choice("constant", "constant", "reflect", "replicate", "circular")
    sides, fill = (g.choice(0, 1, 2, 8), g.choice(1, 3, 8)), g.choice(0.0, 1.5)
    require(mode == "constant" or max(sides) < x.sizes[axis])
    _may_grow(x, 1 + sum(sides) / x.sizes[axis])
    widths = [width for each in range(x.rank) for width in (sides if each == axis else (0, 0))]

    def padded(x, fill):
        rows = x.movedim(axis, -1)
        result = functional.pad(rows.reshape(1, -1, rows.shape[-1]), sides, mode, fill if mode == "constant" else None)
        return result.reshape(*rows.shape[:-1], -1).movedim(-1, axis)

    def evaluate(x):
        return bounds.Bounded(padded(x.value, fill), padded(x.error, 0))

    return g.add(f"{mode}_pad", lambda x: nn.pad(x, widths, mode, fill), evaluate, x)


def take(g, x):
    axis, count = _axis(g, x), g.extent()
    _may_grow(x, count / x.sizes[axis])
    array = np.array([g.random.randrange(-x.sizes[axis], x.sizes[axis]) for _ in range(count)])
    indices = g.constant(array) if g.chance(0.3) else g.input([count], "int64", array=array)

    def evaluate(x, _):
        return moved(lambda x: x[(*[slice(None)] * axis, torch.from_numpy(array))], x)

    return g.add("take", lambda x, indices: op.take(x, indices, axis, mode="wrap"), evaluate, x, indices)


def by_element(g, x):
    """A gather, or a scatter to distinct places, with an index for each element."""
    axis, sizes = _axis(g, x), list(x.sizes)
    require(x.is_static(*range(x.rank)) and sizes[axis] <= 1031)
    sizes[axis] = g.extent(sizes[axis])
    places = np.random.default_rng(g.seed).random(x.sizes).argsort(axis).take(range(sizes[axis]), axis)
    at, indices = torch.from_numpy(places), g.input(sizes, "int64", array=places)
    if g.chance(0.5):
        gather = functools.partial(op.gather_elements, axis=axis)
        return copy(g, "gather_elements", gather, lambda x, _: x.gather(axis, at), x, indices)
    scatter, updates = functools.partial(op.scatter_elements, axis=axis), g.input(sizes, x.dtype)
    return copy(g, "scatter_elements", scatter, lambda x, _, new: x.scatter(axis, at, new), x, indices, updates)


def repeated(g, x):
    axis, times = _axis(g, x), g.choice(2, 3, 8)
    _may_grow(x, times)
    if g.chance(0.3):
        return copy(g, "flip", lambda x: op.flip(x, axis), lambda x: x.flip(axis), x)
    if g.chance(0.5) or x.rank > 4:
        return copy(g, "repeat", lambda x: op.repeat(x, times, axis), lambda x: x.repeat_interleave(times, axis), x)
    dims = [*x.dims[:axis], times, *x.dims[axis:]]
    return copy(
        g,
        "broadcast_to",
        lambda x: op.broadcast_to(op.expand_dims(x, axis), dims),
        lambda x: torch.stack([x] * times, axis),
        x,
    )


def reduce(g, x):
    axes = g.choice([_axis(g, x)], [_axis(g, x)], sorted({_axis(g, x), _axis(g, x)}), list(range(_axis(g, x), x.rank)))
    axes = list(range(x.rank)) if g.chance(0.12) else axes
    name, keep = g.choice("sum", "sum", "mean", "mean", "max", "min", "variance"), g.chance(0.5)
    evaluate = {
        "sum": lambda x: references.total(x, axes, keep),
        "mean": lambda x: references.mean(x, axes, keep),
        "variance": lambda x: references.variance(x, axes, keep),
        "max": functools.partial(bounds.extreme, lambda x: x.amax(axes, keep)),
        "min": functools.partial(bounds.extreme, lambda x: x.amin(axes, keep)),
    }[name]
    result = g.add(name, lambda x: getattr(op, name)(x, axes, keep), evaluate, x)
    return g.add("subtract", *BINARY["subtract"], x, result) if keep and g.chance(0.3) else result


def arg_extreme(g, x):
    axis, (name, sign) = _axis(g, x), g.choice(("argmax", 1), ("argmin", -1))

    def evaluate(x):
        return bounds.arg_extreme(getattr(torch, name), x, axis, sign)

    index = g.add(name, lambda x: getattr(op, name)(x, axis, keepdims=True), evaluate, x)
    return g.add("astype", lambda x: op.astype(x, "float32"), lambda x: x, index) if g.chance(0.3) else index


def softmax(g, x):
    axis, name = _axis(g, x), g.choice("softmax", "softmax", "log_softmax")
    return g.add(name, lambda x: getattr(nn, name)(x, axis), lambda x: getattr(references, name)(x, axis), x)


def cumsum(g, x):
    axis = _axis(g, x)
    return g.add("cumsum", lambda x: op.cumsum(x, axis), functools.partial(references.cumsum, axis=axis), x)


def own_function(g, x):
    """A user's TIR that only the plain schedule takes: a sum whose length depends on the element."""
    require(x.rank and x.sizes[-1] <= 257 and all(map(g.can_declare, x.dims)))

    def prefix_sums(x):
        def total(*at):
            k = te.reduce_axis((0, at[-1] + 1))
            return te.sum(x(*at[:-1], k).astype("float32"), k)

        sums = te.compute(x.shape, total)
        return te.compute(x.shape, lambda *at: sums(*at).astype(x.dtype))

    evaluate = functools.partial(references.cumsum, axis=-1)
    return g.add("call_tir", functools.partial(g.builder.call_te, prefix_sums), evaluate, x)


def sort(g, x):
    axis, descending = _axis(g, x), g.chance(0.5)
    require(x.sizes[axis] <= 257)

    def evaluate(x):
        value, error = bounds.extreme(lambda x: x.sort(axis, descending).values, x)
        return bounds.Bounded(value, error.masked_fill(x.undecided.any(axis, keepdim=True), math.inf))

    return g.add("sort", lambda x: op.sort(x, axis, descending), evaluate, x)


def row_norm(g, x):
    axes = list(range(-g.choice(1, 1, 1, 2), 0))
    require(x.rank >= len(axes) and x.is_static(*axes))
    gamma = g.weight(x.sizes[axes[0] :], x.dtype)
    if g.chance(0.35):
        return g.add("rms_norm", lambda *args: nn.rms_norm(*args, axes, EPSILON), references.rms_norm, x, gamma)
    beta = g.weight(gamma.sizes, x.dtype)
    return g.add("layer_norm", lambda *args: nn.layer_norm(*args, axes, EPSILON), references.layer_norm, x, gamma, beta)


def matmul(g, x):
    # Tensor cores take most float16 ones, and have tests of their own.
    require(x.rank and x.sizes[-1] <= 4099 and g.can_declare(x.dims[-1]) and (x.dtype == "float32" or g.chance(0.1)))
    columns = g.extent(g.choice(33, 130))
    _may_grow(x, max(columns / x.sizes[-1], columns / 8))
    batch = [dim if g.can_declare(dim) and g.chance(0.8) else 1 for dim in x.dims[:-2]] if g.chance(0.4) else []
    is_transposed = g.chance(0.4)
    dims = [*batch, *([columns, x.dims[-1]] if is_transposed else [x.dims[-1], columns])]
    is_weight = all(isinstance(dim, int) for dim in dims) and g.chance(0.5)
    w = g.weight(dims, x.dtype) if is_weight else g.input(dims, x.dtype)
    if is_transposed:
        w = transpose(g, w, [*range(w.rank - 2), w.rank - 1, w.rank - 2])
    ulps = bounds.TENSOR_CORE_ULPS if x.dtype == "float16" else 1
    return g.add("matmul", op.matmul, lambda x, w: bounds.contracted(torch.matmul, x, w, x.value.shape[-1], ulps), x, w)
