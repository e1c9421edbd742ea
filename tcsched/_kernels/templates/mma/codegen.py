"""The `mma` kernel: a multistage cp.async pipeline, one barrier a K tile, the epilogue in registers."""

import contextlib
import itertools
from collections.abc import Callable, Sequence

from tcsched._cuda.gpus import WARP, Gpu
from tcsched._kernels.hardware import MMA_K_BYTES, MMA_M, MMA_N, QUAD, ROWS_AT_ONCE
from tcsched._kernels.templates.checks import is_turing
from tcsched._kernels.templates.gemm.copies import copy_kind, plan_copy
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.gemm.split_k import last_block_reduction
from tcsched._kernels.templates.mma.fragments import Fragments, Operands, WarpOperands
from tcsched._kernels.templates.mma.registers import held_inputs
from tcsched._kernels.templates.mma.rules import has_norm_inside
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.columns import ColumnVectors
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.last_block import ThreadGroup
from tcsched._kernels.templates.tirx.normalized_copy import NormalizedCopy
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy, StageCopy
from tcsched._kernels.templates.tirx.output import Epilogue, OutputIterator, gemm_destination, plane_of
from tcsched._kernels.templates.tirx.pipeline import StageRing
from tcsched._kernels.templates.tirx.ptx import cp_async, threads
from tcsched._kernels.templates.tirx.rotary import rotate_if_last
from tcsched._kernels.templates.tirx.split_k import reduce_if_last
from tcsched._kernels.templates.tirx.tiles import locate_tile, tiling
from tcsched._kernels.templates.tirx.weights import prefetch_weights
from tcsched._kernels.toolchain.dependent_launch import has_dependent_launch
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import Access, Role


def gemm_kernel(problem: Problem, gpu: Gpu, config: Config, name: str) -> tuple[PrimFunc, Launch]:
    return multistage_kernel(Block, problem, gpu, config, name)


def multistage_kernel(
    block_type: type["Block"], problem: Problem, gpu: Gpu, config: Config, name: str
) -> tuple[PrimFunc, Launch]:
    warps = config["warps_m"] * config["warps_n"]
    kernel = KernelBuilder(name, WARP * warps, problem.view.workload.dynamic, for_turing=is_turing(gpu))
    block = block_type(kernel, problem, config)
    if has_dependent_launch(gpu):
        with kernel.when(kernel.block < gpu.sms):  # later blocks seldom start before the wait is over
            block.prefetch_weights()
    block.fill_pipeline()
    block.multiply()
    block.write_output()
    group = ThreadGroup.of_block(kernel)
    if last_block_reduction(problem.view, config):
        reduce_if_last(kernel, problem, config, block.tile, group)
    else:
        rotate_if_last(kernel, problem, block.tile, group)
    return kernel.finish(tiling(problem.view, config), block.shared_bytes)


