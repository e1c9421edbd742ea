"""Reductions, with the elementwise work before and after them.

A team of threads shares a row, and passes over it once for each reduction and once to store. If the passes are
unrolled, what one has loaded or computed is still in registers for the next. A longer row is read again.

If the innermost axis is reduced, a thread's vector lies along one row. If not, it lies across neighbouring rows, which
are the columns of the tensor.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcsched._fallback.cuda.memory import Access
from tcsched._fallback.cuda.writer import Writer
from tcsched._fallback.groups import Frame
from tcsched._fallback.ir.indices import ONE, ZERO, Index, ceil_div, index, less, minimum, variable
from tcsched._fallback.ir.tensors import Indices, Reduction, combine, identity_of, reindex, unflatten
from tcsched._fallback.ir.values import TRUE, Value, all_of, apply, select
from tcsched._fallback.schedules.lanes import Grid, Lane, Work, power_of_two_above, widest_divisor

_WARP, _SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 128, 512
_MOST_ELEMENTS_IN_REGISTERS = 40  # of one tensor, for one thread
_USUAL_TRIPS = 4
_VECTORS_IN_A_LINE = 8


@dataclass(frozen=True)
class _Teams:
    along: int  # the elements of a vector, if it lies along a row; else 1
    across: int  # the rows of a vector, if it lies across them; else 1
    size: int  # the threads that share a row
    count: int  # in a block
    stride: int  # between the indices of a team's threads
    is_shifted: bool  # Rows start anywhere, so vectors start at the aligned address before the row.

    def trips(self, length: Index) -> Index:
        return ceil_div(length + (self.along - 1) * self.is_shifted, self.along * self.size)


def _point(frame: Frame, row: Indices, position: Index) -> Indices:
    parts = iter(row), iter(unflatten(position, frame.only(True, frame.extents)))
    return tuple(next(parts[reduced]) for reduced in frame.reduced)


def _start_of_row(work: Work, row: Indices) -> Index | None:
    """The row's offset in the first large input that holds it contiguously."""
    frame, anchor = work.group.frame, work.group.anchor
    assert anchor is not None
    position = variable(frame.row_length)

    def offsets(at: Index) -> dict:
        return work.offsets(lambda read: anchor.at(read, reindex(_point(frame, row, at), frame.extents, anchor.domain)))

    first, any_other = offsets(ZERO), offsets(position)
    contiguous = (each for each in work.streamed() if each in first and any_other[each] - first[each] == position)
    return next((first[each] for each in contiguous), None)


