"""The `grouped` kernel: warps hold their groups' weights in registers, and a pipeline brings 16 pixels a trip."""

from dataclasses import replace

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.hardware import MMA_M, MMA_N, QUAD, ROWS_AT_ONCE, SECTOR_BYTES, WORD_BYTES
from tcsched._kernels.templates.gemm.problem import Problem, problem_of_workload
from tcsched._kernels.templates.grouped.plan import Plan
from tcsched._kernels.templates.grouped.windows import WindowCopy, WindowFragments, has_vector
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, divide, minimum, select, typed
from tcsched._kernels.templates.tirx.columns import ColumnVectors
from tcsched._kernels.templates.tirx.iterators import GemmIndex, TensorIterator, is_before_edge
from tcsched._kernels.templates.tirx.output import Destination, Epilogue, OutputIterator
from tcsched._kernels.templates.tirx.pipeline import StageRing
from tcsched._kernels.templates.tirx.ptx import cp_async, memory, threads
from tcsched._kernels.templates.tirx.ptx.mma import Fragment
from tcsched._kernels.templates.tirx.ptx.packing import join_words
from tcsched._kernels.toolchain.codegen import cuda_source
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Program
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import view_of
from tcsched._workloads.records import Workload

K = Role.REDUCTION


def generate(workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
    plan = Plan.of(workload, config)
    conv = plan.conv
    kernel = KernelBuilder(name, WARP * plan.warps, conv.dynamic)
    _Block(kernel, problem_of_workload(conv), plan).run()
    tiling = [(conv.groups, plan.block_groups), (view_of(conv).extent(Role.ROW), plan.block_m)]
    function, launch = kernel.finish(tiling, plan.shared_bytes)
    return Program(cuda_source([function], gpu.arch), (launch,))


class _Block:
    """Its columns are the output's channels, across the groups."""

    def __init__(self, kernel: KernelBuilder, problem: Problem, plan: Plan) -> None:
        self.kernel, self.plan = kernel, plan
        groups, rows, columns, reduction = problem.view.axes
        self.view = replace(problem.view, axes=((), rows, (*groups, *columns), reduction))
        self.weights = problem.view.b.with_batch_in_columns()
        out, *extras = (access.with_batch_in_columns() for access in (problem.out, *problem.extras))
        self.destination = Destination(out, tuple(extras), problem.epilogue)
        self.tile = MMA_M, plan.block_groups * plan.group_columns

        down, across = divide(kernel.block, ceil_div(plan.conv.groups, plan.block_groups))
        self.top = kernel.let("top", down * plan.block_m)
        first_group = kernel.let("first_group", across * plan.block_groups)
        warp, lane = divide(kernel.thread, WARP)
        self.quad, self.in_quad = (kernel.let("in_warp", index) for index in divide(lane, QUAD))
        self.left = kernel.let("left", first_group * plan.group_columns + warp * plan.warp_columns)
        self.copy, self.fragments = WindowCopy(kernel, plan, first_group), WindowFragments(kernel, plan)
        self.shared = kernel.shared_memory()

        # Within a group, B's columns can be put in any order. Shuffles cost more, so they only fill a sector.
        wanted = max(plan.group_columns, SECTOR_BYTES // out.itemsize)
        tiles = max(1, min(out.vector_length(Role.COLUMN) * QUAD, plan.warp_columns, wanted) // MMA_N)
        self.vectors = ColumnVectors(tiles, reorders_b=tiles * MMA_N <= plan.group_columns)

    def run(self) -> None:
        kernel, plan, ahead = self.kernel, self.plan, self.plan.stages - 1
        rows = minimum(kernel.size(self.view.extent(Role.ROW)) - self.top, plan.block_m)
        trips = kernel.let("trips", divide(rows + (MMA_M - 1), MMA_M)[0])
        self.copy.request(self.shared, self.top)
        cp_async.commit(kernel)
        for stage in range(1, ahead):
            self._request(stage * plan.stage_bytes, stage, trips)

        weights = [self._load_weights(tile) for tile in range(plan.warp_columns // MMA_N)]
        column = GemmIndex(kernel.let("column", self.left + self.vectors.first_column(self.in_quad)))
        starts = [column + left for left in range(0, plan.warp_columns, self.vectors.tiles * MMA_N)]
        held = {
            access: OutputIterator(kernel, self.view, access, 0, self.tile)
            for access in self.destination.extras
            if not access.varies_with(Role.ROW)
        }
        for extra in held.values():
            for start in starts:
                extra.read(GemmIndex(0), start, self.vectors.length)
        epilogue = Epilogue(kernel, self.view, self.destination, 0, self.tile, held)
        out = OutputIterator(kernel, self.view, self.destination.out, 0, self.tile)

        ring = StageRing(kernel, plan.stages, plan.stage_bytes)
        with kernel.loop("trip", trips) as trip:
            row = GemmIndex(kernel.let("row", self.top + self.quad + trip * MMA_M))
            vectors = [(down, index) for down in (0, ROWS_AT_ONCE) for index in range(len(starts))]
            for down, index in vectors:
                epilogue.fetch(row + down, starts[index], self.vectors.length)
            cp_async.wait(kernel, ahead - 1)
            threads.sync_block(kernel)
            self._request(ring.filling, trip + ahead, trips)
            accumulator = self._multiply(self.fragments.load(self.shared + ring.reading), weights)
            for down, index in vectors:
                tiles = range(index * self.vectors.tiles, (index + 1) * self.vectors.tiles)
                pairs = [accumulator.pair(down, tile) for tile in tiles]
                values = accumulator.values(self.vectors.gather(kernel, pairs, self.in_quad))
                out.write(row + down, starts[index], epilogue.finish(row + down, starts[index], values))
            ring.advance()

    def _request(self, stage: PrimExpr, trip: PrimExpr, trips: PrimExpr) -> None:
        with self.kernel.when(trip < trips):
            self.copy.request(self.shared + stage, self.top + trip * MMA_M)
        cp_async.commit(self.kernel)

    def _load_weights(self, tile: int) -> list[Fragment]:
        """The fragment of each K step for eight columns, with K in the order of `WindowFragments`."""
        kernel, plan, access = self.kernel, self.plan, self.weights
        line = self.quad + tile * MMA_N
        column = self.left + (self.vectors.column_of_line(line) if self.vectors.reorders_b else line)
        column = GemmIndex(kernel.let("weight_column", column))
        iterator, length = TensorIterator(kernel, access, 0), plan.vector_bytes // access.itemsize
        in_columns = is_before_edge(kernel, self.view, Role.COLUMN, column, self.tile[1])
        at_once, words = min(access.vector_length(K), length), []
        for load in range(plan.loads):
            k = GemmIndex(kernel.let("k", (self.in_quad + load * QUAD) * length))
            start = iterator.named(iterator.start + iterator.part(Role.COLUMN, column) + iterator.part(K, k))
            pieces = []
            for element in range(0, length, at_once):
                offset = start + iterator.moved(access.sub_axes[K][-1], element)
                inside = all_of(in_columns, has_vector(plan, load, self.in_quad), iterator.inside(offset))
                pieces += memory.load_global(kernel, offset.nbytes, at_once * access.itemsize, inside)
            piece_bytes = min(at_once * access.itemsize, WORD_BYTES)
            words += [kernel.let("weights", word) for word in join_words(pieces, piece_bytes)]
        words += [typed(0, "uint32")] * (len(words) % 2)
        return [words[start : start + 2] for start in range(0, len(words), 2)]

    def _multiply(self, windows: list[list[Fragment]], weights: list[list[Fragment]]) -> Accumulator:
        """Groups of fewer than eight columns share a fragment of B. Each keeps its own columns of its own product."""
        kernel, plan, dtype = self.kernel, self.plan, self.plan.conv.accumulate
        result = Accumulator(kernel, dtype, 1, plan.warp_columns)
        for group, fragments in enumerate(windows):
            first, in_tile = divmod(group * plan.group_columns, MMA_N)
            product = Accumulator(kernel, dtype, 1, plan.issued_columns)
            for step, a in enumerate(fragments):
                product.add_product([a], [tile[step] for tile in weights[first : first + len(product.tiles[0])]])
            is_own = in_tile == 0 or self.in_quad >= in_tile // 2
            for kept, new in zip(result.rows[0][first * len(product.tiles[0][0]) :], product.rows[0], strict=False):
                kernel.assign(kept, select(is_own, new, kept, str(new.ty.dtype)))
        return result
