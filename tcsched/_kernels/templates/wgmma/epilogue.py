"""Each warp runs the epilogue in registers, a box at a time, and has TMA store the results."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import MMA_N, QUAD, ROWS_AT_ONCE, WARPGROUP, WARPGROUP_WARPS, WGMMA_M
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.output import plane_of
from tcsched._kernels.templates.tirx.ptx import memory, mma, threads
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._kernels.templates.warp_specialized.plan import Box
from tcsched._kernels.templates.wgmma.plan import WARP_ROWS, consumer_rows
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role

_PAIR = 2  # a lane's neighbouring columns in each 8


class TmaEpilogue:
    """For each tile, call `request_inputs` ahead of its MMAs and `write` after them."""

    def __init__(self, block: PersistentBlock, warp: PrimExpr) -> None:
        """`warp` counts the consumers' warps."""
        self.kernel, self.block, self.destination = block.kernel, block, block.destination
        self._lane = self.kernel.let("lane", self.kernel.thread % WARP)
        self._warp_row = self.kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP_ROWS)
        self.staging = block.staging_buffers(warp)

    def request_inputs(self, tile: Tile, first_row: PrimExpr) -> None:
        kernel, batch = self.kernel, plane_of(self.kernel, self.block.view, tile.split, tile.batch)
        rows, columns = consumer_rows(self.block.config), self.block.b.extent
        top = kernel.let("top", tile.row + first_row + self._warp_row)
        self._row = GemmIndex(kernel.let("row", top + self._lane // QUAD))
        self._column = GemmIndex(kernel.let("column", tile.column + self._lane % QUAD * _PAIR))
        self._by_column: dict[Access, list[list[PrimExpr]]] = {}
        self._extras = self.block.unstaged_iterators(batch)
        for access, extra in self._extras.items():
            if not access.varies_with(Role.COLUMN):
                for down, lower in itertools.product(range(0, rows, WGMMA_M), (0, ROWS_AT_ONCE)):
                    extra.read(self._row + (down + lower), self._column, _PAIR)
            elif access.varies_with(Role.ROW):
                extra.prefetch(tile.row + first_row, tile.column, (rows, columns), kernel.thread % WARPGROUP, WARPGROUP)
            else:
                # A lane's own columns would take a quarter of the row's registers, so the warp holds the row once.
                column = GemmIndex(kernel.let("held_column", tile.column + self._lane * _PAIR))
                self._by_column[access] = [
                    extra.load_words(
                        column + left, _PAIR, columns - left >= _PAIR * WARP or self._lane * _PAIR < columns - left
                    )
                    for left in range(0, columns, _PAIR * WARP)
                ]
        self.staging.begin({Role.BATCH: batch, Role.ROW: top, Role.COLUMN: tile.column})

    def write(self, accumulator: Accumulator) -> None:
        dtype, starts = self.destination.out.tensor.dtype, self.destination.run_starts(self.block.view)
        for index, box in enumerate(self.staging.boxes):
            # Without a residual the buffer is needed only once the results are ready, so the wait comes later.
            buffer = self.staging.acquire(index) if self.block.residual else None
            runs = [self._results(accumulator, replace(box, left=box.left + start), buffer) for start in starts]
            words = {
                at: pack(self.kernel, self.destination.combine(self.kernel, results), dtype)
                for at, *results in zip(_pairs(box), *runs, strict=True)
            }
            self._fill(box, buffer if self.block.residual else self.staging.acquire(index), words)
            self.staging.store(index)

    def _results(self, accumulator: Accumulator, box: Box, buffer: PrimExpr) -> Iterator[list[PrimExpr]]:
        """At each of the box's `_pairs`. Inputs are taken pair by pair, so that ptxas may hold few of them at once."""
        extras = [self._values(access, box, buffer) for access in self.destination.extras]
        for (across, down), *inputs in zip(_pairs(box), *extras, strict=True):
            pair = accumulator.pair(box.down // WGMMA_M * WARP_ROWS + down, (box.left + across) // MMA_N)
            yield self.destination.finish(self.kernel, accumulator.values(pair), inputs)

    def _values(self, access: Access, box: Box, buffer: PrimExpr) -> Iterator[list[PrimExpr]]:
        """A tensor's values at each of the box's `_pairs`."""
        dtype = access.tensor.dtype
        if access == self.block.residual:
            yield from (unpack(words, dtype, _PAIR) for words in self._read(box, buffer))
        elif access in self._by_column:
            for left in range(box.left, box.left + box.columns, MMA_N):
                vector, first_lane = divmod(left // _PAIR, WARP)
                held, lane = self._by_column[access][vector], first_lane + self._lane % QUAD
                values = unpack([threads.shuffle(self.kernel, word, lane) for word in held], dtype, _PAIR)
                yield from (values, values)
        else:
            row, column = self._row + box.down, self._column + box.left
            yield from (self._extras[access].read(row + down, column + across, _PAIR) for across, down in _pairs(box))

    def _read(self, box: Box, buffer: PrimExpr) -> Iterator[list[PrimExpr]]:
        size = self.destination.out.itemsize
        if size != 2:
            for address in self._addresses(box, buffer).values():
                yield memory.load_shared(self.kernel, address, _PAIR * size)
            return
        for address, pairs in self._matrices(box, buffer):
            matrices = self.kernel.registers("residual", len(pairs), "uint32")
            mma.load_matrices(self.kernel, matrices, address)
            yield from ([word] for word in matrices)

    def _fill(self, box: Box, buffer: PrimExpr, words: dict[tuple[int, int], list[PrimExpr]]) -> None:
        size = self.destination.out.itemsize
        if size != 2:  # stmatrix moves 16-bit elements only
            for at, address in self._addresses(box, buffer).items():
                memory.store(self.kernel, "shared", address, words[at], _PAIR * size)
            return
        for address, pairs in self._matrices(box, buffer):
            mma.store_matrices(self.kernel, address, [words[at][0] for at in pairs])

    def _addresses(self, box: Box, buffer: PrimExpr) -> dict[tuple[int, int], PrimExpr]:
        size, tile = self.destination.out.itemsize, self.staging.tile_of(box)
        offset = tile.offset(self._lane // QUAD, self._lane % QUAD * _PAIR * size)
        return {(across, down): tile.moved(buffer, offset, down, across * size) for across, down in _pairs(box)}

    def _matrices(self, box: Box, buffer: PrimExpr) -> list[tuple[PrimExpr, list[tuple[int, int]]]]:
        """For each 16 columns of float16, this lane's address in four 8×8 matrices, and the pair that each holds."""
        tile, pairs = self.staging.tile_of(box), _pairs(box)
        offset = tile.offset(self._lane % WARP_ROWS, self._lane // WARP_ROWS * VECTOR_BYTES)
        fours = (pairs[first : first + 4] for first in range(0, len(pairs), 4))
        return [(tile.moved(buffer, offset, 0, four[0][0] * 2), four) for four in fours]


def _pairs(box: Box) -> list[tuple[int, int]]:
    """A lane's pairs in a box, as the columns across and the rows down from its first."""
    return list(itertools.product(range(0, box.columns, MMA_N), (0, ROWS_AT_ONCE)))
