"""The `mma_packed` kernel. Its stages hold the weights as they are stored, and all else is as in `mma`."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from tcsched._cuda.gpus import Gpu
from tcsched._kernels.hardware import MMA_M
from tcsched._kernels.templates.gemm.copies import plan_copy
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.mma.codegen import Block, multistage_kernel
from tcsched._kernels.templates.mma.fragments import WarpOperands
from tcsched._kernels.templates.mma_packed.block_values import BlockValuesCopy
from tcsched._kernels.templates.mma_packed.operands import PackedOperands, write_fragments
from tcsched._kernels.templates.mma_packed.plan import QUAD_K, block_values, packed_bytes, packed_workload, pairs_a_once
from tcsched._kernels.templates.tirx.builder import divide
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy, StageCopy
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._kernels.templates.tirx.weights import prefetch_weights
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.gemm.access import VECTOR_BYTES, Axis, Role
from tcsched._workloads.gemm.views import GemmView


def gemm_kernel(problem: Problem, gpu: Gpu, config: Config, name: str) -> tuple[PrimFunc, Launch]:
    return multistage_kernel(_PackedBlock, problem, gpu, config, name)


class _PackedBlock(Block):
    def prefetch_weights(self) -> None:
        prefetch_weights(self.kernel, *self._in_bytes)
        for copy in self._value_copies:
            copy.prefetch()

    def _spreads_copies(self) -> bool:
        """A tile of 16 rows waits for DRAM instead. And ptxas puts three idle loads before each group of copies."""
        return self.config["block_m"] > MMA_M

    def _finish_own_vectors(self, a_stage: PrimExpr, k_tile: PrimExpr) -> None:
        super()._finish_own_vectors(a_stage, k_tile)
        if pairs_a_once(self.view, self.config):
            write_fragments(self.a_copy, a_stage)

    def _plan_operands(self) -> tuple[Sequence[StageCopy], WarpOperands]:
        kernel, workload, order = self.kernel, packed_workload(self.view), self.vectors.column_of_line
        view, config, tile = self._in_bytes
        w = view.operands[1]
        plan = plan_copy(*w, config["block_n"], config["block_k"], kernel.threads)
        w_copy = OperandCopy(kernel, view, w, plan, tile, kernel.thread, order, packed_bytes(workload, QUAD_K))
        self._value_copies = [
            BlockValuesCopy(kernel, self.view, self.config, values, self.tile, order)
            for values in block_values(workload, self.config["block_k"])
        ]
        return [w_copy, *self._value_copies], PackedOperands(self, w_copy, self._value_copies)

    @functools.cached_property
    def _in_bytes(self) -> tuple[GemmView, Config, Tile]:
        """The view, the config and the tile, with K counted in bytes of `w`."""
        workload, tile = packed_workload(self.view), self.tile
        in_vector = 8 * VECTOR_BYTES // workload.bits
        start, end = (
            self.kernel.let("k_byte", divide(k + (in_vector - 1), in_vector)[0] * VECTOR_BYTES)
            for k in (tile.k_start, tile.k_end)
        )
        return (
            replace(self.view, axes=(*self.view.axes[: Role.REDUCTION], (Axis(workload.row_bytes),))),
            {**self.config, "block_k": packed_bytes(workload, self.config["block_k"])},
            replace(tile, k_start=start, k_end=end),
        )
