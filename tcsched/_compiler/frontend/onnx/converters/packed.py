"""onnxruntime's operators on packed weights, which stay packed."""

import math

import numpy as np
from tvm import relax

from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.extents import SubByteTensor, Value, shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, reshaped, transposed
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.bit_fields import unpack
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, is_static, size_of
from tcsched._compiler.graph.layouts import inverse
from tcsched._compiler.graph.packed import packed_from
from tcsched._tvm.aliases import Expr


def _bits(node: Node) -> int:
    if (bits := node.attributes["bits"]) not in (2, 4, 8):
        raise ValueError(f"its weights have {bits} bits, and must have 2, 4 or 8")
    return bits


def _block(node: Node) -> int:
    if (block := node.attributes["block_size"]) < 1:
        raise ValueError(f"its block_size is {block}")
    return block


def _matmul(node: Node) -> Expr:
    (n, k), bits, block = (node.attributes[key] for key in "NK"), _bits(node), _block(node)
    x, bias, blocks = node.tensor(0), node.tensor(5), -(-k // block)
    x = node.fitted(x, [*dims_of(x)[:-1], k])
    integers = emit(unpack(emit(reshape(node, node.tensor(1), [n, blocks * block * bits // 8])), bits, k))
    scales, zero_points = emit(reshape(node, node.tensor(2), [n, blocks])), node.tensor(3)
    if zero_points is None:
        zero_points = 2 ** (bits - 1)
    elif dtype_of(zero_points) == "uint8":
        zero_points = emit(unpack(emit(reshape(node, zero_points, [n, -(-blocks * bits // 8)])), bits, blocks))
    else:
        zero_points = emit(reshape(node, zero_points, [n, blocks]))
    if node.value(4) is not None:
        order, block, groups = _sorted_by_group(node.array(4), k, blocks)
        x, integers, scales = _taken(x, order), _taken(integers, order), _taken(scales, groups)
        zero_points = zero_points if isinstance(zero_points, int) else _taken(zero_points, groups)
    weight = packed_from(emit, integers, bits, block, scales, zero_points, dtype=dtype_of(x), in_float32=True)
    result = emit(relax.op.matmul(x, weight.transposed()))
    return result if bias is None else result + bias


def _sorted_by_group(groups: np.ndarray | None, k: int, count: int) -> tuple[np.ndarray, int, np.ndarray]:
    """GPTQ's `g_idx` gives each input channel's group. In the order that is returned, the groups are blocks again.

    With the order come the blocks' length, and the group of each.
    """
    if groups is None:
        raise ValueError("its g_idx must be a constant")
    groups = groups.ravel()[:k]
    if groups.size != k or groups.min() < 0 or groups.max() >= count:
        raise ValueError(f"its g_idx must give each of {k} channels a group from 0 to {count - 1}")
    order = np.argsort(groups, kind="stable")
    block = math.gcd(*np.bincount(groups)[:-1].tolist()) or k
    return order, block, groups[order[::block]]


def _taken(tensor: Expr, columns: np.ndarray) -> Expr:
    if np.array_equal(columns, np.arange(dims_of(tensor)[-1])):
        return tensor
    return emit(relax.op.take(tensor, as_constant(columns, "int32"), tensor.ty.ndim - 1, mode="clip"))


def _gather(node: Node) -> Expr:
    """Unlike Gather, it gives zeros for an index that is out of range."""
    table, indices = _table(node), as_dtype(node.tensor(1), "int64")
    axis = axis_of(node.attributes["gather_axis"], table.ty.ndim)
    extent, after = like(indices, dims_of(table)[axis]), table.ty.ndim - axis - 1
    places = emit(relax.op.where(relax.op.less(indices, like(indices, 0)), indices + extent, indices))
    is_inside = relax.op.logical_and(relax.op.greater_equal(places, like(indices, 0)), relax.op.less(places, extent))
    rows = emit(relax.op.take(table, places, axis, mode="clip"))
    return relax.op.where(reshaped(is_inside, [*dims_of(indices), *[1] * after]), rows, like(rows, 0))


def _table(node: Node) -> Expr:
    """GatherBlockQuantized's data, dequantized. As a packed weight, it has the quantized axis last."""
    data, scales, block = node.value(0), node.tensor(2), _block(node)
    if not isinstance(data, SubByteTensor) and dtype_of(data) != "uint8":
        raise ValueError("its data must be int4, uint4 or uint8")
    if not is_static(shape_of_value(data)):
        raise ValueError("its data must have a fixed shape")
    bits = data.bits if isinstance(data, SubByteTensor) else _bits(node)
    integers = _integers(data, bits, shape_of_value(data)[-1] * 8 // bits)
    shape, axis = dims_of(integers), axis_of(node.attributes["quantize_axis"], integers.ty.ndim)
    order = [*(each for each in range(len(shape)) if each != axis), axis]
    by_block = [-(-extent // block) if each == axis else extent for each, extent in enumerate(shape)]

    def as_matrix(tensor: Expr, wanted: list[int]) -> Expr:
        tensor = transposed(expanded(tensor, wanted), order)
        return reshaped(tensor, [size_of(dims_of(tensor)[:-1]), wanted[axis]])

    if node.value(3) is None:
        zero_points = 0 if isinstance(data, SubByteTensor) else 2 ** (bits - 1)
    else:
        zero_points = as_matrix(_integers(node.value(3), bits, by_block[-1]), by_block)
    matrices = as_matrix(integers, shape), bits, block, as_matrix(scales, by_block), zero_points
    weight = packed_from(emit, *matrices, dtype=dtype_of(scales), in_float32=True)
    return transposed(reshaped(weight.as_call(), [shape[each] for each in order]), inverse(order))


def _integers(value: Value, bits: int, count: int) -> Expr:
    """Bytes hold `count` of them in each row."""
    if isinstance(value, SubByteTensor):
        return value.widened()
    if dims_of(value)[-1] != -(-count * bits // 8):
        raise ValueError(f"its zero points must have {count} values of {bits} bits in a row")
    return emit(unpack(value, bits, count))


CONVERTERS = {
    "com.microsoft.GatherBlockQuantized": Converter(
        _gather,
        "bits block_size gather_axis quantize_axis",
        range(4),
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
        takes_sub_byte=True,
    ),
    # A higher `accuracy_level` only allows less precision.
    "com.microsoft.MatMulNBits": Converter(
        _matmul, "K N accuracy_level bits block_size", range(6), {"bits": 4, "weight_prepacked": 0}
    ),
}
