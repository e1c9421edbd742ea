"""Resizing along any axes: nearest, linear and cubic, with or without antialiasing."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.tensors import as_dtype
from tcsched._compiler.graph.exprs import at_least_float32, dims_of, dtype_of, is_float, simplified
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


@dataclass(frozen=True)
class Sampling:
    """How one axis is resized.

    `source(index, old_size, new_size)` is the input's coordinate for an index of the output. All four are floats,
    since frameworks round there, and the rounding decides which pixel is nearest.
    """

    size: Dim
    source: Callable[..., PrimExpr]
    step: float | PrimExpr = 1.0  # input pixels to one output pixel; if above 1, the filter is stretched to antialias
    operands: Sequence[Expr] = ()  # tensors with no axes, whose values are further arguments of `source`


@dataclass(frozen=True)
class Filter:
    mode: str  # "linear" or "cubic"; or, for the nearest pixel, "floor", "ceil", "half_up" or "half_down"
    cubic: float = -0.75
    exclude_outside: bool = False  # else a pixel outside is the one at the edge
    extrapolation: float | None = None  # the value at a coordinate that lies outside


_NEAREST = {
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "half_up": lambda at: tirx.floor(at + 0.5),
    "half_down": lambda at: tirx.ceil(at - 0.5),
}
_RADII = {"linear": 1, "cubic": 2}


def resize(x: Expr, axes: Mapping[int, Sampling], kernel: Filter) -> Expr:
    """An integer result is not rounded or clamped: give floats, and do that as the framework does."""
    if not axes:
        return x
    if kernel.mode in _NEAREST:
        return _resampled(x, axes, kernel)
    dtype = dtype_of(x)
    plain = {axis: each for axis, each in axes.items() if isinstance(each.step, float) and each.step <= 1}
    for axis in sorted(axes.keys() - plain.keys(), reverse=True):
        x = _antialiased(as_dtype(x, at_least_float32(dtype)), axis, axes[axis], kernel)
    return as_dtype(_resampled(x, plain, kernel) if plain else x, dtype)


def _resampled(x: Expr, axes: Mapping[int, Sampling], kernel: Filter) -> Expr:
    extents, dtype = dims_of(x), dtype_of(x)

    def element(index: list[PrimExpr], x: Tensor, *operands: Tensor) -> PrimExpr:
        unread = iter(operands)
        sources = {axis: _source(axes[axis], index[axis], extents[axis], dtype, unread) for axis in axes}

        def sample(index: list[PrimExpr], left: list[int]) -> PrimExpr:
            if not left:
                # Widened here, since the layer before would otherwise take in the cast and store twice the bytes.
                return x(*index) if kernel.mode in _NEAREST else x(*index).astype(at_least_float32(dtype))
            axis, at = left[0], sources[left[0]]

            def pixel(position: PrimExpr) -> PrimExpr:
                return sample([*index[:axis], clamped(position, extents[axis]), *index[axis + 1 :]], left[1:])

            if kernel.mode in _NEAREST:
                return pixel(_NEAREST[kernel.mode](at).astype("int64"))
            taps = taps_around(at, extents[axis], kernel)
            total = _sum([weight * pixel(position) for position, weight in taps])
            return total / _sum([weight for _, weight in taps]) if kernel.exclude_outside else total

        return _extrapolated(sample(index, sorted(axes)), [(sources[axis], extents[axis]) for axis in axes], kernel)

    shape = [axes[axis].size if axis in axes else extent for axis, extent in enumerate(extents)]
    return compute("resize", shape, element, x, *(one for each in axes.values() for one in each.operands))


def taps_around(at: PrimExpr, extent: Dim, kernel: Filter) -> list[tuple[PrimExpr, PrimExpr]]:
    """The position and the weight of each pixel around a coordinate."""
    fraction, radius, taps = at - tirx.floor(at), _RADII[kernel.mode], []
    for offset in range(1 - radius, radius + 1):
        position = tirx.floor(at).astype("int64") + offset
        distance = offset - fraction if offset > 0 else fraction - offset
        weight = _lobes(distance, kernel)[offset not in (0, 1)]
        taps.append((position, _if_inside(weight, position, extent, kernel)))
    return taps


def _antialiased(x: Expr, axis: int, sampling: Sampling, kernel: Filter) -> Expr:
    shape, dtype, radius = dims_of(x), dtype_of(x), _RADII[kernel.mode]
    extent, shape[axis] = shape[axis], sampling.size
    if isinstance(sampling.step, float):
        stretch, reach = tirx.const(sampling.step, dtype), math.ceil(radius * sampling.step)
    else:
        stretch = tirx.max(sampling.step.astype(dtype), tirx.const(1, dtype))
        reach = simplified(radius * (as_index(extent) // sampling.size + 1))

    def tap(index: PrimExpr, number: PrimExpr, *operands: Tensor) -> tuple[PrimExpr, PrimExpr]:
        at = _source(sampling, index, extent, dtype, operands)
        position = tirx.floor(at).astype("int64") + number + 1 - reach
        distance, weight = tirx.abs(position.astype(dtype) - at) / stretch, tirx.const(0, dtype)
        for end, lobe in reversed(list(enumerate(_lobes(distance, kernel), 1))):
            weight = tirx.Select(distance < end, lobe, weight)
        return clamped(position, extent), _if_inside(weight, position, extent, kernel)

    def term(index: list[PrimExpr], x: Tensor, totals: Tensor, *operands: Tensor) -> PrimExpr:
        position, weight = tap(index[axis], index[-1], *operands)
        pixel = x(*index[:axis], position, *index[axis + 1 : -1])
        # An infinity beyond the filter's end must not become NaN.
        return tirx.Select(tirx.EQ(weight, tirx.const(0, dtype)), weight, weight / totals(index[axis]) * pixel)

    def finished(index: list[PrimExpr], x: Tensor, *operands: Tensor) -> PrimExpr:
        return _extrapolated(x(*index), [(_source(sampling, index[axis], extent, dtype, operands), extent)], kernel)

    given, taps = sampling.operands, [2 * reach]
    totals = compute("resize_weights", [sampling.size], lambda at, *rest: tap(*at, *rest)[1], *given, over=taps)
    result = compute("resize_antialias", shape, term, x, totals, *given, over=taps)
    return result if kernel.extrapolation is None else compute("extrapolate", shape, finished, result, *given)


def _lobes(distance: PrimExpr, kernel: Filter) -> list[PrimExpr]:
    """The filter's weight, if the distance is up to 1, and if it is from 1 to 2. The cubic one is Keys's."""
    if kernel.mode == "linear":
        return [1 - distance]
    a = tirx.const(kernel.cubic, distance.ty.dtype)
    return [
        ((a + 2) * distance - (a + 3)) * distance * distance + 1,
        (((distance - 5) * distance + 8) * distance - 4) * a,
    ]


def _if_inside(weight: PrimExpr, position: PrimExpr, extent: Dim, kernel: Filter) -> PrimExpr:
    if not kernel.exclude_outside:
        return weight
    return tirx.Select(tirx.all(position >= 0, position < extent), weight, tirx.const(0, weight.ty.dtype))


def _extrapolated(value: PrimExpr, sources: list[tuple[PrimExpr, Dim]], kernel: Filter) -> PrimExpr:
    if kernel.extrapolation is None:
        return value
    inside = [tirx.all(at >= 0, at <= (as_index(extent) - 1).astype(at.ty.dtype)) for at, extent in sources]
    dtype = str(value.ty.dtype)
    outside = tirx.const(kernel.extrapolation if is_float(dtype) else int(kernel.extrapolation), dtype)
    return tirx.Select(tirx.all(*inside), value, outside)


def _source(sampling: Sampling, index: PrimExpr, extent: Dim, dtype: str, operands: Iterable[Tensor]) -> PrimExpr:
    """It takes as many of `operands` as the sampling has."""
    values = [tensor() for tensor in itertools.islice(operands, len(sampling.operands))]
    numbers = [*map(as_index, (index, extent, sampling.size)), *values]
    return sampling.source(*(each.astype(at_least_float32(dtype)) for each in numbers))


def _sum(terms: list[PrimExpr]) -> PrimExpr:
    return functools.reduce(operator.add, terms)
