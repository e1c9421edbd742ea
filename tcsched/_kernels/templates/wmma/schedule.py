"""The schedule. It follows the data: global memory, shared memory, fragments, and out through a staging buffer."""

from collections.abc import Callable, Sequence

from tvm import s_tir

from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.wmma import intrinsics
from tcsched._kernels.templates.wmma.definition import gathered_extras
from tcsched._kernels.templates.wmma.layout import SharedLayout, Side
from tcsched._kernels.templates.wmma.pipeline import Step
from tcsched._kernels.templates.wmma.tiling import Tiling
from tcsched._tvm.aliases import BlockRV, LoopRV, PrimExpr, PrimFunc, Schedule
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role


def schedule(function: PrimFunc, tiling: Tiling) -> Schedule:
    """The `s_tir.Schedule` of a `Definition`'s function."""
    sch = s_tir.Schedule(function, error_render_level="fast")
    workload, fragment = tiling.view.workload, tiling.fragment
    gemm = sch.get_sblock("gemm")
    to_staging = sch.cache_write(gemm, 0, intrinsics.ACCUMULATOR_SCOPE)
    warp = _write_out(sch, to_staging, tiling)

    sch.compute_at(gemm, warp, preserve_unit_loops=True)
    i, j, k_tile, k = sch.get_loops(gemm)[-4:]
    fragment_i, inner_i = sch.split(i, [None, fragment.m])
    fragment_j, inner_j = sch.split(j, [None, fragment.n])
    fragment_k, inner_k = sch.split(k, [None, fragment.k])
    sch.reorder(k_tile, fragment_k, fragment_i, fragment_j, inner_i, inner_j, inner_k)

    for operand, side in enumerate(tiling.sides):
        to_fragments = sch.cache_read(gemm, operand, intrinsics.OPERAND_SCOPES[operand])
        sch.compute_at(to_fragments, fragment_k, preserve_unit_loops=True)
        _copy_to_shared(sch, "ab"[operand], side, k_tile, tiling)
        inner = _in_fragments(sch, to_fragments, side.fragment, fragment.k)
        sch.tensorize(inner, intrinsics.load(fragment, workload.dtype, operand, side.k_major))

    *_, zero_i, zero_j, zero_inner, _ = sch.get_loops(sch.decompose_reduction(gemm, k_tile))
    sch.tensorize(zero_inner, intrinsics.zero(fragment, workload.accumulate))
    sch.tensorize(inner_i, intrinsics.multiply(fragment, workload.dtype, workload.accumulate))
    _store_to_staging(sch, to_staging, tiling)
    _unroll(sch, zero_i, zero_j, fragment_k, fragment_i, fragment_j)
    sch.annotate(k_tile, Step.KEY, Step.K_TILES)
    return sch


def _copy_to_shared(sch: Schedule, letter: str, side: Side, k_tile: LoopRV, tiling: Tiling) -> None:
    plan, to_shared = side.copy, sch.get_sblock(f"{letter}_tile")
    sch.compute_at(to_shared, k_tile, preserve_unit_loops=True)
    first, across, along = _share_among_threads(sch, to_shared, side, tiling.warps)
    if plan.kind.transposes:
        sch.reorder(along, across)
        across, along = along, across
    _unroll(sch, across)
    sch.vectorize(along)
    sch.annotate(first, Step.KEY, Step.COPY if tiling.is_async(side) else Step.STORE_SHARED)

    if not tiling.is_async(side):
        fetch = sch.get_sblock(f"{letter}_fetched")
        sch.compute_at(fetch, k_tile, preserve_unit_loops=True)
        first, across, along = _share_among_threads(sch, fetch, side, tiling.warps)
        _unroll(sch, across)
        _in_vectors(sch, along, plan.kind.vector)
        sch.annotate(first, Step.KEY, Step.FETCH)
        sch.transform_layout(fetch, ("write", 0), _by_thread(side))

    def in_panels(block: PrimExpr, tile: PrimExpr, i: PrimExpr, k: PrimExpr) -> Sequence[PrimExpr]:
        line, at = (i, k) if side.k_major else (k, i)
        return block, tile, at // side.layout.width, line, at % side.layout.width

    sch.transform_layout(to_shared, ("write", 0), in_panels)
    _pad(sch, to_shared, side.layout)


