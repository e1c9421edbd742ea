"""A stable merge sort along an axis, with a launch for each pass.

A pass merges several neighbouring runs. A thread takes an element, counts those that precede it in each of the other
runs by a binary search, and stores it at the sum. A top-k keeps only the first k of each run, so its passes shrink.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcsched._compiler.fallback.ir.indices import (
    ZERO,
    Index,
    as_index,
    as_value,
    ceil_div,
    choose,
    index,
    less,
    maximum,
    minimum,
    subscript,
)
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Loop, Permutation, Read, Tensor, size_of
from tcsched._compiler.fallback.ir.values import FALSE, Value, all_of, any_of, apply, constant, negated, select
from tcsched._compiler.fallback.operators.call import converted, replaced
from tcsched._compiler.fallback.operators.searching import ascending, position_dtype

Order: TypeAlias = Callable[[Value, Value], Value]  # whether the first may stay before the second

LONGEST_IN_ONE_PASS = 128
# How many runs each pass merges. The first starts from single elements. One more pass merges all that these leave, so
# an axis with no upper bound has a fixed number of launches.
_WAYS = (32, 4, 4, 4, 4, 4, 8, 8, 16)


@dataclass(frozen=True)
class _Runs:
    """Each is the first `wanted` in order of `span` elements of the input. They are stored `stride` apart."""

    length: Index  # of the input
    span: int
    wanted: Index

    @property
    def stride(self) -> int:
        return min(self.span, max(self.wanted.high, 1))

    @property
    def count(self) -> Index:
        return ceil_div(self.length, self.span)

    @property
    def stored(self) -> Index:
        return self.length if self.stride == self.span else self.count * self.stride

    def length_of(self, number: Index) -> Index:
        """Not positive for a run beyond the last. Storage past a run's end is never written, and means nothing."""
        return minimum(minimum(self.wanted, self.stride), self.length - number * self.span)


@dataclass(frozen=True)
class _Pass:
    runs: _Runs
    ways: int | None  # how many neighbouring runs become one. The last pass merges them all.

    @property
    def search_steps(self) -> int:
        return self.runs.stride.bit_length()

    def _place_of(self, position: Index) -> tuple[Index, Index, Index]:
        """The number of an element's merged run, of its own run within that, and its rank in its own run."""
        number, rank = divmod(position, self.runs.stride)
        return (ZERO, number, rank) if self.ways is None else (*divmod(number, self.ways), rank)

    def _exists(self, position: Index) -> Value:
        number, rank = divmod(position, self.runs.stride)
        return less(rank, self.runs.length_of(number))

    def other_run(self, position: Index, tap: Index) -> tuple[Index, Index, Value]:
        """Its start, its length, and whether it comes before the element's own run."""
        merged, own, _ = self._place_of(position)
        is_earlier = less(tap, own)
        number = merged * (self.ways or 0) + choose(is_earlier, tap, tap + 1)
        return number * self.runs.stride, self.runs.length_of(number), is_earlier

    def loop(self, axis: int, inner: Indices, others: Sequence[Value], step: Callable[..., list[Value]]) -> Loop:
        """Over the other runs and then `inner`. The first accumulator is the rank, and `others` start the rest."""
        most = self.runs.count if self.ways is None else index(self.ways)
        taps = maximum(minimum(self.runs.count, most) - 1, 0) * size_of(inner)

        def initial(_: Read, at: Indices) -> list[Value]:
            return [as_value(self._place_of(at[axis])[2], position_dtype(self.runs.length)), *others]

        return Loop((most, *inner), initial, step, lambda _, at: choose(self._exists(at[axis]), taps, ZERO))

    def merged(self, x: Tensor, axis: int, loop: Loop) -> Tensor:
        after = self.ways and replace(self.runs, span=self.runs.span * self.ways)
        stride, stored = (after.stride, after.stored) if after else (0, self.runs.wanted)

        def destination(at: Indices, rank: Value) -> tuple[Indices, Value]:
            position = self._place_of(at[axis])[0] * stride + as_index(rank)
            is_kept = all_of(self._exists(at[axis]), less(as_index(rank), self.runs.wanted))
            return replaced(at, axis, position), is_kept

        return Permutation(replaced(x.shape, axis, stored), x.dtype, loop, source=x, destination=destination)


