"""Matrix products in Triton, compiled ahead of time."""

# Triton reads annotations as part of a kernel's signature, so its tensors have none.
# ruff: noqa: ANN001, ANN201

from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from benchmarks.peers.kernel import POINTERS, PeerKernel
from tcsched._runtime.program import Argument, Pointer, TensorMap
from tcsched.emulator._tensor_map import encode_tensor_map

_TYPES = {"float16": ("fp16", "fp32"), "int8": ("i8", "i32")}
# Stands for the parameters that Triton adds and these kernels never read: scratch memory, shapes and strides.
_NEVER_READ = Pointer("out")


@triton.jit
def gemm_by_pointers(
    a,
    b,
    c,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
):
    M: tl.constexpr = SIZES[0]
    N: tl.constexpr = SIZES[1]
    K: tl.constexpr = SIZES[2]
    rows = (tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0]))[:, None]
    columns = (tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1]))[None, :]
    depth = tl.arange(0, TILE[2])
    a += rows + depth[None, :] * M if TRANSPOSE_A else rows * K + depth[None, :]
    b += columns * K + depth[:, None] if TRANSPOSE_B else columns + depth[:, None] * N
    total = tl.zeros((TILE[0], TILE[1]), ACCUMULATOR)
    for start in range(0, K, TILE[2]):
        if M % TILE[0] == 0 and N % TILE[1] == 0 and K % TILE[2] == 0:
            left, right = tl.load(a), tl.load(b)
        else:
            left = tl.load(a, (rows < M) & (depth[None, :] < K - start), 0)
            right = tl.load(b, (columns < N) & (depth[:, None] < K - start), 0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a += TILE[2] * (M if TRANSPOSE_A else 1)
        b += TILE[2] * (1 if TRANSPOSE_B else N)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


@triton.jit
def gemm_by_tma(
    a,
    b,
    c,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
):
    row, column = tl.program_id(0) * TILE[0], tl.program_id(1) * TILE[1]
    total = tl.zeros((TILE[0], TILE[1]), ACCUMULATOR)
    for start in range(0, SIZES[2], TILE[2]):
        left = a.load([start, row]).T if TRANSPOSE_A else a.load([row, start])
        right = b.load([column, start]).T if TRANSPOSE_B else b.load([start, column])
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    c.store([row, column], total.to(c.dtype))


def _swizzle_bytes(layout: dict[str, Any]) -> int:
    return 16 << layout["swizzle"] if layout["swizzle"] else 0


def _descriptor_launch_args(name: str, dtype: str, shape: tuple[int, int], layout: dict[str, Any]) -> list[Argument]:
    pitch, box = shape[1] * np.dtype(dtype).itemsize, tuple(layout["block_size"][::-1])
    return [TensorMap(name, dtype, shape[::-1], (pitch,), box, _swizzle_bytes(layout)), *[_NEVER_READ] * 4]


def _descriptor_arguments(array: np.ndarray, layout: dict[str, Any]) -> list[Any]:
    """What Triton's launcher passes for one tensor descriptor: the map, then the shape, then the strides."""
    box = layout["block_size"][::-1]
    tensor_map = encode_tensor_map(
        array.dtype, array.ctypes.data, array.shape[::-1], array.strides[:1], box, swizzle_bytes=_swizzle_bytes(layout)
    )
    return [tensor_map, *array.shape, array.shape[1], 1]


def triton_gemm(
    sizes: tuple[int, int, int],
    *,
    capability: int,
    dtype: str = "float16",
    tile: tuple[int, int, int] = (128, 128, 32),
    warps: int = 4,
    stages: int = 3,
    transpose_a: bool = False,
    transpose_b: bool = True,
    tma: bool = False,
    half_output: bool = False,
    half_accumulator: bool = False,
) -> PeerKernel:
    """`sizes` and `tile` are (m, n, k). With `transpose_a`, a is [k, m]; with `transpose_b`, b is [n, k]."""
    operand, result = _TYPES[dtype]
    m, n, k = tile
    blocks = {"a": (k, m) if transpose_a else (m, k), "b": (n, k) if transpose_b else (k, n), "c": (m, n)}
    types = {"a": operand, "b": operand, "c": operand if half_output else result}
    signature = {name: f"tensordesc<{type}{list(blocks[name])}>" if tma else f"*{type}" for name, type in types.items()}
    constants = {"SIZES": sizes, "TILE": tile, "TRANSPOSE_A": transpose_a, "TRANSPOSE_B": transpose_b}
    constants["ACCUMULATOR"] = tl.dtype(operand if half_accumulator else result.replace("i", "int"))
    source = triton.compiler.ASTSource(
        gemm_by_tma if tma else gemm_by_pointers,
        signature | dict.fromkeys(constants, "constexpr"),
        constants,
        {} if tma else {(index,): [["tt.divisibility", 16]] for index in range(3)},
    )
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)

    def arguments(*arrays: np.ndarray) -> list[Any]:
        no_scratch_memory = [0, 0]
        if not tma:
            return [*arrays, *no_scratch_memory]
        pairs = zip(arrays, compiled.metadata.tensordesc_meta, strict=True)
        return [value for pair in pairs for value in _descriptor_arguments(*pair)] + no_scratch_memory

    launch_args: list[Argument] = list(POINTERS)
    if tma:
        rows, columns, depth = sizes
        shapes = (depth, rows) if transpose_a else (rows, depth), (columns, depth) if transpose_b else (depth, columns)
        dtypes = dtype, dtype, dtype if half_output else "int32" if dtype == "int8" else "float32"
        described = zip(("x", "w", "out"), dtypes, (*shapes, sizes[:2]), compiled.metadata.tensordesc_meta, strict=True)
        launch_args = [arg for tensor in described for arg in _descriptor_launch_args(*tensor)]

    return PeerKernel(
        name=compiled.metadata.name,
        ptx=compiled.asm["ptx"],
        cubin=compiled.asm["cubin"],
        grid=(triton.cdiv(sizes[0], m), triton.cdiv(sizes[1], n), 1),
        threads=32 * compiled.metadata.num_warps,
        shared_bytes=compiled.metadata.shared,
        arguments=arguments,
        launch_args=(*launch_args, _NEVER_READ, _NEVER_READ),
    )
