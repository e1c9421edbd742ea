"""Max, average and adaptive pooling, of any rank and in any layout."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tcsched._compiler.fallback.ir.from_tir import Untranslatable
from tcsched._compiler.fallback.ir.indices import ONE, Index, as_value, in_range, index, less, maximum, minimum
from tcsched._compiler.fallback.ir.reductions import mean, reduce
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Read, Tensor, flatten, identity_of, size_of
from tcsched._compiler.fallback.ir.values import Value, all_of, any_of, apply, cast, is_nan, select, widened
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall


def spatial_axes(layout: str) -> list[int]:
    if not (layout.isalpha() and layout.isupper()):
        raise Untranslatable("a layout that splits an axis into blocks")
    return [layout.index(letter) for letter in "DHW" if letter in layout]


@dataclass(frozen=True)
class _Sliding:
    """Windows of one size along an axis of `extent` elements."""

    extent: Index
    taps: Index
    stride: Index
    dilation: Index
    before: Index
    after: Index

    def source(self, at: Index, tap: Index) -> tuple[Index, Value]:
        """The input's position for a tap of the window at an output's position, and whether it counts."""
        position = at * self.stride + tap * self.dilation - self.before
        return position, in_range(position, self.extent)

    def count(self, at: Index, with_padding: bool) -> Index:
        """With a ceil mode a window may pass the end of the padding, and that part never counts."""
        before, after = (self.before, self.after) if with_padding else (0, 0)
        start, step = at * self.stride - self.before, self.dilation
        first = maximum((step - 1 - before - start) // step, 0)
        return maximum(minimum((self.extent + after - 1 - start) // step + 1, self.taps) - first, 0)


@dataclass(frozen=True)
class _Adaptive:
    """`size` windows that cover an axis as evenly as they can."""

    extent: Index
    size: Index

    @property
    def taps(self) -> Index:
        whole, rest = divmod(self.extent, self.size)
        return whole if rest == 0 else whole + 2

    def source(self, at: Index, tap: Index) -> tuple[Index, Value]:
        return at * self.extent // self.size + tap, less(tap, self.count(at, False))

    def count(self, at: Index, _with_padding: bool) -> Index:
        return ((at + 1) * self.extent + self.size - 1) // self.size - at * self.extent // self.size


_Windows: TypeAlias = Mapping[int, _Sliding | _Adaptive]  # by axis


def _axes(call: OperatorCall) -> list[int]:
    if call.attrs.out_layout != call.attrs.layout:
        raise Untranslatable("a change of layout")
    return spatial_axes(call.attrs.layout)


def _windows(call: OperatorCall) -> _Windows:
    """An extra operator has them as an argument, and one of Relax's as attributes."""
    if (attrs := call.attrs) is None:
        given = {axis: window for axis, window in enumerate(call.args[1]) if window}
    else:
        axes, padding = _axes(call), list(attrs.padding)
        columns = attrs.pool_size, attrs.strides, attrs.dilation, padding[: len(axes)], padding[len(axes) :]
        given = {axis: [index(int(each[number])) for each in columns] for number, axis in enumerate(axes)}
    extents = call.args[0].shape
    return {axis: (_Adaptive if len(own) == 1 else _Sliding)(extents[axis], *own) for axis, own in given.items()}


def _source(windows: _Windows, point: Indices) -> tuple[list[Index], Value]:
    """The input's indices, and whether they count. `point` has an output's indices, and then a tap for each window."""
    rank = len(point) - len(windows)
    at, guards = list(point[:rank]), []
    for (axis, window), tap in zip(windows.items(), point[rank:], strict=True):
        at[axis], counts = window.source(point[axis], tap)
        guards.append(counts)
    return at, all_of(*guards)


def _domain(call: OperatorCall, windows: _Windows) -> Indices:
    return (*call.shape, *(window.taps for window in windows.values()))


def _pooled(combiner: str, call: OperatorCall, windows: _Windows) -> Tensor:
    def term(read: Read, point: Indices) -> Value:
        at, counts = _source(windows, point)
        element = widened(read(call.args[0], at, counts))
        return select(counts, element, identity_of(combiner, element.dtype))

    return reduce(combiner, _domain(call, windows), len(windows), term, serial=True)


def _pool(combiner: str, call: OperatorCall) -> Tensor:
    return call.result(_pooled(combiner, call, _windows(call)))


def _averaged(call: OperatorCall, windows: _Windows, with_padding: bool) -> Tensor:
    total = _pooled("add", call, windows)

    def body(read: Read, at: Indices) -> Value:
        taps = size_of([window.count(at[axis], with_padding) for axis, window in windows.items()])
        return cast(read(total, at) / as_value(maximum(taps, 1), total.dtype), call.dtype)

    return Elementwise(call.shape, call.dtype, body)


def _average_pool(call: OperatorCall) -> Tensor:
    return _averaged(call, _windows(call), call.args[2] == 1 if call.attrs is None else call.attrs.count_include_pad)


def _adaptive_pool(call: OperatorCall) -> Tensor:
    x, axes = call.args[0], _axes(call)
    if size_of([call.shape[axis] for axis in axes]) == ONE:
        return call.result(mean(x, axes))
    return _averaged(call, {axis: _Adaptive(x.shape[axis], call.shape[axis]) for axis in axes}, False)


def _max_pool_indices(call: OperatorCall) -> Tensor:
    """Where each of the given maxima is first found, as a row-major offset into the pooled axes."""
    (x, _, maxima), windows = call.args, _windows(call)
    extents = [x.shape[axis] for axis in windows]

    def offset(read: Read, point: Indices) -> Value:
        at, counts = _source(windows, point)
        element = read(x, at, counts)
        is_found = any_of(apply("equal", element, read(maxima, point[: len(at)])), is_nan(element))
        own = as_value(flatten([at[axis] for axis in windows], extents), call.dtype)
        return select(all_of(counts, is_found), own, as_value(size_of(extents) - 1, call.dtype))

    return reduce("minimum", _domain(call, windows), len(windows), offset, serial=True)


DEFINITIONS: dict[str, Definer] = {
    "max_pool": functools.partial(_pool, "maximum"),
    "max_pool_indices": _max_pool_indices,
    "sum_pool": functools.partial(_pool, "add"),
    "average_pool": _average_pool,
    **{f"nn.max_pool{rank}d": functools.partial(_pool, "maximum") for rank in (1, 2, 3)},
    **{f"nn.avg_pool{rank}d": _average_pool for rank in (1, 2, 3)},
    **{f"nn.adaptive_avg_pool{rank}d": _adaptive_pool for rank in (1, 2, 3)},
}