def _teams(work: Work) -> _Teams:
    frame, width = work.group.frame, work.vector_width()
    length, innermost = frame.row_length, frame.extents[-1] if frame.extents else ONE
    if frame.reduced and not frame.reduced[-1]:
        across = widest_divisor(innermost, min(width, 8))
        count = min(power_of_two_above((innermost // across).high), _VECTORS_IN_A_LINE)
        size = min(power_of_two_above(-(-length.high // _USUAL_TRIPS)), 2 * _SMALLEST_BLOCK // count)
        if size * count < _WARP or size <= _USUAL_TRIPS // 2:
            return _Teams(1, across, 1, _SMALLEST_BLOCK, 1, False)
        return _Teams(1, across, size, count, count, False)
    along, is_shifted = widest_divisor(innermost, width), False
    if length.high >= 4 * width:
        start = _start_of_row(work, tuple(map(variable, frame.only(False, frame.extents))))
        if start is not None:
            along, is_shifted = width, not start.is_multiple_of(width)
    vectors = -(-(length.high + (along - 1) * is_shifted) // along)
    size = max(min(power_of_two_above(vectors), _WARP), power_of_two_above(-(-vectors // _USUAL_TRIPS)))
    is_long = vectors * along > _LARGEST_BLOCK * _MOST_ELEMENTS_IN_REGISTERS
    size = min(size, _SMALLEST_BLOCK if is_long and length.static is None else _LARGEST_BLOCK)
    # Teams beyond the last row would only read it again.
    threads = min(_SMALLEST_BLOCK, max(size * power_of_two_above(frame.rows.high), _WARP))
    return _Teams(along, 1, size, max(threads // size, 1), 1, is_shifted)


def reduction(work: Work) -> Grid:
    frame, teams = work.group.frame, _teams(work)
    name = "column reduction" if frame.reduced and not frame.reduced[-1] else "row reduction"
    blocks = ceil_div(frame.rows // teams.across, teams.count)
    return Grid(name, blocks, teams.size * teams.count, functools.partial(_write, work, teams))


def _write(work: Work, teams: _Teams, writer: Writer, block: Index, thread: Index) -> None:
    group, frame = work.group, work.group.frame
    team, rank = divmod(thread, teams.size) if teams.stride == 1 else reversed(divmod(thread, teams.count))
    # A team beyond the last row repeats that row, so that it meets every shuffle and barrier, and stores nothing.
    vectors, mine = frame.rows // teams.across, block * teams.count + team
    is_real = less(mine, vectors)
    first_row = writer.variable("row", writer.index(minimum(mine, vectors - 1)), vectors) * teams.across
    kept = frame.only(False, frame.extents)
    rows = [Lane(work, unflatten(first_row + each, kept), kept, TRUE) for each in range(teams.across)]
    start = _start_of_row(work, rows[0].point) if teams.is_shifted else None
    shift = ZERO if start is None else start % teams.along

    def lanes_of(trip: Index) -> list[Lane]:
        first = (trip * teams.size + rank) * teams.along - shift
        return [
            Lane(
                work, _point(frame, row.point, at), frame.extents, all_of(less(-1, at), less(at, frame.row_length)), row
            )
            for at in (first + each for each in range(teams.along))
            for row in rows
        ]

    trips = teams.trips(frame.row_length)
    fits = trips.high * teams.along * teams.across <= _MOST_ELEMENTS_IN_REGISTERS
    held = [lane for trip in range(trips.high if fits else 0) for lane in lanes_of(index(trip))]

    def each_trip(visit: Callable[[list[Lane]], None]) -> None:
        if fits:
            visit(held)
        else:
            with writer.loop("trip", trips, unroll=2) as trip:
                visit(lanes_of(trip))

    for batch in _independent([each for each in group.members if isinstance(each, Reduction)]):
        slots = [(member, row) for member in batch for row in rows]
        totals = writer.registers([identity_of(member.combiner, member.dtype) for member, _ in slots])
        each_trip(functools.partial(_accumulate, writer, slots, totals))
        # The registers have new values, under the old names.
        for (member, row), total in zip(slots, _across_team(writer, teams, slots, totals, team, rank), strict=True):
            row.values[member] = total

    per_row = [each for each in group.outputs if group.is_per_row(each)]
    writer.store([access for row in rows for access in row.stores(per_row, all_of(is_real, less(rank, 1)))])
    if rest := [each for each in group.outputs if each not in per_row]:
        each_trip(
            lambda lanes: writer.store(
                [each for lane in lanes for each in lane.stores(rest, all_of(is_real, lane.guard))]
            )
        )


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


def _across_team(
    writer: Writer,
    teams: _Teams,
    slots: Sequence[tuple[Reduction, Lane]],
    totals: list[Value],
    team: Index,
    rank: Index,
) -> list[Value]:
    """Each total over the whole team, in all its threads: by shuffles in a warp, then through shared memory."""
    combiners = [member.combiner for member, _ in slots]
    in_warp = min(teams.size, _WARP // teams.stride)
    for bit in range(in_warp.bit_length() - 1):
        others = [
            writer.opaque(total.dtype, f"__shfl_xor_sync(~0u, +{name}, {teams.stride << bit})")
            for total, name in zip(totals, writer.evaluate(totals), strict=True)
        ]
        totals = list(map(apply, combiners, totals, others))
    warps = teams.size // in_warp
    if warps == 1:
        return totals
    warp, lane = divmod(rank, in_warp)
    partials = [writer.shared(total.dtype, teams.count * warps) for total in totals]
    writer.store(
        [Access(each, team * warps + warp, less(lane, 1), own) for each, own in zip(partials, totals, strict=True)]
    )
    writer.barrier()
    totals = [
        functools.reduce(functools.partial(apply, combiner), [each.load(team * warps + at) for at in range(warps)])
        for combiner, each in zip(combiners, partials, strict=True)
    ]
    writer.evaluate(totals)
    return totals