def _passes(length: Index, wanted: Index) -> Iterator[_Pass]:
    span = 1
    for ways in _WAYS if length.high > LONGEST_IN_ONE_PASS else ():
        if span * ways >= length.high:
            break
        yield _Pass(_Runs(length, span, wanted), ways)
        span *= ways
    yield _Pass(_Runs(length, span, wanted), None)


def positions_along(shape: Indices, axis: int) -> Tensor:
    dtype = position_dtype(shape[axis])
    return Elementwise(shape, dtype, lambda _, at: as_value(at[axis], dtype))


def merge_sort(keys: Tensor, axis: int, in_order: Order, wanted: Index, dtype: str) -> tuple[Tensor, Tensor]:
    """The first `wanted` keys in order, and their positions in `dtype`."""
    positions = positions_along(keys.shape, axis)
    for plan in _passes(keys.shape[axis], wanted):
        loop = plan.loop(axis, (), [], functools.partial(_search_run, plan, keys, axis, in_order))
        positions = converted(positions, dtype) if plan.ways is None else positions
        keys, positions = plan.merged(keys, axis, loop), plan.merged(positions, axis, loop)
    return keys, positions


def _search_run(
    plan: _Pass, keys: Tensor, axis: int, in_order: Order, read: Read, at: Indices, tap: Indices, totals: list[Value]
) -> list[Value]:
    """Adds to the rank how many elements of one other run go first. The search is unrolled."""
    (start, length, is_earlier), own, count = plan.other_run(at[axis], tap[0]), read(keys, at), ZERO
    for bit in reversed(range(plan.search_steps)):
        probe = count + 2**bit - 1
        exists = less(probe, length)
        its = read(keys, replaced(at, axis, start + probe), exists)
        goes_first = select(is_earlier, in_order(its, own), negated(in_order(own, its)))
        count = choose(all_of(exists, goes_first), probe + 1, count)
    return [totals[0] + as_value(count, totals[0].dtype)]


def order_of_rows(rows: Tensor, dtype: str) -> Tensor:
    """The positions of a matrix's rows in lexicographic order. The rows themselves stay where they are."""
    length, width = rows.shape
    order = positions_along((length,), 0)
    for plan in _passes(length, length):
        inner = (index(plan.search_steps), maximum(width, 1))
        others = [constant(0, position_dtype(length)), FALSE, FALSE]
        loop = plan.loop(0, inner, others, functools.partial(_compare_column, plan, rows, order, inner))
        order = plan.merged(converted(order, dtype) if plan.ways is None else order, 0, loop)
    return order


def _compare_column(
    plan: _Pass, rows: Tensor, order: Tensor, inner: Indices, read: Read, at: Indices, tap: Indices, totals: list[Value]
) -> list[Value]:
    """The search of `_search_run`, with a tap for each column of each row that it probes."""
    (number, step, column), (steps, columns), (rank, count, is_less, is_greater) = tap, inner, totals
    start, length, is_earlier = plan.other_run(at[0], number)
    stride = apply("left_shift", constant(1, count.dtype), as_value(steps - 1 - step, count.dtype))
    probe = as_index(count + stride - 1)
    exists = less(probe, length)
    its, own = (
        read(rows, (subscript(row, rows.shape[0]), column), less(column, rows.shape[1]))
        for row in (read(order, (start + probe,), exists), read(order, at))
    )
    is_less = any_of(is_less, all_of(negated(is_greater), negated(ascending(own, its))))
    is_greater = any_of(is_greater, all_of(negated(is_less), negated(ascending(its, own))))
    row_goes_on, search_goes_on = less(column, columns - 1), less(step * columns + column, steps * columns - 1)
    goes_first = all_of(negated(row_goes_on), exists, any_of(is_less, all_of(is_earlier, negated(is_greater))))
    nothing = constant(0, count.dtype)
    passed = select(goes_first, stride, nothing)
    return [
        rank + passed,
        select(search_goes_on, count + passed, nothing),
        all_of(row_goes_on, is_less),
        all_of(row_goes_on, is_greater),
    ]
