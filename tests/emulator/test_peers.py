"""Outside witnesses. These kernels are known to be right on GPUs, so they test our reading of the PTX ISA."""

import re

import numpy as np
import pytest

from tcsched._kernels.templates.tirx.ptx import tcgen05
from tcsched._kernels.templates.tirx.shared_tiles import MatrixDescriptor, OperandTile
from tcsched.emulator._arrays import lazy_zeros
from tcsched.emulator._run import run

pytestmark = pytest.mark.peers

SIZES = (272, 304, 400)  # no tile divides any of them
LAYOUTS = [(False, True), (False, False), (True, True), (True, False)]
TILES = [
    {"tile": (128, 128, 64), "warps": 8, "stages": 3},
    {"tile": (64, 64, 32), "warps": 4, "stages": 4},
    {"tile": (64, 256, 128), "warps": 4, "stages": 2},
    {"tile": (128, 32, 32), "warps": 4, "stages": 1},
]
ENGINES = {
    "sm_80": ({"capability": 80}, ["mma.sync"]),
    "sm_90": ({"capability": 90}, ["wgmma.mma_async"]),
    "sm_90 tma": ({"capability": 90, "tma": True}, ["wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier.try_wait"]),
    "sm_100": ({"capability": 100}, ["tcgen05.mma", "tcgen05.commit", "tcgen05.ld"]),
    "sm_100 tma": ({"capability": 100, "tma": True}, ["tcgen05.mma", "tcgen05.ld", "cp.async.bulk.tensor"]),
}


def check_matmul(kernel, dtype, transpose_a, transpose_b, opcodes, limit=8):
    m, n, k = SIZES
    generator = np.random.default_rng(0)
    limit = 128 if dtype == "int8" else limit
    left, right = generator.integers(-limit, limit, (m, k)), generator.integers(-limit, limit, (k, n))
    a, b = (
        np.ascontiguousarray(values.T if transposed else values, dtype)
        for values, transposed in ((left, transpose_a), (right, transpose_b))
    )
    c = lazy_zeros((m, n), "int32" if dtype == "int8" else "float32")
    result = run(
        kernel.ptx,
        grid=kernel.grid,
        block=kernel.threads,
        args=kernel.arguments(a, b, c),
        shared_bytes=kernel.shared_bytes,
        memory=[a, b, c],
    )
    np.testing.assert_array_equal(c, left.astype(float) @ right)
    for opcode in opcodes:
        assert any(line.opcode.startswith(opcode) for line in result.counters.lines), opcode


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "x".join(map(str, tile["tile"])))
@pytest.mark.parametrize(("transpose_a", "transpose_b"), LAYOUTS)
def test_triton_matches_numpy(engine, dtype, tile, transpose_a, transpose_b):
    from benchmarks.peers.triton_gemm import triton_gemm

    options, opcodes = ENGINES[engine]
    kernel = triton_gemm(SIZES, dtype=dtype, transpose_a=transpose_a, transpose_b=transpose_b, **tile, **options)
    check_matmul(kernel, dtype, transpose_a, transpose_b, opcodes)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("is_narrow", [True, False])
@pytest.mark.parametrize(("transpose_a", "transpose_b"), LAYOUTS)
def test_triton_on_blackwell_with_the_descriptors_of_our_template(dtype, is_narrow, transpose_a, transpose_b):
    """128 rows an MMA, and the 128-byte swizzle in either major, with more than one box along M and N."""
    from benchmarks.peers.triton_gemm import triton_gemm

    line = 128 // np.dtype(dtype).itemsize
    # Our narrowest tiles. Triton transposes a narrower int8 B itself, into a buffer that an MMA may still be reading.
    width = (16 if transpose_b else line) if is_narrow else 256
    tile = (256 if is_narrow else 128, width, line)
    layout = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    kernel = triton_gemm(SIZES, dtype=dtype, tile=tile, capability=100, tma=True, **layout)
    check_matmul(kernel, dtype, transpose_a, transpose_b, ["tcgen05.mma"])

    a, b = OperandTile(dtype, 128, k_major=not transpose_a), OperandTile(dtype, width, k_major=transpose_b)
    start = MatrixDescriptor(b, start=0)
    accumulate = "int32" if dtype == "int8" else "float32"
    ours = {tcgen05.instruction_descriptor(accumulate, a, b), tcgen05.DESCRIPTOR_HIGH_WORD}
    # The leading offset counts only where K is not contiguous, and the operand has more than one box.
    if not transpose_b and not is_narrow:
        ours |= {int(start.at(step).low_word) for step in b.k_steps}
    constants = {int(digits) for digits in re.findall(r"\b\d+\b", kernel.ptx)}
    assert ours <= {word for constant in constants for word in divmod(constant, 1 << 32)}


@pytest.mark.parametrize("rows", [64, 128])
def test_triton_on_blackwell_accumulating_in_float16(rows):
    from benchmarks.peers.triton_gemm import triton_gemm

    kernel = triton_gemm(SIZES, tile=(rows, 64, 64), capability=100, half_accumulator=True)
    check_matmul(kernel, "float16", False, True, ["tcgen05.mma"], limit=2)


@pytest.mark.parametrize(
    ("dtype", "tile", "transpose_a", "transpose_b"),
    [
        ("float16", (128, 128, 32), False, True),
        ("float16", (128, 256, 64), True, False),
        ("int8", (128, 128, 64), False, True),
    ],
)
def test_cutlass_matches_numpy(dtype, tile, transpose_a, transpose_b):
    from benchmarks.peers.cutlass_gemm import cutlass_gemm

    kernel = cutlass_gemm(SIZES, dtype=dtype, tile=tile, transpose_a=transpose_a, transpose_b=transpose_b)
    check_matmul(kernel, dtype, transpose_a, transpose_b, ["mma.sync", "ldmatrix", "cp.async.cg"])
