"""The way of scales, zero points and offsets: from their rows in global memory, through a stage, to a lane."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.gemm.copies import CopyKind
from tcsched._kernels.templates.mma_packed.plan import LANE_K, QUAD_K, BlockValues, packed_workload
from tcsched._kernels.templates.tirx.builder import (
    KernelBuilder,
    all_of,
    divide,
    minimum,
    select,
    total,
    unsigned,
)
from tcsched._kernels.templates.tirx.iterators import GemmIndex, TensorIterator, is_before_edge
from tcsched._kernels.templates.tirx.ptx import cp_async, memory
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._runtime.kernel import Config
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Role
from tcsched._workloads.gemm.views import GemmView


@dataclass(frozen=True, eq=False)
class _Row:
    address: PrimExpr
    in_word: PrimExpr  # the address's low bits
    inside: PrimExpr


@dataclass(frozen=True, eq=False)
class _Vector:
    """One that a thread copies for each K tile."""

    row: _Row
    in_line: PrimExpr
    in_stage: PrimExpr
    exists: PrimExpr  # the last pass may have more threads than vectors


class BlockValuesCopy:
    """One thread's part in the copy. What lies past a row's end or the block's share of K arrives as zeros."""

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        config: Config,
        plan: BlockValues,
        tile: Tile,
        column_of_line: Callable[[PrimExpr], PrimExpr],
    ) -> None:
        self.kernel, self.view, self.plan, self.tile = kernel, view, plan, tile
        self._lines, self._block_k, self._column_of_line = config["block_n"], config["block_k"], column_of_line
        self.kind = CopyKind(Role.REDUCTION, plan.vector_bytes, is_async=True, transposes=False)
        self.nbytes = plan.stage_bytes(self._lines)
        self._iterator = TensorIterator(kernel, view.beside_output(plan.tensor, (1, None)), tile.batch)
        self._first_k_tile = kernel.let("first_k_tile", divide(tile.k_start, self._block_k)[0])
        self._vectors = [self._vector(first) for first in range(0, self._lines * plan.vectors, kernel.threads)]

    def requests(self, stage: PrimExpr, k_tile: PrimExpr) -> list[Callable[[], None]]:
        return [functools.partial(self._copy, stage, k_tile, vector) for vector in self._vectors]

    def clear_beyond_edge(self, stage: PrimExpr) -> None:
        """Packed weights have no run-time edge."""

    def advance(self) -> None:
        """Each request works out its address from the K tile's number."""

    def store_shared(self, stage: PrimExpr) -> None:
        """Nothing passes through registers."""

    def prefetch(self) -> None:
        """Have L2 fetch the start of each row's values."""
        first_byte = self.first_byte(0)
        for vector in self._vectors:
            wanted = all_of(vector.exists, vector.row.inside, first_byte < self.plan.row_bytes)
            memory.prefetch(self.kernel, vector.row.address + first_byte, wanted)

    def row(self, line: PrimExpr) -> _Row:
        column = GemmIndex(self.kernel.let("weight_row", self.tile.column + self._column_of_line(line)))
        offset = self._iterator.part(Role.COLUMN, column)
        is_aligned = self.plan.row_bytes % WORD_BYTES == 0 or isinstance(offset.nbytes, int)
        in_word = 0 if is_aligned else self.kernel.let("in_word", (offset.nbytes & WORD_BYTES - 1).astype("int32"))
        offset += self._iterator.start
        before_edge = is_before_edge(self.kernel, self.view, Role.COLUMN, column, self._lines)
        inside = all_of(before_edge, self._iterator.inside(offset))
        return _Row(self.kernel.let("row_address", offset.nbytes), in_word, inside)

    def bytes_between_rows(self, lines: int) -> int:
        """From the row of a warp's line to that of one so many lines on. The two numbers must share no bit."""
        places = self._iterator.split(Role.COLUMN, self._column_of_line(lines))
        return self._iterator.of_sub_axes(Role.COLUMN, places).nbytes

    def first_value(self, k_tile: PrimExpr) -> PrimExpr:
        """The place in its row of a K tile's first value."""
        workload, index = packed_workload(self.view), total([self._first_k_tile, k_tile])
        if workload.blocks == 1:
            return 0
        return divide(index, max(1, workload.block // self._block_k))[0] * self.plan.count

    def first_byte(self, k_tile: PrimExpr) -> PrimExpr:
        return _byte_of(self.first_value(k_tile), self.plan.bits)

    def _vector(self, first: int) -> _Vector:
        kernel, plan, count = self.kernel, self.plan, self._lines * self.plan.vectors
        index = kernel.let("vector", kernel.thread + first)
        line, in_line = divide(index, plan.vectors)
        return _Vector(
            row=self.row(kernel.let("line", line)),
            in_line=kernel.let("in_line", in_line * plan.vector_bytes),
            in_stage=kernel.let("in_stage", index * plan.vector_bytes),
            exists=first + kernel.threads <= count or index < count,
        )

    def _copy(self, stage: PrimExpr, k_tile: PrimExpr, vector: _Vector) -> None:
        plan, row, start = self.plan, vector.row, self.first_byte(k_tile)
        if plan.alignment < WORD_BYTES:
            start = (total([start, row.in_word]) & -WORD_BYTES) - row.in_word
        start = self.kernel.let("in_row", total([start, vector.in_line]))
        in_share = k_tile * self._block_k < self.tile.k_end - self.tile.k_start
        inside = all_of(row.inside, in_share, start < plan.row_bytes)
        if plan.row_bytes % WORD_BYTES:
            limit = {"read_bytes": select(inside, minimum(plan.row_bytes - start, plan.vector_bytes), 0)}
        else:
            limit = {"skip": select(inside, 0, 1) == 1}
        source = row.address + start
        cp_async.copy(self.kernel, stage + vector.in_stage, source, plan.vector_bytes, when=vector.exists, **limit)


class BlockValuesReader:
    """A lane's loads from a stage. For each of its lines it needs one value for each of its runs of weights."""

    def __init__(self, copy: BlockValuesCopy, lines: Sequence[GemmIndex], in_quad: PrimExpr) -> None:
        self.kernel, self.copy, self.plan = copy.kernel, copy, copy.plan
        self._block = packed_workload(copy.view).block
        self._is_shared_by_tile = self.plan.count == 1
        self._own_value = 0 if self._is_shared_by_tile or self._block >= QUAD_K else in_quad * LANE_K // self._block
        first = lines[0].base * self.plan.line_bytes + _byte_of(self._own_value, self.plan.bits)
        self._offset = self.kernel.let("values_offset", first)
        self._in_word = copy.row(lines[0].base).in_word
        self._lines = [(line.constant, copy.bytes_between_rows(line.constant) % WORD_BYTES) for line in lines]

    def load(self, stage: PrimExpr, k_tile: PrimExpr, run: int) -> list[PrimExpr]:
        """Words whose low bits are the values. Four bits may have others above them."""
        plan, value = self.plan, 0 if self._is_shared_by_tile else run * QUAD_K // self._block
        words = []
        for line, further in self._lines:  # the compiler shares the leads of rows that are aligned alike
            start = total([self.copy.first_byte(k_tile), self._in_word, further])
            lead = start & WORD_BYTES - 1 if plan.alignment < WORD_BYTES else 0
            address = total([stage, self._offset, lead, line * plan.line_bytes, _byte_of(value, plan.bits)])
            words += memory.load_shared(self.kernel, address, ceil_div(plan.bits, 8))
        if plan.bits >= 8:
            return words
        place = self.copy.first_value(k_tile) if self._is_shared_by_tile else total([self._own_value, value % 2])
        return [word >> unsigned((place & 1) * plan.bits) for word in words]


def _byte_of(value: PrimExpr, bits: int) -> PrimExpr:
    return value * (bits // 8) if bits >= 8 else divide(value, 8 // bits)[0]
