"""An epilogue warp. Each thread reads one row of the accumulator from tensor memory, and TMA stores the results."""

from dataclasses import dataclass

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import TCGEN05_M, WARPGROUP, WARPGROUP_WARPS
from tcsched._kernels.templates.tcgen05 import plan
from tcsched._kernels.templates.tcgen05.pairs import combine_in_pairs, finish_in_pairs
from tcsched._kernels.templates.tirx.iterators import GemmIndex
from tcsched._kernels.templates.tirx.output import plane_of
from tcsched._kernels.templates.tirx.pipeline import Pipeline, PipelineState
from tcsched._kernels.templates.tirx.ptx import cluster, mbarrier, memory, tcgen05
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.warp_specialized.block import PersistentBlock
from tcsched._kernels.templates.warp_specialized.plan import Box
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role

_WIDEST_LOAD, _NARROWEST_LOAD = 32, 16  # columns of tensor memory
_EXTRAS_BYTES = 128  # of bias and the like, that a thread has the registers to load ahead


@dataclass(frozen=True)
class _Fragment:
    """The columns of a box that one load brings, or with a gate one from each half. They are counted from its first."""

    index: int
    box: Box
    across: int
    columns: int


class TensorMemoryEpilogue:
    def __init__(self, block: PersistentBlock, accumulators: Pipeline, warp: PrimExpr) -> None:
        """`warp` counts the epilogue's warps. They start a warpgroup, as the hardware ties lanes to a warp's number."""
        kernel, config = block.kernel, block.config
        self.kernel, self.block, self.destination = kernel, block, block.destination
        self._accumulate, self._state = block.view.workload.accumulate, PipelineState(accumulators, is_producer=False)
        self._columns = config["block_n"]
        self._in_first_block = accumulators.in_block(0) if block.cluster > 1 else None  # which issues a pair's MMAs
        self._lane = kernel.let("lane", kernel.thread % WARP)
        self._warp_row = kernel.let("warp_row", warp % WARPGROUP_WARPS * WARP)
        self._warp_column = kernel.let("warp_column", warp // WARPGROUP_WARPS * plan.warp_columns(config))
        self.staging = block.staging_buffers(warp)
        column_bytes = sum(access.itemsize for access in block.unstaged_extras if access.varies_with(Role.COLUMN))
        self._run_starts = self.destination.run_starts(block.view)
        has_room = column_bytes * _WIDEST_LOAD <= _EXTRAS_BYTES // 2 and not self.destination.gate
        widest = _WIDEST_LOAD if has_room else _NARROWEST_LOAD
        self._loads_extras_ahead = column_bytes * widest * len(self._run_starts) <= _EXTRAS_BYTES
        self._fragments = [
            _Fragment(index, box, across, min(widest, box.columns))
            for index, box in enumerate(self.staging.boxes)
            for across in range(0, box.columns, widest)
        ]

    def write(self, tile: Tile) -> None:
        """A fragment is loaded while the one before it is worked on."""
        kernel, state = self.kernel, self._state
        self._request_inputs(tile)
        state.wait()
        tcgen05.fence_after_waiting(kernel)
        first_word = tcgen05.offset_of(self._warp_row, self._warp_column)
        address = kernel.let("accumulator_address", state.data + first_word)
        loading = self._start_load(address, self._fragments[0])
        for fragment, following in zip(self._fragments, [*self._fragments[1:], None], strict=True):
            runs = loading
            tcgen05.wait_for_load(kernel, [register for run in runs for register in run])
            if following is None:
                self._release_accumulator()
            else:
                loading = self._start_load(address, following)
                if self._loads_extras_ahead:
                    self._read_extras(following)
            if fragment.across == 0:
                buffer = self.staging.acquire(fragment.index)
            self._finish(fragment, runs, buffer)
            if fragment.across + fragment.columns == fragment.box.columns:
                self.staging.store(fragment.index)
        state.advance()

    def _release_accumulator(self) -> None:
        tcgen05.fence_before_arriving(self.kernel)
        if self._in_first_block:
            cluster.arrive(self.kernel, self._in_first_block.empty(self._state.stage))
        else:
            mbarrier.arrive(self.kernel, self._state.done, True)

    def _request_inputs(self, tile: Tile) -> None:
        """Their latency passes while the tile's MMAs run."""
        kernel, batch = self.kernel, plane_of(self.kernel, self.block.view, tile.split, tile.batch)
        top, left = kernel.let("top", tile.row + self._warp_row), kernel.let("left", tile.column + self._warp_column)
        self._row, self._column = GemmIndex(kernel.let("row", top + self._lane)), GemmIndex(left)
        # Each MMA's rows load a bias anew. Held for the next ones, it would spill.
        self._extras = {down: self.block.unstaged_iterators(batch) for down in plan.row_starts(self.block.config)}
        thread, threads = kernel.thread - WARPGROUP, WARP * self.block.layout.warps
        for access, extra in self._extras[0].items():
            if access.varies_with(Role.COLUMN):
                extra.prefetch(tile.row, tile.column, (self.block.a.extent, self._columns), thread, threads)
        self.staging.begin({Role.BATCH: batch, Role.ROW: top, Role.COLUMN: left})
        self._read_extras(self._fragments[0])

    def _start_load(self, address: PrimExpr, fragment: _Fragment) -> list[list[PrimExpr]]:
        column = fragment.box.down // TCGEN05_M * self._columns + fragment.box.left + fragment.across
        dtype = "uint32" if self._accumulate == "float16" else self._accumulate
        starts = (address + (column + start) for start in self._run_starts)
        return [tcgen05.start_load(self.kernel, start, fragment.columns, dtype) for start in starts]

    def _read_extras(self, fragment: _Fragment) -> list[dict[Access, list[PrimExpr]]]:
        """For each run. Only the first call for a fragment loads anything."""
        row, column = self._row + fragment.box.down, self._column + (fragment.box.left + fragment.across)
        extras = self._extras[fragment.box.down]
        return [
            {access: extra.read(row, column + start, fragment.columns) for access, extra in extras.items()}
            for start in self._run_starts
        ]

    def _finish(self, fragment: _Fragment, runs: list[list[PrimExpr]], buffer: PrimExpr) -> None:
        """Runs the epilogue, and puts the results in this thread's line of the buffer, where its residual was."""
        kernel, out, tile = self.kernel, self.destination.out, self.staging.tile_of(fragment.box)
        if self._accumulate == "float16":  # each has the low half of a word
            runs = [[unpack([register], "float16", 1)[0] for register in run] for run in runs]
        direct, length = self._read_extras(fragment), VECTOR_BYTES // out.itemsize
        line = tile.offset(self._lane, 0)
        addresses = {
            start: tile.moved(buffer, line, 0, (fragment.across + start) * out.itemsize)
            for start in range(0, fragment.columns, length)
        }
        if self.block.residual:
            words = [word for to in addresses.values() for word in memory.load_shared(kernel, to, VECTOR_BYTES)]
            direct[0][self.block.residual] = unpack(words, out.tensor.dtype, fragment.columns)
        for start, address in addresses.items():
            vector, finished = slice(start, start + length), []
            for run, values in zip(runs, direct, strict=True):
                extras = [values[access][vector] for access in self.destination.extras]
                finished.append(finish_in_pairs(kernel, self.destination, run[vector], extras))
            results = combine_in_pairs(kernel, self.destination, finished)
            memory.store(kernel, "shared", address, pack(kernel, results, out.tensor.dtype), VECTOR_BYTES)
