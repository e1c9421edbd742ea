"""Triton kernels: clusters, split-K in one launch, dependent launches, convolutions by TMA, and attention."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tests.emulator.support import small_integers
from tests.emulator.witnesses.triton_compile import Described, compile_witness


@triton.jit
def tile_offsets(first_row, first_column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PITCH: tl.constexpr):
    return (first_row + tl.arange(0, ROWS))[:, None] * PITCH + (first_column + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def partial_product(a, b, TILE: tl.constexpr, SPLITS: tl.constexpr):
    tile, split = tl.program_id(0), tl.program_id(1)
    left = tl.load(a + tile_offsets(tile * TILE, split * TILE, TILE, TILE, SPLITS * TILE))
    return tl.dot(left, tl.load(b + tile_offsets(split * TILE, 0, TILE, TILE, TILE)))


@triton.jit
def last_block_adds(a, b, partials, counters, c, TILE: tl.constexpr, SPLITS: tl.constexpr):
    tile, split = tl.program_id(0), tl.program_id(1)
    partials += tile_offsets(tile * SPLITS * TILE, 0, TILE, TILE, TILE)
    tl.store(partials + split * TILE * TILE, partial_product(a, b, TILE, SPLITS))
    tl.debug_barrier()
    if tl.atomic_add(counters + tile, 1, sem="acq_rel") == SPLITS - 1:
        total = tl.zeros((TILE, TILE), tl.float32)
        for part in range(SPLITS):
            total += tl.load(partials + part * TILE * TILE, cache_modifier=".cg")
        tl.store(c + tile_offsets(tile * TILE, 0, TILE, TILE, TILE), total)
        tl.store(counters + tile, 0)


@triton.jit
def add_under_lock(a, b, locks, c, TILE: tl.constexpr, SPLITS: tl.constexpr):
    product, lock = partial_product(a, b, TILE, SPLITS), locks + tl.program_id(0)
    c += tile_offsets(tl.program_id(0) * TILE, 0, TILE, TILE, TILE)
    while tl.atomic_cas(lock, 0, 1, sem="acquire") == 1:
        pass
    tl.store(c, tl.load(c, cache_modifier=".cg") + product)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0, sem="release")


@triton.jit
def normalize_rows(x, y, SIZE: tl.constexpr):
    offsets = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    values = tl.load(x + offsets)
    tl.store(y + offsets, values - tl.max(values, 0))


@triton.jit
def dependent_layer(x, w, y, TILE: tl.constexpr, EARLY: tl.constexpr):
    if EARLY:
        gdc_launch_dependents()
    weights = tl.load(w + tile_offsets(0, 0, TILE, TILE, TILE))
    gdc_wait()
    gdc_launch_dependents()
    offsets = tile_offsets(tl.program_id(0) * TILE, 0, TILE, TILE, TILE)
    tl.store(y + offsets, tl.dot(tl.load(x + offsets), weights).to(tl.float16))


@triton.jit
def convolve(x, w, y, SPATIAL: tl.constexpr):
    """One box of the input for each tap of a filter that is 3 wide. What lies outside the tensor is the padding."""
    image, row = tl.program_id(0), tl.program_id(1) * x.block_shape[1]
    total = tl.zeros((64, 64), tl.float32)
    for tap in range(3**SPATIAL):
        if SPATIAL == 2:
            pixels = x.load([image, row + tap // 3 - 1, tap % 3 - 1, 0])
        else:
            pixels = x.load([image, row + tap // 9 - 1, tap // 3 % 3 - 1, tap % 3 - 1, 0])
        total = tl.dot(pixels.reshape(64, 64), w.load([tap * 64, 0]), total)
    if SPATIAL == 2:
        y.store([image, row, 0, 0], total.reshape(y.block_shape))
    else:
        y.store([image, row, 0, 0, 0], total.reshape(y.block_shape))


@triton.jit
def attend(q, k, v, out, KEYS: tl.constexpr):
    row = tl.program_id(0) * q.block_shape[0]
    queries, total = q.load([row, 0]), tl.zeros(out.block_shape, tl.float32)
    maximum, norm = tl.full((q.block_shape[0],), -1e30, tl.float32), tl.zeros((q.block_shape[0],), tl.float32)
    for start in range(0, KEYS, k.block_shape[0]):
        scores = tl.dot(queries, k.load([start, 0]).T)
        raised = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(maximum - raised)
        maximum, norm = raised, norm * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), v.load([start, 0]), total * decay[:, None])
    out.store([row, 0], total / norm[:, None])


def split_k(capability, splits, by_lock=False, warps=4):
    tile, tiles = 64, 2
    a, b = small_integers((tiles * tile, splits * tile), "float16"), small_integers((splits * tile, tile), "float16")
    c, counters = np.zeros((len(a), tile), "float32"), np.zeros(tiles, "int32")
    workspace = [counters] if by_lock else [np.full((splits, *c.shape), np.nan, "float32"), counters]
    return compile_witness(
        add_under_lock if by_lock else last_block_adds,
        [a, b, *workspace, c],
        {"TILE": tile, "SPLITS": splits},
        a.astype(float) @ b,
        capability=capability,
        grid=(tiles, splits),
        num_warps=warps,
    )


def row_maxima(blocks):
    x = np.random.default_rng(0).permutation(3 * 4096).astype("float32").reshape(3, -1)
    tensors, expected = [x, np.zeros_like(x)], x - x.max(1, keepdims=True)
    return compile_witness(normalize_rows, tensors, {"SIZE": 4096}, expected, capability=90, grid=(3,), num_ctas=blocks)


def layer(capability, launches_dependents_first):
    x, w = small_integers((128, 64), "float16"), np.eye(64, dtype="float16")[np.random.default_rng(0).permutation(64)]
    constants = {"TILE": 64, "EARLY": launches_dependents_first}
    return compile_witness(
        dependent_layer, [x, w, np.zeros_like(x)], constants, x @ w, capability=capability, grid=(2,)
    )


def convolution(capability, box):
    """`box` is a tile's 64 output pixels. Each side of the image is ragged."""
    sides = (2 * box[0] - 1, *(side - 1 for side in box[1:]))
    x, w = small_integers((2, *sides, 64), "float16"), small_integers((3 ** len(box) * 64, 64), "float16")
    padded = np.pad(x.astype(float), [(0, 0), *[(1, 1)] * len(box), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3,) * len(box), range(1, 1 + len(box)))
    expected = np.moveaxis(windows, 1 + len(box), -1).reshape(*x.shape[:-1], -1) @ w
    block = (1, *box, 64)
    tensors = [Described(x, block), Described(w, (64, 64)), Described(np.zeros(x.shape, "float32"), block)]
    return compile_witness(convolve, tensors, {"SPATIAL": len(box)}, expected, capability=capability, grid=(2, 2))


def attention(capability, width):
    q, k, v = np.random.default_rng(0).normal(0, 0.5, (3, 256, width)).astype("float16")
    weights = np.exp2(q.astype(float) @ k.T)
    expected = weights / weights.sum(1, keepdims=True) @ v
    rows, keys = (128, width), (64, width)
    tensors = [Described(q, rows), Described(k, keys), Described(v, keys), Described(np.zeros(q.shape, "f4"), rows)]
    # Each weight is rounded to float16, and no value is above 4.
    options = {"capability": capability, "grid": (2,), "tolerance": 4 * 2.0**-11, "num_stages": 2}
    return compile_witness(attend, tensors, {"KEYS": 256}, expected, **options)
