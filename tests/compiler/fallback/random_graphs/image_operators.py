"""The operators on [batch, channels, ...]. Each function adds one on `x`, or raises DoesNotFit."""

import functools
import math

import torch
from torch.nn import functional
from tvm import relax

from tcsched._compiler.frontend.ops.resize import Filter, Sampling, resize
from tcsched._compiler.frontend.values import emitting_into
from tests.compiler.fallback.random_graphs import bounds, references
from tests.compiler.fallback.random_graphs.graph import MOST_ELEMENTS, require

op, nn = relax.op, relax.op.nn


def window(g, x, *, may_dilate):
    """For each spatial axis: the taps, stride, padding and dilation."""
    require(x.rank > 2)
    rows = []
    for size in x.sizes[2:]:
        taps = g.choice(1, 2, 3, 3, *{3: (5, 31), 4: (5, 7), 5: ()}[x.rank])
        padding, dilation = g.choice(0, taps // 2, taps // 2), g.choice(1, 1, 1, 2) if may_dilate else 1
        fits = (taps - 1) * dilation < size + 2 * padding and (dilation == 1 or size > 1)
        rows.append((taps, g.choice(1, 1, 2), padding, dilation) if fits else (1, 1, 0, 1))
    return [list(column) for column in zip(*rows, strict=True)]


def _in_either_layout(g, name, build, evaluate, x, *weights):
    """`build` takes a layout too. Half of the graphs would otherwise never have channels last."""
    spatial = "DHW"[5 - x.rank :]
    if g.chance(0.6):
        return g.add(name, functools.partial(build, f"NC{spatial}"), evaluate, x, *weights)
    last, first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]

    def wrapped(x, *weights):
        return op.permute_dims(build(f"N{spatial}C", op.permute_dims(x, last), *weights), first)

    return g.add(name, wrapped, evaluate, x, *weights)


def pool(g, x):
    kind = g.choice("max", "avg")
    taps, strides, padding, dilation = window(g, x, may_dilate=kind == "max")
    require(kind == "max" or x.rank < 5 or all(tap <= size for tap, size in zip(taps, x.sizes[2:], strict=True)))
    name, counts_padding = f"{kind}_pool{x.rank - 2}d", g.chance(0.5)

    def build(layout, x):
        return getattr(nn, name)(x, taps, strides, padding, dilation, count_include_pad=counts_padding, layout=layout)

    def evaluate(x):
        function = functools.partial(getattr(functional, name), kernel_size=taps, stride=strides, padding=padding)
        if kind == "max":
            return bounds.extreme(functools.partial(function, dilation=dilation), x)
        averages = bounds.summed(functools.partial(function, count_include_pad=counts_padding), x, math.prod(taps))
        return bounds.inexact(averages, 1)

    return _in_either_layout(g, name, build, evaluate, x)


def global_pool(g, x):
    require(x.rank > 2)
    name, axes = f"adaptive_avg_pool{x.rank - 2}d", list(range(2, x.rank))

    def build(layout, x):
        return getattr(nn, name)(x, 1, layout)

    return _in_either_layout(g, name, build, lambda x: references.mean(x, axes), x)


def convolve(g, x, w, strides, transposed, ulps=None, **options):
    rank, ulps = x.rank - 2, ulps or (bounds.TENSOR_CORE_ULPS if x.dtype == "float16" else 1)
    name = f"conv{rank}d" + "_transpose" * transposed
    function = functools.partial(getattr(torch, f"conv{'_transpose' * transposed}{rank}d"), stride=strides, **options)
    terms = math.prod(w.sizes[2:]) * x.sizes[1] // options["groups"]

    def build(layout, x, w):
        return getattr(nn, name)(x, w, strides, data_layout=layout, **options)

    return _in_either_layout(g, name, build, lambda x, w: bounds.contracted(function, x, w, terms, ulps), x, w)


def convolution(g, x):
    taps, strides, padding, dilation = window(g, x, may_dilate=True)
    require(x.is_static(1))
    channels, transposed = x.sizes[1], g.chance(0.15)
    groups = g.choice(1, channels, channels, math.gcd(channels, g.choice(2, 3, 4)))
    is_depthwise = groups == channels > 1
    require(x.dtype == "float32" or is_depthwise or g.chance(0.1))  # tensor cores have tests of their own
    each = g.choice(1, 1, 1, 2) if is_depthwise else g.extent(g.choice(9, 64))
    terms, growth = math.prod(taps) * channels // groups, each * groups / channels
    if transposed:
        padding, growth = [min(side, 1) * (tap > 2) for side, tap in zip(padding, taps, strict=True)], growth * 16
    require(math.prod(x.sizes) * growth * max(1, terms / 16) <= MOST_ELEMENTS)
    w = g.weight([channels, each, *taps] if transposed else [each * groups, channels // groups, *taps], x.dtype)
    result = convolve(g, x, w, strides, transposed, padding=padding, dilation=dilation, groups=groups)
    if g.chance(0.5):
        return result
    bias = g.weight([each * groups, *[1] * (x.rank - 2)], x.dtype)
    return g.add("add", op.add, functools.partial(bounds.monotonic, torch.add), result, bias)


def group_norm(g, x):
    require(x.rank > 2 and x.is_static(1))
    channels, axes = x.sizes[1], list(range(2, x.rank))
    groups = g.choice(channels, math.gcd(channels, g.choice(1, 2, 4, 8, 32)))
    weights = [g.weight([channels], x.dtype) for _ in range(2)]
    evaluate = functools.partial(references.group_norm, groups=groups)
    if groups == channels:
        return g.add(
            "instance_norm", lambda *args: nn.instance_norm(*args, 1, axes, references.EPSILON), evaluate, x, *weights
        )

    def build(layout, *args):
        spatial = [axis for axis, letter in enumerate(layout) if letter not in "NC"]
        return nn.group_norm(*args, groups, layout.index("C"), spatial, references.EPSILON)

    return _in_either_layout(g, "group_norm", build, evaluate, x, *weights)


def upsample(g, x):
    require(x.rank == 4 and math.prod(x.sizes) * 4 <= MOST_ELEMENTS)
    sizes = [2 * dim for dim in x.dims[2:]]
    if g.chance(0.5):
        # As the importers write it.
        axes = {
            2 + axis: Sampling(size, lambda at, old, new: (at + 0.5) * old / new - 0.5)
            for axis, size in enumerate(sizes)
        }
        with emitting_into(g.builder):
            return g.add("linear_resize", lambda x: resize(x, axes, Filter("linear")), references.doubled_bilinearly, x)

    def build(layout, x):
        modes = {"coordinate_transformation_mode": "asymmetric", "rounding_method": "floor"}
        return op.image.resize2d(x, sizes, layout=layout, method="nearest_neighbor", **modes)

    evaluate = functools.partial(bounds.moved, functools.partial(functional.interpolate, scale_factor=2))
    return _in_either_layout(g, "nearest_resize", build, evaluate, x)
