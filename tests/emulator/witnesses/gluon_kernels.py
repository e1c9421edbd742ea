"""Gluon kernels: multicast, pairs of SMs, distributed shared memory and packed arithmetic.

A cluster's `split` has an entry for each bit of a block's rank: the step that the bit makes among the tile's parts.
"""

import numpy as np
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import cluster, mbarrier, tma

from tests.emulator.support import small_integers
from tests.emulator.witnesses.triton_compile import Described, compile_witness


@gluon.jit
def load_stage(a, b, a_tiles, b_tiles, full, step, STAGES: gl.constexpr, MULTICAST: gl.constexpr):
    stage, start = step % STAGES, step * a.block_shape[1]
    row, column = gl.program_id(0) * a.block_shape[0], gl.program_id(1) * b.block_shape[0]
    mbarrier.expect(full.index(stage), a.nbytes_per_cta + b.nbytes_per_cta)
    tma.async_load(a, [row, start], full.index(stage), a_tiles.index(stage), multicast=MULTICAST[0])
    tma.async_load(b, [column, start], full.index(stage), b_tiles.index(stage), multicast=MULTICAST[1])


@gluon.jit
def store_tile(c, values):
    tile = gl.allocate_shared_memory(c.dtype, c.block_shape, c.layout, values)
    hopper.fence_async_shared()
    tma.async_store(c, [gl.program_id(0) * c.block_shape[0], gl.program_id(1) * c.block_shape[1]], tile)
    tma.store_wait(0)


@gluon.jit
def hopper_gemm(a, b, c, STEPS: gl.constexpr, STAGES: gl.constexpr, MULTICAST: gl.constexpr, LAYOUT: gl.constexpr):
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_shape[0], a.block_shape[1]], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_shape[0], b.block_shape[1]], b.layout)
    full = mbarrier.allocate_mbarrier(batch=STAGES)
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
    for stage in gl.static_range(STAGES):
        load_stage(a, b, a_tiles, b_tiles, full, stage, STAGES, MULTICAST)
    total = gl.zeros(c.block_shape, c.dtype, LAYOUT)
    for step in range(STEPS):
        mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
        total = hopper.warpgroup_mma(a_tiles.index(step % STAGES), b_tiles.index(step % STAGES).permute((1, 0)), total)
        if step + STAGES < STEPS:
            cluster.barrier()
            load_stage(a, b, a_tiles, b_tiles, full, step + STAGES, STAGES, MULTICAST)
    store_tile(c, total)


@gluon.jit
def blackwell_gemm(a, b, c, STEPS: gl.constexpr, STAGES: gl.constexpr, MULTICAST: gl.constexpr, LAYOUT: gl.constexpr):
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES, a.block_shape[0], a.block_shape[1]], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, b.block_shape[0], b.block_shape[1]], b.layout)
    full = mbarrier.allocate_mbarrier(batch=STAGES, two_ctas=LAYOUT.two_ctas)
    empty = mbarrier.allocate_mbarrier(batch=STAGES)
    shared: gl.constexpr = MULTICAST[0] or MULTICAST[1]
    readers: gl.constexpr = blackwell.tcgen05_mma_barrier_count(
        [a_tiles.index(0), b_tiles.index(0)], shared, LAYOUT.two_ctas
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=readers)
    if MULTICAST[0] and LAYOUT.two_ctas:
        # A's first tile is where tcgen05.alloc put its result, and Gluon's own barrier here is only a relaxed one.
        cluster.barrier()
    for stage in gl.static_range(STAGES):
        load_stage(a, b, a_tiles, b_tiles, full, stage, STAGES, MULTICAST)
    total = blackwell.allocate_tensor_memory(c.dtype, c.block_shape, LAYOUT)
    for step in range(STEPS):
        left, right = a_tiles.index(step % STAGES), b_tiles.index(step % STAGES).permute((1, 0))
        mbarrier.wait(full.index(step % STAGES), step // STAGES % 2, deps=[left, right])
        done = empty.index(step % STAGES)
        blackwell.tcgen05_mma(left, right, total, use_acc=step > 0, multicast=shared, mbarriers=[done])
        mbarrier.wait(done, step // STAGES % 2, deps=[left, right])
        if step + STAGES < STEPS:
            load_stage(a, b, a_tiles, b_tiles, full, step + STAGES, STAGES, MULTICAST)
    store_tile(c, total.load())


@gluon.jit
def pair_from_tensor_memory(a, b, c, LAYOUT: gl.constexpr, A_LAYOUT: gl.constexpr):
    """As attention's second matmul, whose A is the probabilities."""
    right = gl.allocate_shared_memory(b.dtype, b.block_shape, b.layout)
    full, done = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(done, count=1)
    left = blackwell.allocate_tensor_memory(b.dtype, [c.block_shape[0], b.block_shape[1]], A_LAYOUT)
    registers: gl.constexpr = left.get_reg_layout()
    rows = gl.arange(0, c.block_shape[0], gl.SliceLayout(1, registers))[:, None]
    left.store(
        gl.load(a + rows * b.block_shape[1] + gl.arange(0, b.block_shape[1], gl.SliceLayout(0, registers))[None, :])
    )
    cluster.barrier()
    mbarrier.expect(full, b.nbytes_per_cta)
    tma.async_load(b, [0, 0], full, right)
    mbarrier.wait(full, 0, deps=[right])
    total = blackwell.allocate_tensor_memory(c.dtype, c.block_shape, LAYOUT)
    blackwell.tcgen05_mma(left, right.permute((1, 0)), total, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0, deps=[right])
    store_tile(c, total.load())


@gluon.jit
def offsets_of(SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    rows, columns = gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT)), gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))
    return rows[:, None] * SIZE + columns[None, :]


