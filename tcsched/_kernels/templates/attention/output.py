"""From a block's rows to the output, or by way of the workspace if the keys are split."""

from collections.abc import Sequence
from dataclasses import replace

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import bind, ceil_div
from tcsched._kernels.hardware import MMA_N, QUAD
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.plan import AttentionPlan
from tcsched._kernels.templates.attention.quantizer import Quantizer
from tcsched._kernels.templates.attention.softmax import RowSoftmax
from tcsched._kernels.templates.attention.split_keys import VECTOR_LENGTH, last_block_merge, parts_at_once
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, cast, divide, minimum, total, typed
from tcsched._kernels.templates.tirx.columns import ColumnVectors
from tcsched._kernels.templates.tirx.last_block import ThreadGroup, when_last
from tcsched._kernels.templates.tirx.ptx import floats, memory
from tcsched._kernels.templates.tirx.ptx.packing import join_words, pack, unpack
from tcsched._runtime.kernel import PARTIAL_SUM_BYTES
from tcsched._runtime.program import WORKSPACE, Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._workloads.attention.operands import HEADS_LAST
from tcsched._workloads.attention.workload import Attention

_COMBINE_THREADS = 128


def write_row(
    block: BlockInfo, row: PrimExpr, in_quad: PrimExpr, softmax: RowSoftmax, output: Sequence[PrimExpr]
) -> None:
    """A row that is spread over a quad, of which this is lane `in_quad`."""
    kernel, plan, whole_sum = block.kernel, block.plan, softmax.whole_sum()
    start, exists = row_address(block, row), block.exists(row)
    if plan.split_k == 1:
        values = softmax.normalized(output, whole_sum)
        if plan.workload.quantization:
            _store_quantized_row(block, row, in_quad, start, values, exists)
            return
        words = as_words(kernel, values, plan.workload.out)
    else:
        words = as_words(kernel, output, "float32")
        write_statistics(block, start, softmax.maximum, whole_sum, all_of(exists, in_quad == 0))
    _store_row(block, in_quad, start, words, exists)


def row_address(block: BlockInfo, row: PrimExpr) -> PrimExpr:
    """In the output or, if the keys are split, in the workspace, which takes float32 values that are not normalized."""
    kernel, plan, result, where = block.kernel, block.plan, block.plan.workload.result, block.head_and_query(row)
    if plan.split_k == 1:
        offset = block.offset(result.strides, *where) * itemsize(plan.workload.out)
        return kernel.let("out_row", kernel.address_of("out") + offset)
    plane = cast(block.split, "int64") * _plane_bytes(kernel, plan)
    offset = block.offset(replace(result, width=plan.partial_bytes).strides, *where)
    return kernel.let("partial_row", kernel.address_of(WORKSPACE) + plane + offset)


def write_statistics(block: BlockInfo, start: PrimExpr, maximum: PrimExpr, whole_sum: PrimExpr, when: PrimExpr) -> None:
    """After the values of the partial row at `start`."""
    address = total([start, block.plan.workload.value_dim * PARTIAL_SUM_BYTES])
    words = as_words(block.kernel, [maximum, whole_sum], "float32")
    memory.store(block.kernel, "global", address, words, 2 * PARTIAL_SUM_BYTES, when)


def as_words(kernel: KernelBuilder, values: Sequence[PrimExpr], dtype: str) -> list[PrimExpr]:
    return floats.to_halves(kernel, values) if dtype == "float16" else pack(kernel, values, dtype)


def _plane_bytes(kernel: KernelBuilder, plan: AttentionPlan) -> PrimExpr:
    """Of one split's part of the workspace."""
    return typed(bind(plan.output_rows * plan.partial_bytes, kernel.wide_extents), "int64")


def _store_row(
    block: BlockInfo, in_quad: PrimExpr, start: PrimExpr, words: Sequence[PrimExpr], exists: PrimExpr
) -> None:
    """A quad's float32 pairs fill a sector as they are. Its float16 pairs are exchanged to make longer vectors."""
    tiles = block.plan.workload.value_dim // MMA_N
    each = len(words) // tiles  # words for one pair of columns
    pairs, first = [list(words[tile * each :][:each]) for tile in range(tiles)], 0
    while first < tiles:
        count = 1 if each == 2 else next(count for count in (QUAD, 2, 1) if first + count <= tiles)
        vectors = ColumnVectors(count, reorders_b=False)
        vector = vectors.gather(block.kernel, pairs[first : first + count], in_quad)
        address = total([start, cast(vectors.first_column(in_quad) * 2 * each, "int64"), first * MMA_N * 2 * each])
        memory.store(block.kernel, "global", address, vector, 4 * len(vector), exists)
        first += count


def _store_quantized_row(
    block: BlockInfo, row: PrimExpr, in_quad: PrimExpr, start: PrimExpr, values: Sequence[PrimExpr], exists: PrimExpr
) -> None:
    """A lane's pair of bytes from each of up to four tiles is exchanged for a run of columns."""
    kernel, (head, _) = block.kernel, block.head_and_query(row)
    quantizer, tiles, first = Quantizer(kernel, block.plan.workload, head), len(values) // 2, 0
    while first < tiles:
        count = next(count for count in (QUAD, 2, 1) if first + count <= tiles)
        pairs = [
            quantizer.words(values[2 * tile :][:2], total([in_quad * 2, tile * MMA_N]), exists)
            for tile in range(first, first + count)
        ]
        vectors = ColumnVectors(count, reorders_b=False)
        words = join_words(vectors.gather(kernel, pairs, in_quad), piece_bytes=2)
        address = total([start, cast(vectors.first_column(in_quad), "int64"), first * MMA_N])
        memory.store(kernel, "global", address, words, vectors.length, exists)
        first += count


