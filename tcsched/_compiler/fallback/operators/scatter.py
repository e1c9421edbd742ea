"""Writes at indices that are tensors. Each element of the result applies the updates that name it, in their order.

That needs no atomics and gives the same result on every run. A negative index counts from the end, and an update whose
index is out of range is dropped. Many updates are sorted by their index first, so that an element visits only its own.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tcsched._compiler.fallback.ir.from_tir import Untranslatable
from tcsched._compiler.fallback.ir.indices import (
    ONE,
    ZERO,
    Index,
    as_index,
    as_value,
    index,
    less,
    minimum,
    subscript,
    variable,
)
from tcsched._compiler.fallback.ir.tensors import (
    Elementwise,
    Indices,
    Loop,
    Read,
    Tensor,
    Window,
    broadcast,
    flatten,
    reshaped,
    size_of,
    unflatten,
    walk,
)
from tcsched._compiler.fallback.ir.values import (
    TRUE,
    Value,
    accumulator_dtype,
    all_of,
    apply,
    cast,
    constant,
    select,
    value,
    widened,
)
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced
from tcsched._compiler.fallback.operators.searching import count_before, element_at, position_dtype
from tcsched._compiler.fallback.operators.sorting import sort

_MOST_UPDATES_UNSORTED = 128
_MOST_TENSORS_FOLLOWED = 16
_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}

_Line: TypeAlias = Callable[[Indices], tuple[Indices, Value]]  # an element's line of targets, and whether it has one
_Update: TypeAlias = Callable[[Read, Indices, Index, Value], Value]  # of an element, an update's number and a guard


def _target(given: Sequence[Value], extents: Sequence[Index]) -> Value:
    """The offset that these indices name, or −1."""
    indices, dtype = list(map(as_index, given)), position_dtype(size_of(extents))
    valid = all_of(*(all_of(less(-1, at + n), less(at, n)) for at, n in zip(indices, extents, strict=True)))
    offset = flatten(list(map(subscript, given, extents)), extents)
    return select(valid, as_value(offset, dtype), constant(-1, dtype))


class _Writes:
    """Which updates name each position. `targets[*line, number]` is a position from 0 to below `extent`, or −1.

    Scatters with the same indices share this, as the layers of a decoder do that write into their caches.
    """

    def __init__(self, targets: Tensor, extent: Index) -> None:
        self.targets, self.extent, self.count = targets, extent, targets.shape[-1]
        self.are_sorted = self.count.high > _MOST_UPDATES_UNSORTED

    @functools.cached_property
    def ordered(self) -> tuple[Tensor, Tensor]:
        """The targets in order, and their updates' numbers."""
        return sort(self.targets, len(self.targets.shape) - 1)

    def _count(self, comparison: str, positions: Index) -> Tensor:
        def is_before(_: Read, at: Indices, target: Value) -> Value:
            return apply(comparison, target, as_value(at[-1], target.dtype))

        return count_before(self.ordered[0], (*self.targets.shape[:-1], positions), is_before)

    @functools.cached_property
    def starts(self) -> Tensor:
        """Where each position's updates begin in `ordered`, and then where the last position's end."""
        return self._count("less", self.extent + 1)

    def names(self, read: Read, line: Indices, number: Index, position: Index, guard: Value = TRUE) -> Value:
        return apply("equal", read(self.targets, (*line, number), guard), as_value(position, self.targets.dtype))

    @functools.cached_property
    def last(self) -> Tensor:
        """The number of each position's last update, or −1."""
        shape, dtype = (*self.targets.shape[:-1], self.extent), position_dtype(self.count)
        none = constant(-1, dtype)

        def try_each(read: Read, at: Indices, tap: Indices, found: Sequence[Value]) -> list[Value]:
            return [select(self.names(read, at[:-1], tap[0], at[-1]), as_value(tap[0], dtype), found[0])]

        if not self.are_sorted:
            return Window(shape, dtype, Loop((self.count,), lambda *_: [none], try_each))
        ends = self._count("less_equal", self.extent)

        def before_end(read: Read, at: Indices) -> Value:
            place = read(ends, at) - 1
            target, number = (element_at(read, each, at, len(at) - 1, place) for each in self.ordered)
            is_own = all_of(apply("less", none, place), apply("equal", target, as_value(at[-1], target.dtype)))
            return select(is_own, number, none)

        return Elementwise(shape, dtype, before_end)


def _writes(call: OperatorCall, key: object, targets: Tensor, extent: Index) -> _Writes:
    """`key` is all that the targets depend on."""
    return call.shared.setdefault((_Writes, key), _Writes(targets, extent))


def _scattered(x: Tensor, axis: int, writes: _Writes, line: _Line, update: _Update, reduction: str) -> Tensor:
    if reduction != "update":
        return _accumulated(x, axis, writes, line, update, reduction)

    def element(read: Read, at: Indices) -> Value:
        own, exists = line(at)
        number = read(writes.last, (*own, at[axis]), exists)
        is_written = all_of(exists, apply("less_equal", 0, number))
        new = update(read, at, subscript(number, writes.count), is_written)
        return select(is_written, cast(new, x.dtype), read(x, at))

    return Elementwise(x.shape, x.dtype, element)


