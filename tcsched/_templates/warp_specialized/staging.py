"""Staging buffers: TMA stores the output from them, and loads a residual into them first.

They are a warp's own, so warps never wait for each other. TMA clips each box at the output's edges.
"""

from collections.abc import Mapping, Sequence

from tcsched._gpus import WARP
from tcsched._templates.gemm.tma import tma_layout
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.tiles import Swizzle
from tcsched._templates.warp_specialized.pipeline import arrive_expecting, fence_async_proxy, wait_for_phase
from tcsched._templates.warp_specialized.plan import LINE_BYTES, Box
from tcsched._templates.warp_specialized.tma import TmaTensor
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role


class StagingBuffers:
    """`count` buffers of `rows` lines at `address`. For each tile, `begin`; for each box, `acquire`, fill and `store`.

    With a `residual`, `barrier` is an mbarrier of this warp's own that counts one arrival.
    """

    def __init__(
        self,
        kernel: KernelBuilder,
        out: Access,
        boxes: Sequence[Box],
        *,
        rows: int,
        address: PrimExpr,
        count: int,
        residual: Access | None = None,
        barrier: PrimExpr = None,
    ) -> None:
        self.kernel, self.boxes, self.count = kernel, boxes, count
        self._rows, self._itemsize = rows, out.itemsize
        self._address, self._barrier = kernel.let("staging", address), barrier
        self._is_leader = kernel.thread % WARP == 0
        self._out = self._by_width(out)
        self._residual = self._by_width(residual) if residual else {}
        self._parity = kernel.variable("residual_parity", 0) if residual else None
        self._corner: Mapping[Role, PrimExpr] = {}

    def swizzle(self, box: Box) -> Swizzle:
        return Swizzle(box.columns * self._itemsize)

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
            assert self._parity is not None
            wait_for_phase(self.kernel, self._barrier, self._parity)
            self.kernel.assign(self._parity, self._parity ^ 1)
        if self.count <= index + 1 < len(self.boxes):
            self._await_stores(still_reading=self.count - 2)
            self._request(range(index + 1, index + 2))
        return self._buffer(index)

    def store(self, index: int) -> None:
        fence_async_proxy(self.kernel)
        self._sync_warp()
        with self.kernel.when(self._is_leader):
            self._out[self.boxes[index].columns].store(self._corner_of(index), self._buffer(index))
            # A tile that uses no buffer twice is awaited as a whole, so one group does for it.
            if self.count < len(self.boxes) or index == len(self.boxes) - 1:
                ptx.instruction(self.kernel, "cp.async.bulk.commit_group;")

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        ptx.instruction(self.kernel, "cp.async.bulk.wait_group.read 0;")

    def _by_width(self, access: Access) -> dict[int, TmaTensor]:
        layout = tma_layout(access, (Role.COLUMN, Role.ROW))
        widths = dict.fromkeys(box.columns for box in self.boxes)
        return {width: TmaTensor(self.kernel, layout, width * self._itemsize, self._rows) for width in widths}

    def _buffer(self, index: int) -> PrimExpr:
        return self._address + index % self.count * self._rows * LINE_BYTES

    def _corner_of(self, index: int) -> dict[Role, PrimExpr]:
        box, corner = self.boxes[index], self._corner
        return {**corner, Role.ROW: corner[Role.ROW] + box.down, Role.COLUMN: corner[Role.COLUMN] + box.left}

    def _request(self, indices: range) -> None:
        tensors = {index: self._residual[self.boxes[index].columns] for index in indices}
        with self.kernel.when(self._is_leader):
            arrive_expecting(self.kernel, self._barrier, sum(tensor.box_bytes for tensor in tensors.values()))
            for index, tensor in tensors.items():
                tensor.load(self._corner_of(index), self._buffer(index), self._barrier)

    def _await_stores(self, still_reading: int) -> None:
        ptx.instruction(self.kernel, "cp.async.bulk.wait_group.read {count};", count=still_reading)
        self._sync_warp()

    def _sync_warp(self) -> None:
        ptx.instruction(self.kernel, "bar.warp.sync 0xffffffff;")
