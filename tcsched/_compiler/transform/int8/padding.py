"""A quantized convolution's padding stands for the zero point, while kernels fill it with 0.

Either the input is padded with its zero point first, or each output's correction counts only the taps that fall inside
the image. The second costs no launch, but reads an int32 for each output.
"""

import math

import numpy as np
from tvm import relax

from tcsched._compiler.epilogue.steps import ACTIVATION_OPERATORS
from tcsched._compiler.graph.deferred import Weight
from tcsched._compiler.graph.exprs import GEMMS, dtype_of, is_static, op_name
from tcsched._compiler.graph.layouts import spatial_letters
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.operands import Operand
from tcsched._compiler.transform.int8.tensors import as_expr, combined, converted, is_known, reshaped, shape
from tcsched._tvm.aliases import Expr

# Beyond this many outputs, reading the corrections (8 MB) takes about as long as a launch that pads.
_MOST_CORRECTIONS = 2**21

_FUSED_AFTER_A_GEMM = ("add", "multiply", "astype", "quantize", "dequantize", "clip", *ACTIVATION_OPERATORS)
_LONGEST_EPILOGUE = 12


def should_pad(graph: Graph, output: Expr, x: Operand, w: Operand) -> bool:
    if not (is_known(x.zero_point) and w.is_weight and is_static(shape(output))):
        return True
    # Padding is free in the elementwise kernel that quantizes a model's input.
    is_free = graph.call(as_expr(x.data), "quantize", "astype") is not None and not follows_gemm(graph, x.data)
    return is_free or math.prod(shape(output)) > _MOST_CORRECTIONS


def follows_gemm(graph: Graph, expr: Expr) -> bool:
    """Whether `expr` is a short run of elementwise work on a GEMM's result."""
    frontier = {expr}
    for _ in range(_LONGEST_EPILOGUE):
        calls = [graph.value(one) for one in frontier]
        if any(op_name(call) in GEMMS for call in calls):
            return True
        frontier = {arg for call in calls if op_name(call) in _FUSED_AFTER_A_GEMM for arg in call.args if dtype_of(arg)}
    return False


def padded_with_zero_point(graph: Graph, conv: Expr, x: Operand) -> Expr:
    spatial, padding = spatial_letters(conv) or "", list(map(int, conv.attrs.padding))
    sides = {letter: padding[index :: len(spatial)] for index, letter in enumerate(spatial)}
    widths = [width for letter in conv.attrs.data_layout for width in sides.get(letter, (0, 0))]
    zero_point = reshaped(graph, x.zero_point, [])
    if is_known(zero_point):
        return graph.emit(relax.op.nn.pad(as_expr(x.data), widths, pad_value=int(zero_point)))
    # The operator takes only a constant, so the zero point is taken out before it and put back after.
    centred = combined(graph, "subtract", converted(graph, x.data, "int32"), zero_point)
    return converted(graph, combined(graph, "add", graph.emit(relax.op.nn.pad(centred, widths)), zero_point), "int8")


def border_sums(conv: Expr, w: Operand) -> Weight:
    """Σ (w − zw) over the taps that fall inside the image, for each output position and channel."""
    attrs, spatial = conv.attrs, spatial_letters(conv) or ""
    image = dict(zip(attrs.data_layout, shape(conv.args[0]), strict=True))
    output = dict(zip(attrs.out_layout, shape(conv), strict=True))
    by_tap = w.centred_sums([attrs.kernel_layout.index("I")])
    by_tap = by_tap.transpose([attrs.kernel_layout.index(letter) for letter in f"O{spatial}I"])
    sums = by_tap.reshape(by_tap.shape[:-1])
    for index, letter in enumerate(spatial):
        starts = np.arange(output[letter]) * int(attrs.strides[index]) - int(attrs.padding[index])
        positions = starts + np.arange(sums.shape[1])[:, None] * int(attrs.dilation[index])
        # Each round takes the first axis of taps, and adds an axis of outputs at the end.
        sums = np.tensordot(sums, (positions >= 0) & (positions < image[letter]), axes=(1, 0))
    order = [f"NC{spatial}".index(letter) for letter in attrs.out_layout]
    return np.expand_dims(sums, 0).transpose(order).astype(np.int32)
