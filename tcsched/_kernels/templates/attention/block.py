"""A block's share of the work: its rows of queries, and the tiles of keys that they see."""

from dataclasses import dataclass

from tcsched._base.sizes import Size, bind, ceil_div, known_factor
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.templates.tirx.builder import KernelBuilder, cast, divide, minimum, select, total
from tcsched._kernels.templates.tirx.ptx import memory, threads
from tcsched._kernels.templates.tirx.ptx.packing import unpack
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.operands import Operand
from tcsched._workloads.attention.workload import BOTTOM_RIGHT, LENGTHS, STARTS

_BOUND_BYTES = 4


@dataclass(frozen=True, eq=False)
class KeyTiles:
    """The tiles from `first` up to `end`, of which there may be none.

    Every row sees all of each tile from `first_whole` up to `end_whole`, so only the others compare indices.
    """

    first: PrimExpr
    first_whole: PrimExpr
    end_whole: PrimExpr
    end: PrimExpr
    end_key: PrimExpr  # no row sees this key of these tiles, or a later one

    @property
    def spans(self) -> list[tuple[PrimExpr, PrimExpr, bool]]:
        """In order, but for those known to be empty: the first tile, the end, and whether the tiles are at an edge."""
        bounds = self.first, self.first_whole, self.end_whole, self.end
        spans = zip(bounds, bounds[1:], (True, False, True), strict=False)
        return [(first, end, at_edge) for first, end, at_edge in spans if not _are_same(first, end)]


