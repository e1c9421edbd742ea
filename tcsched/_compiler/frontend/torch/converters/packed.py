"""The matmuls that PyTorch has for quantized weights, which stay packed."""

import numpy as np
import torch
from tvm import relax

from tcsched._compiler.frontend.ops.slicing import concatenate, slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped, transposed, with_shape
from tcsched._compiler.frontend.torch.call import AtenCall, converts
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.bit_fields import unpack, unpacked_array
from tcsched._compiler.graph.exprs import as_constant, dims_of, is_static
from tcsched._compiler.graph.packed import packed_from
from tcsched._tvm.aliases import Expr

_ZERO_POINT = 8


@converts("_weight_int8pack_mm")
def _int8_matmul(call: AtenCall, x: Expr, weight: Expr, scales: Expr) -> Expr:
    """The scales multiply the float32 sums."""
    x = with_shape(x, [dims_of(x)[0], dims_of(weight)[1]])
    sums = relax.op.matmul(x, transposed(as_dtype(weight, call.dtype), [1, 0]), out_dtype="float32")
    return sums * as_dtype(scales, "float32")


@converts("_weight_int4pack_mm")
def _int4_matmul_for_gpu(call: AtenCall, x: Expr, words: Expr, block: int, scales_and_offsets: Expr) -> Expr:
    """tinygemm stores the B fragments of mma.m16n8k16, as [n / 8, k / (32 × pairs), 32 lanes, pairs].

    Lane 4 × row + column has a word for each 32 of k. Its low half has k = 2 × column + (0, 8, 16, 24), and its high
    half the k after each of those.
    """
    if len(shape := _static_shape(words)) != 4 or shape[2] != 32:
        raise ValueError("its weight is not in the layout of NVIDIA's GPUs")
    tiles, steps, _, pairs = shape
    fields = reshaped(unpack(words, 4, 8 * pairs), [tiles, steps, 8, 4, pairs, 2, 4])
    integers = reshaped(transposed(fields, [0, 2, 1, 4, 6, 3, 5]), [8 * tiles, 32 * steps * pairs])
    return _int4_matmul(call, x, integers, block, scales_and_offsets)


@converts("_weight_int4pack_mm_for_cpu")
def _int4_matmul_for_cpu(call: AtenCall, x: Expr, octets: Expr, block: int, scales_and_offsets: Expr) -> Expr:
    """Each tile of rows is stored with k outermost, and the last tile may be short."""
    n, half_of_k = _static_shape(octets)
    k, (tile, rows) = 2 * half_of_k, _layout_on_this_cpu(n)
    fields, whole = emit(unpack(octets, 4, k)), n - n % tile

    def by_row(first: int, count: int, width: int) -> Expr:
        tiles = reshaped(slice_at(fields, 0, first, count), [count // width, k, width])
        return reshaped(transposed(tiles, [0, 2, 1]), [count, k])

    stored = by_row(0, whole, tile)
    if whole < n:
        stored = concatenate([stored, by_row(whole, n - whole, n - whole)], 0)
    integers = emit(relax.op.take(stored, as_constant(np.argsort(rows)), 0, mode="clip"))
    return _int4_matmul(call, x, integers, block, scales_and_offsets)


def _layout_on_this_cpu(n: int) -> tuple[int, np.ndarray]:
    """The rows of a tile, and all rows in their stored order. Both depend on the CPU's vectors, so PyTorch is asked."""
    numbers = torch.arange(2 * n, dtype=torch.int32).reshape(n, 2)
    stored = np.zeros((n, 2), np.int64)
    for shift in range(0, (2 * n).bit_length(), 4):
        octets = torch.ops.aten._convert_weight_to_int4pack_for_cpu(numbers >> shift & 15, 1).numpy()
        stored |= unpacked_array(octets, 4, 2, "uint8").astype(np.int64) << shift
    rows, columns = np.divmod(stored.ravel(), 2)
    return int(columns.argmax()), rows[columns == 0]


def _static_shape(weight: Expr) -> list[int]:
    if not is_static(shape := dims_of(weight)):
        raise ValueError("its weight must have a fixed shape")
    return shape


def _int4_matmul(call: AtenCall, x: Expr, integers: Expr, block: int, scales_and_offsets: Expr) -> Expr:
    """A weight is (q − 8) × scale + offset, rounded once."""
    n, k = dims_of(integers)
    pairs = with_shape(scales_and_offsets, [-(-k // block), n, 2])
    scales, offsets = (transposed(reshaped(slice_at(pairs, 2, at, 1), dims_of(pairs)[:2]), [1, 0]) for at in range(2))
    weight = packed_from(emit, integers, 4, block, scales, _ZERO_POINT, offsets, dtype=call.dtype, in_float32=True)
    return relax.op.matmul(with_shape(x, [dims_of(x)[0], k]), weight.transposed())
