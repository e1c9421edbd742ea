"""Reductions, with the elementwise work before and after them.

A thread group shares a row, and passes over it once for each reduction and once to store. If the passes are
unrolled, what one has loaded or computed is still in registers for the next. A longer row is read again.

If the innermost axis is reduced, a thread's vector lies along one row. If not, it lies across neighbouring rows, which
are the columns of the tensor.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tcsched._compiler.fallback.cuda.memory import Access, Buffer
from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.groups import IterationSpace
from tcsched._compiler.fallback.ir.indices import (
    ONE,
    ZERO,
    Index,
    ceil_div,
    in_range,
    index,
    less,
    maximum,
    minimum,
    variable,
)
from tcsched._compiler.fallback.ir.tensors import Indices, Reduction, combine, identity_of, reindex, unflatten
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of, apply, itemsize, select
from tcsched._compiler.fallback.schedules.lanes import Grid, Lane, Work, power_of_two_above, widest_divisor
from tcsched._kernels.cost.fallback import FULL_REDUCTION

_WARP, _SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 128, 512
_MOST_ELEMENTS_IN_REGISTERS = 40  # of one tensor, for one thread
_USUAL_TRIPS = 4
_VECTORS_IN_A_LINE = 8


@dataclass(frozen=True)
class _ThreadGroups:
    along: int  # the elements of a vector, if it lies along a row; else 1
    across: int  # the rows of a vector, if it lies across them; else 1
    size: int  # the threads that share a row
    count: int  # in a block
    stride: int  # between the indices of a group's threads
    is_shifted: bool  # Rows start anywhere, so vectors start at the aligned address before the row.

    def trips(self, length: Index) -> Index:
        return ceil_div(length + (self.along - 1) * self.is_shifted, self.along * self.size)


def _point(space: IterationSpace, row: Indices, position: Index) -> Indices:
    parts = iter(row), iter(unflatten(position, space.only(True, space.extents)))
    return tuple(next(parts[reduced]) for reduced in space.reduced)


def _start_of_row(work: Work, row: Indices) -> Index | None:
    """The row's offset in the first large input that holds it contiguously."""
    space, anchor = work.group.space, work.group.anchor
    assert anchor is not None
    position = variable(space.row_length)

    def offsets(at: Index) -> dict:
        return work.offsets(lambda read: anchor.at(read, reindex(_point(space, row, at), space.extents, anchor.domain)))

    first, any_other = offsets(ZERO), offsets(position)
    contiguous = (each for each in work.streamed() if each in first and any_other[each] - first[each] == position)
    return next((first[each] for each in contiguous), None)


