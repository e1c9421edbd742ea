"""Padding, pooling and resizing. An image's batch axis may be left out."""

from typing import Any

from tvm import relax, tirx

from tcsched._compiler.frontend.ops import pooling
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.ops.reductions import reduce
from tcsched._compiler.frontend.ops.resize import Filter, Sampling, resize
from tcsched._compiler.frontend.ops.tensors import like
from tcsched._compiler.frontend.torch.call import AtenCall, converts, is_value
from tcsched._compiler.frontend.torch.extents import DataDependent
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, is_float, is_one
from tcsched._tvm.aliases import Dim, Expr, PrimExpr

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _of_each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


@converts("constant_pad_nd", "constant")
@converts(_of_each_rank("reflection_pad{}d"), "reflect")
@converts(_of_each_rank("replication_pad{}d"), "replicate")
def _pad(mode: str, call: AtenCall, x: Expr, widths: list[Dim], value: Any = None) -> Expr:
    if any(map(is_value, widths)):
        raise DataDependent
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    fill = (value or 0) if isinstance(value, int | float | None) else call.tensor(value)
    return pad(x, [(0, 0)] * (x.ty.ndim - len(pairs)) + pairs, _PAD_MODES[mode], fill)


@converts("pad")
def _pad_in_any_mode(call: AtenCall, x: Expr, widths: list[Dim], mode: str, value: Any) -> Expr:
    if mode == "circular" and any(isinstance(width, int) and width < 0 for width in widths):
        # What wraps round is the cropped tensor.
        x, widths = _pad(mode, call, x, [min(width, 0) for width in widths]), [max(width, 0) for width in widths]
    return _pad(mode, call, x, widths, value)


def _rank(call: AtenCall) -> int:
    return int(next(filter(str.isdigit, call.node.target.__name__)))


def _batched(call: AtenCall, x: Expr) -> Expr:
    return x if x.ty.ndim == _rank(call) + 2 else emit(relax.op.expand_dims(x, 0))


def _as_given(call: AtenCall, result: Expr) -> Expr:
    return result if result.ty.ndim == call.example.ndim else relax.op.squeeze(result, 0)


