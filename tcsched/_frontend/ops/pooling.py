"""Pooling over the spatial axes of [batch, channels, ...]."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import relax, tirx

from tcsched._frontend.ops.compute import as_index, clamped, compute, neutral
from tcsched._frontend.ops.tensors import as_dtype, wide_dtype, widened
from tcsched._frontend.values import same_extent
from tcsched._graph.exprs import dims_of, dtype_of, is_float, is_static, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


@dataclass(frozen=True)
class Window:
    """Pooling along one axis. With a ceil mode, the last of the `size` windows may reach beyond the padding."""

    size: Dim
    kernel: Dim
    stride: Dim = 1
    before: Dim = 0
    after: Dim = 0
    dilation: int = 1

    def start(self, index: PrimExpr) -> PrimExpr:
        return index * self.stride - self.before

    def count(self, index: PrimExpr, low: Dim, high: Dim) -> PrimExpr:
        """How many of a window's taps lie from `low` up to, but not at, `high`."""
        below = [(as_index(end) - self.start(index) + self.dilation - 1) // self.dilation for end in (low, high)]
        return clamped(below[1], self.kernel + 1) - clamped(below[0], self.kernel + 1)

    def stop(self, index: PrimExpr, extent: Dim) -> PrimExpr:
        return as_index(extent)


@dataclass(frozen=True)
class _Adaptive(Window):
    extent: Dim = 0

    def start(self, index: PrimExpr) -> PrimExpr:
        return index * self.extent // self.size

    def count(self, index: PrimExpr, low: Dim, high: Dim) -> PrimExpr:
        return self.stop(index, self.extent) - self.start(index)

    def stop(self, index: PrimExpr, extent: Dim) -> PrimExpr:
        return ((index + 1) * extent + self.size - 1) // self.size


def adaptive_window(extent: Dim, size: Dim) -> Window:
    """`size` windows that cover `extent` as evenly as they can."""
    if is_static([extent, size]) and extent % size == 0:
        return Window(size, extent // size, extent // size)
    return _Adaptive(size, simplified((extent + size - 1) // size + 1), extent=extent)


def max_pool(builder: relax.BlockBuilder, x: Expr, windows: Sequence[Window]) -> Expr:
    dtype = dtype_of(x)
    if (options := _relax_options(x, windows, may_pad_more=True)) is not None:
        return builder.emit(getattr(relax.op.nn, f"max_pool{len(windows)}d")(x, **options))
    wide = wide_dtype(dtype)
    result = _pool(builder, "max_pool", [x], windows, "max", lambda _, source, x: x(*source).astype(wide))
    return as_dtype(builder, result, dtype)


def max_pool_indices(builder: relax.BlockBuilder, x: Expr, pooled: Expr, windows: Sequence[Window]) -> Expr:
    """Where each maximum is first found, as a row-major offset into the spatial axes."""
    extents, wide = dims_of(x)[2:], wide_dtype(dtype_of(x))

    def offset(index: list[PrimExpr], source: list[PrimExpr], x: Tensor, pooled: Tensor) -> PrimExpr:
        value = x(*source).astype(wide)
        is_found = tirx.EQ(value, pooled(*index).astype(wide))
        is_found = tirx.any(is_found, tirx.isnan(value)) if is_float(wide) else is_found
        flat = sum(at * size_of(extents[axis + 1 :]) for axis, at in enumerate(source[2:]))
        return tirx.Select(is_found, flat, as_index(size_of(extents) - 1))

    return _pool(builder, "max_pool_indices", [x, pooled], windows, "min", offset)


def sum_pool(builder: relax.BlockBuilder, x: Expr, windows: Sequence[Window]) -> Expr:
    """The sums of halves stay in float32."""
    return _pool(builder, "sum_pool", [widened(builder, x)], windows, "add", lambda _, source, x: x(*source))


def average_pool(builder: relax.BlockBuilder, x: Expr, windows: Sequence[Window], count_padding: bool = False) -> Expr:
    dtype, extents = dtype_of(x), dims_of(x)[2:]
    options = _relax_options(x, windows, may_pad_more=False)
    if options is not None and is_float(dtype) and all(window.dilation == 1 for window in windows):
        pool = getattr(relax.op.nn, f"avg_pool{len(windows)}d")
        return builder.emit(pool(x, count_include_pad=count_padding, **options))

    def count(index: list[PrimExpr]) -> PrimExpr:
        counts = [
            window.count(at, *((-window.before, extent + window.after) if count_padding else (0, extent)))
            for window, at, extent in zip(windows, index, extents, strict=True)
        ]
        return functools.reduce(lambda one, other: one * other, counts).astype(wide_dtype(dtype))

    counts = compute(builder, "window_sizes", [window.size for window in windows], count)
    return as_dtype(builder, relax.op.divide(sum_pool(builder, x, windows), counts), dtype)


def _relax_options(x: Expr, windows: Sequence[Window], *, may_pad_more: bool) -> dict[str, list[int]] | None:
    """The attributes of the Relax operator that takes the same windows, if there is one."""
    if not 1 <= len(windows) <= 3:
        return None
    afters = []
    for window, extent in zip(windows, dims_of(x)[2:], strict=True):
        if isinstance(window, _Adaptive) or not is_static([window.kernel, window.stride, window.before, window.after]):
            return None
        span, after = (window.kernel - 1) * window.dilation + 1, window.after
        if may_pad_more and is_static([extent, window.size]):
            after = max(after, (window.size - 1) * window.stride + span - extent - window.before)
        if not same_extent((extent + window.before + after - span) // window.stride + 1, window.size):
            return None
        afters.append(after)
    return {
        "pool_size": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "dilation": [window.dilation for window in windows],
        "padding": [*(window.before for window in windows), *afters],
    }


def _pool(
    builder: relax.BlockBuilder,
    name: str,
    operands: Sequence[Expr],
    windows: Sequence[Window],
    reduction: str,
    term: Callable[..., PrimExpr],
) -> Expr:
    """Combine `term(index, source, *tensors)` over each window."""
    batch, channels, *extents = dims_of(operands[0])
    rank = len(windows) + 2

    def element(index: list[PrimExpr], *tensors: Tensor) -> PrimExpr:
        source, inside = [], []
        for window, extent, at, tap in zip(windows, extents, index[2:rank], index[rank:], strict=True):
            position = window.start(at) + tap * window.dilation
            source.append(clamped(position, extent))
            inside += [position >= 0, position < window.stop(at, extent)]
        value = term(index[:rank], [*index[:2], *source], *tensors)
        dtype = str(value.ty.dtype)
        return tirx.if_then_else(tirx.all(*inside), value, tirx.const(neutral(reduction, dtype), dtype))

    shape, taps = [batch, channels, *(window.size for window in windows)], [window.kernel for window in windows]
    return compute(builder, name, shape, element, *operands, over=taps, reduction=reduction)
