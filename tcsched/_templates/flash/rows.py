"""A block's share of the work: its rows of queries, and the tiles of keys that they see."""

from tcsched._gpus import WARP
from tcsched._templates.flash.plan import Plan
from tcsched._templates.gemm.fragments import MMA_M
from tcsched._templates.tirx.accumulator import QUAD, ROWS_AT_ONCE
from tcsched._templates.tirx.builder import KernelBuilder, cast, divide, minimum, select, total
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import Operand
from tcsched._workloads.attention.workload import BOTTOM_RIGHT
from tcsched._workloads.sizes import Size, bind, ceil_div, known_factor


class BlockRows:
    """The rows of one head of keys are, for each query, every head of its group. So a group reads its keys once."""

    def __init__(self, kernel: KernelBuilder, plan: Plan) -> None:
        self.kernel, self.plan, workload = kernel, plan, plan.workload
        self.lane = kernel.let("lane", kernel.thread % WARP)
        self.in_quad = kernel.let("in_quad", self.lane % QUAD)
        self.warp_row = kernel.let("warp_row", kernel.thread // WARP * (plan.row_tiles * MMA_M))
        self.downs = range(0, plan.row_tiles * MMA_M, ROWS_AT_ONCE)  # how far below its first a lane's rows lie

        self._rows = kernel.let("rows", kernel.size(workload.size("seq_q") * workload.group))
        self._is_ragged = known_factor(workload.size("seq_q") * workload.group) % plan.block_m != 0
        tiles_a_head = kernel.let("tiles_a_head", ceil_div(self._rows, plan.block_m))
        tiles = kernel.let("tiles", kernel.size(workload.size("b") * workload.kv_heads) * tiles_a_head)
        split, tile = (0, kernel.block) if plan.split_k == 1 else divide(kernel.block, tiles)
        # Later queries see more keys, and start first so that short blocks fill the last wave.
        head, row_tile = divide(kernel.let("tile", tiles - 1 - tile if workload.causal else tile), tiles_a_head)
        batch, kv_head = divide(kernel.let("head", head), workload.kv_heads)
        self.split, self.batch = kernel.let("split", split), kernel.let("batch", batch)
        self.kv_head, self._first = kernel.let("kv_head", kv_head), kernel.let("first_row", row_tile * plan.block_m)
        self._divide_keys()

    def _divide_keys(self) -> None:
        """Every row sees all of each tile from `first_tile` to `edge_tile`, and some of those up to `end_tile`."""
        kernel, plan = self.kernel, self.plan
        seen_by_all, seen_by_any = (self.visible_keys(row) for row in (0, plan.block_m - 1))
        tiles = kernel.let("key_tiles", ceil_div(seen_by_any, plan.block_n))
        self.first_tile, self.end_tile = 0, tiles
        if plan.split_k > 1:
            each = kernel.let("tiles_each", ceil_div(tiles, plan.split_k))
            self.first_tile = kernel.let("first_tile", minimum(self.split * each, tiles))
            self.end_tile = kernel.let("end_tile", minimum(self.first_tile + each, tiles))
        self.end_key = kernel.let("end_key", minimum(seen_by_any, self.end_tile * plan.block_n))
        edge = _clamp(seen_by_all // plan.block_n, self.first_tile, self.end_tile)
        self.edge_tile = kernel.let("edge_tile", edge) if plan.has_ragged_keys else self.end_tile

    def lane_row(self, down: int) -> PrimExpr:
        return self.warp_row + self.lane // QUAD + down

    def exists(self, row: PrimExpr) -> PrimExpr:
        return self._first + row < self._rows if self._is_ragged else True

    def head_and_query(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        group = self.plan.workload.group
        query, in_group = divide(self.kernel.let("row", self._first + row), group)
        return self.kv_head * group + in_group, query

    def source_of(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        """The head and query that a row reads. Rows past the edge repeat the last, so only stores need a predicate."""
        return self.head_and_query(minimum(row, self._rows - 1 - self._first) if self._is_ragged else row)

    def visible_keys(self, row: PrimExpr) -> PrimExpr:
        workload = self.plan.workload
        queries, keys = (self.kernel.size(workload.size(key)) for key in ("seq_q", "seq_kv"))
        if not workload.causal:
            return keys
        diagonal = self.source_of(row)[1] + (keys - queries if workload.causal == BOTTOM_RIGHT else 0)
        return self.kernel.let("visible_keys", _clamp(diagonal + 1, 0, keys))

    def offset(self, strides: tuple[Size, ...], head: PrimExpr, position: PrimExpr) -> PrimExpr:
        """In elements and in 64 bits, in the block's batch."""
        pairs = zip((self.batch, head, position), strides, strict=True)
        return total(
            [cast(index, "int64") * bind(stride, self.kernel.wide_extents) for index, stride in pairs if stride]
        )

    def address(self, operand: Operand, head: PrimExpr, position: PrimExpr) -> PrimExpr:
        """Of a row of Q, K or V."""
        return self.kernel.address_of(operand.name) + 2 * (
            self.offset(operand.strides, head, position) + operand.offset
        )


def _clamp(value: PrimExpr, low: PrimExpr, high: PrimExpr) -> PrimExpr:
    return minimum(select(value < low, low, value), high)
