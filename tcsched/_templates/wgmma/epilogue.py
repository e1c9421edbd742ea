"""Each warp runs the epilogue in registers, a box at a time, and has TMA store the results."""

import itertools
from collections.abc import Iterator

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.fragments import MMA_N
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import QUAD, ROWS_AT_ONCE, Accumulator
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.iterators import GemmIndex
from tcsched._templates.tirx.output import Destination, OutputIterator, plane_of
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.warp_specialized.plan import BARRIER_BYTES, WARPGROUP, WARPGROUP_WARPS, Box, staged_residual
from tcsched._templates.warp_specialized.staging import StagingBuffers
from tcsched._templates.wgmma import plan
from tcsched._templates.wgmma.plan import BUFFER_BYTES, WARP_ROWS, WGMMA_M
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.views import GemmView

_PAIR = 2  # a lane's neighbouring columns in each 8


class TmaEpilogue:
    """For each tile, call `request_inputs` ahead of its MMAs and `write` after them."""

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        config: Config,
        destination: Destination,
        shared: PrimExpr,
        warp: PrimExpr,
    ) -> None:
        """`warp` counts the consumers' warps."""
        self.kernel, self.view, self.config, self.destination = kernel, view, config, destination
        self._lane = kernel.let("lane", kernel.thread % WARP)
        self._warp_row = kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP_ROWS)
        layout, residual = plan.shared_layout(view, config), staged_residual(view, config)
        self._residual = next((access for access in destination.extras if access.tensor.name == residual), None)
        self.staging = StagingBuffers(
            kernel,
            destination.out,
            plan.output_boxes(view, config),
            rows=WARP_ROWS,
            address=shared + warp * (layout.staging_buffers * BUFFER_BYTES) + layout.staging,
            count=layout.staging_buffers,
            residual=self._residual,
            barrier=shared + warp * BARRIER_BYTES + layout.residual_barriers,
        )

    def request_inputs(self, tile: Tile, first_row: PrimExpr) -> None:
        kernel, batch = self.kernel, plane_of(self.view, tile.split, tile.batch)
        rows, columns = plan.consumer_rows(self.config), self.config["block_n"]
        top = kernel.let("top", tile.row + first_row + self._warp_row)
        self._row = GemmIndex(kernel.let("row", top + self._lane // QUAD))
        self._column = GemmIndex(kernel.let("column", tile.column + self._lane % QUAD * _PAIR))
        self._by_column: dict[Access, list[list[PrimExpr]]] = {}
        self._extras = {
            access: OutputIterator(kernel, self.view, access, batch, (self.config["block_m"], columns))
            for access in self.destination.extras
            if access != self._residual
        }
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
        dtype = self.destination.out.tensor.dtype
        for index, box in enumerate(self.staging.boxes):
            # Without a residual the buffer is needed only once the results are ready, so the wait comes later.
            buffer = self.staging.acquire(index) if self._residual else None
            # Inputs are taken pair by pair, which leaves ptxas free to hold few of them at once.
            extras = [self._values(access, box, buffer) for access in self.destination.extras]
            words = {}
            for (across, down), *inputs in zip(_pairs(box), *extras, strict=True):
                pair = accumulator.pair(box.down // WGMMA_M * WARP_ROWS + down, (box.left + across) // MMA_N)
                results = self.destination.finish(self.kernel, accumulator.values(pair), inputs)
                words[across, down] = ptx.pack(self.kernel, results, dtype)
            self._fill(box, buffer if self._residual else self.staging.acquire(index), words)
            self.staging.store(index)

    def _values(self, access: Access, box: Box, buffer: PrimExpr) -> Iterator[list[PrimExpr]]:
        """A tensor's values at each of the box's `_pairs`."""
        dtype = access.tensor.dtype
        if access == self._residual:
            yield from (ptx.unpack(words, dtype, _PAIR) for words in self._read(box, buffer))
        elif access in self._by_column:
            for left in range(box.left, box.left + box.columns, MMA_N):
                vector, first_lane = divmod(left // _PAIR, WARP)
                held, lane = self._by_column[access][vector], first_lane + self._lane % QUAD
                values = ptx.unpack([ptx.shuffle(self.kernel, word, lane) for word in held], dtype, _PAIR)
                yield from (values, values)
        else:
            row, column = self._row + box.down, self._column + box.left
            yield from (self._extras[access].read(row + down, column + across, _PAIR) for across, down in _pairs(box))

    def _read(self, box: Box, buffer: PrimExpr) -> Iterator[list[PrimExpr]]:
        size = self.destination.out.itemsize
        if size != 2:
            yield from (ptx.load_shared(self.kernel, at, _PAIR * size) for at in self._addresses(box, buffer).values())
            return
        for address, pairs in self._matrices(box, buffer):
            matrices = self.kernel.registers("residual", len(pairs), "uint32")
            text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {matrices}, [{address}];"
            ptx.instruction(self.kernel, text, matrices=ptx.Written(matrices), address=address)
            yield from ([word] for word in matrices)

    def _fill(self, box: Box, buffer: PrimExpr, words: dict[tuple[int, int], list[PrimExpr]]) -> None:
        size = self.destination.out.itemsize
        if size != 2:  # stmatrix moves 16-bit elements only
            for at, address in self._addresses(box, buffer).items():
                ptx.store(self.kernel, "shared", address, words[at], _PAIR * size)
            return
        for address, pairs in self._matrices(box, buffer):
            text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{address}], {matrices};"
            ptx.instruction(self.kernel, text, address=address, matrices=[words[at][0] for at in pairs])

    def _addresses(self, box: Box, buffer: PrimExpr) -> dict[tuple[int, int], PrimExpr]:
        size, swizzle = self.destination.out.itemsize, self.staging.swizzle(box)
        offset = swizzle.offset(self._lane // QUAD, self._lane % QUAD * _PAIR * size)
        return {(across, down): swizzle.moved(buffer, offset, down, across * size) for across, down in _pairs(box)}

    def _matrices(self, box: Box, buffer: PrimExpr) -> list[tuple[PrimExpr, list[tuple[int, int]]]]:
        """For each 16 columns of float16, this lane's address in four 8×8 matrices, and the pair that each holds."""
        swizzle, pairs = self.staging.swizzle(box), _pairs(box)
        offset = swizzle.offset(self._lane % WARP_ROWS, self._lane // WARP_ROWS * VECTOR_BYTES)
        fours = (pairs[first : first + 4] for first in range(0, len(pairs), 4))
        return [(swizzle.moved(buffer, offset, 0, four[0][0] * 2), four) for four in fours]


def _pairs(box: Box) -> list[tuple[int, int]]:
    """A lane's pairs in a box, as the columns across and the rows down from its first."""
    return list(itertools.product(range(0, box.columns, MMA_N), (0, ROWS_AT_ONCE)))
