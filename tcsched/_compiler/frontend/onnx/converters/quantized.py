"""Converters for quantized operators.

Each is written in one of two plain forms, which run as they stand and which the int8 passes recognise: float
arithmetic between `dequantize` and `quantize`, or an int32 GEMM of widened operands less their zero points.
"""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from tcsched._compiler.frontend.onnx.converters import elementwise, pooling, reductions, shapes
from tcsched._compiler.frontend.onnx.converters.convolution import WINDOW, convolve
from tcsched._compiler.frontend.onnx.converters.matmul import gemm
from tcsched._compiler.frontend.onnx.converters.slicing import part
from tcsched._compiler.frontend.onnx.definitions import dtype_named
from tcsched._compiler.frontend.onnx.extents import shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops.arithmetic import clamp
from tcsched._compiler.frontend.ops.quantization import dequantized
from tcsched._compiler.frontend.ops.tensors import as_dtype, transposed
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import as_constant, cast, dims_of, dtype_of, is_constant
from tcsched._compiler.graph.layouts import channels_first, inverse
from tcsched._tvm.aliases import Expr

_REAL = {**elementwise.CONVERTERS, **pooling.CONVERTERS, **reductions.CONVERTERS, **shapes.CONVERTERS}


def _quantize_linear(node: Node) -> Expr:
    x, scale, zero_point = map(node.tensor, range(3))
    code = node.attributes.get("output_dtype")
    dtype = dtype_of(zero_point) if zero_point is not None else dtype_named(code) if code else "uint8"
    zero_point = relax.const(0, dtype) if zero_point is None else zero_point
    if not node.attributes.get("block_size"):
        return relax.op.quantize(x, scale, zero_point, _quantized_axis(node), dtype)
    steps = as_dtype(x, "float32") / _by_element(node, scale)
    limits, shifted = np.iinfo(dtype), emit(relax.op.round(steps) + _by_element(node, zero_point))
    return as_dtype(clamp(shifted, limits.min, limits.max), dtype)


def _dequantize_linear(node: Node) -> Expr:
    x, scale, zero_point = map(node.tensor, range(3))
    code = node.attributes.get("output_dtype")
    dtype = dtype_named(code) if code else dtype_of(scale)
    zero_point = relax.const(0, dtype_of(x)) if zero_point is None else zero_point
    if not node.attributes.get("block_size"):
        return dequantized(x, scale, zero_point, _quantized_axis(node), dtype)
    return as_dtype((as_dtype(x, "float32") - _by_element(node, zero_point)) * _by_element(node, scale), dtype)


def _quantized_axis(node: Node) -> int:
    """One scale for the whole tensor goes with any axis, even one that the tensor lacks."""
    rank, axis = len(shape_of_value(node.value(0))), node.attributes.get("axis", 1)
    return 0 if rank <= 1 else axis_of(axis, rank)


def _by_element(node: Node, by_block: Expr) -> Expr:
    """A scale or a zero point for each block, in float32 and repeated along the block."""
    by_block, axis = as_dtype(by_block, "float32"), _quantized_axis(node)
    if not by_block.ty.ndim:
        return by_block
    repeated = emit(relax.op.repeat(by_block, node.attributes["block_size"], axis))
    return part(repeated, axis, 0, shape_of_value(node.value(0))[axis])


def _dequantized(node: Node, first: int, axis: int = 0) -> Expr:
    """Input `first` in real numbers, by the scale and the zero point that follow it."""
    data, scale, zero_point = map(node.tensor, range(first, first + 3))
    return _dequantize(data, scale, zero_point, axis)


def _dequantize(data: Expr, scale: Expr, zero_point: Expr, axis: int) -> Expr:
    zero_point = relax.const(0, dtype_of(data)) if zero_point is None else zero_point
    return emit(relax.op.dequantize(data, scale, zero_point, axis % max(data.ty.ndim, 1), "float32"))


