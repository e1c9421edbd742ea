"""Sorts, top-k and medians. The order is stable, and NaN is the greatest value."""

import functools
import math

from tcsched._base.errors import Refused
from tcsched._compiler.fallback.ir.checks import Check, checked
from tcsched._compiler.fallback.ir.indices import ONE, ZERO, Index, as_index, as_value, choose, less
from tcsched._compiler.fallback.ir.reductions import over_axes
from tcsched._compiler.fallback.ir.tensors import (
    Body,
    Elementwise,
    Indices,
    Loop,
    Permutation,
    Read,
    Tensor,
    mapped,
    reshaped,
)
from tcsched._compiler.fallback.ir.values import FALSE, Value, cast, constant, is_float, is_nan, limits, negated, select
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, converted, replaced
from tcsched._compiler.fallback.operators.merging import LONGEST_IN_ONE_PASS, merge_sort, order_of_rows, positions_along
from tcsched._compiler.fallback.operators.scans import scanned
from tcsched._compiler.fallback.operators.searching import ascending, element_at, position_dtype


def sort(
    x: Tensor, axis: int, descending: bool = False, wanted: Index | None = None, dtype: str | None = None
) -> tuple[Tensor, Tensor]:
    """The values in order, and their positions in `dtype`. A top-k wants only the first few."""
    length = x.shape[axis]
    wanted, dtype = length if wanted is None else wanted, dtype or position_dtype(length)
    if length.high > LONGEST_IN_ONE_PASS and x.dtype == "bool":
        return _partitioned(x, axis, descending, wanted, dtype)
    if length.high > LONGEST_IN_ONE_PASS and wanted == 1:
        return _first(x, axis, descending, dtype)
    return merge_sort(x, axis, (lambda a, b: ascending(b, a)) if descending else ascending, wanted, dtype)


def _partitioned(x: Tensor, axis: int, descending: bool, wanted: Index, dtype: str) -> tuple[Tensor, Tensor]:
    """A running count gives each boolean its place, in linear time. NonZero is built on this."""
    length, count_dtype = x.shape[axis], position_dtype(x.shape[axis])

    def goes_first(element: Value) -> Value:
        return element if descending else negated(element)

    counts = scanned("add", mapped(count_dtype, lambda each: cast(goes_first(each), count_dtype), x), axis)

    def place(read: Read, at: Indices) -> Value:
        so_far, total = (as_index(read(counts, each)) for each in (at, replaced(at, axis, length - 1)))
        return as_value(choose(goes_first(read(x, at)), so_far - 1, total + at[axis] - so_far), count_dtype)

    values, positions = _permuted([x, converted(positions_along(x.shape, axis), dtype)], axis, place, wanted)
    return values, positions


def _permuted(sources: list[Tensor], axis: int, place: Body, length: Index) -> list[Tensor]:
    """Each element goes to its `place` along the axis, if that is below `length`."""
    loop = Loop((), lambda read, at: [place(read, at)], lambda _read, _at, _tap, totals: totals)

    def destination(at: Indices, position: Value) -> tuple[Indices, Value]:
        return replaced(at, axis, as_index(position)), less(as_index(position), length)

    return [
        Permutation(replaced(each.shape, axis, length), each.dtype, loop, source=each, destination=destination)
        for each in sources
    ]


def _inverse_permutation(call: OperatorCall) -> list[Tensor]:
    """The argsort of a vector that holds each of its own positions once."""
    (order,) = call.args
    numbers = converted(positions_along(order.shape, 0), call.dtype)
    return _permuted([numbers], 0, lambda read, at: read(order, at), order.shape[0])


def _first(x: Tensor, axis: int, descending: bool, dtype: str) -> tuple[Tensor, Tensor]:
    """A top-1 is two reductions: the extreme, and its first position."""

    def without_nan(element: Value) -> Value:
        return select(is_nan(element), constant(math.inf, x.dtype), element) if is_float(x.dtype) else element

    def if_extreme(element: Value, extreme: Value, position: Value) -> Value:
        is_extreme = ascending(extreme, element) if descending else ascending(element, extreme)
        return select(is_extreme, position, none)

    numbers = positions_along(x.shape, axis)
    none = constant(limits(numbers.dtype)[1], numbers.dtype)
    keys = x if descending else mapped(x.dtype, without_nan, x)
    extremes = over_axes("maximum" if descending else "minimum", keys, [axis])
    found = over_axes("minimum", mapped(numbers.dtype, if_extreme, x, extremes, numbers), [axis])
    # Nothing is found only if the least is sought and all are NaN.
    positions = mapped(dtype, lambda each: cast(select(ascending(none, each), each * 0, each), dtype), found)
    values = Elementwise(found.shape, x.dtype, lambda read, at: element_at(read, x, at, axis, read(positions, at)))
    return values, positions


def _sorted(call: OperatorCall, axis: int, descending: bool, kinds: tuple[str, ...]) -> list[Tensor]:
    """`kinds` has "values" or "indices" for each result. Their shape tells how many are wanted."""
    x = call.args[0] if call.args[0].shape else reshaped(call.args[0], [ONE])
    axis %= len(x.shape)
    length, wanted = x.shape[axis], (call.shape or x.shape)[axis]
    if wanted.low > length.high:
        raise Refused(f"a top-k asks for {wanted.low:,} elements of an axis that has at most {length.high:,}.")
    dtype = call.dtypes[kinds.index("indices")] if "indices" in kinds else None
    results = dict(zip(("values", "indices"), sort(x, axis, descending, wanted, dtype), strict=True))

    def within_axis(result: Tensor) -> Tensor:
        if (fails := less(length, wanted)) is FALSE:
            return result
        check = Check(call.variable, "asks for a top-k of more elements than its axis has")
        return Elementwise(result.shape, result.dtype, lambda read, at: checked(read, read(result, at), fails, check))

    return [call.result(within_axis(results[kind]), number) for number, kind in enumerate(kinds)]


def _top_k(call: OperatorCall) -> list[Tensor]:
    kinds = ("values", "indices") if call.attrs.ret_type == "both" else (call.attrs.ret_type,)
    return _sorted(call, int(call.attrs.axis), call.attrs.largest, kinds)


def _dynamic_top_k(call: OperatorCall) -> list[Tensor]:
    _, axis, largest = call.args
    return _sorted(call, axis.constant, largest == 1, ("values", "indices"))


def _median(call: OperatorCall) -> list[Tensor]:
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
        exists = less(ZERO, length)
        return select(is_nan(read(values, last, exists)), read(source, last, exists), read(source, centre, exists))

    shape = replaced(x.shape, axis, ONE)
    results = [Elementwise(shape, each.dtype, functools.partial(middle, each)) for each in (values, positions)]
    return [call.result(each, number) for number, each in enumerate(results[: len(call.shapes)])]


DEFINITIONS: dict[str, Definer] = {
    "sort": lambda call: _sorted(call, int(call.attrs.axis), call.attrs.descending, ("values",)),
    "argsort": lambda call: _sorted(call, int(call.attrs.axis), call.attrs.descending, ("indices",)),
    "topk": _top_k,
    "median": _median,
    "dynamic_topk": _dynamic_top_k,
    "inverse_permutation": _inverse_permutation,
    "argsort_rows": lambda call: order_of_rows(call.args[0], call.dtype),
}
