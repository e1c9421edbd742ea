"""Staging buffers: TMA stores the output from them, and loads a residual into them first.

They are a warp's own, so warps never wait for each other. TMA clips each box at the output's edges.
"""

from collections.abc import Mapping

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import LINE_BYTES
from tcsched._kernels.templates.tirx.builder import KernelBuilder
from tcsched._kernels.templates.tirx.ptx import mbarrier, memory, threads, tma
from tcsched._kernels.templates.tirx.shared_tiles import SwizzledTile
from tcsched._kernels.templates.warp_specialized.plan import Box, SharedLayout
from tcsched._kernels.templates.warp_specialized.tma_tensors import tma_tensor
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role
from tcsched._workloads.gemm.views import GemmView


class StagingBuffers:
    """The buffers of the epilogue's `warp`. For each tile, `begin`; for each box, `acquire`, fill and `store`."""

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        layout: SharedLayout,
        shared: PrimExpr,
        warp: PrimExpr,
        out: Access,
        residual: Access | None,
    ) -> None:
        self.kernel, self.boxes, self.count = kernel, layout.boxes, layout.buffers
        self._rows, self._itemsize = layout.buffer_rows, out.itemsize
        self._address = kernel.let("staging", shared + warp * (self.count * self._rows * LINE_BYTES) + layout.staging)
        self._barrier = mbarrier.nth(shared, warp) + layout.residual_barriers
        self._is_leader = kernel.thread % WARP == 0
        self._out = self._by_width(view, out)
        self._residual = self._by_width(view, residual) if residual else {}
        self._parity = kernel.variable("residual_parity", 0) if residual else None
        self._corner: Mapping[Role, PrimExpr] = {}

    def tile_of(self, box: Box) -> SwizzledTile:
        return SwizzledTile(box.columns * self._itemsize)

    def begin(self, corner: Mapping[Role, PrimExpr]) -> None:
        """`corner` is where the warp's share of a tile starts. Call this ahead of the tile's MMAs.

        A residual is requested now: into the buffers as far as they go, and beyond that into L2.
        """
        self._corner = corner
        if self._residual:
            self.drain()  # only the leader has to, since the others wait for the residual
            self._request(range(min(self.count, len(self.boxes))))
            with self.kernel.when(self._is_leader):
                for index in range(self.count, len(self.boxes)):
                    self._residual[self.boxes[index].columns].prefetch(self._corner_of(index))

    def acquire(self, index: int) -> PrimExpr:
        """The address of a box's buffer, once the warp may write it. It holds the residual, if there is one."""
        if not self._residual:
            # A tile starts with the first buffer again, which the tile before may have used last.
            if index == 0 or index >= self.count:
                self._await_stores(still_reading=self.count - 1 if index else 0)
            return self._buffer(index)
        if index == 0 or index >= self.count:
            mbarrier.wait_and_flip(self.kernel, self._barrier, self._parity)
        if self.count <= index + 1 < len(self.boxes):
            self._await_stores(still_reading=self.count - 2)
            self._request(range(index + 1, index + 2))
        return self._buffer(index)

    def store(self, index: int) -> None:
        memory.fence_async_proxy(self.kernel)
        threads.sync_warp(self.kernel)
        with self.kernel.when(self._is_leader):
            self._out[self.boxes[index].columns].store(self._corner_of(index), self._buffer(index))
            # A tile that uses no buffer twice is awaited as a whole, so one group does for it.
            if self.count < len(self.boxes) or index == len(self.boxes) - 1:
                tma.commit_stores(self.kernel)

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_until_read(self.kernel, still_reading=0)

    def _by_width(self, view: GemmView, access: Access) -> dict[int, tma.TmaTensor]:
        return {
            width: tma_tensor(self.kernel, view, access, (Role.COLUMN, Role.ROW), width * self._itemsize, self._rows)
            for width in dict.fromkeys(box.columns for box in self.boxes)
        }

    def _buffer(self, index: int) -> PrimExpr:
        return self._address + index % self.count * self._rows * LINE_BYTES

    def _corner_of(self, index: int) -> dict[Role, PrimExpr]:
        box, corner = self.boxes[index], self._corner
        return {**corner, Role.ROW: corner[Role.ROW] + box.down, Role.COLUMN: corner[Role.COLUMN] + box.left}

    def _request(self, indices: range) -> None:
        tensors = {index: self._residual[self.boxes[index].columns] for index in indices}
        with self.kernel.when(self._is_leader):
            mbarrier.arrive_expecting(self.kernel, self._barrier, sum(tensor.box_bytes for tensor in tensors.values()))
            for index, tensor in tensors.items():
                tensor.load(self._corner_of(index), self._buffer(index), self._barrier)

    def _await_stores(self, still_reading: int) -> None:
        tma.wait_until_read(self.kernel, still_reading)
        threads.sync_warp(self.kernel)
