"""Each warp runs the epilogue in registers, and has TMA store the results from a staging buffer in shared memory.

Staging buffers are a warp's own, so warps never wait for each other. TMA clips them at the output's edges.
"""

import itertools

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.gemm.fragments import MMA_N
from tcsched._templates.gemm.tma import tma_layout
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import QUAD, ROWS_AT_ONCE, Accumulator
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.iterators import GemmIndex
from tcsched._templates.tirx.output import Destination, Epilogue, plane_of
from tcsched._templates.tirx.tiles import Swizzle, Tile
from tcsched._templates.wgmma.pipeline import fence_async_proxy
from tcsched._templates.wgmma.plan import (
    LINE_BYTES,
    STAGING_BUFFERS_PER_WARP,
    WARP_ROWS,
    WARPGROUP_WARPS,
    WGMMA_M,
    staging_line_bytes,
)
from tcsched._templates.wgmma.producer import box_corner
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView

_BUFFER_BYTES = WARP_ROWS * LINE_BYTES


class TmaEpilogue:
    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        config: Config,
        destination: Destination,
        staging: PrimExpr,
        warp: PrimExpr,
    ) -> None:
        """`warp` counts the consumers' warps."""
        self.kernel, self.view, self.config, self.destination = kernel, view, config, destination
        self._lane = kernel.let("lane", kernel.thread % WARP)
        self._warp_row = kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP_ROWS)
        self._staging = kernel.let("staging", staging + warp * (STAGING_BUFFERS_PER_WARP * _BUFFER_BYTES))
        self._swizzle = Swizzle(staging_line_bytes(view, config))
        self._width = self._swizzle.line_bytes // destination.out.itemsize
        self._layout = tma_layout(destination.out, (Role.COLUMN, Role.ROW))
        self._map = kernel.tensor_map(self._layout.tensor_map(self._swizzle.line_bytes, WARP_ROWS))

    def write(self, tile: Tile, first_row: PrimExpr, accumulator: Accumulator) -> None:
        kernel, batch = self.kernel, plane_of(self.view, tile.split, tile.batch)
        epilogue = Epilogue(
            kernel, self.view, self.destination, batch, (self.config["block_m"], self.config["block_n"])
        )
        top = kernel.let("top", tile.row + first_row + self._warp_row)
        row = GemmIndex(kernel.let("row", top + self._lane // QUAD))
        column = GemmIndex(kernel.let("column", tile.column + self._lane % QUAD * 2))
        corners = itertools.product(range(0, self.config["block_n"], self._width), range(len(accumulator.rows)))
        for index, (left, row_tile) in enumerate(corners):
            pairs = list(itertools.product(range(0, self._width, MMA_N), (0, ROWS_AT_ONCE)))
            indices = [(row + (row_tile * WGMMA_M + down), column + (left + across)) for across, down in pairs]
            for at in indices:
                epilogue.fetch(*at, 2)
            words = {}
            for (across, down), at in zip(pairs, indices, strict=True):
                values = accumulator.values(accumulator.pair(row_tile * WARP_ROWS + down, (left + across) // MMA_N))
                words[across, down] = ptx.pack(kernel, epilogue.finish(*at, values), self.destination.out.tensor.dtype)
            buffer = self._staging + index % STAGING_BUFFERS_PER_WARP * _BUFFER_BYTES
            # A tile starts with the first buffer again, which the tile before may have used last.
            self._await_stores(still_reading=STAGING_BUFFERS_PER_WARP - 1 if index else 0)
            self._fill(buffer, words)
            self._store(
                buffer, {Role.BATCH: batch, Role.ROW: top + row_tile * WGMMA_M, Role.COLUMN: tile.column + left}
            )

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._await_stores(still_reading=0)

    def _await_stores(self, still_reading: int) -> None:
        ptx.instruction(self.kernel, "cp.async.bulk.wait_group.read {count};", count=still_reading)
        self._sync_warp()

    def _fill(self, buffer: PrimExpr, words: dict[tuple[int, int], list[PrimExpr]]) -> None:
        size, lane = self.destination.out.itemsize, self._lane
        if size == 2:
            offset = self._swizzle.offset(lane % WARP_ROWS, lane // WARP_ROWS * VECTOR_BYTES)
            for left in range(0, self._width, 2 * MMA_N):
                matrices = [words[left + across, down][0] for across in (0, MMA_N) for down in (0, ROWS_AT_ONCE)]
                text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{address}], {matrices};"
                address = self._swizzle.moved(buffer, offset, 0, left * size)
                ptx.instruction(self.kernel, text, address=address, matrices=matrices)
            return
        # stmatrix moves 16-bit elements only.
        offset = self._swizzle.offset(lane // QUAD, lane % QUAD * 2 * size)
        for (across, down), pair in words.items():
            ptx.store(self.kernel, "shared", self._swizzle.moved(buffer, offset, down, across * size), pair, 2 * size)

    def _store(self, buffer: PrimExpr, indices: dict[Role, PrimExpr]) -> None:
        fence_async_proxy(self.kernel)
        self._sync_warp()
        with self.kernel.when(self._lane == 0):
            rank, corner = len(self._layout.roles), box_corner(self._layout, indices)
            text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [{{map}}, {{corner}}], [{{buffer}}];"
            ptx.instruction(self.kernel, text, map=self._map, corner=corner, buffer=buffer)
            ptx.instruction(self.kernel, "cp.async.bulk.commit_group;")

    def _sync_warp(self) -> None:
        ptx.instruction(self.kernel, "bar.warp.sync 0xffffffff;")
