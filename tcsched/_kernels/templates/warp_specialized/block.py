"""A persistent block of a GEMM: its stages, its producer and the tiles that it takes."""

import contextlib
from collections.abc import Iterator

from tcsched._base.sizes import ceil_div, product
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import WARPGROUP
from tcsched._kernels.templates.gemm.grid import cluster_size
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide, total
from tcsched._kernels.templates.tirx.last_block import ThreadGroup
from tcsched._kernels.templates.tirx.output import OutputIterator, gemm_destination
from tcsched._kernels.templates.tirx.pipeline import Pipeline
from tcsched._kernels.templates.tirx.ptx import cluster, mbarrier, memory, threads, tma
from tcsched._kernels.templates.tirx.shared_tiles import OperandTile
from tcsched._kernels.templates.tirx.split_k import reduce_if_last
from tcsched._kernels.templates.tirx.tiles import Tile, locate_tile, tiling
from tcsched._kernels.templates.warp_specialized.plan import PAIR, SharedLayout, is_k_major, staged_residual
from tcsched._kernels.templates.warp_specialized.producer import Producer
from tcsched._kernels.templates.warp_specialized.staging import StagingBuffers
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import Access


class PersistentBlock:
    """The producer warpgroup comes first. A template adds the warps that multiply and those that run the epilogue."""

    def __init__(
        self,
        kernel: KernelBuilder,
        problem: Problem,
        config: Config,
        layout: SharedLayout,
        shared: PrimExpr,
        *,
        is_pair: bool = False,
    ) -> None:
        """If its cluster `is_pair`, the two blocks multiply together, and each holds half of B."""
        self.kernel, self.view, self.config, self.layout, self.shared = kernel, problem.view, config, layout, shared
        self.destination, self.cluster = gemm_destination(problem, config), cluster_size(config)
        self._tiling = [*tiling(self.view, config), (self.cluster, 1)]
        b_columns = config["block_n"] // (PAIR if is_pair else 1)
        self._problem = problem
        a, b = self.view.operands
        self.a = OperandTile(self.view.workload.dtype, config["block_m"], is_k_major(*a))
        self.b = OperandTile(
            self.view.workload.dtype, b_columns, is_k_major(*b), start=self.a.nbytes, run=self.view.run
        )
        barriers = shared + layout.pipeline_barriers
        self.pipeline = Pipeline(kernel, shared, barriers, config["stages"], self.a.nbytes + self.b.nbytes)
        self._producer = Producer(self.view, self.pipeline, self.a, self.b, self.cluster, is_pair=is_pair)
        staged = staged_residual(self.view, config)
        self.residual = next((access for access in self.destination.extras if access.tensor.name == staged), None)
        self.unstaged_extras = [access for access in self.destination.extras if access != self.residual]

    @contextlib.contextmanager
    def initializing(self, stage_readers: int) -> Iterator[None]:
        """One thread initialises the mbarriers; the body adds the template's own. `sync` must follow."""
        kernel = self.kernel
        with kernel.when(kernel.thread == WARP):
            self._producer.prefetch_maps()
            self._producer.prefetch_b(locate_tile(kernel, self.view, self.config, kernel.block), self.config["stages"])
        with kernel.when(kernel.thread == WARPGROUP):  # not the producer's, so it has nothing else to do yet
            self.pipeline.initialize(writers=self._producer.arrivals, readers=stage_readers)
            yield
            for warp in range(self.layout.warps if self.residual else 0):
                mbarrier.initialize(kernel, self.shared + mbarrier.nth(self.layout.residual_barriers, warp), 1)
            # TMA will signal these barriers.
            (cluster.fence_barrier_init if self.cluster > 1 else memory.fence_async_proxy)(kernel)

    def sync(self) -> None:
        """Every thread waits until the mbarriers are ready, in all of the cluster's blocks."""
        (cluster.sync_after_init if self.cluster > 1 else threads.sync_block)(self.kernel)

    def produce(self, warp: PrimExpr) -> None:
        """The producer's warps call this, each with its uniform index."""
        with self._producer.working_threads(warp):
            with self.each_tile() as tile:
                self._producer.fill(tile)
            self._producer.drain()

    @contextlib.contextmanager
    def each_tile(self, first: PrimExpr = 0, step: int = 1) -> Iterator[Tile]:
        """A block takes every n-th tile, for a grid of n blocks, so the kernel is right on a grid of any size.

        A cluster's blocks take neighbouring tiles, and as many each. No cluster waits for another.
        Of the block's tiles, the caller takes every `step`-th from the `first`, which is below `step`.
        """
        kernel, blocks = self.kernel, threads.special_register(self.kernel, "nctaid.x")
        tiles = kernel.size(product(ceil_div(size, tile) for size, tile in self._tiling))
        rounds, _ = divide(tiles - 1 - kernel.block + blocks, blocks)
        own_rounds, _ = divide(total([rounds, step - 1 - first]), step)
        with kernel.loop("round", kernel.let("rounds", own_rounds)) as round_index:
            index = kernel.block + total([round_index * step, first]) * blocks
            yield locate_tile(kernel, self.view, self.config, kernel.let("tile_index", index))

    def reduce_if_last(self, tile: Tile) -> None:
        """The warps that have stored `tile` call this. Those of each tile in flight have a named barrier."""
        if last_block_reduction(self.view, self.config):
            count = WARP * self.config["warps_m"] * self.config["warps_n"]
            thread = self.kernel.thread - WARPGROUP
            turn, thread = (0, thread) if count == WARP * self.layout.warps else divide(thread, count)
            tma.wait_until_written(self.kernel)
            group = ThreadGroup(self.kernel.let("in_group", thread), count, barrier=1 + turn)
            reduce_if_last(self.kernel, self._problem, self.config, tile, group)

    def staging_buffers(self, warp: PrimExpr) -> StagingBuffers:
        out = self.destination.out
        return StagingBuffers(self.kernel, self.view, self.layout, self.shared, warp, out, self.residual)

    def unstaged_iterators(self, batch: PrimExpr) -> dict[Access, OutputIterator]:
        tile = self.config["block_m"] * self.cluster, self.config["block_n"]
        return {access: OutputIterator(self.kernel, self.view, access, batch, tile) for access in self.unstaged_extras}

    def finish(self) -> tuple[PrimFunc, Launch]:
        blocks_per_sm = self.config.get("blocks_per_sm", 1)
        return self.kernel.finish_persistent(self._tiling, self.layout.nbytes, self.cluster, blocks_per_sm)
