"""The `flash` kernel: a block keeps its queries, and streams tiles of keys and values past them."""

import itertools

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.hardware import MMA_N
from tcsched._kernels.templates.attention.block import BlockInfo, KeyTiles
from tcsched._kernels.templates.attention.masks import Masks
from tcsched._kernels.templates.attention.output import merge_if_last, write_row
from tcsched._kernels.templates.attention.padding import HiddenKeys
from tcsched._kernels.templates.attention.program import attention_program
from tcsched._kernels.templates.attention.rows import WarpRows, by_row
from tcsched._kernels.templates.attention.softmax import RowSoftmax
from tcsched._kernels.templates.flash.copies import KeyCopy, request_next, request_queries
from tcsched._kernels.templates.flash.matmuls import Matmuls
from tcsched._kernels.templates.flash.plan import Plan
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import KernelBuilder, select
from tcsched._kernels.templates.tirx.columns import ColumnVectors
from tcsched._kernels.templates.tirx.last_block import ThreadGroup
from tcsched._kernels.templates.tirx.pipeline import StageRing
from tcsched._kernels.templates.tirx.ptx import cp_async, threads
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch, Program
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.records import Workload


def generate(workload: Workload, gpu: Gpu, config: Config, name: str) -> Program:
    return attention_program(Plan.of(workload, config), gpu, config, name, _write_kernel)


def _write_kernel(plan: Plan, name: str) -> tuple[PrimFunc, Launch]:
    kernel = KernelBuilder(name, plan.threads, plan.workload.dynamic)
    block = _Block(kernel, plan)
    block.attend()
    block.write_output()
    merge_if_last(block.info, ThreadGroup.of_block(kernel))
    return kernel.finish(plan.tiling, plan.shared_bytes)


