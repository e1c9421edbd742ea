"""Writes at indices that are tensors. Each element of the result applies the updates that name it, in their order.

That needs no atomics and gives the same result on every run. A negative index counts from the end, and an update whose
index is out of range is dropped. Many updates are sorted by their index first, so that an element visits only its own.
"""

from collections.abc import Callable, Sequence

from tcsched._fallback.ir.from_tir import Untranslatable
from tcsched._fallback.ir.indices import ZERO, Index, as_index, as_value, less, subscript
from tcsched._fallback.ir.tensors import (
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
)
from tcsched._fallback.ir.values import TRUE, Value, all_of, apply, cast, constant, select, widened
from tcsched._fallback.operators.call import Call, Definer
from tcsched._fallback.operators.movement import replaced
from tcsched._fallback.operators.sorting import LONGEST_MERGED, count_before, sort

_MOST_UPDATES_UNSORTED = 128
_COMBINERS = {"update": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}


def _target(given: Sequence[Value], extents: Sequence[Index]) -> Value:
    """The offset that these indices name, or −1."""
    indices = list(map(as_index, given))
    valid = all_of(*(all_of(less(-1, at + n), less(at, n)) for at, n in zip(indices, extents, strict=True)))
    offset = flatten(list(map(subscript, given, extents)), extents)
    return select(valid, as_value(offset, "int64"), constant(-1, "int64"))


def _scattered(
    x: Tensor,
    axis: int,
    targets: Tensor,
    line: Callable[[Indices], tuple[Indices, Value]],
    update: Callable[[Read, Indices, Index, Value], Value],
    reduction: str,
) -> Tensor:
    """`targets[*line, number]` is a position along `axis`. `line` also says whether an element has any updates."""
    count, combiner = targets.shape[-1], _COMBINERS[reduction]

    def applied(read: Read, at: Indices, number: Index, guard: Value, totals: Sequence[Value]) -> list[Value]:
        new = cast(update(read, at, number, guard), totals[0].dtype)
        new = new if combiner is None else apply(combiner, totals[0], new)
        return [select(guard, new, totals[0]), *(each + cast(guard, each.dtype) for each in totals[1:])]

    def initial(read: Read, at: Indices) -> list[Value]:
        first = widened(read(x, at))
        return [first, constant(1, first.dtype)] if reduction == "mean" else [first]

    def try_each(read: Read, at: Indices, tap: Indices, totals: Sequence[Value]) -> list[Value]:
        own, exists = line(at)
        is_named = apply("equal", read(targets, own + tap, exists), as_value(at[axis], "int64"))
        return applied(read, at, tap[0], all_of(exists, is_named), totals)

    loop = Loop((count,), initial, try_each)
    if _MOST_UPDATES_UNSORTED < count.high <= LONGEST_MERGED:
        ordered, numbers = sort(targets, len(targets.shape) - 1)
        shape = (*targets.shape[:-1], x.shape[axis] + 1)
        starts = count_before(ordered, shape, lambda at: at[:-1], lambda _, at: as_value(at[-1], "int64"), False)
        ordered.always_stored = numbers.always_stored = True

        def start(read: Read, at: Indices, position: Index) -> Value:
            own, exists = line(at)
            return select(exists, read(starts, (*own, position), exists), constant(0, starts.dtype))

        def take_next(read: Read, at: Indices, tap: Indices, totals: Sequence[Value]) -> list[Value]:
            place = subscript(start(read, at, at[axis]) + as_value(tap[0], starts.dtype), count)
            return applied(read, at, subscript(read(numbers, (*line(at)[0], place)), count), TRUE, totals)

        def trips(read: Read, at: Indices) -> Index:
            return as_index(start(read, at, at[axis] + 1) - start(read, at, at[axis]))

        loop = Loop((count,), initial, take_next, trips)
    dtype = widened(constant(0, x.dtype)).dtype
    total, terms = Window(x.shape, dtype, loop), Window(x.shape, dtype, loop, 1)
    return (
        Elementwise(x.shape, dtype, lambda read, at: read(total, at) / read(terms, at))
        if reduction == "mean"
        else total
    )


def _scatter_elements(call: Call) -> Tensor:
    (x, indices, updates), (axis,) = call.args, call.axes(call.attrs.axis)
    targets = Elementwise(
        (*replaced(indices.shape, axis), indices.shape[axis]),
        "int64",
        lambda read, at: _target([read(indices, (*at[:axis], at[-1], *at[axis:-1]))], [x.shape[axis]]),
    )

    def line(at: Indices) -> tuple[Indices, Value]:
        own = replaced(at, axis)
        pairs = zip(own, targets.shape, replaced(x.shape, axis), strict=False)
        return own, all_of(*(less(each, extent) for each, extent, whole in pairs if extent != whole))

    def update(read: Read, at: Indices, number: Index, guard: Value) -> Value:
        return read(updates, replaced(at, axis, number), guard)

    return call.result(_scattered(x, axis, targets, line, update, call.attrs.reduction))


def _along_leading_axes(call: Call, targets: Tensor, rank: int, updates: Tensor, reduction: str) -> Tensor:
    """`targets` are offsets into the first `rank` axes. `updates` is broadcast to their shape and the other axes."""
    x = call.args[0]
    rest = x.shape[rank:]

    def update(read: Read, at: Indices, number: Index, guard: Value) -> Value:
        return read(updates, broadcast(unflatten(number, targets.shape) + at[1:], updates.shape), guard)

    flat = reshaped(x, (size_of(x.shape[:rank]), *rest))
    return call.result(_scattered(flat, 0, reshaped(targets, [targets.size]), lambda _: ((), TRUE), update, reduction))


def _scatter_nd(call: Call) -> Tensor:
    x, indices, updates = call.args
    if (rank := indices.shape[-1].static) is None:
        raise Untranslatable("a dynamic number of indexed axes")
    targets = Elementwise(
        indices.shape[:-1],
        "int64",
        lambda read, at: _target([read(indices, (*at, ZERO + axis)) for axis in range(rank)], x.shape[:rank]),
    )
    return _along_leading_axes(call, targets, rank, updates, call.attrs.reduction)


def _index_put(call: Call) -> Tensor:
    x, indices, values = call.args
    indices = indices if isinstance(indices, list) else [indices]
    rank = max(len(each.shape) for each in indices)
    aligned = [(ZERO + 1,) * (rank - len(each.shape)) + each.shape for each in indices]
    shape = tuple(
        next((extent for extent in column if extent != 1), column[0]) for column in zip(*aligned, strict=True)
    )
    targets = Elementwise(
        shape,
        "int64",
        lambda read, at: _target([read(each, broadcast(at, each.shape)) for each in indices], x.shape[: len(indices)]),
    )
    whole = shape + x.shape[len(indices) :]
    values = reshaped(values, whole) if values.size == size_of(whole) else values
    return _along_leading_axes(call, targets, len(indices), values, "add" if call.attrs.accumulate else "update")


DEFINITIONS: dict[str, Definer] = {
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "index_put": _index_put,
}
