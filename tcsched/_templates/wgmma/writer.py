"""The way out: each warp finishes its sums in registers, lays slabs of them in shared memory, and has TMA store those.

Slabs are a warp's own, so warps never wait for each other, and TMA clips them at the output's edges.
"""

import itertools
from typing import Any

from tcsched._configs.mma import MMA_N
from tcsched._configs.rules import WARP
from tcsched._configs.tma import tma_layout
from tcsched._configs.wgmma import LINE_BYTES, SLABS_PER_WARP, WARP_ROWS, WARPGROUP_WARPS, WGMMA_M, slab_line_bytes
from tcsched._runtime.kernel import Config
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.output import Epilogue, Sink, plane_of
from tcsched._templates.tirx.places import Place
from tcsched._templates.tirx.sums import QUAD, ROWS_AT_ONCE, Sums
from tcsched._templates.tirx.tiles import Swizzle, Tile
from tcsched._templates.wgmma.producer import box_corner
from tcsched._templates.wgmma.ring import fence_async_proxy
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.views import GemmView

_SLAB_BYTES = WARP_ROWS * LINE_BYTES


class Writer:
    def __init__(
        self, kernel: KernelBuilder, view: GemmView, config: Config, sink: Sink, slabs: Any, warp: Any
    ) -> None:
        """`warp` counts the consumers' warps."""
        self.kernel, self.view, self.config, self.sink = kernel, view, config, sink
        self._lane = kernel.let("lane", kernel.thread % WARP)
        self._warp_row = kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP_ROWS)
        self._slabs = kernel.let("slabs", slabs + warp * (SLABS_PER_WARP * _SLAB_BYTES))
        self._swizzle = Swizzle(slab_line_bytes(view, config))
        self._width = self._swizzle.line_bytes // sink.out.itemsize
        self._layout = tma_layout(sink.out, (Role.COLUMN, Role.ROW))
        self._map = kernel.tensor_map(self._layout.tensor_map(self._swizzle.line_bytes, WARP_ROWS))

    def write(self, tile: Tile, first_row: Any, sums: Sums) -> None:
        kernel, batch = self.kernel, plane_of(self.view, tile.split, tile.batch)
        epilogue = Epilogue(kernel, self.view, self.sink, batch, (self.config["block_m"], self.config["block_n"]))
        top = kernel.let("top", tile.row + first_row + self._warp_row)
        row = Place(kernel.let("row", top + self._lane // QUAD))
        column = Place(kernel.let("column", tile.column + self._lane % QUAD * 2))
        corners = itertools.product(range(0, self.config["block_n"], self._width), range(len(sums.rows)))
        for index, (left, band) in enumerate(corners):
            pairs = list(itertools.product(range(0, self._width, MMA_N), (0, ROWS_AT_ONCE)))
            places = [(row + (band * WGMMA_M + down), column + (left + across)) for across, down in pairs]
            for place in places:
                epilogue.fetch(*place, 2)
            words = {}
            for (across, down), place in zip(pairs, places, strict=True):
                values = sums.values(sums.pair(band * WARP_ROWS + down, (left + across) // MMA_N))
                words[across, down] = ptx.pack(kernel, epilogue.finish(*place, values), self.sink.out.tensor.dtype)
            slab = self._slabs + index % SLABS_PER_WARP * _SLAB_BYTES
            # A tile starts with the first slab again, which the tile before may have used last.
            self._await_stores(still_reading=SLABS_PER_WARP - 1 if index else 0)
            self._fill(slab, words)
            self._store(slab, {Role.BATCH: batch, Role.ROW: top + band * WGMMA_M, Role.COLUMN: tile.column + left})

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._await_stores(still_reading=0)

    def _await_stores(self, still_reading: int) -> None:
        ptx.instruction(self.kernel, "cp.async.bulk.wait_group.read {count};", count=still_reading)
        self._meet()

    def _fill(self, slab: Any, words: dict[tuple[int, int], list[Any]]) -> None:
        size, lane = self.sink.out.itemsize, self._lane
        if size == 2:
            offset = self._swizzle.offset(lane % WARP_ROWS, lane // WARP_ROWS * VECTOR_BYTES)
            for left in range(0, self._width, 2 * MMA_N):
                matrices = [words[left + across, down][0] for across in (0, MMA_N) for down in (0, ROWS_AT_ONCE)]
                text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{address}], {matrices};"
                address = self._swizzle.moved(slab, offset, 0, left * size)
                ptx.instruction(self.kernel, text, address=address, matrices=matrices)
            return
        # stmatrix moves 16-bit elements only.
        offset = self._swizzle.offset(lane // QUAD, lane % QUAD * 2 * size)
        for (across, down), pair in words.items():
            ptx.store(self.kernel, "shared", self._swizzle.moved(slab, offset, down, across * size), pair, 2 * size)

    def _store(self, slab: Any, indices: dict[Role, Any]) -> None:
        fence_async_proxy(self.kernel)
        self._meet()
        with self.kernel.when(self._lane == 0):
            rank, corner = len(self._layout.roles), box_corner(self._layout, indices)
            text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [{{map}}, {{corner}}], [{{slab}}];"
            ptx.instruction(self.kernel, text, map=self._map, corner=corner, slab=slab)
            ptx.instruction(self.kernel, "cp.async.bulk.commit_group;")

    def _meet(self) -> None:
        ptx.instruction(self.kernel, "bar.warp.sync 0xffffffff;")