class BlockInfo:
    """The rows of one head of keys are, for each query, every head of its group. So a group reads its keys once.

    A `row` counts from the block's first. How rows are shared among threads is the template's affair.
    """

    def __init__(self, kernel: KernelBuilder, plan: AttentionPlan, index: PrimExpr) -> None:
        """`index` is the block's place in `plan.tiling`."""
        self.kernel, self.plan, workload = kernel, plan, plan.workload
        self._rows = kernel.let("rows", kernel.size(workload.size("seq_q") * workload.group))
        self._is_ragged = known_factor(workload.size("seq_q") * workload.group) % plan.block_m != 0
        tiles_a_head = kernel.let("tiles_a_head", ceil_div(self._rows, plan.block_m))
        tiles = kernel.let("tiles", kernel.size(workload.size("b") * workload.kv_heads) * tiles_a_head)
        split, tile = (0, index) if plan.split_k == 1 else divide(index, tiles)
        # Later queries see more keys, and start first so that short blocks fill the last wave.
        head, row_tile = divide(kernel.let("tile", tiles - 1 - tile if workload.causal else tile), tiles_a_head)
        batch, kv_head = divide(kernel.let("head", head), workload.kv_heads)
        self.split, self.batch = kernel.let("split", split), kernel.let("batch", batch)
        self.kv_head, self.first_row = kernel.let("kv_head", kv_head), kernel.let("first_row", row_tile * plan.block_m)
        self._length, self.first_live, self.end_live = self._live_keys()
        # Neither end of a row's keys comes before that of the row above.
        self._top, self._bottom = (self.visible_keys(row) for row in (0, plan.block_m - 1))
        self.keys = self.key_tiles(*self._own_tiles())

    def _live_keys(self) -> tuple[PrimExpr, PrimExpr, PrimExpr]:
        """The sequence's length, its first live key, and the one after its last. Those two lie within the cache.

        The length may be beyond the cache, and still places the diagonal.
        """
        kernel, workload = self.kernel, self.plan.workload
        length = end = kernel.size(workload.size("seq_kv"))
        in_batch = cast(self.batch, "int64") * _BOUND_BYTES
        loaded = {
            tensor.name: memory.load_global(kernel, kernel.address_of(tensor.name) + in_batch, _BOUND_BYTES, True)
            for tensor in workload.key_bounds
        }
        # The shuffle shows ptxas that all lanes agree, so descriptors can live in uniform registers.
        bounds = {name: threads.shuffle(kernel, unpack(word, "int32", 1)[0], 0) for name, word in loaded.items()}
        if workload.lengths:
            length = self._bound("length", select(bounds[LENGTHS] < 0, 0, bounds[LENGTHS]))
            end = self._bound("end_live", minimum(length, end))
        return length, self._bound("first_live", _clamp(bounds[STARTS], 0, end)) if workload.starts else 0, end

    def _own_tiles(self) -> tuple[PrimExpr, PrimExpr]:
        """Those of which some row sees some key, shared evenly among the splits."""
        plan = self.plan
        first = self._bound("first_seen", self._top[0] // plan.block_n)
        end = self._bound("end_seen", ceil_div(self._bottom[1], plan.block_n))
        if plan.split_k == 1:
            return first, end
        if plan.workload.key_bounds:  # any number may be live, so the first few splits take one tile more
            fewest, left_over = (self._bound("tiles_each", count) for count in divide(end - first, plan.split_k))
            first = self._bound("first_tile", first + self.split * fewest + minimum(self.split, left_over))
            return first, self._bound("end_tile", first + fewest + select(self.split < left_over, 1, 0))
        each = self._bound("tiles_each", ceil_div(end - first, plan.split_k))
        first = self._bound("first_tile", minimum(first + self.split * each, end))
        return first, self._bound("end_tile", minimum(first + each, end))

    def key_tiles(self, first: PrimExpr, end: PrimExpr) -> KeyTiles:
        """For some of the block's own tiles; `keys` has them all."""
        plan, first_whole, end_whole = self.plan, first, end
        if plan.has_first_keys:
            first_whole = self._bound("first_whole", _clamp(ceil_div(self._bottom[0], plan.block_n), first, end))
        if plan.has_ragged_keys:
            end_whole = self._bound("end_whole", _clamp(self._top[1] // plan.block_n, first_whole, end))
        end_key = self._bound("end_key", minimum(self._bottom[1], end * plan.block_n))
        return KeyTiles(first, first_whole, end_whole, end, end_key)

    def exists(self, row: PrimExpr) -> PrimExpr:
        return self.first_row + row < self._rows if self._is_ragged else True

    def head_and_query(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        group = self.plan.workload.group
        query, in_group = divide(self.kernel.let("row", self.first_row + row), group)
        return self.kv_head * group + in_group, query

    def source_of(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        """The head and query that a row reads. Rows past the edge repeat the last, so only stores need a predicate."""
        return self.head_and_query(minimum(row, self._rows - 1 - self.first_row) if self._is_ragged else row)

    def visible_keys(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        """The first live key that the diagonal and the window leave a row, and the one after the last."""
        workload = self.plan.workload
        if not workload.is_banded:
            return self.first_live, self.end_live
        first, end = self._in_band(row)
        if not workload.starts:
            return first, end
        first, end = (self._bound("visible", _clamp(each, self.first_live, self.end_live)) for each in (first, end))
        return first, end

    def _in_band(self, row: PrimExpr) -> tuple[PrimExpr, PrimExpr]:
        workload = self.plan.workload
        queries, keys = self.kernel.size(workload.size("seq_q")), self.end_live
        diagonal = self.source_of(row)[1] + (self._length - queries if workload.causal == BOTTOM_RIGHT else 0)
        # Each bound is clamped before the window is added, since the sum might not fit in 32 bits.
        before, after = workload.window - 1, 1 if workload.causal else workload.window
        end = self._bound("end_visible", _clamp(diagonal, -after, keys - after) + after)
        if not workload.window:
            return 0, end
        return self._bound("first_visible", minimum(select(diagonal < before, before, diagonal) - before, keys)), end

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

    def _bound(self, name: str, value: PrimExpr) -> PrimExpr:
        """TVM's simplifier takes minutes over nested minimums, unless a variable hides each from it."""
        return value if isinstance(value, int) else self.kernel.variable(name, value)


def _clamp(value: PrimExpr, low: PrimExpr, high: PrimExpr) -> PrimExpr:
    return minimum(select(value < low, low, value), high)


def _are_same(one: PrimExpr, other: PrimExpr) -> bool:
    return one == other if isinstance(one, int) and isinstance(other, int) else one is other