def merge_if_last(block: BlockInfo, group: ThreadGroup) -> None:
    """The group calls it once it has written the block's rows. It does nothing where `last_block_merge` gives none."""
    kernel, plan, workload = block.kernel, block.plan, block.plan.workload
    if not (merge := last_block_merge(plan, group.count)):
        return
    rows, vectors_a_row = kernel.size(workload.size("seq_q") * workload.group), workload.value_dim // VECTOR_LENGTH
    head, step = block.batch * workload.kv_heads + block.kv_head, merge.vectors_at_once * group.count
    tile_index = head * ceil_div(rows, plan.block_m) + divide(block.first_row, plan.block_m)[0]
    with when_last(kernel, group, tile_index, plan.split_k):
        count = kernel.let("vectors", minimum(rows - block.first_row, plan.block_m) * vectors_a_row)
        with kernel.loop("trip", kernel.let("trips", ceil_div(count, step))) as trip:
            vectors = []
            for first in range(0, step, group.count):
                index = kernel.let("vector", total([trip * step, group.thread, first]))
                row, in_row = divide(index, vectors_a_row)
                output_row = block.offset(replace(workload.result, width=1).strides, *block.head_and_query(row))
                vectors.append((output_row, in_row, kernel.let("exists", index < count)))
            _merge(kernel, plan, vectors)


def combine_splits(plan: AttentionPlan, name: str) -> tuple[PrimFunc, Launch]:
    """The second launch, with a thread for each vector of the output."""
    workload, vectors_a_row = plan.workload, plan.workload.value_dim // VECTOR_LENGTH
    kernel = KernelBuilder(name, _COMBINE_THREADS, [key for key in workload.dynamic if key != "seq_kv"])
    vectors = plan.output_rows * vectors_a_row
    index = kernel.let("vector", kernel.block * _COMBINE_THREADS + kernel.thread)
    with kernel.when(index < kernel.size(vectors)):
        _merge(kernel, plan, [(*divide(index, vectors_a_row), True)])
    return kernel.finish([(vectors, _COMBINE_THREADS)], shared_bytes=0)


def _merge(kernel: KernelBuilder, plan: AttentionPlan, vectors: Sequence[tuple[PrimExpr, PrimExpr, PrimExpr]]) -> None:
    """Each vector is a row of the output, its place in that row, and whether it exists.

    Its parts are merged in the order of the keys, whichever block ends last, so results repeat bit for bit.
    """
    workload, at_once = plan.workload, parts_at_once(plan)
    rows = [kernel.let("output_row", typed(row, "int64")) for row, _, _ in vectors]
    columns = [kernel.let("column", typed(in_row * VECTOR_LENGTH, "int64")) for _, in_row, _ in vectors]
    plane = kernel.variable("plane", kernel.address_of(WORKSPACE), "int64")
    softmaxes = [RowSoftmax(kernel, plan) for _ in vectors]
    outputs = [[kernel.variable("output", 0, "float32") for _ in range(VECTOR_LENGTH)] for _ in vectors]

    def load(row: PrimExpr, column: PrimExpr, count: int, exists: PrimExpr) -> list[PrimExpr]:
        address = total([plane, row * plan.partial_bytes, column * PARTIAL_SUM_BYTES])
        return unpack(memory.load_from_l2(kernel, address, count * PARTIAL_SUM_BYTES, exists), "float32", count)

    with kernel.loop("parts", plan.split_k // at_once):
        parts: list[list[tuple[PrimExpr, PrimExpr, Sequence[PrimExpr]]]] = [[] for _ in vectors]
        for _ in range(at_once):
            for own, row, column, (*_, exists) in zip(parts, rows, columns, vectors, strict=True):
                maximum, row_sum = load(row, workload.value_dim, 2, exists)
                own.append((maximum, row_sum, load(row, column, VECTOR_LENGTH, exists)))
            kernel.assign(plane, plane + _plane_bytes(kernel, plan))
        for softmax, output, own in zip(softmaxes, outputs, parts, strict=True):
            softmax.merge(output, own)
    for softmax, output, row, column, (*_, exists) in zip(softmaxes, outputs, rows, columns, vectors, strict=True):
        values = softmax.normalized(output, softmax.sum)
        if workload.quantization:
            words = Quantizer(kernel, workload, _head_of(kernel, workload, row)).words(values, column, exists)
        else:
            words = as_words(kernel, values, workload.out)
        address = kernel.address_of("out") + (row * workload.value_dim + column) * itemsize(workload.out)
        memory.store(kernel, "global", address, words, 4 * len(words), exists)


def _head_of(kernel: KernelBuilder, workload: Attention, output_row: PrimExpr) -> PrimExpr:
    rows_apart = 1 if workload.layout[3] == HEADS_LAST else kernel.size(workload.size("seq_q"))
    return divide(divide(output_row, rows_apart)[0], workload.heads)[1]
