"""Writing operators in the few forms that the matcher knows: GEMMs, our attention, slices and elementwise work."""

import math
from typing import Any

import numpy as np
from tvm import relax

from tcsched._compiler.graph.attention import scaled_dot_product_attention
from tcsched._compiler.graph.blocks import elementwise
from tcsched._compiler.graph.deferred import DeferredArray, Weight
from tcsched._compiler.graph.exprs import (
    CONVOLUTIONS,
    as_constant,
    at_least_float32,
    cast,
    dims_of,
    dtype_of,
    is_static,
    op_name,
    rebuilt,
    same_shape,
    shape_of,
)
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.einsum import einsum_as_matmul
from tcsched._tvm.aliases import Expr


def decompose(graph: Graph, _: Expr, value: Expr) -> Expr | None:
    if isinstance(value, relax.TupleGetItem) and (split := graph.call(value.tuple_value, "split")) is not None:
        return _as_slice(split, value.index)
    if isinstance(value, relax.TupleGetItem) and value.index == 0:
        norm = graph.call(value.tuple_value, "nn.batch_norm")
        return graph.operand(value.tuple_value, "nn.dropout") if norm is None else _batch_norm(graph, norm)
    name = op_name(value)
    if name in ("nn.attention", "nn.attention_bias"):
        return _attention(graph, value)
    if name == "take" and graph.constant(value.args[0]) is None and shape_of(value.args[1]) == ():
        return _selection_as_slice(graph, value)
    if name in CONVOLUTIONS and not name.endswith("transpose"):
        return _with_padding_folded(graph, value)
    return einsum_as_matmul(value) if name == "einsum" else None


def _as_slice(split: Expr, index: int) -> Expr | None:
    """Later passes see through a slice, and so need not know a split."""
    shapes = [shape_of(relax.Var("part", field)) for field in split.ty.fields]
    axis = int(split.attrs.axis)
    lengths: list[Any] = [None if shape is None else shape[axis] for shape in (shape_of(split.args[0]), *shapes)]
    if not is_static(lengths) or lengths[0] != sum(lengths[1:]):
        return None
    start = sum(lengths[1 : index + 1])
    return relax.op.strided_slice(split.args[0], [axis % split.args[0].ty.ndim], [start], [start + lengths[index + 1]])


def _selection_as_slice(graph: Graph, take: Expr) -> Expr | None:
    shape, index = shape_of(take.args[0]), graph.scalar(take.args[1])
    if shape is None or index is None or take.attrs.axis is None:
        return None
    axis, start = int(take.attrs.axis) % len(shape), int(index)
    if not is_static([shape[axis]]) or not 0 <= start < shape[axis]:
        return None
    return relax.op.squeeze(relax.op.strided_slice(take.args[0], [axis], [start], [start + 1]), [axis])


def _batch_norm(graph: Graph, call: Expr) -> Expr | None:
    x, attrs = call.args[0], call.attrs
    if x.ty.ndim < 0 or attrs.training:
        return None
    dtype, axis = dtype_of(x), attrs.axis % x.ty.ndim
    wide = at_least_float32(dtype)
    along_axis = [-1] + [1] * (x.ty.ndim - 1 - axis)
    arrays = [array.astype(np.float64) for arg in call.args[1:] if (array := graph.weight(arg)) is not None]
    if len(arrays) == 4 and _has_finite_scale(arrays[3], attrs.epsilon):
        gamma, beta, mean, variance = (array.reshape(along_axis) for array in arrays)
        scale = (gamma if attrs.scale else 1) / np.sqrt(variance + attrs.epsilon)
        shift = (beta if attrs.center else 0) - mean * scale
        if graph.sole_user(x) is not None and (folded := _folded_into_conv(graph, x, axis, scale, shift)) is not None:
            return folded
        result = cast(x, wide) * as_constant(scale, wide) + as_constant(shift, wide)
    else:
        # A bias, a scale and a bias, which an epilogue takes. It reads a bias from before its widening.
        vectors = (call.args[1], call.args[2], graph.emit(relax.op.negative(call.args[3])), call.args[4])
        gamma, beta, minus_mean, variance = (cast(graph.emit(relax.op.reshape(v, along_axis)), wide) for v in vectors)
        deviation = relax.op.sqrt(variance + relax.const(attrs.epsilon, wide))
        result = (cast(x, wide) + minus_mean) * ((gamma if attrs.scale else relax.const(1, wide)) / deviation)
        result = result + beta if attrs.center else result
    return cast(graph.emit(result), dtype)