def _quantized(node: Node, real: Expr, scale_index: int, like: int = 0) -> Expr:
    """The result, by the scale and zero point at `scale_index`. With no zero point it has the dtype of input `like`."""
    zero_point = node.tensor(scale_index + 1)
    zero_point = relax.const(0, dtype_of(node.tensor(like))) if zero_point is None else zero_point
    return relax.op.quantize(real, node.tensor(scale_index), zero_point, 0, dtype_of(zero_point))


def _real_bias(node: Node, index: int) -> Expr:
    """An int32 bias counts in units of the product of the operands' scales, which are inputs 1 and 4."""
    bias, scales = node.tensor(index), (node.tensor(1), node.tensor(4))
    if bias is None:
        return None
    if all(map(is_constant, scales)):
        unit = as_constant(np.multiply(*(scale.value.numpy() for scale in scales), dtype=np.float32))
    else:
        unit = emit(relax.op.multiply(*scales))
    return _dequantize(bias, unit, None, -1)


def _linear_conv(node: Node) -> Expr:
    operands = [_dequantized(node, 0, 1), _dequantized(node, 3, 0), _real_bias(node, 8)]
    return _quantized(node, convolve(node.as_op("Conv", operands)), 6)


def _linear_matmul(node: Node) -> Expr:
    return _quantized(node, relax.op.matmul(_dequantized(node, 0, -2), _dequantized(node, 3, -1)), 6)


def _gemm(node: Node) -> Expr:
    """onnxruntime's QGemm: `alpha` scales the bias too, and without an output scale the result is real."""
    weights = _dequantized(node, 3, 0 if node.attributes.get("transB") else 1)
    operands = [_dequantized(node, 0), weights, _real_bias(node, 6)]
    real = gemm(node.as_op("Gemm", operands, beta=node.attributes.get("alpha", 1.0)))
    return real if node.tensor(7) is None else _quantized(node, real, 7)


def _centred(data: Expr, zero_point: Expr, axis: int) -> Expr:
    """`data` less its zero point, in int32. A vector of zero points runs along `axis`."""
    wide = relax.op.astype(data, "int32")
    if zero_point is None:
        return emit(wide)
    if zero_point.ty.ndim == 1:
        trailing = data.ty.ndim - 1 - axis % data.ty.ndim
        zero_point = relax.op.reshape(zero_point, [*dims_of(zero_point), *[1] * trailing])
    return emit(relax.op.subtract(wide, relax.op.astype(zero_point, "int32")))


def _conv_integer(node: Node) -> Expr:
    x, w, x_zero, w_zero = map(node.tensor, range(4))
    return convolve(node.as_op("Conv", [_centred(x, x_zero, 1), _centred(w, w_zero, 0)]))


def _int32_matmul(a: Expr, b: Expr, a_zero: Expr, b_zero: Expr) -> Expr:
    return relax.op.matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1), out_dtype="int32")


def _dynamic_quantize(node: Node) -> list[Expr]:
    """When every value is zero the scale is 1, as in onnxruntime."""
    data = node.tensor(0)
    zero, one, levels = (relax.const(number, "float32") for number in (0, 1, 255))
    low = emit(relax.op.minimum(relax.op.min(data), zero))
    span = emit(relax.op.maximum(relax.op.max(data), zero) - low)
    scale = emit(relax.op.where(relax.op.equal(span, zero), one, relax.op.divide(span, levels)))
    unrounded = relax.op.clip(relax.op.divide(-low, scale), 0, 255)
    zero_point = emit(relax.op.astype(relax.op.round(unrounded), "uint8"))
    return [relax.op.quantize(data, scale, zero_point, 0, "uint8"), scale, zero_point]


