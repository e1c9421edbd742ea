"""The `flash` kernel: a block keeps its queries, and streams tiles of keys and values past them."""

from tcsched._gpus import Gpu
from tcsched._templates.base import Program
from tcsched._templates.flash.copies import KeyCopy, request_queries
from tcsched._templates.flash.masks import Masks
from tcsched._templates.flash.matmuls import Matmuls
from tcsched._templates.flash.output import combine_splits, write_row
from tcsched._templates.flash.plan import Plan
from tcsched._templates.flash.rows import BlockRows
from tcsched._templates.flash.softmax import RowSoftmax
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import Accumulator
from tcsched._templates.tirx.builder import KernelBuilder, select
from tcsched._templates.tirx.operand_copy import commit_copies, wait_for_copies
from tcsched._toolchain.codegen import cuda_source
from tcsched._tvm.aliases import PrimExpr


def generate(plan: Plan, gpu: Gpu, name: str) -> Program:
    kernel = KernelBuilder(name, plan.threads, plan.workload.dynamic)
    block = _Block(kernel, plan)
    block.fill_pipeline()
    block.attend()
    block.write_output()
    stages = [kernel.finish(plan.tiling, plan.workload.extents, plan.shared_bytes)]
    if plan.split_k > 1:
        stages.append(combine_splits(plan, f"{name}_reduce"))
    functions, launches = zip(*stages, strict=True)
    return Program(cuda_source(functions, gpu.arch), launches, plan.workspace_bytes)


class _Block:
    """A stage holds a tile of K and one of V.

    With several stages, a trip refills the one that the trip before had read, behind one barrier. With one, it takes
    two barriers: V loads during the first matmul, and the next K during the second.
    """

    def __init__(self, kernel: KernelBuilder, plan: Plan) -> None:
        self.kernel, self.plan = kernel, plan
        self.rows = BlockRows(kernel, plan)
        self.masks = Masks(self.rows)
        self.shared = kernel.shared_memory()
        self.matmuls = Matmuls(self.rows, self.shared + plan.q_start)
        self.k_copy, self.v_copy = (KeyCopy(self.rows, x, self.masks.key_of_line) for x in plan.workload.operands[1:])
        self.output = Accumulator(kernel, "float32", plan.row_tiles, plan.workload.value_dim)
        self.softmax = {down: RowSoftmax(kernel, plan, row) for down, row in self._by_row(self.output).items()}
        self.last_stage = (plan.stages - 1) * plan.stage_bytes
        self.reading, self.filling = kernel.variable("reading", 0), kernel.variable("filling", self.last_stage)

    def fill_pipeline(self) -> None:
        plan = self.plan
        request_queries(self.rows, plan.workload.operands[0], self.shared + plan.q_start)
        if plan.stages == 1:
            self._request(0, k=True, v=False)
        for stage in range(plan.stages - 1):
            self._request(stage * plan.stage_bytes, k=True, v=True)
        if plan.holds_q:
            self._await_copies()
            self.matmuls.hold_q()

    def attend(self) -> None:
        """The tiles that every row sees whole have a loop of their own, which compares no indices."""
        rows = self.rows
        for first, end, at_edge in ((rows.first_tile, rows.edge_tile, False), (rows.edge_tile, rows.end_tile, True)):
            trips = 0 if first is end else self.kernel.let("trips", end - first)
            if not isinstance(trips, int) or trips:
                with self.kernel.loop("key_tile", trips) as trip:
                    self._take_tile(first + trip, at_edge)
        wait_for_copies(self.kernel, 0)  # no copy may outlive the block that owns its shared memory

    def write_output(self) -> None:
        for down, softmax in self.softmax.items():
            write_row(self.rows, down, softmax)

    def _take_tile(self, tile: PrimExpr, at_edge: bool) -> None:
        kernel, plan, has_one_stage = self.kernel, self.plan, self.plan.stages == 1
        is_last = plan.has_one_key_tile or (at_edge and not plan.workload.causal)
        self._await_copies()
        if has_one_stage or not is_last:
            self._request(self.filling, k=not has_one_stage, v=True)
        scores = self.matmuls.scores(self.shared + self.reading)
        if has_one_stage:
            self._await_copies()
            if not is_last:
                self._request(self.filling, k=True, v=False)
        rows = self._by_row(scores)
        self.masks.apply(rows, tile, at_edge=at_edge)
        for down, row in rows.items():
            self.softmax[down].take(row)
        self.matmuls.add_values(self.output, scores, self.shared + self.reading + plan.k_bytes)
        if not has_one_stage:
            kernel.assign(self.filling, self.reading)
            kernel.assign(self.reading, select(self.reading == self.last_stage, 0, self.reading + plan.stage_bytes))

    def _request(self, stage: PrimExpr, *, k: bool, v: bool) -> None:
        if k:
            self.k_copy.request_next(self.shared + stage)
        if v:
            self.v_copy.request_next(self.shared + stage + self.plan.k_bytes)
        commit_copies(self.kernel)

    def _await_copies(self) -> None:
        wait_for_copies(self.kernel, max(self.plan.stages - 2, 0))
        ptx.block_barrier(self.kernel)

    def _by_row(self, accumulator: Accumulator) -> dict[int, list[PrimExpr]]:
        tiles = range(len(accumulator.tiles[0]))
        return {down: [value for tile in tiles for value in accumulator.pair(down, tile)] for down in self.rows.downs}
