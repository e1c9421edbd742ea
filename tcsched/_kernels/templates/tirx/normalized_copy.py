"""The copy of A in a block that repeats the norm of its few rows."""

import functools
from collections.abc import Callable
from dataclasses import replace

from tcsched._base.sizes import ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.gemm.copies import plan_copy
from tcsched._kernels.templates.gemm.norm import STATISTICS_BYTES, held_columns
from tcsched._kernels.templates.tirx.builder import all_of, cast, divide, minimum, typed
from tcsched._kernels.templates.tirx.operand_copy import OperandCopy
from tcsched._kernels.templates.tirx.ptx import cp_async, memory, threads
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._kernels.templates.tirx.row_norm import RowNorm, Statistics
from tcsched._kernels.templates.tirx.tiles import Tile
from tcsched._runtime.kernel import Config
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.norm import LAYER


class NormalizedCopy:
    """`x` arrives by cp.async, and each thread then normalizes the vectors that it has copied itself.

    A thread sees its own copies as soon as it has waited for them, so the stage's one barrier still does. A float16
    `x` is normalized in place. A float32 one arrives in a second tile, which follows the one that the warps read.
    """

    def __init__(self, operand: OperandCopy, tile: Tile, config: Config) -> None:
        """`operand` is the copy that a GEMM without a norm would make."""
        kernel, view = operand.kernel, operand.view
        self.kernel, self._operand, self._tile, self._block_k = kernel, operand, tile, config["block_k"]
        self._norm, self._x, self._x_start = RowNorm(kernel, view), operand, 0
        if self._norm.norm.float32_x:
            x = replace(view.a, tensor=view.workload.inputs[0]), Role.ROW
            plan = plan_copy(*x, config["block_m"], config["block_k"], kernel.threads)
            self._x, self._x_start = OperandCopy(kernel, view, x, plan, tile, kernel.thread), operand.nbytes
        self.kind, self.nbytes = self._x.kind, self._x_start + self._x.nbytes
        self._rows = kernel.let("rows", minimum(kernel.size(view.extent(Role.ROW)) - tile.row, config["block_m"]))
        self._columns = held_columns(view, config)
        self._tensor_bytes = self._columns * self._norm.weight_itemsize
        self.own_bytes = len(self._norm.tensors) * self._tensor_bytes + config["block_m"] * STATISTICS_BYTES

    def requests(self, stage: PrimExpr, k_tile: PrimExpr) -> list[Callable[[], None]]:
        return self._x.requests(stage + self._x_start, k_tile)

    def clear_beyond_edge(self, stage: PrimExpr) -> None:
        self._x.clear_beyond_edge(stage + self._x_start)

    def advance(self) -> None:
        self._x.advance()

    def store_shared(self, stage: PrimExpr) -> None:
        """Nothing passes through registers."""

    def request_weights(self, shared: PrimExpr) -> None:
        """Into the `own_bytes` at `shared`, with the first stage's copies. Those past the end of K are zeros."""
        kernel, norm = self.kernel, self._norm
        self._weights = [shared + index * self._tensor_bytes for index in range(len(norm.tensors))]
        self._statistics = shared + len(norm.tensors) * self._tensor_bytes
        length = VECTOR_BYTES // norm.weight_itemsize
        with kernel.loop("trip", ceil_div(self._columns, length * kernel.threads)) as trip:
            column = kernel.let("column", (trip * kernel.threads + kernel.thread) * length)
            k = kernel.let("k", self._tile.k_start + column)
            for tensor, start in zip(norm.tensors, self._weights, strict=True):
                source = kernel.address_of(tensor.name) + cast(k, "int64") * norm.weight_itemsize
                to = start + column * norm.weight_itemsize
                cp_async.copy(kernel, to, source, VECTOR_BYTES, skip=k >= norm.depth, when=column < self._columns)
            cp_async.end_scope(kernel)

    def find_statistics(self, stages: list[PrimExpr]) -> None:
        """The warps take rows in turn, while the first stages are on their way. A barrier must follow."""
        kernel, warps = self.kernel, self.kernel.threads // WARP
        for stage in stages if self._x_start else ():  # nothing else writes the rows beyond the edge
            for row, k, works in self._x.own_vectors():
                zeros = [typed(0, "uint32")] * (self._norm.result_bytes // WORD_BYTES)
                memory.store(
                    kernel, "shared", self._result_address(stage, row, k), zeros, len(zeros) * WORD_BYTES, works
                )
        warp = threads.uniform_warp_index(kernel)
        with kernel.loop("turn", kernel.let("turns", divide(self._rows - warp + (warps - 1), warps)[0])) as turn:
            row = kernel.let("own_row", turn * warps + warp)
            found = self._norm.statistics(self._tile.row + row)
            words = pack(kernel, [found.factor] if found.mean is None else [found.factor, found.mean], "float32")
            address = self._statistics + row * STATISTICS_BYTES
            memory.store(kernel, "shared", address, words, len(words) * WORD_BYTES, kernel.thread % WARP == 0)

    def normalize(self, stage: PrimExpr, k_tile: PrimExpr) -> None:
        """Between the wait for a stage's copies and its barrier. Warps that copied no row branch past the work."""
        kernel, norm, load = self.kernel, self._norm, functools.partial(memory.load_shared, self.kernel)
        for row, k, works in self._x.own_vectors():
            with kernel.when(all_of(works, row < self._rows, k_tile < self._tile.k_tiles)):
                x_offset = self._x.shared_tile.offset(row, k * self._x.access.itemsize)
                x = load(stage + self._x_start + x_offset, VECTOR_BYTES)
                column = k_tile * self._block_k + k
                tensors = [norm.load_weights(load, start + column * norm.weight_itemsize) for start in self._weights]
                words = norm.normalized(x, self._statistics_of(row), *tensors)
                memory.store(kernel, "shared", self._result_address(stage, row, k), words, norm.result_bytes)

    def _statistics_of(self, row: PrimExpr) -> Statistics:
        count = 2 if self._norm.norm.kind == LAYER else 1
        words = memory.load_shared(self.kernel, self._statistics + row * STATISTICS_BYTES, count * WORD_BYTES)
        factor, *mean = unpack(words, "float32", count)
        return Statistics(factor, mean[0] if mean else None)

    def _result_address(self, stage: PrimExpr, row: PrimExpr, k: PrimExpr) -> PrimExpr:
        return stage + self._operand.shared_tile.offset(row, k * self._operand.access.itemsize)
