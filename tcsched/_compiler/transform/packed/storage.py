"""Rewrites that keep a packed weight's values, and change how it is stored."""

from dataclasses import replace

import numpy as np
from tvm import relax

from tcsched._base.dtypes import itemsize
from tcsched._compiler.graph.bit_fields import PACK, UNPACK, bits_of, pack, packed_array, unpack, unpacked_array
from tcsched._compiler.graph.exprs import (
    as_constant,
    dims_of,
    dtype_of,
    is_one,
    is_static,
    rebuilt,
    same_shape,
    shape_of,
    simplified,
)
from tcsched._compiler.graph.layouts import without_reshapes
from tcsched._compiler.graph.packed import PackedWeight, Packing, read_packed
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr
from tcsched._workloads.gemm.packed import FLOAT, PACKED


def without_repacking(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    """Words that the model has in the right layout are read as they are, even if they arrive at run time."""
    if (weight := read_packed(graph, call)) is None:
        return None
    return weight.with_tensors([_source_words(graph, each, weight.packing.bits) for each in weight.tensors]).as_call()


def _source_words(graph: Graph, tensor: Expr, bits: int) -> Expr:
    if (integers := graph.operand(tensor, PACK)) is None:
        integers = tensor  # those of 8 bits need no packing
    call = graph.call(without_reshapes(graph, integers), UNPACK)
    if call is None or bits_of(call) != bits or not same_shape(shape_of(call), shape_of(integers)):
        return tensor
    words = call.args[0]
    return words if same_shape([dims_of(words)[1] * itemsize(dtype_of(words))], dims_of(tensor)[1:]) else tensor


def without_padding(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    """onnxruntime-genai gathers rows of whole blocks, and cuts them. The cut weight is that of the tied matmul."""
    select: Expr = graph.call(graph.operand(call, "strided_slice"), "where")
    take = None if select is None else graph.call(select.args[1], "take")
    if take is None or (weight := read_packed(graph, take.args[0])) is None or take.attrs.axis != 0:
        return None
    bounds = [[simplified(field) for field in arg.fields] for arg in call.args[1:]]
    k, packing = dims_of(call)[-1], weight.packing
    if not is_static([k]) or bounds[:2] != [[take.ty.ndim - 1], [0]] or bounds[3:] not in ([], [[1]]):
        return None
    cut = replace(packing, k=k, block=min(packing.block, k))
    is_by_row = all(is_one([1, *dims_of(each)][-1]) for each in (select.args[0], select.args[2]))
    if not k or not is_by_row or cut.blocks != packing.blocks:
        return None
    given = graph.operand(weight.data, PACK)
    integers = unpack(weight.data, cut.bits, k) if given is None else relax.op.strided_slice(given, [1], [0], [k])
    data = graph.emit(pack(graph.emit(integers), cut.bits, cut.row_bytes))
    table = replace(weight, packing=cut, data=_source_words(graph, data, cut.bits)).as_call()
    return relax.op.where(select.args[0], rebuilt(take, [table, take.args[1]]), select.args[2])


def in_fewest_bits(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    """What the constants' values allow. It comes after merging, which needs its members to be stored alike."""
    if (weight := read_packed(graph, call)) is None:
        return None
    arrays = list(map(graph.constant, weight.tensors))
    if any(array is None or not array.size for array in arrays):
        return None
    known = _with_float16_scales(_with_fewest_integers(weight.with_tensors(arrays)))
    given = {id(array): tensor for array, tensor in zip(arrays, weight.tensors, strict=True)}
    return known.with_tensors([given[id(a)] if id(a) in given else as_constant(a) for a in known.tensors]).as_call()


def _with_fewest_integers(weight: PackedWeight[np.ndarray]) -> PackedWeight[np.ndarray]:
    """PyTorch holds 4-bit integers in bytes, and many quantizers write a tensor of equal zero points."""
    packing, zero_points = weight.packing, zero_points_of(weight)
    if not _fit(zero_points, packing):
        return weight
    if packing.bits == 8:
        narrow = replace(packing, weight_dtype=packing.weight_dtype.replace("8", "4"))
        integers = weight.data.view(packing.byte_dtype)[:, : packing.k]
        if _fit(zero_points, narrow) and _fit(np.array([integers.min(), integers.max()]), narrow):
            packing, weight = narrow, replace(weight, data=packed_array(integers, 4, narrow.row_bytes))
    if zero_points.min() == zero_points.max():
        return replace(weight, packing=replace(packing, zero_point=int(zero_points.min())), zero_points=None)
    words = packed_array(zero_points.astype(np.int16), packing.bits, packing.zero_point_bytes)
    return replace(weight, packing=replace(packing, zero_point=PACKED), zero_points=words)


def zero_points_of(weight: PackedWeight[np.ndarray]) -> np.ndarray:
    packing = weight.packing
    if weight.zero_points is None:
        return np.array(packing.zero_point)
    if packing.zero_point == FLOAT:
        return weight.zero_points
    return unpacked_array(weight.zero_points, packing.bits, packing.blocks, packing.byte_dtype)


def _fit(values: np.ndarray, packing: Packing) -> bool:
    """Whether they are among the integers that the weight can hold."""
    lowest = -(2 ** (packing.bits - 1)) * packing.is_signed
    return bool((values == np.rint(values)).all() and lowest <= values.min() <= values.max() < lowest + 2**packing.bits)


def _with_float16_scales(weight: PackedWeight[np.ndarray]) -> PackedWeight[np.ndarray]:
    """Scales from half-precision weights often fit, and the kernel then widens two weights in one instruction."""
    with np.errstate(over="ignore"):
        halves = [each.astype(np.float16) if each.dtype == np.float32 else each for each in weight.tensors]
    are_exact = all(half is each or (half == each).all() for half, each in zip(halves, weight.tensors, strict=True))
    return weight.with_tensors(halves) if are_exact else weight
