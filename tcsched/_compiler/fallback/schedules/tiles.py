"""Kernels whose threads are independent: elementwise work, transposes and windows.

The output is seen as a matrix, and each thread takes a small tile of it in registers. In a transpose the tile's columns
are vectors of the input and its rows are vectors of the output, so no shared memory is needed.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.ir.indices import ONE, ZERO, Index, ceil_div, index, less, variable
from tcsched._compiler.fallback.ir.tensors import Permutation, Read, Tensor, Window, size_of, unflatten
from tcsched._compiler.fallback.ir.values import Value, all_of, itemsize
from tcsched._compiler.fallback.schedules.few_channels import few_channels
from tcsched._compiler.fallback.schedules.lanes import Grid, Lane, Work, power_of_two_above, widest_divisor

_THREADS, _WARP, _SECTOR_BYTES = 128, 32, 32
_THREADS_THAT_FILL_A_GPU = 32768
_MOST_ACCUMULATORS, _MOST_UNROLLED_TERMS = 32, 256


@dataclass(frozen=True)
class _Tiling:
    rows: Index
    columns: Index
    tile_rows: int
    tile_columns: int
    warp_rows: int = 1  # Above 1, a warp takes a rectangle of tiles rather than the next 32.

    @property
    def shape(self) -> tuple[Index, ...]:
        """Threads are numbered by (group of rows, group of columns, row, column) of their tiles."""
        warp_columns = _WARP // self.warp_rows if self.warp_rows > 1 else 1
        return (
            ceil_div(ceil_div(self.rows, self.tile_rows), self.warp_rows),
            ceil_div(ceil_div(self.columns, self.tile_columns), warp_columns),
            index(self.warp_rows),
            index(warp_columns),
        )

    def lanes(self, writer: Writer, work: Work, number: Index) -> list[Lane]:
        shape = self.shape
        writer.leave_unless(less(number, size_of(shape)))
        at = unflatten(writer.variable("tile", writer.index(number), size_of(shape)), shape)
        first = []
        for axis, (extent, tile) in enumerate(((self.rows, self.tile_rows), (self.columns, self.tile_columns))):
            position, tiles = at[axis] * shape[axis + 2] + at[axis + 2], ceil_div(extent, tile)
            if self.warp_rows > 1:
                writer.leave_unless(less(position, tiles))
            first.append(writer.variable(("row", "column")[axis], writer.index(position), tiles) * tile)
        points = [(first[0] + i, first[1] + j) for i in range(self.tile_rows) for j in range(self.tile_columns)]
        extents = (self.rows, self.columns)
        return [Lane(work, point, extents, all_of(*map(less, point, extents))) for point in points]


def _grid(name: str, work: Work, tiling: _Tiling, before: Callable[[Writer, list[Lane]], None] | None = None) -> Grid:
    def write(writer: Writer, block: Index, thread: Index) -> None:
        lanes = tiling.lanes(writer, work, block * _THREADS + thread)
        if before:
            before(writer, lanes)
        writer.store([access for lane in lanes for access in lane.stores(work.group.outputs)])

    return Grid(name, ceil_div(size_of(tiling.shape), _THREADS), _THREADS, write)


def elementwise(work: Work) -> Grid:
    return _transpose(work) or _grid("elementwise", work, _Tiling(ONE, work.group.space.size, 1, work.vector_width()))


def _transpose(work: Work) -> Grid | None:
    """With a tiling in which a step to the next row is a step to an input's next element, if the next column is not."""
    group, width = work.group, work.vector_width()
    inlined: list[Tensor] = []

    def offsets(position: Index) -> dict[Tensor, Index]:
        def compute(read: Read) -> list[Value]:
            return [read(each, unflatten(position, each.shape)) for each in group.outputs]

        return work.offsets(compute, inlined)

    origin, beside = offsets(ZERO), offsets(ONE)
    strided = [each for each in work.streamed() if each in origin and beside[each] - origin[each] not in (0, 1, -1)]
    strides = {size_of(each.shape[axis:]): None for each in inlined for axis in range(1, len(each.shape))}
    for source, columns in itertools.product(strided, strides):
        rows = group.space.size // columns
        if rows * columns != group.space.size or offsets(columns)[source] - origin[source] != 1:
            continue
        tile_rows, tile, column = width, variable(rows), variable(columns)
        while tile_rows > 1:
            first, last = (offsets((tile * tile_rows + row) * columns + column)[source] for row in (0, tile_rows - 1))
            if first.is_multiple_of(tile_rows) and last - first == tile_rows - 1:
                break
            tile_rows //= 2
        if columns.static and columns.constant <= width:  # to channels last
            return few_channels(work, (rows, columns), (tile_rows, columns.constant), _THREADS)
        tile_columns, channels = widest_divisor(columns, width), (beside[source] - origin[source]).static or 0
        if channels in range(2, width + 1) and rows.is_multiple_of(channels):  # from channels last
            return few_channels(work, (rows, columns), (channels, tile_columns), _THREADS)
        tile_rows = min(tile_rows, 64 // tile_columns)
        # Enough threads on each side to use whole sectors, and the rest along the output.
        along_input = _SECTOR_BYTES // (tile_rows * itemsize(source.dtype))
        along_output = max(_SECTOR_BYTES // (tile_columns * itemsize(group.outputs[0].dtype)), 1)
        spare = _WARP // power_of_two_above(ceil_div(columns, tile_columns).high)
        warp_rows = max(min(max(along_input, 4), _WARP // along_output), spare, 2)
        return _grid("transpose", work, _Tiling(rows, columns, tile_rows, tile_columns, warp_rows))
    return None


def window(work: Work) -> Grid:
    """A thread takes a vector of channels at a few neighbouring pixels, which share most of their loads."""
    anchor = work.group.anchor
    assert isinstance(anchor, Window)
    *leading, columns = [extent for extent in anchor.computed_shape if extent != 1] or [ONE]
    width = 1 if anchor.loop.trips else work.vector_width()
    tile_columns = columns.constant if columns.static and columns.constant <= width else widest_divisor(columns, width)
    tile_rows = widest_divisor(leading[-1], min(4, _MOST_ACCUMULATORS // width)) if leading and width > 1 else 1
    while tile_rows > 1 and anchor.size.high < tile_rows * tile_columns * _THREADS_THAT_FILL_A_GPU:
        tile_rows //= 2
    tiling = _Tiling(size_of(leading), columns, tile_rows, tile_columns)
    return _grid("window", work, tiling, lambda writer, lanes: _accumulate(writer, anchor, lanes))


def _accumulate(writer: Writer, anchor: Window, lanes: Sequence[Lane]) -> None:
    """The innermost taps are unrolled, and a loop runs over the rest."""
    loop, elements = anchor.loop, [lane.indices(anchor.computed_shape) for lane in lanes]
    taps, unrolled = size_of(loop.window), 1
    for extent in () if loop.trips else reversed(loop.window):
        room = _MOST_UNROLLED_TERMS // (len(lanes) * unrolled)
        if extent.static is None or extent.constant > min(room, 16):
            unrolled *= widest_divisor(extent, min(8, power_of_two_above(room + 1) // 2 or 1))
            break
        unrolled *= extent.constant or 1

    def advanced(totals: list[Sequence[Value]], first: Index) -> list[Sequence[Value]]:
        for step in range(unrolled):
            tap = unflatten(first + step, loop.window)
            totals = [loop.step(lane.read, at, tap, own) for lane, at, own in zip(lanes, elements, totals, strict=True)]
        return totals

    totals = [loop.initial(lane.read, at) for lane, at in zip(lanes, elements, strict=True)]
    taps = loop.trips(lanes[0].read, elements[0]) if loop.trips else taps
    if taps == unrolled:
        totals = advanced(totals, ZERO)
    elif taps != 0:
        totals = [writer.registers(own) for own in totals]
        with writer.loop("taps", taps // unrolled) as trip:
            writer.assign([*itertools.chain(*totals)], [*itertools.chain(*advanced(totals, trip * unrolled))])
    for lane, own in zip(lanes, totals, strict=True):
        if isinstance(anchor, Permutation):
            lane.permute(anchor, own[anchor.accumulator])
        else:
            members = lane.work.group.members
            lane.values.update((each, own[each.accumulator]) for each in members if isinstance(each, Window))
