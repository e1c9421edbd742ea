"""Adding split-K's partial sums: by a tile's last block, or by a second launch.

Both add them in the order of K, whichever block ends last, so results repeat bit for bit.
"""

from collections.abc import Sequence

from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import PARTIAL_SUMS_IN_FLIGHT
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide, minimum, total
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.last_block import ThreadGroup, when_last
from tcsched._kernels.templates.tirx.output import Epilogue, OutputIterator, final_destination, partial_sums, plane_of
from tcsched._kernels.templates.tirx.rotary import rotate_if_last
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView

_REDUCE_THREADS = 128


def reduce_if_last(kernel: KernelBuilder, problem: Problem, config: Config, tile: Tile, group: ThreadGroup) -> None:
    """The group calls it once it has stored the block's partial sums of `tile`, if `last_block_reduction` gives one."""
    view, split, shape = problem.view, config["split_k"], (config["block_m"], config["block_n"])
    plan = last_block_reduction(view, config)
    assert plan
    rows, columns = (kernel.size(view.extent(role)) for role in (Role.ROW, Role.COLUMN))
    length, step = plan.length, plan.vectors_at_once * group.count
    in_row = shape[1] // (length * len(view.run_starts))
    assert shape[0] * in_row % step == 0

    for access in problem.extras:  # their latency passes while the counter's does
        extra = OutputIterator(kernel, view, access, tile.batch, shape)
        extra.prefetch(tile.row, tile.column, shape, group.thread, group.count)
    tile_row, tile_column = divide(tile.row, shape[0])[0], divide(tile.column, shape[1])[0]
    index = (tile.batch * ceil_div(rows, shape[0]) + tile_row) * ceil_div(columns, shape[1]) + tile_column
    with when_last(kernel, group, index, split):
        trips, _ = divide(minimum(rows - tile.row, shape[0]) * in_row + (step - 1), step)
        with kernel.loop("trip", kernel.let("trips", trips)) as trip:
            vectors = []
            for first in range(0, step, group.count):
                down, across = divide(kernel.let("vector", total([trip * step, group.thread, first])), in_row)
                row = kernel.let("row", tile.row + down)
                column = kernel.let("column", tile.column + _first_column(view, across * length))
                vectors.append((GemmIndex(row), GemmIndex(column)))
            _reduce(kernel, problem, split, tile.batch, vectors, length, shape)
        rotate_if_last(kernel, problem, tile, group)


def reduction_kernel(problem: Problem, split: int, name: str) -> tuple[PrimFunc, Launch]:
    """A thread for each vector of the output."""
    batches, rows, columns, _ = map(problem.view.extent, Role)
    columns //= len(problem.view.run_starts)
    length = partial_sums(problem.view, split).vector_length(Role.COLUMN)
    vectors = batches * rows * (columns // length)
    kernel = KernelBuilder(name, _REDUCE_THREADS, problem.view.workload.dynamic)
    index = kernel.let("vector", kernel.block * _REDUCE_THREADS + kernel.thread)
    with kernel.when(index < kernel.size(vectors)):
        line, vector_in_row = divide(index, kernel.size(columns // length))
        batch, row = (kernel.let("index", value) for value in divide(kernel.let("line", line), kernel.size(rows)))
        column = kernel.let("column", _first_column(problem.view, vector_in_row * length))
        _reduce(kernel, problem, split, batch, [(GemmIndex(row), GemmIndex(column))], length, (1, 1))
    return kernel.finish([(vectors, _REDUCE_THREADS)], shared_bytes=0)


def _first_column(view: GemmView, output_column: PrimExpr) -> PrimExpr:
    """Of the GEMM's columns that make this one of the output."""
    return output_column + divide(output_column, view.run)[0] * view.run if view.run else output_column


def _reduce(
    kernel: KernelBuilder,
    problem: Problem,
    split: int,
    batch: PrimExpr,
    vectors: Sequence[tuple[GemmIndex, GemmIndex]],
    length: int,
    tile: tuple[int, int],
) -> None:
    """Write the outputs of the vectors at these rows and columns. Their loads are in flight together."""
    view, partial, destination = problem.view, partial_sums(problem.view, split), final_destination(problem)
    epilogue = Epilogue(kernel, view, destination, batch, tile)
    for row, column in vectors:
        epilogue.fetch(row, column, length)
    runs = [(row, column + start) for row, column in vectors for start in view.run_starts]
    sums: list[list[PrimExpr]] = [[] for _ in runs]
    for first in range(0, split, PARTIAL_SUMS_IN_FLIGHT):
        parts = range(first, min(first + PARTIAL_SUMS_IN_FLIGHT, split))
        planes = [OutputIterator(kernel, view, partial, plane_of(kernel, view, part, batch), tile) for part in parts]
        loaded = [[plane.read(row, column, length) for plane in planes] for row, column in runs]
        sums = [
            [kernel.let("sum", total(terms)) for terms in zip(*([so_far] if first else []), *more, strict=True)]
            for so_far, more in zip(sums, loaded, strict=True)
        ]
    out = OutputIterator(kernel, view, destination.out, batch, tile)
    accumulators = ([kernel.let("sum", value.astype(view.workload.accumulate)) for value in run] for run in sums)
    for row, column in vectors:
        out.write(row, column, epilogue.finish(row, column, *(next(accumulators) for _ in view.run_starts)))
