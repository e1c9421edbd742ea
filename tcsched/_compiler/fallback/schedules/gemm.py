"""A GEMM on CUDA cores. A block stages a slice of each operand in shared memory, and a thread sums 4×4 results."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tcsched._compiler.fallback.cuda.memory import VECTOR_BYTES, Access, Buffer
from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.ir.indices import ONE, ZERO, Index, ceil_div, index, less
from tcsched._compiler.fallback.ir.tensors import Body, Gemm, Indices, combine, size_of, unflatten
from tcsched._compiler.fallback.ir.values import all_of, constant, itemsize, select
from tcsched._compiler.fallback.schedules.lanes import Grid, Lane, Work

_PER_THREAD, _DEPTH = 4, 16
_PADDING = 4  # spreads a transposing store over the banks, and keeps rows aligned
_BLOCKS_THAT_FILL_A_GPU = 128


@dataclass(frozen=True)
class _Operand:
    body: Body
    extent: Index  # its rows or its columns
    tile: int
    point: Callable[[Index, Index, Index], Indices]  # of batch, row or column, and depth


def _element(gemm: Gemm, batch: Index, row: Index, column: Index) -> Indices:
    at: dict[int, Index] = {}
    for axes, position in ((_batch_axes(gemm), batch), (gemm.rows, row), (gemm.columns, column)):
        at.update(zip(axes, unflatten(position, [gemm.shape[axis] for axis in axes]), strict=True))
    return tuple(at[axis] for axis in sorted(at))


def _batch_axes(gemm: Gemm) -> tuple[int, ...]:
    return tuple(axis for axis in range(len(gemm.shape)) if axis not in gemm.rows + gemm.columns)


def gemm(work: Work) -> Grid:
    anchor = work.group.anchor
    assert isinstance(anchor, Gemm)
    groups = _batch_axes(anchor), anchor.rows, anchor.columns
    batch, rows, columns = (size_of([anchor.shape[axis] for axis in axes]) for axes in groups)
    is_large = anchor.size.high >= _BLOCKS_THAT_FILL_A_GPU * 64 * 64
    tile_rows, tile_columns = (64 if is_large and extent.high > 32 else 32 for extent in (rows, columns))
    a = _Operand(anchor.a, rows, tile_rows, lambda n, i, k: _element(anchor, n, i, ZERO) + unflatten(k, anchor.depth))
    b = _Operand(
        anchor.b, columns, tile_columns, lambda n, j, k: _element(anchor, n, ZERO, j) + unflatten(k, anchor.depth)
    )
    tiles = (batch, ceil_div(rows, tile_rows), ceil_div(columns, tile_columns))
    threads = tile_rows * tile_columns // _PER_THREAD**2
    return Grid("gemm", size_of(tiles), threads, functools.partial(_write, work, anchor, (a, b), tiles))


def _write(
    work: Work, gemm: Gemm, operands: tuple[_Operand, ...], tiles: Indices, writer: Writer, block: Index, thread: Index
) -> None:
    batch, *corner = (
        writer.variable(name, writer.index(at), extent)
        for name, at, extent in zip(("batch", "tile_row", "tile_column"), unflatten(block, tiles), tiles, strict=True)
    )
    starts = [at * operand.tile for at, operand in zip(corner, operands, strict=True)]
    own = [at * _PER_THREAD for at in divmod(thread, operands[1].tile // _PER_THREAD)]
    staged = [writer.shared(gemm.dtype, _DEPTH * (operand.tile + _PADDING)) for operand in operands]
    pairs = list(itertools.product(range(_PER_THREAD), repeat=2))
    totals = writer.registers([constant(0, gemm.dtype)] * len(pairs))

    with writer.loop("slice", ceil_div(size_of(gemm.depth), _DEPTH)) as step:
        origins = [(batch, start, step * _DEPTH) for start in starts]
        sides = zip(operands, origins, staged, strict=True)
        writer.store([access for side in sides for access in _copy(work, gemm, *side, thread)])
        writer.barrier()
        with writer.loop("k", index(_DEPTH), unroll=4) as k:
            a, b = (
                [buffer.load(k * (operand.tile + _PADDING) + first + each) for each in range(_PER_THREAD)]
                for operand, buffer, first in zip(operands, staged, own, strict=True)
            )
            products = [a[i] * b[j] for i, j in pairs]
            writer.assign(totals, [combine("add", *each) for each in zip(totals, products, strict=True)])
        writer.barrier()

    stores = []
    for total, (i, j) in zip(totals, pairs, strict=True):
        row, column = starts[0] + own[0] + i, starts[1] + own[1] + j
        inside = all_of(less(row, operands[0].extent), less(column, operands[1].extent))
        lane = Lane(work, _element(gemm, batch, row, column), gemm.shape, inside)
        lane.values[gemm] = total
        stores += lane.stores(work.group.outputs)
    writer.store(stores)


def _copy(work: Work, gemm: Gemm, operand: _Operand, origin: Indices, staged: Buffer, thread: Index) -> list[Access]:
    """A thread's share of one slice. Vectors lie along the contiguous axis. What is out of bounds is zero."""
    first = work.offsets(lambda read: operand.body(read, operand.point(ZERO, ZERO, ZERO)))
    second = work.offsets(lambda read: operand.body(read, operand.point(ZERO, ZERO, ONE)))
    ninth = work.offsets(lambda read: operand.body(read, operand.point(ZERO, ZERO, index(8))))
    # A packed weight has several elements in each word.
    is_packed = any(second[each] == first[each] and ninth[each] - first[each] in (1, 2, 4) for each in first)
    along_depth = is_packed or any(second[each] - first[each] == 1 for each in first)
    threads = thread.high + 1
    narrowest = min((itemsize(each.dtype) for each in first), default=4)
    width = min(VECTOR_BYTES // narrowest, operand.tile * _DEPTH // threads)
    accesses = []
    for repeat, lane in itertools.product(range(operand.tile * _DEPTH // (width * threads)), range(width)):
        outer, inner = divmod(thread + repeat * threads, (_DEPTH if along_depth else operand.tile) // width)
        position, k = (outer, inner * width + lane) if along_depth else (inner * width + lane, outer)
        inside = all_of(less(origin[1] + position, operand.extent), less(origin[2] + k, size_of(gemm.depth)))
        point = operand.point(origin[0], origin[1] + position, origin[2] + k)
        element = operand.body(Lane(work, (), (), inside).read, point)
        offset = k * (operand.tile + _PADDING) + position
        accesses.append(Access(staged, offset, all_of(), select(inside, element, constant(0, gemm.dtype))))
    return accesses