class _Block:
    """A stage holds a tile of K and one of V.

    With several stages, a trip refills the one that the trip before had read, behind one barrier. With one, it takes
    two barriers: V loads during the first matmul, and the next K during the second.
    """

    def __init__(self, kernel: KernelBuilder, plan: Plan) -> None:
        self.kernel, self.plan = kernel, plan
        self.rows, self.info = WarpRows(kernel, plan.block_m // plan.warps), BlockInfo(kernel, plan, kernel.block)
        # mma leaves a lane two keys of every eight. K and V are copied in the order that makes several of those pairs
        # neighbours, so that the lane can load their mask as one vector. The result does not depend on that order.
        order = ColumnVectors(max(1, plan.mask_vector // 2), reorders_b=True)
        keys = [order.column_of_line(line + i) for line in range(0, plan.block_n, MMA_N) for i in (0, 1)]
        self.masks = Masks(self.info, self.rows.of_lane, order.first_column(self.rows.in_quad), keys)
        self.shared = kernel.shared_memory()
        self.matmuls = Matmuls(self.rows, plan, self.shared + plan.q_start)
        self.k_copy, self.v_copy = (KeyCopy(self.info, x, order.column_of_line) for x in plan.workload.operands[1:])
        self.output = Accumulator(kernel, "float32", plan.row_tiles, plan.workload.value_dim)
        self.softmax = {down: RowSoftmax(kernel, plan) for down in self.rows.of_lane}
        self.ring = StageRing(kernel, plan.stages, plan.stage_bytes)

    def attend(self) -> None:
        plan = self.plan
        request_queries(self.info, plan.workload.operands[0], self.shared + plan.q_start)
        self._fill_pipeline(self.info.keys.first)
        hidden = HiddenKeys(self.info) if plan.has_padding_mask else None  # reads the mask while those copies land
        if plan.holds_q:
            self._await_copies()
            self.matmuls.hold_q()
        if hidden:
            self._take_runs(hidden)
        else:
            self._take_tiles(self.info.keys)
        cp_async.wait(self.kernel, 0)  # no copy may outlive the block that owns its shared memory

    def write_output(self) -> None:
        for down, output in by_row(self.output).items():
            write_row(self.info, self.rows.of_lane[down], self.rows.in_quad, self.softmax[down], output)

    def _fill_pipeline(self, tile: PrimExpr) -> None:
        self.k_copy.seek(tile)
        self.v_copy.seek(tile)
        if self.plan.stages == 1:
            self._request(0, k=True, v=False)
        for stage in range(self.plan.stages - 1):
            self._request(stage * self.plan.stage_bytes, k=True, v=True)

    def _take_runs(self, hidden: HiddenKeys) -> None:
        """Of visible tiles, and then of hidden ones if they matter. Right padding never restarts the pipeline."""
        kernel = self.kernel
        requested = kernel.variable("requested", self.info.keys.first)  # the tile that the pipeline would give next
        with kernel.loop("visible_then_hidden", 2):
            with hidden.runs(hidden.to_take) as (first, end):
                with kernel.when(first != requested):
                    cp_async.wait(kernel, 0)
                    if self.plan.stages > 1:  # with one, no warp reads K after a trip's second barrier
                        threads.sync_block(kernel)
                    self.ring.restart()
                    self._fill_pipeline(first)
                self._take_tiles(self.info.key_tiles(first, end))
                kernel.assign(requested, -1)
            kernel.assign(hidden.to_take, 0)
            with kernel.when(hidden.are_left):
                if self.plan.workload.adds_mask:
                    cp_async.wait(kernel, 0)
                hidden.decide([softmax.maximum for softmax in self.softmax.values()], scratch=self.shared)
                kernel.assign(requested, -1)

    def _take_tiles(self, tiles: KeyTiles) -> None:
        """Those that every row sees whole have a loop of their own, which compares no indices."""
        kernel, plan = self.kernel, self.plan
        for first, end, at_edge in tiles.spans:
            loops = [(end - first, 1 if plan.checks_mask_alignment else plan.mask_vector)]
            if plan.checks_mask_alignment and not at_edge:
                is_aligned = kernel.extents["seq_kv"] % plan.mask_vector == 0
                loops = [
                    (select(is_aligned, end - first, 0), plan.mask_vector),
                    (select(is_aligned, 0, end - first), 1),
                ]
            for trips, mask_vector in loops:
                with kernel.loop("key_tile", kernel.let("trips", trips)) as trip:
                    self._take_tile(first + trip, at_edge, mask_vector)

    def _take_tile(self, tile: PrimExpr, at_edge: bool, mask_vector: int) -> None:
        plan, has_one_stage = self.plan, self.plan.stages == 1
        is_last = plan.has_one_key_tile or (at_edge and not plan.workload.is_banded and not plan.has_first_keys)
        self._await_copies()
        if has_one_stage or not is_last:
            self._request(self.ring.filling, k=not has_one_stage, v=True)
        scores = self.matmuls.scores(self.shared + self.ring.reading)
        if has_one_stage:
            self._await_copies()
            if not is_last:
                self._request(self.ring.filling, k=True, v=False)
        rows = by_row(scores)
        self.masks.apply(rows, self.masks.load(tile * plan.block_n, at_edge=at_edge, vector=mask_vector))
        for down, output in by_row(self.output).items():
            self.softmax[down].rescale(output, self.softmax[down].take(rows[down]))
        self.matmuls.add_values(self.output, scores, self.shared + self.ring.reading + plan.k_bytes)
        if not has_one_stage:
            self.ring.advance()

    def _request(self, stage: PrimExpr, *, k: bool, v: bool) -> None:
        tiles = (self.k_copy, self.shared + stage), (self.v_copy, self.shared + stage + self.plan.k_bytes)
        request_next(*itertools.compress(tiles, (k, v)))
        cp_async.commit(self.kernel)

    def _await_copies(self) -> None:
        cp_async.wait(self.kernel, max(self.plan.stages - 2, 0))
        threads.sync_block(self.kernel)
