"""A warp's two matmuls: S = Q Kᵀ, and O += P V."""

from tcsched._templates.flash.floats import to_halves
from tcsched._templates.flash.plan import CHUNK_BYTES, line_bytes
from tcsched._templates.flash.rows import BlockRows
from tcsched._templates.gemm.fragments import MMA_M, MMA_N
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import Accumulator
from tcsched._templates.tirx.builder import total
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.attention.workload import VECTOR

Fragment = list[PrimExpr]
_MMA_K = 16


class Matmuls:
    """A head size that is an odd multiple of 8 ends with half a step, so nothing is padded."""

    def __init__(self, rows: BlockRows, q_tile: PrimExpr) -> None:
        self.kernel, self.plan, self._q_tile = rows.kernel, rows.plan, q_tile
        workload, lane, let = rows.plan.workload, rows.lane, rows.kernel.let
        self._k_pitch, self._v_pitch = line_bytes(workload.head_dim), line_bytes(workload.value_dim)
        self._k_steps = _steps(workload.head_dim)
        # Each group of eight lanes names the lines of one matrix. For Q and V the lines change first, and for K the
        # chunks do, unless there is only one.
        line, byte = lane % 16, lane // 16 * CHUNK_BYTES
        self._q_offset = let("q_offset", (rows.warp_row + line) * self._k_pitch + byte)
        self._v_offset = let("v_offset", line * self._v_pitch + byte)
        k_offset = (lane // 16 * 8 + lane % 8) * self._k_pitch + lane // 8 % 2 * CHUNK_BYTES
        self._k_offsets = {2: let("k_offset", k_offset), 1: let("k_offset", line * self._k_pitch)}
        self._held_q: dict[int, list[Fragment]] = {}

    def hold_q(self) -> None:
        self._held_q = {chunk: self._load_q(chunk, count) for chunk, count in self._k_steps}

    def scores(self, k_tile: PrimExpr) -> Accumulator:
        scores = Accumulator(self.kernel, "float32", self.plan.row_tiles, self.plan.block_n)
        for chunk, count in self._k_steps:
            q = self._held_q.get(chunk) or self._load_q(chunk, count)
            for line in range(0, self.plan.block_n, 2 * MMA_N):
                address = total([k_tile, self._k_offsets[count], line * self._k_pitch + chunk * CHUNK_BYTES])
                k = self._load(address, 2 * count)
                self._multiply(scores, line // MMA_N, q, [k[:count], k[count:]])
        return scores

    def add_values(self, output: Accumulator, probabilities: Accumulator, v_tile: PrimExpr) -> None:
        for line in range(0, self.plan.block_n, _MMA_K):
            # Two tiles of an accumulator lie in a warp's registers just as one A fragment does.
            p = [to_halves(self.kernel, row[line // MMA_N] + row[line // MMA_N + 1]) for row in probabilities.tiles]
            for chunk, count in _steps(self.plan.workload.value_dim):
                address = total([v_tile, self._v_offset, line * self._v_pitch + chunk * CHUNK_BYTES])
                v = self._load(address, 2 * count, ".trans")
                self._multiply(output, chunk, p, [v[:2], v[2:]][:count])

    def _load_q(self, chunk: int, count: int) -> list[Fragment]:
        starts = (tile * MMA_M * self._k_pitch + chunk * CHUNK_BYTES for tile in range(self.plan.row_tiles))
        return [self._load(total([self._q_tile, self._q_offset, start]), 2 * count) for start in starts]

    def _load(self, address: PrimExpr, matrices: int, transposed: str = "") -> Fragment:
        fragment = self.kernel.registers("fragment", matrices, "uint32")
        text = f"ldmatrix.sync.aligned.m8n8.x{matrices}{transposed}.shared.b16 {{fragment}}, [{{address}}];"
        ptx.instruction(self.kernel, text, fragment=ptx.Written(fragment), address=address)
        return fragment

    def _multiply(self, accumulator: Accumulator, first_tile: int, a: list[Fragment], b: list[Fragment]) -> None:
        text = f"mma.sync.aligned.m16n8k{VECTOR * len(b[0])}.row.col.f32.f16.f16.f32 {{d}}, {{a}}, {{b}}, {{d}};"
        for column, right in enumerate(b, first_tile):
            for row, left in zip(accumulator.tiles, a, strict=True):
                ptx.instruction(self.kernel, text, d=ptx.Written(row[column], also_read=True), a=left, b=right)


def _steps(width: int) -> list[tuple[int, int]]:
    """Each step's first chunk of 8 values, and its number of chunks."""
    chunks = width // VECTOR
    return [(chunk, min(2, chunks - chunk)) for chunk in range(0, chunks, 2)]
