"""How a block's threads share the copy of one operand's tile into shared memory."""

import functools
from dataclasses import dataclass

from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._workloads.gemm.access import VECTOR_BYTES, Access, Role
from tcsched._workloads.gemm.views import MIN_ASYNC_BYTES


@dataclass(frozen=True)
class CopyKind:
    """What an operand's layout and alignment allow, whatever the tile."""

    along: Role  # the index along which global memory is read in vectors
    vector: int  # elements in one load
    is_async: bool  # cp.async; otherwise the values pass through registers
    # 8-bit tensor-core operands must have K contiguous in shared memory, so other layouts are transposed on the way.
    transposes: bool
    zero_fills: bool = False  # a mask ends inside some vectors, and cp.async reads only what comes before its end

    @property
    def k_major(self) -> bool:
        """Whether K is the contiguous index in shared memory."""
        return self.transposes or self.along == Role.REDUCTION


@functools.lru_cache(maxsize=4096)
def copy_kind(access: Access, role: Role, *, can_zero_fill: bool = True) -> CopyKind:
    """`role` is the operand's own index: rows for A, columns for B."""
    sideways = access.is_contiguous_along(role) and not access.is_contiguous_along(Role.REDUCTION)
    along = role if sideways else Role.REDUCTION
    unmasked = access.vector_length(along, can_zero_fill=can_zero_fill)
    transposes = sideways and access.itemsize == 1
    if not transposes and unmasked * access.itemsize >= MIN_ASYNC_BYTES:
        return CopyKind(
            along, unmasked, is_async=True, transposes=False, zero_fills=unmasked > access.vector_length(along)
        )
    vector = min(access.vector_length(along, can_mask=True), WORD_BYTES if transposes else VECTOR_BYTES)
    return CopyKind(along, vector, is_async=False, transposes=transposes)


@dataclass(frozen=True)
class CopyPlan:
    """Threads form a grid over the tile. Each copies one patch, then moves on by the whole grid, in passes.

    Pairs are (across, along): `along` is the direction of `kind.along`.
    """

    kind: CopyKind
    tile: tuple[int, int]
    patch: tuple[int, int]
    grid: tuple[int, int]
    threads: int

    @property
    def working_threads(self) -> int:
        """Fewer than all, if the tile is too small to give each a patch."""
        return self.grid[0] * self.grid[1]

    @property
    def passes(self) -> tuple[int, int]:
        across, along = (ceil_div(self.tile[i], self.patch[i] * self.grid[i]) for i in range(2))
        return across, along

    @property
    def loads(self) -> tuple[int, int]:
        """How many lines a thread reads from, and how many vectors from each."""
        return self.passes[0] * self.patch[0], self.passes[1] * self.patch[1] // self.kind.vector


def plan_copy(
    access: Access, role: Role, extent: int, block_k: int, threads: int, *, can_zero_fill: bool = True
) -> CopyPlan:
    kind = copy_kind(access, role, can_zero_fill=can_zero_fill)
    tile = (extent, block_k) if kind.along == Role.REDUCTION else (block_k, extent)
    if kind.is_async:
        patch = (1, kind.vector)
    elif kind.transposes:
        patch = (WORD_BYTES, WORD_BYTES)  # four words in, four words out
    else:
        patch = (1, VECTOR_BYTES // access.itemsize)
    along = min(threads, tile[1] // patch[1])
    return CopyPlan(kind, tile, patch, (min(threads // along, tile[0] // patch[0]), along), threads)


def copy_registers(access: Access, role: Role, plan: CopyPlan) -> int:
    """About how many registers a thread holds for this copy while it multiplies."""
    lines, vectors = plan.loads
    own, reduction = (lines, vectors) if plan.kind.along == Role.REDUCTION else (vectors, lines)
    own_state = own // 2 if access.stride(role) is not None else own * (2 + len(access.bounds))
    sub_axes = len(access.sub_axes[Role.REDUCTION])
    k_state = reduction // 2 if access.stride(Role.REDUCTION) is not None else reduction * (1 + sub_axes)
    in_flight = 0 if plan.kind.is_async else lines * vectors * ceil_div(plan.kind.vector * access.itemsize, WORD_BYTES)
    return own_state + k_state + in_flight * 3 // 2 + lines * vectors // 2
