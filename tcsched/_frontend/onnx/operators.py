"""Converters for the operators where TVM's own are missing, wrong, or leave shape arithmetic for the GPU."""

import math

import numpy as np
import onnx
from tvm import relax, te, tirx

from tcsched._frontend.onnx.extents import Value, from_extents
from tcsched._frontend.onnx.node import Converter, Node, stock
from tcsched._frontend.values import has_shape, same_extent
from tcsched._graph.exprs import as_constant, cast, dims_of, dtype_of, is_constant, is_float, simplified
from tcsched._relax.transform.attention import attention
from tcsched._tvm.aliases import Dim, Expr

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}
# Exporters write "to the end of the axis" as the greatest 32-bit or 64-bit integer.
_UNBOUNDED = 2**31 - 1
_LARGEST_FILLED_CONSTANT = 64


def _constant(node: Node) -> Expr:
    ((key, value),) = node.attributes.items()
    return as_constant(onnx.numpy_helper.to_array(value) if key == "value" else np.array(value, _CONSTANT_DTYPES[key]))


def _input_shape(node: Node) -> list[Dim]:
    data = node.inputs[0]
    return list(data.shape) if isinstance(data, np.ndarray) else dims_of(data)


def _shape(node: Node) -> Value:
    return from_extents(_input_shape(node)[node.attributes.get("start", 0) : node.attributes.get("end")])


def _size(node: Node) -> Value:
    return from_extents(math.prod(_input_shape(node)))


def _is(extent: Dim, number: int) -> bool:
    return isinstance(extent, int) and extent == number


def _reshape(node: Node) -> Expr:
    data, target = node.tensor(0), node.integers(1)
    if target is None or not has_shape(data):
        return stock(node)
    if not node.attributes.get("allowzero"):
        target = [dims_of(data)[axis] if _is(extent, 0) else extent for axis, extent in enumerate(target)]
    if is_constant(data) and all(isinstance(extent, int) for extent in target):
        return as_constant(data.value.numpy().reshape(target))
    if any(_is(extent, -1) for extent in target):
        rest = _quotient(dims_of(data), [extent for extent in target if not _is(extent, -1)])
        target = [rest if _is(extent, -1) else extent for extent in target]
    return relax.op.reshape(data, target)