def real_product(a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, a_zero: Expr, b_zero: Expr, bias: Expr) -> Expr:
    scales = (cast(scale, "float32") for scale in (a_scale, b_scale))
    accumulator = _int32_matmul(a, b, a_zero, b_zero)
    real = relax.op.multiply(relax.op.astype(accumulator, "float32"), relax.op.multiply(*scales))
    if dtype_of(b_scale) != "float32":
        real = relax.op.astype(real, dtype_of(b_scale))
    return real if bias is None else relax.op.add(real, bias)


def _dynamic_quantize_matmul(node: Node) -> Expr:
    a, a_scale, a_zero = map(emit, _dynamic_quantize(node))
    b, b_scale, b_zero, bias = map(node.tensor, range(1, 5))
    return real_product(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _between_scales(op: str, operands: Sequence[int], scale_index: int, node: Node) -> Expr:
    """The float operator `op` on the dequantized inputs at `operands`, quantized by the scale at `scale_index`."""
    inputs = [_dequantized(node, first) for first in operands]
    rank = inputs[0].ty.ndim
    order = channels_first(rank) if node.attributes.get("channels_last") else list(range(rank))
    real = emit(_REAL[op].convert(node.as_op(op, [transposed(inputs[0], order), *inputs[1:]])))
    real = transposed(real, inverse(order))
    return _quantized(node, real, scale_index, operands[0])


def _concat(node: Node) -> Expr:
    return _between_scales("Concat", range(2, len(node.inputs), 3), 0, node)


def _softmax(node: Node) -> Expr:
    """onnxruntime names in an attribute the opset whose Softmax is meant."""
    meant = node.as_op("Softmax", node.inputs, axis=node.attributes.get("axis", -1))
    return _between_scales("Softmax", (0,), 3, replace(meant, opset=node.attributes["opset"]))


def _where(node: Node) -> Expr:
    return _quantized(node, relax.op.where(node.tensor(0), _dequantized(node, 1), _dequantized(node, 4)), 7, like=1)


def _around(op: str, operands: Sequence[int], scale_index: int, attributes: str = "") -> Converter:
    convert = functools.partial(_between_scales, op, operands, scale_index)
    return Converter(convert, f"{_REAL[op].attributes} {attributes}", range(scale_index + 2))


_CONTRIB = {
    "DequantizeLinear": Converter(_dequantize_linear, "axis", range(3), takes_sub_byte=True),
    "DynamicQuantizeMatMul": Converter(_dynamic_quantize_matmul, inputs=range(5)),
    "MatMulIntegerToFloat": Converter(lambda node: real_product(*map(node.tensor, range(7))), inputs=range(7)),
    "QGemm": Converter(_gemm, "alpha transA transB", range(9)),
    "QLinearConcat": Converter(_concat, "axis", range(sys.maxsize)),
    "QLinearSoftmax": Converter(_softmax, "axis opset", range(5)),
    "QLinearWhere": Converter(_where, inputs=range(9)),
    "QuantizeLinear": Converter(_quantize_linear, "axis", range(3)),
    **{f"QLinear{op}": _around(op, (0, 3), 6) for op in ("Add", "Mul")},
    **{f"QLinear{op}": _around(op, (0,), 3, "channels_last") for op in ("AveragePool", "GlobalAveragePool")},
    **{f"QLinear{op}": _around(op, (0,), 3) for op in ("LeakyRelu", "Sigmoid")},
}

CONVERTERS = {
    "ConvInteger": Converter(_conv_integer, f"{WINDOW} group"),
    "DequantizeLinear": Converter(_dequantize_linear, "axis block_size output_dtype", takes_sub_byte=True),
    "DynamicQuantizeLinear": Converter(_dynamic_quantize),
    "MatMulInteger": Converter(lambda node: _int32_matmul(*map(node.tensor, range(4)))),
    "QLinearConv": Converter(_linear_conv, f"{WINDOW} group"),
    "QLinearMatMul": Converter(_linear_matmul),
    "QuantizeLinear": Converter(_quantize_linear, "axis block_size output_dtype"),
    **{f"com.microsoft.{op}": converter for op, converter in _CONTRIB.items()},
}