def _share_among_threads(sch: Schedule, copy: BlockRV, side: Side, warps: int) -> tuple[LoopRV, LoopRV, LoopRV]:
    """Give each thread its patches of a tile. Returns the outermost loop, and the two loops over one patch."""
    plan = side.copy
    loops = sch.get_loops(copy)[-2:]
    directions = loops if plan.kind.along == Role.REDUCTION else loops[::-1]
    parts = [sch.split(loop, [None, plan.grid[dim], plan.patch[dim]]) for dim, loop in enumerate(directions)]
    passes, threads, patch = zip(*parts, strict=True)
    sch.reorder(*passes, *threads, *patch)
    warp, lane = sch.split(sch.fuse(*threads), [warps, WARP])
    sch.bind(warp, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    _unroll(sch, *passes)
    return passes[0], *patch


def _by_thread(side: Side) -> Callable[..., Sequence[PrimExpr]]:
    """An index map that puts each thread's patches side by side, so that it needs registers for those alone."""
    plan = side.copy

    def index_map(block: PrimExpr, tile: PrimExpr, i: PrimExpr, k: PrimExpr) -> Sequence[PrimExpr]:
        at = (i, k) if plan.kind.along == Role.REDUCTION else (k, i)
        patches = [index // size for index, size in zip(at, plan.patch, strict=True)]
        threads = [patch % size for patch, size in zip(patches, plan.grid, strict=True)]
        passes = [patch // size for patch, size in zip(patches, plan.grid, strict=True)]
        return block, tile, *threads, *passes, *(index % size for index, size in zip(at, plan.patch, strict=True))

    return index_map


def _pad(sch: Schedule, writer: BlockRV, layout: SharedLayout) -> None:
    """The buffer's last three axes must be the panel, the line and the index in the line."""
    sch.storage_align(writer, 0, axis=-2, factor=layout.line_pitch, offset=0)
    sch.storage_align(writer, 0, axis=-3, factor=layout.panel_pitch, offset=0)


def _write_out(sch: Schedule, to_staging: BlockRV, tiling: Tiling) -> LoopRV:
    """Spread the output over blocks, warps, rows of fragments and lanes. Returns the loop over warps."""
    fragment, vector = tiling.fragment, tiling.out_vector
    out = sch.get_sblock("out")
    block, i, j = sch.get_loops(out)
    warp_i, fragment_row, row = sch.split(i, [tiling.rows.warps, None, fragment.m])
    warp_j, vectors, in_vector = sch.split(j, [tiling.columns.warps, None, vector])
    sch.reorder(warp_i, warp_j, fragment_row, row, vectors, in_vector)
    warp = sch.fuse(warp_i, warp_j)
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.unroll(fragment_row)
    sch.compute_at(to_staging, fragment_row, preserve_unit_loops=True)

    passes, lane = sch.split(sch.fuse(row, vectors), [None, WARP])
    sch.bind(lane, "threadIdx.x")
    loads = [(sch.cache_read(out, 0, "local"), VECTOR_BYTES // tiling.staging.itemsize)]
    loads += [(sch.get_sblock(name), a.vector_length(Role.COLUMN)) for name, a in gathered_extras(tiling).items()]
    for load, longest in loads:
        sch.compute_at(load, lane, preserve_unit_loops=True)
        _in_vectors(sch, sch.get_loops(load)[-1], min(longest, vector))
    sch.vectorize(in_vector)
    sch.annotate(passes, Step.KEY, Step.READ_STAGING)
    return warp


def _store_to_staging(sch: Schedule, to_staging: BlockRV, tiling: Tiling) -> None:
    fragment, width = tiling.fragment, tiling.staging.width
    inner = _in_fragments(sch, to_staging, fragment.m, fragment.n)
    sch.transform_layout(
        to_staging, ("write", 0), lambda block, i, j: (block, i // fragment.m, j // width, i % fragment.m, j % width)
    )
    # Padding is noted on the block that writes the buffer, and tensorize keeps only the block round the intrinsic.
    store = sch.blockize(inner)
    _pad(sch, store, tiling.staging)
    sch.tensorize(store, intrinsics.store(fragment, tiling.view.workload.accumulate))


def _in_fragments(sch: Schedule, block: BlockRV, rows: int, columns: int) -> LoopRV:
    """Cut a block's last two loops into fragments. Returns the loop to tensorize."""
    i, j = sch.get_loops(block)[-2:]
    outer_i, inner_i = sch.split(i, [None, rows])
    outer_j, inner_j = sch.split(j, [None, columns])
    sch.reorder(outer_i, outer_j, inner_i, inner_j)
    _unroll(sch, outer_i, outer_j)
    return inner_i


def _in_vectors(sch: Schedule, loop: LoopRV, length: int) -> None:
    vectors, in_vector = sch.split(loop, [None, length])
    sch.unroll(vectors)
    sch.vectorize(in_vector)


def _unroll(sch: Schedule, *loops: LoopRV) -> None:
    """Registers cannot be indexed at run time, so every loop over them is unrolled."""
    for loop in loops:
        sch.unroll(loop)
