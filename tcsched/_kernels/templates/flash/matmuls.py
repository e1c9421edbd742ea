"""A warp's two matmuls: S = Q Kᵀ, and O += P V."""

from tcsched._kernels.hardware import MMA_M, MMA_N
from tcsched._kernels.templates.attention.rows import WarpRows
from tcsched._kernels.templates.flash.plan import CHUNK_BYTES, Plan, line_bytes
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.ptx import mma
from tcsched._kernels.templates.tirx.ptx.floats import to_halves
from tcsched._kernels.templates.tirx.ptx.mma import Fragment
from tcsched._kernels.templates.tirx.shared_tiles import PaddedTile
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.workload import VECTOR

_MMA_K = 16


class Matmuls:
    """A head size that is an odd multiple of 8 ends with half a step, so nothing is padded."""

    def __init__(self, rows: WarpRows, plan: Plan, q_tile: PrimExpr) -> None:
        self.kernel, self.plan, self._q_tile = rows.kernel, plan, q_tile
        workload, lane, let = plan.workload, rows.lane, rows.kernel.let
        self._qk, self._v = PaddedTile(line_bytes(workload.head_dim)), PaddedTile(line_bytes(workload.value_dim))
        self._k_steps = _steps(workload.head_dim)
        # Each group of eight lanes names the lines of one matrix. For Q and V the lines change first, and for K the
        # chunks do, unless there is only one.
        line, byte = lane % 16, lane // 16 * CHUNK_BYTES
        self._q_offset = let("q_offset", self._qk.offset(rows.first + line, byte))
        self._v_offset = let("v_offset", self._v.offset(line, byte))
        k_offset = self._qk.offset(lane // 16 * 8 + lane % 8, lane // 8 % 2 * CHUNK_BYTES)
        self._k_offsets = {2: let("k_offset", k_offset), 1: let("k_offset", self._qk.offset(line, 0))}
        self._held_q: dict[int, list[Fragment]] = {}

    def hold_q(self) -> None:
        self._held_q = {chunk: self._load_q(chunk, count) for chunk, count in self._k_steps}

    def scores(self, k_tile: PrimExpr) -> Accumulator:
        scores = Accumulator(self.kernel, "float32", self.plan.row_tiles, self.plan.block_n)
        for chunk, count in self._k_steps:
            q = self._held_q.get(chunk) or self._load_q(chunk, count)
            for line in range(0, self.plan.block_n, 2 * MMA_N):
                address = self._qk.moved(k_tile, self._k_offsets[count], line, chunk * CHUNK_BYTES)
                k = self._load(address, 2 * count)
                self._multiply(scores, line // MMA_N, q, [k[:count], k[count:]])
        return scores

    def add_values(self, output: Accumulator, probabilities: Accumulator, v_tile: PrimExpr) -> None:
        for line in range(0, self.plan.block_n, _MMA_K):
            # Two tiles of an accumulator lie in a warp's registers just as one A fragment does.
            p = [to_halves(self.kernel, row[line // MMA_N] + row[line // MMA_N + 1]) for row in probabilities.tiles]
            for chunk, count in _steps(self.plan.workload.value_dim):
                address = self._v.moved(v_tile, self._v_offset, line, chunk * CHUNK_BYTES)
                v = self._load(address, 2 * count, transposed=True)
                self._multiply(output, chunk, p, [v[:2], v[2:]][:count])

    def _load_q(self, chunk: int, count: int) -> list[Fragment]:
        lines = range(0, self.plan.row_tiles * MMA_M, MMA_M)
        addresses = (self._qk.moved(self._q_tile, self._q_offset, line, chunk * CHUNK_BYTES) for line in lines)
        return [self._load(address, 2 * count) for address in addresses]

    def _load(self, address: PrimExpr, matrices: int, *, transposed: bool = False) -> Fragment:
        fragment = self.kernel.registers("fragment", matrices, "uint32")
        mma.load_matrices(self.kernel, fragment, address, transposed=transposed)
        return fragment

    def _multiply(self, accumulator: Accumulator, first_tile: int, a: list[Fragment], b: list[Fragment]) -> None:
        for column, right in enumerate(b, first_tile):
            for row, left in zip(accumulator.tiles, a, strict=True):
                mma.multiply(self.kernel, "float32", row[column], left, right)


def _steps(width: int) -> list[tuple[int, int]]:
    """Each step's first chunk of 8 values, and its number of chunks."""
    chunks = width // VECTOR
    return [(chunk, min(2, chunks - chunk)) for chunk in range(0, chunks, 2)]
