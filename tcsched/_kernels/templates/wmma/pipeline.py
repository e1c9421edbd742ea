"""What follows the schedule: the multistage pipeline, its barriers, and one pool of shared memory.

TVM has passes for these, but its pipeline takes two barriers a K tile, and its choice of what shares memory is known
only after lowering and depends on the caller's pass settings. Here both follow from the config alone.
"""

from collections import defaultdict

import tvm
import tvm_ffi
from tvm import tirx

from tcsched._base.dtypes import itemsize
from tcsched._kernels.templates.gemm.problem import substitute
from tcsched._kernels.templates.wmma import copies, nodes
from tcsched._kernels.templates.wmma.intrinsics import STAGING_SCOPE, TILE_SCOPE
from tcsched._kernels.templates.wmma.invariants import hoist_invariants
from tcsched._kernels.templates.wmma.tiling import Tiling
from tcsched._tvm.aliases import Buffer, PrimExpr, Stmt, Var

_KERNEL_ATTRIBUTES = {
    "hand_threaded": 1,  # TVM adds no barriers of its own
    "pragma_unroll_explicit": 0,  # it leaves unrolling to the CUDA compiler, which is quicker at it
    "tirx.launch_bounds_min_blocks_per_sm": 1,  # ptxas does not spill to make room for one more block
}
_MULTIPLY, _REGISTERS = "multiply", "registers"  # the parts of a K tile that have no annotation


class Step:
    """The annotation by which the schedule says what a loop does."""

    KEY = "tcsched.step"
    K_TILES = "k_tiles"
    COPY = "copy"  # from global to shared memory, asynchronously
    FETCH = "fetch"  # from global memory to registers
    STORE_SHARED = "store_shared"  # from those registers to shared memory
    READ_STAGING = "read_staging"


def lower_pipeline(body: Stmt, tiling: Tiling) -> Stmt:
    """The body of a flattened function, with its K loop pipelined and every barrier in place."""
    return _Pipeliner(tiling).lower(body)


class _Pipeliner:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.pool = nodes.buffer("pool", [tiling.shared_bytes], "uint8", TILE_SCOPE)

    def lower(self, body: Stmt) -> Stmt:
        callbacks = [(tirx.For, self._lower_loop), (tirx.AttrStmt, self._lower_warp)]
        return tvm_ffi.structural_map(copies.lower_vectors(body), callbacks)

    def _lower_loop(self, loop: Stmt) -> Stmt:
        step = loop.annotations.get(Step.KEY)
        if step == Step.K_TILES:
            return self._pipelined(loop)
        if step == Step.READ_STAGING:
            drain = _rolled(loop.loop_var, loop.extent, loop.body)
            return tirx.SeqStmt([copies.warp_barrier(), drain, copies.warp_barrier()])
        return loop

    def _lower_warp(self, scope: Stmt) -> Stmt:
        """Allocate the pool, and give each warp's staging buffer its own part of it."""
        if scope.attr_key != "thread_extent" or scope.node.thread_tag != "threadIdx.y":
            return scope
        (staging,) = _allocated(scope.body, STAGING_SCOPE)
        body = self._placed(scope.body, staging, scope.node.var * self.tiling.staging.nbytes)
        body = tirx.SeqStmt([tirx.AllocBuffer(self.pool), body])
        for key, value in _KERNEL_ATTRIBUTES.items():
            body = tirx.AttrStmt(0, key, value, body)
        return tirx.AttrStmt(scope.node, scope.attr_key, scope.value, body)

    def _placed(self, statement: Stmt, buffer: Buffer, start: PrimExpr) -> Stmt:
        """The statement with `buffer` at this byte of the pool. By now it reaches the buffer only through pointers."""

        def pointer(call: PrimExpr) -> PrimExpr:
            if call.op.name != "tirx.tvm_access_ptr" or not call.args[1].args[0].same_as(buffer):
                return call
            address = self.pool.access_ptr("rw", offset=start + call.args[2] * itemsize(str(buffer.dtype)))
            typed = tvm.ir.PointerType(buffer.data.ty.element_type, TILE_SCOPE)
            return tvm.ir.Call("tirx.reinterpret", [address], ret_ty=typed)

        def allocation(own: Stmt) -> Stmt:
            return tirx.Evaluate(0) if own.buffer.same_as(buffer) else own

        return tvm_ffi.structural_map(statement, [(tvm.ir.Call, pointer), (tirx.AllocBuffer, allocation)])

    def _in_stage(self, statements: list[Stmt], tiles: list[Buffer], k_tile: PrimExpr) -> Stmt:
        """The statements, with A's and B's tiles in the stage that holds `k_tile`."""
        a_bytes, b_bytes = (side.layout.nbytes for side in self.tiling.sides)
        start = k_tile % self.tiling.stages * (a_bytes + b_bytes)
        return self._placed(self._placed(nodes.sequence(statements), tiles[0], start), tiles[1], start + a_bytes)

    def _pipelined(self, loop: Stmt) -> Stmt:
        """Loads run `stages` − 1 tiles ahead, into the stage that was read on the trip before."""
        k_tile, ahead = loop.loop_var, self.tiling.stages - 1
        tiles = sorted(_allocated(loop.body, TILE_SCOPE), key=lambda tile: tile.name)
        invariants, body = hoist_invariants(loop.body)
        steps = _by_step(body)
        commit, wait = ([copies.commit_copies()], [copies.wait_for_copies(ahead - 1)]) if steps[Step.COPY] else ([], [])

        def load(tile: PrimExpr, *names: str) -> list[Stmt]:
            statements = [substitute(statement, [k_tile], [tile]) for name in names for statement in steps[name]]
            if not statements:
                return []
            return [tirx.IfThenElse(tile < loop.extent, self._in_stage(statements, tiles, tile), None)]

        # Groups are committed even past the last tile, so that one count always means "this tile has landed".
        first = tirx.Var("first_tile", "int32")
        fill = [*load(first, Step.COPY, Step.FETCH, Step.STORE_SHARED), *commit]
        trip = [
            *wait,
            copies.block_barrier(),
            *load(k_tile + ahead, Step.COPY, Step.FETCH),
            *commit,
            self._in_stage(steps[_MULTIPLY], tiles, k_tile),
            *load(k_tile + ahead, Step.STORE_SHARED),
        ]
        loops = [_rolled(first, ahead, nodes.sequence(fill)), _rolled(k_tile, loop.extent, tirx.SeqStmt(trip))]
        # After the last barrier the staging buffers may overwrite the stages.
        return tirx.SeqStmt([*invariants, *steps[_REGISTERS], *loops, copies.block_barrier()])


def _by_step(k_tile_body: Stmt) -> dict[str, list[Stmt]]:
    steps = defaultdict(list)
    for statement in k_tile_body.seq:
        if isinstance(statement, tirx.AllocBuffer):
            if statement.buffer.scope() != TILE_SCOPE:
                steps[_REGISTERS].append(statement)
        else:
            steps[getattr(statement, "annotations", {}).get(Step.KEY, _MULTIPLY)].append(statement)
    return steps


def _rolled(var: Var, extent: PrimExpr, body: Stmt) -> Stmt:
    return nodes.loop(var, extent, body, disable_unroll=True)


def _allocated(statement: Stmt, scope: str) -> list[Buffer]:
    found: list[PrimExpr] = []
    tvm_ffi.structural_walk(statement, (tirx.AllocBuffer, lambda allocation: found.append(allocation.buffer)))
    return [buffer for buffer in found if buffer.scope() == scope]