def _accumulated(x: Tensor, axis: int, writes: _Writes, line: _Line, update: _Update, reduction: str) -> Tensor:
    count, dtype = writes.count, accumulator_dtype(x.dtype)

    def applied(read: Read, at: Indices, number: Index, guard: Value, totals: Sequence[Value]) -> list[Value]:
        new = apply(_COMBINERS[reduction], totals[0], cast(update(read, at, number, guard), dtype))
        return [select(guard, new, totals[0]), *(each + cast(guard, dtype) for each in totals[1:])]

    def initial(read: Read, at: Indices) -> list[Value]:
        first = widened(read(x, at))
        return [first, constant(1, dtype)] if reduction == "mean" else [first]

    def try_each(read: Read, at: Indices, tap: Indices, totals: Sequence[Value]) -> list[Value]:
        own, exists = line(at)
        return applied(read, at, tap[0], all_of(exists, writes.names(read, own, tap[0], at[axis], exists)), totals)

    def start(read: Read, at: Indices, position: Index) -> Value:
        own, exists = line(at)
        return select(exists, read(writes.starts, (*own, position), exists), constant(0, writes.starts.dtype))

    def take_next(read: Read, at: Indices, tap: Indices, totals: Sequence[Value]) -> list[Value]:
        place = subscript(start(read, at, at[axis]) + as_value(tap[0], writes.starts.dtype), count)
        return applied(read, at, subscript(read(writes.ordered[1], (*line(at)[0], place)), count), TRUE, totals)

    def trips(read: Read, at: Indices) -> Index:
        return as_index(start(read, at, at[axis] + 1) - start(read, at, at[axis]))

    # The window is what an element takes on average, by which the report counts its work.
    average = count // x.shape[axis] + 1
    loop = Loop((average,), initial, take_next, trips) if writes.are_sorted else Loop((count,), initial, try_each)
    total, terms = Window(x.shape, dtype, loop), Window(x.shape, dtype, loop, 1)
    if reduction != "mean":
        return total
    return Elementwise(x.shape, dtype, lambda read, at: read(total, at) / read(terms, at))


def _varying_axes(x: Tensor) -> set[int]:
    """All but those along which `x` is known to repeat, as an index that was expanded does."""
    point, moves = tuple(map(variable, x.shape)), itertools.count()

    def read(tensor: Tensor, indices: Sequence[Index], guard: Value = TRUE) -> Value:
        is_followed = isinstance(tensor, Elementwise) and next(moves) < _MOST_TENSORS_FOLLOWED
        return tensor.at(read, tuple(indices))[0] if is_followed else value("element", tensor.dtype, tensor, *indices)

    used = set(walk([read(x, point)]))
    return {axis for axis, own in enumerate(point) if not used.isdisjoint(own.factors())}


def _scatter_elements(call: OperatorCall) -> Tensor:
    (x, indices, updates), (axis,) = call.args, call.axes(call.attrs.axis)
    varying, extent = _varying_axes(indices), x.shape[axis]
    # Lines that repeat are sorted once.
    lines = [size if each in varying else minimum(size, ONE) for each, size in enumerate(indices.shape)]
    targets = Elementwise(
        (*replaced(lines, axis), indices.shape[axis]),
        position_dtype(extent),
        lambda read, at: _target([read(indices, (*at[:axis], at[-1], *at[axis:-1]))], [extent]),
    )

    def line(at: Indices) -> tuple[Indices, Value]:
        others = [each for each in range(len(at)) if each != axis]
        inside = (less(at[each], indices.shape[each]) for each in others if indices.shape[each] != x.shape[each])
        return tuple(at[each] if each in varying else ZERO for each in others), all_of(*inside)

    def update(read: Read, at: Indices, number: Index, guard: Value) -> Value:
        return read(updates, replaced(at, axis, number), guard)

    writes = _writes(call, (indices, axis, extent), targets, extent)
    return call.result(_scattered(x, axis, writes, line, update, call.attrs.reduction))


def _along_leading_axes(
    call: OperatorCall, indices: Sequence[Tensor], targets: Tensor, rank: int, updates: Tensor, reduction: str
) -> Tensor:
    """`targets` are offsets into the first `rank` axes. `updates` is broadcast to their shape and the other axes."""
    x = call.args[0]
    flat = reshaped(x, (size_of(x.shape[:rank]), *x.shape[rank:]))

    def update(read: Read, at: Indices, number: Index, guard: Value) -> Value:
        return read(updates, broadcast(unflatten(number, targets.shape) + at[1:], updates.shape), guard)

    key = (*indices, targets.shape, x.shape[:rank])
    writes = _writes(call, key, reshaped(targets, [targets.size]), flat.shape[0])
    return call.result(_scattered(flat, 0, writes, lambda _: ((), TRUE), update, reduction))


def _scatter_nd(call: OperatorCall) -> Tensor:
    x, indices, updates = call.args
    if (rank := indices.shape[-1].static) is None:
        raise Untranslatable("a dynamic number of indexed axes")
    targets = Elementwise(
        indices.shape[:-1],
        position_dtype(size_of(x.shape[:rank])),
        lambda read, at: _target([read(indices, (*at, index(axis))) for axis in range(rank)], x.shape[:rank]),
    )
    return _along_leading_axes(call, [indices], targets, rank, updates, call.attrs.reduction)


def _index_put(call: OperatorCall) -> Tensor:
    x, indices, values = call.args
    indices = indices if isinstance(indices, list) else [indices]
    rank = max(len(each.shape) for each in indices)
    aligned = [(ONE,) * (rank - len(each.shape)) + each.shape for each in indices]
    shape = tuple(
        next((extent for extent in column if extent != 1), column[0]) for column in zip(*aligned, strict=True)
    )
    targets = Elementwise(
        shape,
        position_dtype(size_of(x.shape[: len(indices)])),
        lambda read, at: _target([read(each, broadcast(at, each.shape)) for each in indices], x.shape[: len(indices)]),
    )
    whole = shape + x.shape[len(indices) :]
    values = reshaped(values, whole) if values.size == size_of(whole) else values
    reduction = "add" if call.attrs.accumulate else "update"
    return _along_leading_axes(call, indices, targets, len(indices), values, reduction)


DEFINITIONS: dict[str, Definer] = {
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "index_put": _index_put,
}
