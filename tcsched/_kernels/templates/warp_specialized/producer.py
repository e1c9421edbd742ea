"""The producer warpgroup: it fills stages by TMA, or gathers a convolution's windows by cp.async."""

import contextlib
from collections.abc import Iterator

from tcsched._kernels.hardware import LINE_BYTES, WARPGROUP
from tcsched._kernels.templates.gemm.copies import plan_copy
from tcsched._kernels.templates.tirx.builder import divide, minimum, total
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.pipeline import Pipeline, PipelineState
from tcsched._kernels.templates.tirx.ptx import cp_async, mbarrier, threads
from tcsched._kernels.templates.tirx.ptx.tma import Corner, TmaTensor
from tcsched._kernels.templates.tirx.shared_tiles import OperandTile
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.warp_specialized.plan import gathers
from tcsched._kernels.templates.warp_specialized.tma_tensors import tma_tensor
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView


class Producer:
    """Its threads are the block's first. If TMA moves both operands, one of them does all the work.

    In a cluster, each block loads its share of B. It multicasts that to all of them, unless they are a pair that
    multiplies together. A pair's blocks each keep their own share, and both report to the first block's barrier.
    """

    def __init__(
        self, view: GemmView, pipeline: Pipeline, a: OperandTile, b: OperandTile, cluster: int, *, is_pair: bool
    ) -> None:
        self.kernel, self.view, self._a, self._pipeline = pipeline.kernel, view, a, pipeline
        self._cluster, self._is_pair, self._rank = cluster, is_pair, divide(self.kernel.block, cluster)[1]
        self._multicast = {Role.ROW: 1, Role.COLUMN: 1 if is_pair else cluster}
        self.arrivals = 1 + (WARPGROUP if gathers(view) else 0)
        self._tiles = {Role.COLUMN: b} if gathers(view) else {Role.ROW: a, Role.COLUMN: b}  # that TMA loads
        # B's map is always the kernel's first parameter.
        operands = reversed(view.operands)
        self._tensors = {role: self._tensor(access, role) for access, role in operands if role in self._tiles}
        self._state = PipelineState(pipeline, is_producer=True)

    def prefetch_maps(self) -> None:
        for role in self._tiles:
            self._tensors[role].prefetch_map()

    def prefetch_b(self, tile: Tile, k_tiles: int) -> None:
        """Have L2 fetch the first K tiles of B, which is usually the weights, while the launch before still runs."""
        with self.kernel.loop("prefetched_k_tile", minimum(k_tiles, tile.k_tiles)) as k_tile:
            for corner, _ in self._boxes(Role.COLUMN, tile, total([tile.k_start, k_tile * self._a.depth]), 0):
                self._tensors[Role.COLUMN].prefetch(corner)

    @contextlib.contextmanager
    def working_threads(self, warp: PrimExpr) -> Iterator[None]:
        """A lone thread is elected. ptxas would otherwise wrap each TMA instruction in a loop over the active lanes."""
        if gathers(self.view):
            yield
        else:
            with self.kernel.when(warp == 0), self.kernel.when(threads.elect_one(self.kernel)):
                yield

    def fill(self, tile: Tile) -> None:
        kernel, state = self.kernel, self._state
        gather = self._gather(tile) if gathers(self.view) else None
        with kernel.loop("k_tile", tile.k_tiles) as k_tile:
            state.wait()
            stage, full = kernel.let("stage_data", state.data), kernel.let("full", state.done)
            with kernel.when(kernel.thread == 0) if gather else contextlib.nullcontext():
                self._load(tile, total([tile.k_start, k_tile * self._a.depth]), stage, full)
            if gather:
                for request in gather.requests(stage, k_tile):
                    request()
                gather.advance()
                cp_async.arrive_when_done(kernel, full)
            state.advance()

    def drain(self) -> None:
        if self._cluster > 1:
            self._state.wait_for_all()
        elif gathers(self.view):
            cp_async.wait_all(self.kernel)

    def _tensor(self, access: Access, role: Role) -> TmaTensor:
        lines = self._tiles[role].box_lines // self._multicast[role]
        return tma_tensor(self.kernel, self.view, access, (Role.REDUCTION, role), LINE_BYTES, lines)

    def _boxes(self, role: Role, tile: Tile, k: PrimExpr, stage: PrimExpr) -> Iterator[tuple[Corner, PrimExpr]]:
        """The corner and the address of each box that this block loads of an operand."""
        operand = self._tiles[role]
        for start in operand.box_starts:
            corner = {Role.BATCH: tile.batch, role: tile.start(role) + start, Role.REDUCTION: k}
            address = operand.address(stage, start)
            if self._multicast[role] > 1:
                first_line = self._rank * (operand.box_lines // self._multicast[role])
                corner[role if operand.k_major else Role.REDUCTION] += first_line
                address += first_line * LINE_BYTES
            elif self._is_pair and role == Role.COLUMN:
                corner[role] += self._rank * operand.extent
            yield corner, address

    def _load(self, tile: Tile, k: PrimExpr, stage: PrimExpr, full: PrimExpr) -> None:
        kernel, nbytes = self.kernel, sum(operand.nbytes for operand in self._tiles.values())
        if self._is_pair:
            with kernel.when(self._rank == 0):
                mbarrier.arrive_expecting(kernel, full, nbytes * self._cluster)
            full = self._pipeline.in_block(0).full(self._state.stage)
        else:
            mbarrier.arrive_expecting(kernel, full, nbytes)
        for role in self._tiles:
            tensor = self._tensors[role]
            for corner, address in self._boxes(role, tile, k, stage):
                if self._multicast[role] > 1:
                    tensor.multicast(corner, address, full, self._multicast[role])
                else:
                    (tensor.load_for_pair if self._is_pair else tensor.load)(corner, address, full)

    def _gather(self, tile: Tile) -> OperandCopy:
        a = self.view.operands[0]
        plan = plan_copy(*a, self._a.extent, self._a.depth, WARPGROUP)
        return OperandCopy(self.kernel, self.view, a, plan, tile, self.kernel.thread)