class Block:
    """A subclass may store B in another form, by its own `prefetch_weights` and `_plan_operands`."""

    def __init__(self, kernel: KernelBuilder, problem: Problem, config: Config) -> None:
        self.kernel, self.view, self.config = kernel, problem.view, config
        self.destination, self.stages = gemm_destination(problem, config), config["stages"]
        self.warp_m, self.warp_n = config["block_m"] // config["warps_m"], config["block_n"] // config["warps_n"]
        self.tile = locate_tile(kernel, self.view, config, kernel.block)
        self.lane, warp = kernel.let("lane", kernel.thread % WARP), kernel.thread // WARP
        self.warp_row = kernel.let("warp_row", warp // config["warps_n"] * self.warp_m)
        self.warp_column = kernel.let("warp_column", warp % config["warps_n"] * self.warp_n)

        a, b = self.view.operands
        a_plan = plan_copy(*a, config["block_m"], config["block_k"], kernel.threads)
        run = self.view.run or self.warp_n  # of the warp's columns, so many are neighbours in memory
        vector_tiles = min(max(1, self.destination.out.vector_length(Role.COLUMN) // 2), run // MMA_N)
        self.vectors = ColumnVectors(vector_tiles, reorders_b=copy_kind(*b).along == Role.REDUCTION)
        self.a_copy = OperandCopy(kernel, self.view, a, a_plan, self.tile, kernel.thread)
        b_copies, self.operands = self._plan_operands()
        self.norm = NormalizedCopy(self.a_copy, self.tile, config) if has_norm_inside(self.view, config) else None
        self.copies: list[StageCopy] = [self.norm or self.a_copy, *b_copies]
        self.stage_bytes = sum(copy.nbytes for copy in self.copies)
        self.shared_bytes = self.stages * self.stage_bytes + (self.norm.own_bytes if self.norm else 0)
        self.shared = kernel.shared_memory()
        self.accumulator = Accumulator(kernel, self.view.workload.accumulate, self.warp_m // MMA_M, self.warp_n)
        self.batch = plane_of(kernel, self.view, self.tile.split, self.tile.batch)
        self.extent = config["block_m"], config["block_n"]
        self._corner: tuple[GemmIndex, GemmIndex] | None = None
        self._held: dict[Access, OutputIterator] = {}

    def prefetch_weights(self) -> None:
        prefetch_weights(self.kernel, self.view, self.config, self.tile)

    def _spreads_copies(self) -> bool:
        """Whether a trip requests its copies a few in each step, so that the tensor cores never wait behind them."""
        return True

    def _plan_operands(self) -> tuple[Sequence[StageCopy], WarpOperands]:
        """The copies that fill the rest of a stage, after A's, and how a warp reads the stage."""
        kernel, b, block_k = self.kernel, self.view.operands[1], self.config["block_k"]
        plan = plan_copy(*b, self.config["block_n"], block_k, kernel.threads)
        b_copy = OperandCopy(kernel, self.view, b, plan, self.tile, kernel.thread, self.vectors.column_of_line)
        return [b_copy], Operands(
            Fragments(kernel, self.a_copy, self.lane, self.warp_row, self.warp_m),
            Fragments(kernel, b_copy, self.lane, self.warp_column, self.warp_n),
            steps=block_k * self.view.a.itemsize // MMA_K_BYTES,
        )

    def fill_pipeline(self) -> None:
        if self.norm:
            self.norm.request_weights(self.shared + self.stages * self.stage_bytes)
        for stage in range(self.stages - 1):
            if self._has_k_tile(stage):
                for request in self._requests(stage * self.stage_bytes, stage):
                    request()
                self._end_copies(stage * self.stage_bytes)
            self._commit_copies()
        if self._has_k_tile(self.stages - 1):
            for copy, address in zip(
                self.copies, self._operand_stages((self.stages - 1) * self.stage_bytes), strict=True
            ):
                copy.clear_beyond_edge(address)
        self._request_epilogue_inputs()
        if self.norm:
            self.norm.find_statistics([self.shared + stage * self.stage_bytes for stage in range(self.stages)])
        self._wait_for_copies(self.stages - 2)
        if self.norm:
            threads.sync_block(self.kernel)  # for the statistics, and the norm's weights
        self._share_stage(0, k_tile=0)
        self.operands.load(0, self._operand_stages(0), k_tile=0, k_step=0)

    def multiply(self) -> None:
        """Each trip multiplies one stage, while it refills the stage that the trip before had read.

        Past the last K tile the copies only write zeros, so the loop needs no branch.
        """
        kernel, ring = self.kernel, StageRing(self.kernel, self.stages, self.stage_bytes)
        steps = self.operands.steps
        refills = self._has_k_tile(self.stages - 1)
        all_async = not kernel.for_turing and all(copy.kind.is_async for copy in self.copies)
        # ptxas would move loads into registers down to their stores, where no MMA hides their latency. It cannot move
        # them past a branch, and does not know that the grid is always one block deep.
        pin = threads.special_register(kernel, "nctaid.z") == 1 if refills and steps > 1 and not all_async else None
        with kernel.loop("k_tile", self.tile.k_tiles) as k_tile:
            requests = self._requests(ring.filling, k_tile + (self.stages - 1)) if refills else []
            # Loads into registers go first, to be done when they are stored.
            shares = max(1, steps - 1) if all_async and self._spreads_copies() else 1
            for step in range(steps):
                if step < steps - 1:
                    self.operands.load((step + 1) % 2, self._operand_stages(ring.reading), k_tile, step + 1)
                for request in requests[step * len(requests) // shares : (step + 1) * len(requests) // shares]:
                    request()
                if step == steps - 1:
                    # This stage is all in registers by now, so one barrier both frees it and opens the next.
                    if refills:
                        self._end_copies(ring.filling)
                    self._commit_copies()
                    self._wait_for_copies(self.stages - 2)
                    self._share_stage(ring.following, k_tile + 1)
                    ring.advance()
                    self.operands.load((step + 1) % 2, self._operand_stages(ring.reading), k_tile + 1, 0)
                with kernel.when(pin) if pin is not None and step == 0 else contextlib.nullcontext():
                    self.operands.multiply(self.accumulator, k_tile, step)
        self._wait_for_copies(0)  # no copy may outlive the block that owns its shared memory

    def write_output(self) -> None:
        kernel, (row, column) = self.kernel, self._first_output()
        epilogue = Epilogue(kernel, self.view, self.destination, self.batch, self.extent, self._held)
        out = OutputIterator(kernel, self.view, self.destination.out, self.batch, self.extent)
        rows = range(0, self.warp_m, ROWS_AT_ONCE)
        for left in range(0, self.warp_n // len(epilogue.run_starts), self.vectors.tiles * MMA_N):
            for down in rows:
                epilogue.fetch(row + down, column + left, self.vectors.length)
            for down in rows:
                runs = [self._vector(down, left + start) for start in epilogue.run_starts]
                out.write(row + down, column + left, epilogue.finish(row + down, column + left, *runs))

    def _vector(self, down: int, left: int) -> list[PrimExpr]:
        """This lane's accumulators of the vector that lies so far from its first."""
        pairs = [self.accumulator.pair(down, left // MMA_N + index) for index in range(self.vectors.tiles)]
        return self.accumulator.values(self.vectors.gather(self.kernel, pairs, self.lane % QUAD))

    def _first_output(self) -> tuple[GemmIndex, GemmIndex]:
        """The row and column of this lane's first vector, named at their first use."""
        if self._corner is None:
            row = self.tile.row + self.warp_row + self.lane // QUAD
            column = self.tile.column + self.warp_column + self.vectors.first_column(self.lane % QUAD)
            self._corner = GemmIndex(self.kernel.let("row", row)), GemmIndex(self.kernel.let("column", column))
        return self._corner

    def _request_epilogue_inputs(self) -> None:
        """Into registers where they can be spared, and otherwise into L2."""
        kernel, held = self.kernel, held_inputs(self.view, self.config)
        for access in self.destination.extras:
            extra = OutputIterator(kernel, self.view, access, self.batch, self.extent)
            if access.tensor.name not in held:
                extra.prefetch(self.tile.row, self.tile.column, self.extent, kernel.thread, kernel.threads)
                continue
            self._held[access] = extra
            row, column = self._first_output()
            for across in range(0, self.warp_n, self.vectors.tiles * MMA_N):
                for down in range(0, self.warp_m, ROWS_AT_ONCE):
                    extra.read(row + down, column + across, self.vectors.length)

    def _has_k_tile(self, index: int) -> bool:
        return not isinstance(self.tile.k_tiles, int) or index < self.tile.k_tiles

    def _operand_stages(self, stage: PrimExpr) -> list[PrimExpr]:
        """Where each copy's part of a stage starts."""
        starts = itertools.accumulate(copy.nbytes for copy in self.copies[:-1])
        return [self.shared + stage, *(self.shared + stage + start for start in starts)]

    def _requests(self, stage: PrimExpr, k_tile: PrimExpr) -> list[Callable[[], None]]:
        pairs = zip(self.copies, self._operand_stages(stage), strict=True)
        return [request for copy, address in pairs for request in copy.requests(address, k_tile)]

    def _end_copies(self, stage: PrimExpr) -> None:
        for copy, address in zip(self.copies, self._operand_stages(stage), strict=True):
            copy.advance()
            copy.store_shared(address)

    def _commit_copies(self) -> None:
        if any(copy.kind.is_async for copy in self.copies):
            cp_async.commit(self.kernel)

    def _wait_for_copies(self, still_pending: int) -> None:
        if any(copy.kind.is_async for copy in self.copies):
            cp_async.wait(self.kernel, still_pending)

    def _share_stage(self, stage: PrimExpr, k_tile: PrimExpr) -> None:
        """Once this thread's own copies into it have landed."""
        self._finish_own_vectors(self.shared + stage, k_tile)
        threads.sync_block(self.kernel)

    def _finish_own_vectors(self, a_stage: PrimExpr, k_tile: PrimExpr) -> None:
        if self.norm:
            self.norm.normalize(a_stage, k_tile)