def _has_finite_scale(variance: Weight, epsilon: float) -> bool:
    """With no variance the scale is infinite, and its product with x would meet an infinite shift."""
    return epsilon > 0 if isinstance(variance, DeferredArray) else (variance + epsilon > 0).all()


def _folded_into_conv(graph: Graph, x: Expr, axis: int, scale: Weight, shift: Weight) -> Expr | None:
    """Only float32 weights take the scale. Float16 ones would be rounded again, so there it joins the epilogue."""
    add = graph.call(x, "add")
    if add is not None and (bias := graph.weight(add.args[1])) is not None:
        if graph.sole_user(add.args[0]) is None or not same_shape(shape_of(add.args[0]), shape_of(x)):
            return None
        x, shift = add.args[0], shift + bias * scale
    conv = graph.call(x, *CONVOLUTIONS)
    if conv is None or dtype_of(x) != "float32" or conv.attrs.out_layout[axis] != "C":
        return None
    weight = graph.weight(conv.args[1])
    if weight is None or weight.dtype != np.float32:
        return None
    along_outputs = [size if conv.attrs.kernel_layout[dim] == "O" else 1 for dim, size in enumerate(weight.shape)]
    if math.prod(along_outputs) != scale.size:
        return None
    scaled = as_constant(elementwise(np.multiply, [weight, scale.reshape(along_outputs)], "float32"))
    return rebuilt(conv, [conv.args[0], scaled]) + as_constant(shift, "float32")


def _attention(graph: Graph, call: Expr) -> Expr | None:
    attrs, shapes = call.attrs, [shape_of(arg) for arg in call.args[:3]]
    window = None if attrs.window_size is None else attrs.window_size.value  # TVM defines one only behind a diagonal
    if (window is not None and (window < 1 or not attrs.causal_mask)) or not all(
        shape and is_static(shape[2:]) for shape in shapes
    ):
        return None
    by_head = [0, 2, 1, 3]
    query, key, value = (graph.emit(relax.op.permute_dims(arg, by_head)) for arg in call.args[:3])
    mask = call.args[3] if len(call.args) > 3 else None
    if attrs.causal_mask == "BottomRight" or window:
        queries, keys = dims_of(query)[2], dims_of(key)[2]
        first = keys - queries if attrs.causal_mask == "BottomRight" else 0
        own = relax.op.expand_dims(relax.op.arange(first, first + queries, 1, "int64"), 1)
        places = relax.op.arange(0, keys, 1, "int64")
        seen = relax.op.less_equal(places, own)
        if window:
            seen = relax.op.logical_and(seen, relax.op.greater(places, own - relax.const(window, "int64")))
        mask = graph.emit(seen if mask is None else relax.op.where(seen, mask, relax.const(-math.inf, dtype_of(mask))))
    scale = None if attrs.scale is None else attrs.scale.value
    causal = attrs.causal_mask == "TopLeft" and not window
    attention = scaled_dot_product_attention(graph.builder, query, key, value, mask=mask, causal=causal, scale=scale)
    return relax.op.permute_dims(attention.as_call(), by_head)


def _with_padding_folded(graph: Graph, conv: Expr) -> Expr | None:
    pad, layout = graph.call(conv.args[0], "nn.pad"), conv.attrs.data_layout
    if pad is None or pad.attrs.pad_mode != "constant" or pad.attrs.pad_value or not layout.isupper():
        return None
    widths = [int(width) for width in pad.attrs.pad_width]
    sides = {letter: widths[2 * axis : 2 * axis + 2] for axis, letter in enumerate(layout)}
    if any(sides["N"] + sides["C"]) or min(widths) < 0:
        return None
    extra = [sides[letter][side] for side in (0, 1) for letter in "DHW" if letter in sides]
    padding = [own + more for own, more in zip(conv.attrs.padding, extra, strict=True)]
    return rebuilt(conv, [pad.args[0], conv.args[1]], padding=padding)
