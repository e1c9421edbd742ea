"""An epilogue warp. Each thread reads one row of the accumulator from tensor memory, and TMA stores the results."""

from dataclasses import dataclass

from tcsched._gpus import WARP
from tcsched._runtime.kernel import Config
from tcsched._templates.tcgen05 import plan, tensor_memory
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder
from tcsched._templates.tirx.iterators import GemmIndex
from tcsched._templates.tirx.output import Destination, OutputIterator, plane_of
from tcsched._templates.tirx.tiles import Tile
from tcsched._templates.warp_specialized.pipeline import Pipeline, PipelineState, arrive
from tcsched._templates.warp_specialized.plan import BARRIER_BYTES, WARPGROUP_WARPS, Box, staged_residual
from tcsched._templates.warp_specialized.staging import StagingBuffers
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.views import GemmView

_WIDEST_LOAD, _NARROWEST_LOAD = 32, 16  # columns of tensor memory
_EXTRAS_BYTES = 128  # of bias and the like, that a thread has the registers to load ahead


@dataclass(frozen=True)
class _Fragment:
    """The columns of a box that one load brings, counted from the box's first."""

    index: int
    box: Box
    across: int
    columns: int


class TensorMemoryEpilogue:
    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        config: Config,
        destination: Destination,
        accumulators: Pipeline,
        shared: PrimExpr,
        warp: PrimExpr,
    ) -> None:
        """`warp` counts the epilogue's warps. They start a warpgroup, as the hardware ties lanes to a warp's number."""
        self.kernel, self.view, self.config, self.destination = kernel, view, config, destination
        self._accumulators, self._state = accumulators, PipelineState(accumulators, first_pass_waits=True)
        self._lane = kernel.let("lane", kernel.thread % WARP)
        self._warp_row = kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP)
        self._warp_column = kernel.let("warp_column", warp // WARPGROUP_WARPS * plan.warp_columns(config))
        layout, residual = plan.shared_layout(view, config), staged_residual(view, config)
        self._residual = next((access for access in destination.extras if access.tensor.name == residual), None)
        self._direct = [access for access in destination.extras if access != self._residual]
        self.staging = StagingBuffers(
            kernel,
            destination.out,
            plan.output_boxes(view, config),
            rows=WARP,
            address=shared + warp * (layout.staging_buffers * plan.BUFFER_BYTES) + layout.staging,
            count=layout.staging_buffers,
            residual=self._residual,
            barrier=shared + warp * BARRIER_BYTES + layout.residual_barriers,
        )
        column_bytes = sum(access.itemsize for access in self._direct if access.varies_with(Role.COLUMN))
        widest = _WIDEST_LOAD if column_bytes * _WIDEST_LOAD <= _EXTRAS_BYTES // 2 else _NARROWEST_LOAD
        self._loads_extras_ahead = column_bytes * widest <= _EXTRAS_BYTES
        self._fragments = [
            _Fragment(index, box, across, min(widest, box.columns))
            for index, box in enumerate(self.staging.boxes)
            for across in range(0, box.columns, widest)
        ]

    def write(self, tile: Tile) -> None:
        """A fragment is loaded while the one before it is worked on."""
        kernel, state = self.kernel, self._state
        self._request_inputs(tile)
        state.wait(self._accumulators.full(state.stage))
        tensor_memory.fence_after_waiting(kernel)
        first_word = (self._warp_row << tensor_memory.LANE_SHIFT) + self._warp_column
        address = kernel.let("accumulator_address", self._accumulators.data(state.stage) + first_word)
        loading = self._start_load(address, self._fragments[0])
        for fragment, following in zip(self._fragments, [*self._fragments[1:], None], strict=True):
            registers = loading
            tensor_memory.wait_for_load(kernel, registers)
            if following is None:
                tensor_memory.fence_before_arriving(kernel)
                arrive(kernel, self._accumulators.empty(state.stage), True)
            else:
                loading = self._start_load(address, following)
                if self._loads_extras_ahead:
                    self._read_extras(following)
            if fragment.across == 0:
                buffer = self.staging.acquire(fragment.index)
            self._finish(fragment, registers, buffer)
            if fragment.across + fragment.columns == fragment.box.columns:
                self.staging.store(fragment.index)
        state.advance()

    def _request_inputs(self, tile: Tile) -> None:
        """Their latency passes while the tile's MMAs run."""
        kernel, batch = self.kernel, plane_of(self.view, tile.split, tile.batch)
        top, left = kernel.let("top", tile.row + self._warp_row), kernel.let("left", tile.column + self._warp_column)
        self._row, self._column = GemmIndex(kernel.let("row", top + self._lane)), GemmIndex(left)
        shape = self.config["block_m"], self.config["block_n"]
        self._extras = {access: OutputIterator(kernel, self.view, access, batch, shape) for access in self._direct}
        thread, threads = kernel.thread - WARPGROUP_WARPS * WARP, WARP * plan.epilogue_warps(self.config)
        for access, extra in self._extras.items():
            if access.varies_with(Role.COLUMN):
                extra.prefetch(tile.row, tile.column, shape, thread, threads)
        self.staging.begin({Role.BATCH: batch, Role.ROW: top, Role.COLUMN: left})
        self._read_extras(self._fragments[0])

    def _start_load(self, address: PrimExpr, fragment: _Fragment) -> list[PrimExpr]:
        column = fragment.box.down // plan.MMA_ROWS * self.config["block_n"] + fragment.box.left + fragment.across
        dtype = "uint32" if self.view.workload.accumulate == "float16" else self.view.workload.accumulate
        return tensor_memory.start_load(self.kernel, address + column, fragment.columns, dtype)

    def _read_extras(self, fragment: _Fragment) -> dict[Access, list[PrimExpr]]:
        """Only the first call for a fragment loads anything."""
        row, column = self._row + fragment.box.down, self._column + (fragment.box.left + fragment.across)
        return {access: extra.read(row, column, fragment.columns) for access, extra in self._extras.items()}

    def _finish(self, fragment: _Fragment, registers: list[PrimExpr], buffer: PrimExpr) -> None:
        """Runs the epilogue, and puts the results in this thread's line of the buffer, where its residual was."""
        kernel, out, swizzle = self.kernel, self.destination.out, self.staging.swizzle(fragment.box)
        if self.view.workload.accumulate == "float16":  # each has the low half of a word
            registers = [ptx.unpack([register], "float16", 1)[0] for register in registers]
        direct, length = self._read_extras(fragment), VECTOR_BYTES // out.itemsize
        line = swizzle.offset(self._lane, 0)
        addresses = {
            start: swizzle.moved(buffer, line, 0, (fragment.across + start) * out.itemsize)
            for start in range(0, fragment.columns, length)
        }
        if self._residual:
            words = [word for to in addresses.values() for word in ptx.load_shared(kernel, to, VECTOR_BYTES)]
            direct[self._residual] = ptx.unpack(words, out.tensor.dtype, fragment.columns)
        for start, address in addresses.items():
            extras = [direct[access][start : start + length] for access in self.destination.extras]
            results = self.destination.finish(kernel, registers[start : start + length], extras)
            ptx.store(kernel, "shared", address, ptx.pack(kernel, results, out.tensor.dtype), VECTOR_BYTES)
