"""Pooling over the spatial axes of [batch, channels, ...]."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax

from tcsched._compiler.frontend.ops.tensors import wide_dtype
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, is_static
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Dim, Expr


@dataclass(frozen=True)
class Window:
    """Pooling along one axis. With a ceil mode, the last of the `size` windows may reach beyond the padding."""

    size: Dim
    kernel: Dim = None  # without one, the windows cover the axis as evenly as they can
    stride: Dim = 1
    before: Dim = 0
    after: Dim = 0
    dilation: int = 1


def adaptive_window(extent: Dim, size: Dim) -> Window:
    divides = is_static([extent, size]) and extent % size == 0
    return Window(size, extent // size, extent // size) if divides else Window(size)


def max_pool(x: Expr, windows: Sequence[Window]) -> Expr:
    if (options := _relax_options(x, windows, may_pad_more=True)) is not None:
        return emit(getattr(relax.op.nn, f"max_pool{len(windows)}d")(x, **options))
    return emit(_extra_pool("max_pool", x, windows, dtype_of(x)))


def max_pool_indices(x: Expr, pooled: Expr, windows: Sequence[Window]) -> Expr:
    """Where each maximum is first found, as a row-major offset into the spatial axes."""
    return emit(_extra_pool("max_pool_indices", x, windows, "int64", pooled))


def sum_pool(x: Expr, windows: Sequence[Window]) -> Expr:
    """The sums of halves stay in float32."""
    return emit(_extra_pool("sum_pool", x, windows, wide_dtype(dtype_of(x))))


def average_pool(x: Expr, windows: Sequence[Window], count_padding: bool = False) -> Expr:
    options = _relax_options(x, windows, may_pad_more=False)
    if options is not None and is_float(dtype_of(x)) and all(window.dilation == 1 for window in windows):
        pool = getattr(relax.op.nn, f"avg_pool{len(windows)}d")
        return emit(pool(x, count_include_pad=count_padding, **options))
    return emit(_extra_pool("average_pool", x, windows, dtype_of(x), count_padding))


def _relax_options(x: Expr, windows: Sequence[Window], *, may_pad_more: bool) -> dict[str, list[int]] | None:
    """The attributes of the Relax operator that takes the same windows, if there is one."""
    if not 1 <= len(windows) <= 3:
        return None
    afters = []
    for window, extent in zip(windows, dims_of(x)[2:], strict=True):
        if not is_static([window.kernel, window.stride, window.before, window.after]):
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


def _extra_pool(name: str, x: Expr, windows: Sequence[Window], dtype: str, *own: Expr | int) -> Expr:
    by_axis = [
        (each.size,) if each.kernel is None else (each.kernel, each.stride, each.dilation, each.before, each.after)
        for each in windows
    ]
    result = relax.TensorType([*dims_of(x)[:2], *(window.size for window in windows)], dtype)
    return call_extra(name, [x, [(), (), *by_axis], *own], result)
