"""Sorting and searching. The order is stable, and NaN is the greatest value.

Short runs are sorted by counting ranks. They are then merged in pairs, a launch for each doubling: every element of the
result finds where it comes from by a binary search, so no two threads write to one place.
"""

import functools
from collections.abc import Callable

from tcsched._errors import Refused
from tcsched._fallback.ir.indices import ZERO, Index, as_value, ceil_div, index, less, maximum, minimum, subscript
from tcsched._fallback.ir.reductions import reduce
from tcsched._fallback.ir.tensors import Body, Elementwise, Indices, Loop, Read, Tensor, Window, reshaped
from tcsched._fallback.ir.values import Value, all_of, any_of, apply, cast, constant, is_nan, negated, select
from tcsched._fallback.operators.call import Call, Definer
from tcsched._fallback.operators.movement import replaced

_SHORTEST_RUN = 64
_MOST_COMPARISONS_FOR_RANKS = 2**22  # in all of the tensor
LONGEST_MERGED = 2**31 - 1  # A dynamic axis with no bound gives no number of launches, and is sorted by ranks alone.

_Order = Callable[[Value, Value], Value]  # whether the first may stay before the second


def _ascending(first: Value, second: Value) -> Value:
    return any_of(apply("less_equal", first, second), is_nan(second))


def _descending(first: Value, second: Value) -> Value:
    return _ascending(second, first)


def _position_dtype(length: Index) -> str:
    return "int32" if length.high < 2**30 else "int64"


def search(
    shape: Indices, bounds: Callable[[Indices], tuple[Index, Index]], longest: Index, is_before: Callable[..., Value]
) -> Tensor:
    """For each element, the first position within `bounds` of which `is_before(read, at, position)` is false."""
    dtype = _position_dtype(longest)

    def step(read: Read, at: Indices, _: Indices, ends: tuple[Value, ...]) -> list[Value]:
        low, high = ends
        middle = apply("right_shift", low + high, 1)
        goes_up = all_of(apply("less", low, high), is_before(read, at, middle))
        return [select(goes_up, middle + 1, low), select(goes_up, high, middle)]

    steps = index(longest.high.bit_length())
    loop = Loop((steps,), lambda _, at: [as_value(each, dtype) for each in bounds(at)], step, lambda *_: steps)  # type: ignore[arg-type]
    return Window(shape, dtype, loop)


def element_at(read: Read, x: Tensor, at: Indices, axis: int, position: Value) -> Value:
    return read(x, replaced(at, axis, subscript(position, x.shape[axis])), less(0, x.shape[axis]))


