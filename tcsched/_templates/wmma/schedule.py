"""The schedule. It follows the data: global memory, shared memory, fragments, and back out a strip at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import s_tir

from tcsched._configs.rules import WARP
from tcsched._configs.wmma import SharedLayout, Side
from tcsched._templates.wmma import intrinsics
from tcsched._templates.wmma.definition import gathered_extras
from tcsched._templates.wmma.pipeline import Step
from tcsched._templates.wmma.tiling import Tiling
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role


def schedule(function: Any, tiling: Tiling) -> Any:
    """The `s_tir.Schedule` of a `Definition`'s function."""
    sch = s_tir.Schedule(function, error_render_level="fast")
    workload, fragment = tiling.view.workload, tiling.fragment
    product = sch.get_sblock("product")
    to_strip = sch.cache_write(product, 0, intrinsics.SUM_SCOPE)
    warp = _write_out(sch, to_strip, tiling)

    sch.compute_at(product, warp, preserve_unit_loops=True)
    i, j, k_tile, k = sch.get_loops(product)[-4:]
    fragment_i, inner_i = sch.split(i, [None, fragment.m])
    fragment_j, inner_j = sch.split(j, [None, fragment.n])
    fragment_k, inner_k = sch.split(k, [None, fragment.k])
    sch.reorder(k_tile, fragment_k, fragment_i, fragment_j, inner_i, inner_j, inner_k)

    for operand, side in enumerate(tiling.sides):
        to_fragments = sch.cache_read(product, operand, intrinsics.OPERAND_SCOPES[operand])
        sch.compute_at(to_fragments, fragment_k, preserve_unit_loops=True)
        _copy_to_shared(sch, "ab"[operand], side, k_tile, tiling)
        inner = _in_fragments(sch, to_fragments, side.fragment, fragment.k)
        sch.tensorize(inner, intrinsics.load(fragment, workload.dtype, operand, side.k_major))

    *_, zero_i, zero_j, zero_inner, _ = sch.get_loops(sch.decompose_reduction(product, k_tile))
    sch.tensorize(zero_inner, intrinsics.zero(fragment, workload.accumulate))
    sch.tensorize(inner_i, intrinsics.multiply(fragment, workload.dtype, workload.accumulate))
    _store_to_strip(sch, to_strip, tiling)
    _unroll(sch, zero_i, zero_j, fragment_k, fragment_i, fragment_j)
    sch.annotate(k_tile, Step.KEY, Step.K_TILES)
    return sch


def _copy_to_shared(sch: Any, letter: str, side: Side, k_tile: Any, tiling: Tiling) -> None:
    plan, to_shared = side.copy, sch.get_sblock(f"{letter}_tile")
    sch.compute_at(to_shared, k_tile, preserve_unit_loops=True)
    first, across, along = _share_among_threads(sch, to_shared, side, tiling.warps)
    if plan.kind.transposes:
        sch.reorder(along, across)
        across, along = along, across
    _unroll(sch, across)
    sch.vectorize(along)
    sch.annotate(first, Step.KEY, Step.COPY if tiling.is_async(side) else Step.DEPOSIT)

    if not tiling.is_async(side):
        fetch = sch.get_sblock(f"{letter}_fetched")
        sch.compute_at(fetch, k_tile, preserve_unit_loops=True)
        first, across, along = _share_among_threads(sch, fetch, side, tiling.warps)
        _unroll(sch, across)
        _in_vectors(sch, along, plan.kind.vector)
        sch.annotate(first, Step.KEY, Step.FETCH)
        sch.transform_layout(fetch, ("write", 0), _by_thread(side))

    def in_panels(block: Any, tile: Any, i: Any, k: Any) -> Sequence[Any]:
        line, place = (i, k) if side.k_major else (k, i)
        return block, tile, place // side.layout.width, line, place % side.layout.width

    sch.transform_layout(to_shared, ("write", 0), in_panels)
    _pad(sch, to_shared, side.layout)


def _share_among_threads(sch: Any, copy: Any, side: Side, warps: int) -> tuple[Any, Any, Any]:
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


