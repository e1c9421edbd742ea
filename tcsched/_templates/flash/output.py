"""From a block's rows to the output, or by way of the workspace and a second launch if the keys are split."""

from collections.abc import Sequence
from dataclasses import replace

from tcsched._runtime.kernel import PARTIAL_SUM_BYTES, WORKSPACE, Launch
from tcsched._templates.flash import floats
from tcsched._templates.flash.plan import CHUNK_BYTES, Plan
from tcsched._templates.flash.rows import BlockRows
from tcsched._templates.flash.softmax import RowSoftmax
from tcsched._templates.gemm.fragments import MMA_N
from tcsched._templates.mma.columns import ColumnVectors
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.accumulator import QUAD
from tcsched._templates.tirx.builder import KernelBuilder, all_of, cast, divide, total, typed
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.dtypes import itemsize

_COMBINE_THREADS = 128
_COMBINE_VECTOR = CHUNK_BYTES // PARTIAL_SUM_BYTES
_MOST_PARTS_IN_FLIGHT = 8


def write_row(rows: BlockRows, down: int, softmax: RowSoftmax) -> None:
    kernel, plan, result = rows.kernel, rows.plan, rows.plan.workload.result
    whole_sum = floats.across_quad(kernel, floats.add, softmax.sum)
    where, exists = rows.head_and_query(rows.lane_row(down)), rows.exists(rows.lane_row(down))
    if plan.split_k == 1:
        dtype = plan.workload.out
        start = kernel.address_of("out") + rows.offset(result.strides, *where) * itemsize(dtype)
        _store_row(rows, kernel.let("out_row", start), _words(kernel, softmax.normalized(whole_sum), dtype), exists)
        return
    length = plan.tiles.partial_length
    plane = cast(rows.split, "int64") * typed(plan.tiles.output_rows * length, "int64")
    offset = plane + rows.offset(replace(result, width=length).strides, *where)
    start = kernel.let("partial_row", kernel.address_of(WORKSPACE) + offset * PARTIAL_SUM_BYTES)
    _store_row(rows, start, _words(kernel, softmax.output, "float32"), exists)
    statistics = _words(kernel, [softmax.maximum, whole_sum], "float32")
    address = total([start, result.width * PARTIAL_SUM_BYTES])
    ptx.store(kernel, "global", address, statistics, 2 * PARTIAL_SUM_BYTES, all_of(exists, rows.in_quad == 0))


def _words(kernel: KernelBuilder, values: Sequence[PrimExpr], dtype: str) -> list[PrimExpr]:
    return floats.to_halves(kernel, values) if dtype == "float16" else ptx.pack(kernel, values, dtype)


def _store_row(rows: BlockRows, start: PrimExpr, words: Sequence[PrimExpr], exists: PrimExpr) -> None:
    """A quad's float32 pairs fill a sector as they are. Its float16 pairs are exchanged to make longer vectors."""
    tiles = rows.plan.workload.value_dim // MMA_N
    each = len(words) // tiles  # words for one pair of columns
    pairs, first = [list(words[tile * each :][:each]) for tile in range(tiles)], 0
    while first < tiles:
        count = 1 if each == 2 else next(count for count in (QUAD, 2, 1) if first + count <= tiles)
        vectors = ColumnVectors(count, reorders_b=False)
        vector = vectors.gather(rows.kernel, pairs[first : first + count], rows.in_quad)
        address = total([start, cast(vectors.first_column(rows.in_quad) * 2 * each, "int64"), first * MMA_N * 2 * each])
        ptx.store(rows.kernel, "global", address, vector, 4 * len(vector), exists)
        first += count


def combine_splits(plan: Plan, name: str) -> tuple[PrimFunc, Launch]:
    """Each thread merges the parts of one vector in a fixed order, so results repeat bit for bit."""
    workload, kernel = plan.workload, KernelBuilder(name, _COMBINE_THREADS)
    row_bytes = plan.tiles.partial_length * PARTIAL_SUM_BYTES
    plane_bytes, vectors_a_row = plan.tiles.output_rows * row_bytes, workload.value_dim // _COMBINE_VECTOR
    at_once = max(count for count in range(1, _MOST_PARTS_IN_FLIGHT + 1) if plan.split_k % count == 0)
    vectors = plan.tiles.output_rows * vectors_a_row
    index = kernel.let("vector", kernel.block * _COMBINE_THREADS + kernel.thread)

    def load(address: PrimExpr, count: int) -> list[PrimExpr]:
        return ptx.unpack(ptx.load_global(kernel, address, count * PARTIAL_SUM_BYTES, True), "float32", count)

    with kernel.when(index < vectors):
        row, in_row = (kernel.let("index", cast(value, "int64")) for value in divide(index, vectors_a_row))
        start = kernel.variable("partial_row", kernel.address_of(WORKSPACE) + row * row_bytes, "int64")
        softmax = RowSoftmax(kernel, plan, [kernel.variable("output", 0, "float32") for _ in range(_COMBINE_VECTOR)])
        with kernel.loop("parts", plan.split_k // at_once):
            parts = []
            for plane in range(0, at_once * plane_bytes, plane_bytes):
                maximum, row_sum = load(total([start, plane + workload.value_dim * PARTIAL_SUM_BYTES]), 2)
                parts.append((maximum, row_sum, load(total([start, in_row * CHUNK_BYTES, plane]), _COMBINE_VECTOR)))
            softmax.merge(parts)
            kernel.assign(start, total([start, at_once * plane_bytes]))
        words = _words(kernel, softmax.normalized(softmax.sum), workload.out)
        address = kernel.address_of("out") + cast(index, "int64") * (4 * len(words))
        ptx.store(kernel, "global", address, words, 4 * len(words))
    return kernel.finish([(vectors, _COMBINE_THREADS)], {}, shared_bytes=0)