def _thread_groups(work: Work) -> _ThreadGroups:
    space, width = work.group.space, work.vector_width()
    length, innermost = space.row_length, space.extents[-1] if space.extents else ONE
    if space.reduced and not space.reduced[-1]:
        across = widest_divisor(innermost, min(width, 8))
        count = min(power_of_two_above((innermost // across).high), _VECTORS_IN_A_LINE)
        size = min(power_of_two_above(-(-length.high // _USUAL_TRIPS)), 2 * _SMALLEST_BLOCK // count)
        if size * count < _WARP or size <= _USUAL_TRIPS // 2:
            return _ThreadGroups(1, across, 1, _SMALLEST_BLOCK, 1, False)
        return _ThreadGroups(1, across, size, count, count, False)
    along, is_shifted = widest_divisor(innermost, width), False
    if length.high >= 4 * width:
        start = _start_of_row(work, tuple(map(variable, space.only(False, space.extents))))
        if start is not None:
            along, is_shifted = width, not start.is_multiple_of(width)
    vectors = -(-(length.high + (along - 1) * is_shifted) // along)
    size = max(min(power_of_two_above(vectors), _WARP), power_of_two_above(-(-vectors // _USUAL_TRIPS)))
    is_long = vectors * along > _LARGEST_BLOCK * _MOST_ELEMENTS_IN_REGISTERS
    size = min(size, _SMALLEST_BLOCK if is_long and length.static is None else _LARGEST_BLOCK)
    # Groups beyond the last row would only read it again.
    threads = min(_SMALLEST_BLOCK, max(size * power_of_two_above(space.rows.high), _WARP))
    return _ThreadGroups(along, 1, size, max(threads // size, 1), 1, is_shifted)


def reduction(work: Work) -> Grid:
    space, groups = work.group.space, _thread_groups(work)
    name = "column reduction" if space.reduced and not space.reduced[-1] else "row reduction"
    blocks = ceil_div(space.rows // groups.across, groups.count)
    return Grid(name, blocks, groups.size * groups.count, functools.partial(_write, work, groups))


def with_last_block(first: Grid, work: Work, counter: Buffer) -> Grid:
    """`first`, whose last block goes on to reduce the one row of `work`. One block runs even if `first` has none."""
    groups = _thread_groups(work)
    size = min(groups.size, first.threads)

    def write(writer: Writer, block: Index, thread: Index) -> None:
        with writer.scope(f"if ({writer.name(less(0, first.blocks))})"):
            first.write(writer, writer.variable("block", writer.index(block), first.blocks), thread)
        writer.leave_unless(writer.opaque("bool", f"is_last_block({counter.name})"))
        _write(work, replace(groups, size=size, count=first.threads // size), writer, ZERO, thread)

    counter.alignment = itemsize(counter.dtype)
    return Grid(FULL_REDUCTION, maximum(first.blocks, 1), first.threads, write)


def _write(work: Work, groups: _ThreadGroups, writer: Writer, block: Index, thread: Index) -> None:
    fused, space = work.group, work.group.space
    group, rank = divmod(thread, groups.size) if groups.stride == 1 else reversed(divmod(thread, groups.count))
    # A group beyond the last row repeats that row, so that it meets every shuffle and barrier, and stores nothing.
    vectors, mine = space.rows // groups.across, block * groups.count + group
    is_real = less(mine, vectors)
    first_row = writer.variable("row", writer.index(minimum(mine, vectors - 1)), vectors) * groups.across
    kept = space.only(False, space.extents)
    rows = [Lane(work, unflatten(first_row + each, kept), kept, TRUE) for each in range(groups.across)]
    start = _start_of_row(work, rows[0].point) if groups.is_shifted else None
    shift = ZERO if start is None else start % groups.along

    def lanes_of(trip: Index) -> list[Lane]:
        first = (trip * groups.size + rank) * groups.along - shift
        return [
            Lane(work, _point(space, row.point, at), space.extents, in_range(at, space.row_length), row)
            for at in (first + each for each in range(groups.along))
            for row in rows
        ]

    trips = groups.trips(space.row_length)
    fits = trips.high * groups.along * groups.across <= _MOST_ELEMENTS_IN_REGISTERS
    held = [lane for trip in range(trips.high if fits else 0) for lane in lanes_of(index(trip))]

    def each_trip(visit: Callable[[list[Lane]], None]) -> None:
        if fits:
            visit(held)
        else:
            with writer.loop("trip", trips, unroll=2) as trip:
                visit(lanes_of(trip))

    for batch in _independent([each for each in fused.members if isinstance(each, Reduction)]):
        slots = [(member, row) for member in batch for row in rows]
        totals = writer.registers([identity_of(member.combiner, member.dtype) for member, _ in slots])
        each_trip(functools.partial(_accumulate, writer, slots, totals))
        # The registers have new values, under the old names.
        for (member, row), total in zip(slots, _across_group(writer, groups, slots, totals, group, rank), strict=True):
            row.values[member] = total

    per_row = [each for each in fused.outputs if fused.is_per_row(each)]
    writer.store([access for row in rows for access in row.stores(per_row, all_of(is_real, less(rank, 1)))])
    rest = [each for each in fused.outputs if each not in per_row]

    def store_rest(lanes: list[Lane]) -> None:
        writer.store([each for lane in lanes for each in lane.stores(rest, all_of(is_real, lane.guard))])

    if rest:
        each_trip(store_rest)


def _independent(reductions: Sequence[Reduction]) -> list[list[Reduction]]:
    """Runs of reductions of which none needs another, and which can therefore share a pass."""
    batches: list[list[Reduction]] = []
    for each in reductions:
        needed, pending = set(), list(each.sources)
        while pending:
            if (source := pending.pop()) not in needed and source.origin >= reductions[0].origin:
                needed.add(source)
                pending += source.sources
        if not batches or needed.intersection(batches[-1]):
            batches.append([])
        batches[-1].append(each)
    return batches


def _accumulate(
    writer: Writer, slots: Sequence[tuple[Reduction, Lane]], totals: Sequence[Value], lanes: list[Lane]
) -> None:
    updated = []
    for (member, row), total in zip(slots, totals, strict=True):
        for lane in lanes:
            if lane.row is row:
                term = member.term(lane.read, lane.indices(member.extents))
                total = select(lane.guard, combine(member.combiner, total, term), total)
        updated.append(total)
    writer.assign(totals, updated)


def _across_group(
    writer: Writer,
    groups: _ThreadGroups,
    slots: Sequence[tuple[Reduction, Lane]],
    totals: list[Value],
    group: Index,
    rank: Index,
) -> list[Value]:
    """Each total over the whole thread group, in all its threads: by shuffles in a warp, then through shared memory."""
    combiners = [member.combiner for member, _ in slots]
    in_warp = min(groups.size, _WARP // groups.stride)
    for bit in range(in_warp.bit_length() - 1):
        others = [
            writer.opaque(total.dtype, f"__shfl_xor_sync(~0u, +{name}, {groups.stride << bit})")
            for total, name in zip(totals, writer.evaluate(totals), strict=True)
        ]
        totals = list(map(apply, combiners, totals, others))
    warps = groups.size // in_warp
    if warps == 1:
        return totals
    warp, lane = divmod(rank, in_warp)
    partials = [writer.shared(total.dtype, groups.count * warps) for total in totals]
    slot, is_first = group * warps + warp, less(lane, 1)
    writer.store([Access(each, slot, is_first, own) for each, own in zip(partials, totals, strict=True)])
    writer.barrier()
    totals = [
        functools.reduce(functools.partial(apply, combiner), [each.load(group * warps + at) for at in range(warps)])
        for combiner, each in zip(combiners, partials, strict=True)
    ]
    writer.evaluate(totals)
    return totals