def _by_thread(side: Side) -> Callable[..., Sequence[Any]]:
    """An index map that puts each thread's patches side by side, so that it needs registers for those alone."""
    plan = side.copy

    def index_map(block: Any, tile: Any, i: Any, k: Any) -> Sequence[Any]:
        place = (i, k) if plan.kind.along == Role.REDUCTION else (k, i)
        patches = [index // size for index, size in zip(place, plan.patch, strict=True)]
        threads = [patch % size for patch, size in zip(patches, plan.grid, strict=True)]
        passes = [patch // size for patch, size in zip(patches, plan.grid, strict=True)]
        return block, tile, *threads, *passes, *(index % size for index, size in zip(place, plan.patch, strict=True))

    return index_map


def _pad(sch: Any, writer: Any, layout: SharedLayout) -> None:
    """The buffer's last three axes must be the panel, the line and the place in the line."""
    sch.storage_align(writer, 0, axis=-2, factor=layout.line_pitch, offset=0)
    sch.storage_align(writer, 0, axis=-3, factor=layout.panel_pitch, offset=0)


def _write_out(sch: Any, to_strip: Any, tiling: Tiling) -> Any:
    """Spread the output over blocks, warps, strips and lanes. Returns the loop over warps."""
    fragment, vector = tiling.fragment, tiling.out_vector
    out = sch.get_sblock("out")
    block, i, j = sch.get_loops(out)
    warp_i, strip, row = sch.split(i, [tiling.rows.warps, None, fragment.m])
    warp_j, vectors, in_vector = sch.split(j, [tiling.columns.warps, None, vector])
    sch.reorder(warp_i, warp_j, strip, row, vectors, in_vector)
    warp = sch.fuse(warp_i, warp_j)
    sch.bind(block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    sch.unroll(strip)
    sch.compute_at(to_strip, strip, preserve_unit_loops=True)

    passes, lane = sch.split(sch.fuse(row, vectors), [None, WARP])
    sch.bind(lane, "threadIdx.x")
    loads = [(sch.cache_read(out, 0, "local"), VECTOR_BYTES // tiling.strip.itemsize)]
    loads += [(sch.get_sblock(name), a.vector_length(Role.COLUMN)) for name, a in gathered_extras(tiling).items()]
    for load, longest in loads:
        sch.compute_at(load, lane, preserve_unit_loops=True)
        _in_vectors(sch, sch.get_loops(load)[-1], min(longest, vector))
    sch.vectorize(in_vector)
    sch.annotate(passes, Step.KEY, Step.DRAIN_STRIP)
    return warp


def _store_to_strip(sch: Any, to_strip: Any, tiling: Tiling) -> None:
    fragment, width = tiling.fragment, tiling.strip.width
    inner = _in_fragments(sch, to_strip, fragment.m, fragment.n)
    sch.transform_layout(
        to_strip, ("write", 0), lambda block, i, j: (block, i // fragment.m, j // width, i % fragment.m, j % width)
    )
    # Padding is noted on the block that writes the buffer, and tensorize keeps only the block round the intrinsic.
    store = sch.blockize(inner)
    _pad(sch, store, tiling.strip)
    sch.tensorize(store, intrinsics.store(fragment, tiling.view.workload.accumulate))


def _in_fragments(sch: Any, block: Any, rows: int, columns: int) -> Any:
    """Cut a block's last two loops into fragments. Returns the loop to tensorize."""
    i, j = sch.get_loops(block)[-2:]
    outer_i, inner_i = sch.split(i, [None, rows])
    outer_j, inner_j = sch.split(j, [None, columns])
    sch.reorder(outer_i, outer_j, inner_i, inner_j)
    _unroll(sch, outer_i, outer_j)
    return inner_i


def _in_vectors(sch: Any, loop: Any, length: int) -> None:
    vectors, in_vector = sch.split(loop, [None, length])
    sch.unroll(vectors)
    sch.vectorize(in_vector)


def _unroll(sch: Any, *loops: Any) -> None:
    """Registers cannot be indexed at run time, so every loop over them is unrolled."""
    for loop in loops:
        sch.unroll(loop)