def _gathered(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return Elementwise(positions.shape, x.dtype, lambda read, at: element_at(read, x, at, axis, read(positions, at)))


def _sorted_runs(keys: Tensor, axis: int, run: Index, in_order: _Order) -> Tensor:
    """Where each element of the sorted runs comes from."""
    length, dtype = keys.shape[axis], _position_dtype(keys.shape[axis])

    def over_run(term: Callable[[Read, Indices, Indices, Index, Value], Value]) -> Tensor:
        def body(read: Read, point: Indices) -> Value:
            start = ZERO if run == length else point[axis] // run * run
            other = start + point[-1]
            return term(read, point[:-1], replaced(point[:-1], axis, other), start, less(other, length))

        return reduce("add", (*keys.shape, run), 1, body, serial=run.high <= _SHORTEST_RUN)

    def precedes(read: Read, at: Indices, other: Indices, _: Index, exists: Value) -> Value:
        own, its = read(keys, at), read(keys, other, exists)
        is_first = select(less(other[axis], at[axis]), in_order(its, own), negated(in_order(own, its)))
        return cast(all_of(exists, is_first), dtype)

    def holder(read: Read, at: Indices, other: Indices, start: Index, exists: Value) -> Value:
        has_rank = apply("equal", read(ranks, other, exists), as_value(at[axis] - start, dtype))
        return select(all_of(exists, has_rank), as_value(other[axis], dtype), constant(0, dtype))

    ranks = over_run(precedes)
    return over_run(holder)


def _merged_runs(keys: Tensor, axis: int, run: int, in_order: _Order) -> Tensor:
    """Where each element comes from, when each sorted run is merged with the next."""
    length, dtype = keys.shape[axis], _position_dtype(keys.shape[axis])

    def pair(at: Indices) -> tuple[Index, Index, Index]:
        start = at[axis] // (2 * run) * (2 * run)
        return start, minimum(start + run, length), minimum(start + 2 * run, length)

    def bounds(at: Indices) -> tuple[Index, Index]:
        start, middle, end = pair(at)
        return maximum(start, at[axis] - (end - middle)), minimum(at[axis], middle)

    def partner(at: Indices, left: Value) -> Value:
        """The position in the second run, if the elements before this one end at `left` in the first."""
        return as_value(pair(at)[1] + at[axis], dtype) - cast(left, dtype)

    def goes_first(read: Read, at: Indices, left: Value, right: Value) -> Value:
        return in_order(element_at(read, keys, at, axis, left), element_at(read, keys, at, axis, right))

    taken = search(keys.shape, bounds, length, lambda read, at, left: goes_first(read, at, left, partner(at, left) - 1))

    def source(read: Read, at: Indices) -> Value:
        left = read(taken, at)
        right, (_, middle, end) = partner(at, left), (as_value(each, dtype) for each in pair(at))
        is_left = any_of(apply("less_equal", end, right), goes_first(read, at, left, right))
        return select(all_of(apply("less", left, middle), is_left), left, right)

    return Elementwise(keys.shape, dtype, source)


def sort(x: Tensor, axis: int, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions."""
    length, in_order = x.shape[axis], _descending if descending else _ascending
    is_short = length.high <= _SHORTEST_RUN or x.size.high * length.high <= _MOST_COMPARISONS_FOR_RANKS
    if is_short or length.high > LONGEST_MERGED:
        order = _sorted_runs(x, axis, length, in_order)
        return _gathered(x, axis, order), order
    order = _sorted_runs(x, axis, index(_SHORTEST_RUN), in_order)
    x = _gathered(x, axis, order)
    for level in range((ceil_div(length, _SHORTEST_RUN).high - 1).bit_length()):
        x.always_stored = order.always_stored = True
        sources = _merged_runs(x, axis, _SHORTEST_RUN << level, in_order)
        x, order = _gathered(x, axis, sources), _gathered(order, axis, sources)
    return x, order


def _sorted(call: Call, descending: bool) -> list[Tensor]:
    """With the result's shape, which for a top-k is the first few."""
    x = call.args[0] if call.args[0].shape else reshaped(call.args[0], [index(1)])
    results = sort(x, int(call.attrs.axis) % len(x.shape), descending)
    return [Elementwise(call.shape or x.shape, each.dtype, functools.partial(_same, each)) for each in results]


def _same(x: Tensor, read: Read, at: Indices) -> Value:
    return read(x, at)


def _top_k(call: Call) -> list[Tensor]:
    values, positions = _sorted(call, call.attrs.largest)
    wanted = {"both": (values, positions), "values": (values,), "indices": (positions,)}[call.attrs.ret_type]
    return [call.result(each, number) for number, each in enumerate(wanted)]


def _median(call: Call) -> list[Tensor]:
    """The lower of two middle values, or NaN if there is one. Along one axis, its position is a second result."""
    x, axes = call.args[0], call.axes(call.attrs.axis or None)
    if len(axes) != 1:
        if len(axes) != len(x.shape):
            raise Refused("a median is taken along one axis or along all, not along some.")
        x, axes = reshaped(x, [x.size]), [0]
    (axis,), length = axes, x.shape[axes[0]]
    values, positions = sort(x, axis)

    def middle(source: Tensor, read: Read, at: Indices) -> Value:
        centre, last = (replaced(at, axis, each) for each in ((length - 1) // 2, length - 1))
        exists = less(0, length)
        return select(is_nan(read(values, last, exists)), read(source, last, exists), read(source, centre, exists))

    shape = replaced(x.shape, axis, index(1))
    results = [Elementwise(shape, each.dtype, functools.partial(middle, each)) for each in (values, positions)]
    return [call.result(each, number) for number, each in enumerate(results[: len(call.shapes)])]


def count_before(
    ordered: Tensor, shape: Indices, line: Callable[[Indices], Indices], sought: Body, or_equal: bool
) -> Tensor:
    """How many elements along the last axis of `ordered` are below `sought`. `line` gives the other axes' indices."""

    def is_before(read: Read, at: Indices, position: Value) -> Value:
        element = element_at(read, ordered, (*line(at), ZERO), len(ordered.shape) - 1, position)
        return _ascending(element, sought(read, at)) if or_equal else negated(_ascending(sought(read, at), element))

    return search(shape, lambda _: (ZERO, ordered.shape[-1]), ordered.shape[-1], is_before)


def _bucketize(call: Call) -> Tensor:
    x, boundaries = call.args
    return call.result(count_before(boundaries, x.shape, lambda _: (), functools.partial(_same, x), call.attrs.right))


DEFINITIONS: dict[str, Definer] = {
    "sort": lambda call: call.result(_sorted(call, call.attrs.descending)[0]),
    "argsort": lambda call: call.result(_sorted(call, call.attrs.descending)[1]),
    "topk": _top_k,
    "median": _median,
    "bucketize": _bucketize,
}