def _windows(call: AtenCall, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[pooling.Window]:
    """The sizes are PyTorch's, so they take the ceil mode into account."""
    rank = _rank(call)
    lists = ([each] if isinstance(each, int) else list(each) for each in (kernel, stride or kernel, padding, dilation))
    by_axis = zip(call.shape[-rank:], *(each * (rank // len(each)) for each in lists), strict=True)
    return [pooling.Window(size, taps, step, side, side, gap) for size, taps, step, side, gap in by_axis]


def _adaptive_windows(call: AtenCall, x: Expr) -> list[pooling.Window]:
    rank = _rank(call)
    return list(map(pooling.adaptive_window, dims_of(x)[-rank:], call.shape[-rank:]))


def _maxima(call: AtenCall, x: Expr, windows: list[pooling.Window]) -> Expr | list[Expr | None]:
    x = _batched(call, x)
    result = pooling.max_pool(x, windows)
    if not isinstance(call.node.meta["val"], list | tuple):
        return _as_given(call, result)
    indices = _as_given(call, pooling.max_pool_indices(x, result, windows)) if call.is_used(1) else None
    return [_as_given(call, result), indices]


@converts(_of_each_rank("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(call: AtenCall, x: Expr, kernel: Any, stride: Any, padding: Any, dilation: Any, _ceil_mode: bool) -> Any:
    return _maxima(call, x, _windows(call, kernel, stride, padding, dilation))


@converts(_of_each_rank("adaptive_max_pool{}d"))
def _adaptive_max_pool(call: AtenCall, x: Expr, _size: Any) -> Any:
    return _maxima(call, x, _adaptive_windows(call, x))


@converts(_of_each_rank("avg_pool{}d"))
def _average_pool(
    call: AtenCall,
    x: Expr,
    kernel: Any,
    stride: Any,
    padding: Any,
    _ceil_mode: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Expr:
    x, windows = _batched(call, x), _windows(call, kernel, stride, padding)
    if divisor is None:
        return _as_given(call, pooling.average_pool(x, windows, count_padding))
    sums = pooling.sum_pool(x, windows)
    return _as_given(call, emit(sums / like(sums, divisor)))


@converts(_of_each_rank("adaptive_avg_pool{}d", "_adaptive_avg_pool{}d"))
def _adaptive_average_pool(call: AtenCall, x: Expr, _size: Any) -> Expr:
    if all(map(is_one, call.shape[-_rank(call) :])):
        return reduce("mean", x, range(-_rank(call), 0), keep=True)
    return _as_given(call, pooling.average_pool(_batched(call, x), _adaptive_windows(call, x)))


def _with_both_overloads(names: str) -> str:
    return " ".join(f"{name} {name}.vec" for name in names.split())


@converts(_with_both_overloads(_of_each_rank("upsample_nearest{}d")), 0.0)
@converts(_with_both_overloads(_of_each_rank("_upsample_nearest_exact{}d")), 0.5)
def _nearest(centre: float, call: AtenCall, x: Expr, _size: Any, *factors: Any) -> Expr:
    def sampling(size: Dim, factor: float | None) -> Sampling:
        return Sampling(size, lambda index, old, new: (index + centre) * _step(old, new, factor, False))

    axes = {axis: sampling(size, factor) for axis, _, size, factor in _resized_axes(call, x, factors)}
    return resize(x, axes, Filter("floor"))


@converts(_with_both_overloads("upsample_linear1d upsample_trilinear3d") + " upsample_bilinear2d.vec", Filter("linear"))
@converts("upsample_bicubic2d.vec", Filter("cubic"))
@converts(_with_both_overloads("_upsample_bilinear2d_aa"), Filter("linear", exclude_outside=True))
@converts(_with_both_overloads("_upsample_bicubic2d_aa"), Filter("cubic", -0.5, exclude_outside=True))
def _interpolate(kernel: Filter, call: AtenCall, x: Expr, _size: Any, align_corners: bool, *factors: Any) -> Expr:
    if not is_float(call.dtype):
        raise ValueError(f"PyTorch interpolates {call.dtype} in fixed point; convert the image to floats first")
    antialias = kernel.exclude_outside

    def sampling(extent: Dim, size: Dim, factor: float | None) -> Sampling:
        def source(index: PrimExpr, old: PrimExpr, new: PrimExpr) -> PrimExpr:
            step = _step(old, new, factor, align_corners)
            return index * step if align_corners and not antialias else (index + 0.5) * step - 0.5

        if not antialias:
            return Sampling(size, source)
        old, new = (as_index(each).astype("float32") for each in (extent, size))
        step = _step(old, new, factor, align_corners)
        return Sampling(size, source, step.value if isinstance(step, tirx.FloatImm) else step)

    resized = _resized_axes(call, x, factors, even_if_same=kernel.mode == "cubic" and not antialias)
    return resize(x, {axis: sampling(*rest) for axis, *rest in resized}, kernel)


def _resized_axes(
    call: AtenCall, x: Expr, factors: tuple[Any, ...], even_if_same: bool = False
) -> list[tuple[int, Dim, Dim, float | None]]:
    """Each axis that changes, its old and new size, and its scale factor. Those come in one list, or one by one."""
    rank = x.ty.ndim - 2
    given = factors[0] if isinstance(factors[0], list) else factors if len(factors) == rank else [None] * rank
    axes = zip(range(2, rank + 2), dims_of(x)[2:], call.shape[2:], given, strict=True)
    return [each for each in axes if not same_extent(each[1], each[2]) or (even_if_same and each[3] not in (None, 1))]


def _step(old: PrimExpr, new: PrimExpr, factor: float | None, align_corners: bool) -> PrimExpr:
    """The input's pixels to one of the output's."""
    one = tirx.const(1, old.ty.dtype)
    if align_corners:
        return (old - one) / tirx.max(new - one, one) * tirx.min(new - one, one)
    return tirx.const(1 / factor, old.ty.dtype) if factor else old / new