@gluon.jit
def exchange(x, y, SIZE: gl.constexpr, BEFORE: gl.constexpr, AFTER: gl.constexpr, HOW: gl.constexpr):
    """Each block loads some rows, and stores some columns."""
    values = gl.load(x + offsets_of(SIZE, BEFORE))
    if HOW == "load":
        values = gl.convert_layout(values, AFTER)
    else:
        tile = gl.allocate_shared_memory(
            values.dtype, [SIZE, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [1, 0], AFTER.cga_layout)
        )
        if HOW == "store":
            cluster.barrier()
            tile.store(values)
            cluster.barrier()
        else:
            full = mbarrier.allocate_mbarrier()
            mbarrier.init(full, count=1)
            mbarrier.expect(full, SIZE * SIZE * 4 // gl.num_ctas())
            hopper.async_store(tile, values, full)
            mbarrier.wait(full, 0, deps=[tile])
        values = tile.load(AFTER)
    gl.store(y + offsets_of(SIZE, AFTER), values)


@gluon.jit
def sum_rows(x, y, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    totals = gl.sum(gl.load(x + offsets_of(SIZE, LAYOUT)), 1)
    gl.store(y + gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT)), totals)


@gluon.jit
def packed_polynomial(x, y, SIZE: gl.constexpr, LAYOUT: gl.constexpr):
    values = gl.load(x + offsets_of(SIZE, LAYOUT))
    square = blackwell.mul2(values, values)
    result = blackwell.fma2(blackwell.sub2(square, values), values, blackwell.add2(square, values))
    gl.store(y + offsets_of(SIZE, LAYOUT), result)


def _parts(split, axis):
    return 1 << sum(step[axis] > 0 for step in split)


def _described(array, block, split):
    return Described(array, block, gl.NVMMASharedLayout(128, 8 * array.itemsize, rank=2, cga_layout=split))


def gemm(capability, split, tile=(64, 64), dtype="float16", in_pairs=False, warps=4):
    """`tile` is one block's. The matrices are ragged, and take 2 × 2 clusters and 5 steps through 2 stages."""
    m, n, k = tile[0] * _parts(split, 0), tile[1] * _parts(split, 1), 128 // np.dtype(dtype).itemsize
    a, b = small_integers((m + 24, 4 * k + 16), dtype), small_integers((n + 16, 4 * k + 16), dtype)
    c = np.zeros((len(a), len(b)), "int32" if dtype == "int8" else "float32")
    a_split, b_split = [[step[0], 0] for step in split], [[step[1], 0] for step in split]
    if in_pairs:  # the blocks of a pair share B between them
        b_split = [[1, 0], *([2 * step[0], 0] for step in b_split[1:])]
    if capability == 90:
        layout = gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tile[1], k // 4], split)
    else:
        layout = blackwell.TensorMemoryLayout(tile, col_stride=1, cga_layout=split, two_ctas=in_pairs)
    return compile_witness(
        hopper_gemm if capability == 90 else blackwell_gemm,
        [_described(a, (m, k), a_split), _described(b, (n, k), b_split), _described(c, (m, n), split)],
        {"STEPS": 5, "STAGES": 2, "MULTICAST": ([0, 0] in a_split, [0, 0] in b_split), "LAYOUT": layout},
        a.astype(float) @ b.T,
        capability=capability,
        grid=(2, 2),
        num_ctas=1 << len(split),
        num_warps=warps,
    )


def gemm_from_tensor_memory():
    a, b, halves = small_integers((256, 64), "float16"), small_integers((128, 64), "float16", 1), [[1, 0]]
    c = np.zeros((len(a), len(b)), "float32")
    layouts = {
        name: blackwell.TensorMemoryLayout((128, columns), col_stride=1, cga_layout=halves, two_ctas=True)
        for name, columns in (("LAYOUT", len(b)), ("A_LAYOUT", 64))
    }
    tensors = [a, _described(b, b.shape, halves), _described(c, c.shape, halves)]
    return compile_witness(pair_from_tensor_memory, tensors, layouts, a.astype(float) @ b.T, capability=100, num_ctas=2)


def _blocked(blocks, axis):
    steps = [[1 << bit, 0] if axis == 0 else [0, 1 << bit] for bit in range(blocks.bit_length() - 1)]
    return gl.BlockedLayout([1, 4], [16, 2], [4, 1], [1, 0], steps)


def _numbered(size):
    return np.random.default_rng(0).permutation(size * size).astype("float32").reshape(size, size)


def exchanged(blocks, how):
    x = _numbered(128)
    constants = {"SIZE": 128, "BEFORE": _blocked(blocks, 0), "AFTER": _blocked(blocks, 1), "HOW": how}
    return compile_witness(exchange, [x, np.zeros_like(x)], constants, x, capability=90, num_ctas=blocks)


def row_sums(blocks):
    x, constants = _numbered(128), {"SIZE": 128, "LAYOUT": _blocked(blocks, 1)}
    return compile_witness(sum_rows, [x, np.zeros_like(x[0])], constants, x.sum(1), capability=90, num_ctas=blocks)


def packed_arithmetic():
    x = _numbered(64) % 101
    constants = {"SIZE": 64, "LAYOUT": _blocked(1, 0)}
    return compile_witness(packed_polynomial, [x, np.zeros_like(x)], constants, x**3 + x, capability=100)