def _quotient(dividend: list[Dim], divisor: list[Dim]) -> Dim:
    """One product of extents over another. TVM's simplifier cancels only some of the variables that they share."""
    above, below = _factors(dividend), []
    for factor in _factors(divisor):
        twins = [index for index, other in enumerate(above) if same_extent(factor, other)]
        if twins:
            del above[twins[0]]
        else:
            below.append(factor)
    return simplified(math.prod(above) // math.prod(below))


def _factors(extents: list[Dim]) -> list[Dim]:
    return [
        factor
        for extent in extents
        for factor in (_factors([extent.a, extent.b]) if isinstance(extent, tirx.Mul) else [simplified(extent)])
    ]


def _expand(node: Node) -> Expr:
    data, target = node.tensor(0), node.integers(1)
    if target is None:
        return stock(node)
    own = dims_of(data)
    rank = max(len(own), len(target))
    own, target = ([1] * (rank - len(shape)) + shape for shape in (own, target))
    return relax.op.broadcast_to(
        data, [mine if _is(wanted, 1) else wanted for mine, wanted in zip(own, target, strict=True)]
    )


def _constant_of_shape(node: Node) -> Expr:
    shape = node.integers(0)
    if shape is None:
        raise ValueError("its shape depends on the model's data")
    given = node.attributes.get("value")
    value = np.zeros((), np.float32) if given is None else onnx.numpy_helper.to_array(given).reshape(())
    if all(isinstance(extent, int) for extent in shape) and math.prod(shape) <= _LARGEST_FILLED_CONSTANT:
        return as_constant(np.full(shape, value))
    return relax.op.broadcast_to(as_constant(value), shape)


def _range(node: Node) -> Expr:
    bounds = [node.integers(index) for index in range(3)]
    if all(map(is_constant, node.inputs)) or any(bound is None for bound in bounds):
        return stock(node)
    start, limit, step = (bound[0] for bound in bounds if bound)
    return relax.op.arange(start, limit, step, "int64")


def _gather(node: Node) -> Expr:
    """`wrap` gives negative indices their meaning, and keeps a bad index from reading outside the table."""
    data, indices = node.tensor(0), node.tensor(1)
    if is_constant(data) and is_constant(indices):
        return stock(node)
    return relax.op.take(data, indices, node.attributes.get("axis", 0), mode="wrap")


def _slice(node: Node) -> Expr:
    data = node.tensor(0)
    if "starts" in node.attributes:
        starts, ends, axes, steps = (node.attributes.get(key) for key in ("starts", "ends", "axes", "steps"))
    else:
        starts, ends, axes, steps = map(node.integers, range(1, 5))
        given = [value is not None for value in node.inputs[1:]]
        if any(known is None and is_given for known, is_given in zip((starts, ends, axes, steps), given, strict=False)):
            return stock(node)
    assert starts is not None and ends is not None
    shape = dims_of(data)
    axes = [axis % len(shape) for axis in axes or range(len(starts))]
    steps = steps or [1] * len(axes)
    if any(not isinstance(step, int) or step < 0 for step in steps):
        return relax.op.strided_slice(data, axes, list(starts), list(ends), list(steps))
    starts, ends = (
        [_index(node, bound, shape[axis]) for bound, axis in zip(bounds, axes, strict=True)]
        for bounds in (starts, ends)
    )
    return relax.op.strided_slice(data, axes, starts, ends, list(steps), assume_inbound=True)


def _index(node: Node, bound: Dim, extent: Dim) -> Dim:
    """A slice's bound as an index from 0 to `extent`."""
    if isinstance(bound, int):
        if abs(bound) >= _UNBOUNDED or bound == 0:
            return extent if bound > 0 else 0
        if isinstance(extent, int):
            return min(bound, extent) if bound > 0 else max(extent + bound, 0)
        return simplified(te.min(extent, bound) if bound > 0 else te.max(extent + bound, 0))
    if isinstance(bound, tirx.Var) and isinstance(extent, int):
        # Clamping would give the slice a length that no longer matches the sequence that it is added to.
        node.signature.limit(bound, extent)
        return bound
    if same_extent(bound, extent):
        return extent
    # The builder knows that extents are not negative, and so drops the tests that it can settle.
    return simplified(te.max(te.min(tirx.Select(bound < 0, bound + extent, bound), extent), 0))


def _softmax(node: Node) -> Expr:
    """Before opset 13 the input is first flattened at `axis`, which for the last axis changes nothing."""
    data = node.tensor(0)
    if node.opset < 13 and node.attributes.get("axis", 1) in (-1, data.ty.ndim - 1):
        return relax.op.nn.softmax(data, -1)
    return stock(node)


def _power(node: Node) -> Expr:
    """The exponent may have another dtype than the base."""
    base, exponent = node.tensor(0), node.tensor(1)
    if not is_float(dtype_of(base)):
        real = relax.op.power(cast(base, "float64"), cast(exponent, "float64"))
        # CUDA's pow may fall one ulp short of a whole number, and the cast truncates.
        return relax.op.astype(relax.op.multiply(real, relax.const(1 + 2**-51, "float64")), dtype_of(base))
    if is_constant(exponent):
        exponent = as_constant(exponent.value.numpy().astype(dtype_of(base)))
    return stock(node.as_op("Pow", [base, node.emit(cast(exponent, dtype_of(base)))]))


def _gemm(node: Node) -> Expr:
    """`alpha` scales the result. TVM scales an operand, which rounds it and hides it from the patterns."""
    alpha, beta = (node.attributes.get(key, 1.0) for key in ("alpha", "beta"))
    result = stock(node.as_op("Gemm", node.inputs[:2], alpha=1.0))
    dtype, addend = dtype_of(result), node.tensor(2)
    if alpha != 1:
        result = relax.op.multiply(result, relax.const(alpha, dtype))
    if addend is None or beta == 0:
        return result
    return relax.op.add(result, addend if beta == 1 else relax.op.multiply(addend, relax.const(beta, dtype)))


def windowed(node: Node) -> Expr:
    """A convolution or a pool, with `auto_pad` as pads. TVM pads by a separate operator, or on the wrong side."""
    mode = node.attributes.get("auto_pad", b"NOTSET")
    image = dims_of(node.tensor(0))[2:]
    if not mode.startswith(b"SAME") or not all(isinstance(extent, int) for extent in image):
        return stock(node)
    kernel = node.attributes.get("kernel_shape") or dims_of(node.tensor(1))[2:]
    strides, dilations = (node.attributes.get(key, [1] * len(image)) for key in ("strides", "dilations"))
    totals = [
        max((-(-extent // stride) - 1) * stride + (taps - 1) * dilation + 1 - extent, 0)
        for extent, taps, stride, dilation in zip(image, kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = less + more if mode == b"SAME_UPPER" else more + less
    return stock(node.as_op(node.op, node.inputs, auto_pad=b"NOTSET", pads=tuple(pads)))


def _attention(node: Node) -> Expr:
    if any(value is not None for value in node.inputs[4:]) or node.attributes.get("softcap"):
        raise ValueError("a key-value cache and a soft cap are not supported")
    query, key, value = map(node.tensor, range(3))
    packed = query.ty.ndim == 3
    if packed:
        heads = [node.attributes[name] for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
        query, key, value = (_split_heads(node, *pair) for pair in zip((query, key, value), heads, strict=True))
    causal, scale = bool(node.attributes.get("is_causal")), node.attributes.get("scale")
    result = attention(node.builder, query, key, value, mask=node.tensor(3), causal=causal, scale=scale)
    if not packed:
        return result
    batch, head_count, length, width = dims_of(result)
    return relax.op.reshape(relax.op.permute_dims(result, [0, 2, 1, 3]), [batch, length, head_count * width])


def _split_heads(node: Node, tensor: Expr, heads: int) -> Expr:
    batch, length, width = dims_of(tensor)
    return node.emit(
        relax.op.permute_dims(relax.op.reshape(tensor, [batch, length, heads, width // heads]), [0, 2, 1, 3])
    )


CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "AveragePool": windowed,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Conv": windowed,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "MaxPool": windowed,
    "Pow": _power,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Softmax": _softmax,
}
