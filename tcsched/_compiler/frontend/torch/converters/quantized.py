"""pt2e's `quantize` and `dequantize`, as Relax's where the int8 passes can use them, and else as plain arithmetic."""

from typing import Any

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # which registers the operators, so that torchao is not needed
from tvm import relax

from tcsched._compiler.frontend.ops.quantization import dequantized
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, reshaped, with_shape
from tcsched._compiler.frontend.torch.call import AtenCall, array_of, converts, dtype_name, is_value
from tcsched._compiler.frontend.values import bound_value, emit
from tcsched._compiler.graph.exprs import RESHAPES, as_constant, dims_of, dtype_of, is_one, op_name
from tcsched._tvm.aliases import Expr

op = relax.op

_PER_TENSOR = " ".join(f"quantized_decomposed::{{0}}_per_tensor.{each}" for each in ("default", "tensor", "tensor2"))
_EIGHT_BIT = ("int8", "uint8")


@converts(_PER_TENSOR.format("quantize"))
def _quantize(call: AtenCall, x: Expr, *others: Any) -> Expr:
    """PyTorch multiplies by the scale's inverse, where Relax divides. So Relax is given the product, and a scale of 1.

    A narrower range than the dtype's is a clip of that product, which commutes with rounding as its bounds are whole.
    """
    scale, zero_point, low, high = map(_item, others[:4])
    inverse = call.tensor(1.0, "float64") / call.tensor(scale, "float64") if is_value(scale) else 1.0 / scale
    steps = emit(as_dtype(x, "float32") * call.tensor(inverse, "float32"))
    if call.dtype in _EIGHT_BIT and not any(map(is_value, (zero_point, low, high))):
        limits = np.iinfo(call.dtype)
        if limits.min <= low <= high <= limits.max and zero_point in range(limits.min, limits.max + 1):
            if (low, high) != (limits.min, limits.max):
                steps = emit(op.clip(steps, float(low - zero_point), float(high - zero_point)))
            return op.quantize(steps, like(steps, 1), relax.const(zero_point, call.dtype), 0, call.dtype)
    zero_point, low, high = (call.tensor(each, "float32") for each in (zero_point, low, high))
    return op.minimum(op.maximum(op.round(steps) + zero_point, low), high)


@converts(_PER_TENSOR.format("dequantize"))
def _dequantize(call: AtenCall, x: Expr, scale: Any, zero_point: Any, *_range: Any, out_dtype: Any) -> Expr:
    scale, zero_point = _item(scale), _item(zero_point)
    own = _as_zero_point_of(x, zero_point if is_value(zero_point) else as_constant(np.array(zero_point)))
    if own is not None and call.dtype != "float64":
        return dequantized(x, call.tensor(scale, "float32"), own, 0, call.dtype)
    centred = call.tensor(op.subtract(*call.opmath(call.tensor(x), zero_point)))
    return op.multiply(*call.opmath(centred, scale))


@converts("quantized_decomposed::dequantize_per_channel")
def _dequantize_per_channel(
    call: AtenCall, x: Expr, scales: Expr, zero_points: Expr | None, axis: int, *_range: Any, out_dtype: Any
) -> Expr:
    """Observers find a scale in float32, even if it is then stored in float64. The product is then the same in both."""
    axis %= x.ty.ndim
    zero_points = like(x, 0) if zero_points is None else zero_points
    difference = _promoted(dtype_of(x), dtype_of(zero_points))
    product = _promoted(difference, dtype_of(scales))
    own = _as_zero_point_of(x, zero_points)
    may_wrap = difference in _EIGHT_BIT and _one_number(zero_points) != 0
    if own is not None and not may_wrap and call.dtype != "float64":
        scales, own = (_one_or_each(each, x, axis) for each in (_in_float32(scales), own))
        return dequantized(x, scales, own, axis, call.dtype if product in ("float32", "float64") else product)
    shape = [dims_of(x)[each] if each == axis else 1 for each in range(x.ty.ndim)]
    scales, zero_points = (_one_or_each(each, x, axis) for each in (scales, zero_points))
    scales, zero_points = (reshaped(each, shape) if each.ty.ndim else each for each in (scales, zero_points))
    centred = emit(op.subtract(*call.promoted(x, zero_points, dtype=difference)))
    return op.multiply(*call.promoted(centred, scales, dtype=product))


def _item(value: Any) -> Any:
    """A tensor of one element, as a number if it is known, and else with no axes."""
    if not is_value(value):
        return value
    return reshaped(value, []) if (known := _one_number(value)) is None else known


def _one_or_each(values: Expr, x: Expr, axis: int) -> Expr:
    """One value for all channels, with no axes, or else a vector with one for each."""
    if all(map(is_one, dims_of(values))):
        return as_constant(known.reshape(())) if (known := array_of(values)) is not None else reshaped(values, [])
    channels = [dims_of(x)[axis]]
    return with_shape(values, channels) if values.ty.ndim == 1 else reshaped(values, channels)


def _in_float32(scales: Expr) -> Expr:
    return as_dtype(scales, "float32") if (known := array_of(scales)) is None else as_constant(known, "float32")


def _promoted(*dtypes: str) -> str:
    return dtype_name(torch.promote_types(*(getattr(torch, each) for each in dtypes)))


def _sources(tensor: Expr) -> list[Expr]:
    """It, and the tensors that it was cast, reshaped or broadcast from."""
    chain = [tensor]
    while op_name(made := bound_value(chain[-1])) in ("astype", "broadcast_to", *RESHAPES):
        chain.append(made.args[0])
    return chain


def _one_number(tensor: Expr) -> float | None:
    """The value of all its elements, if that is known."""
    chain = _sources(tensor)
    if (known := array_of(chain[-1])) is None or not known.size or (known != known.flat[0]).any():
        return None
    number = known.flat[0]
    for each in reversed(chain):
        number = number.astype(dtype_of(each))
    return number.item()


def _as_zero_point_of(x: Expr, zero_point: Expr) -> Expr | None:
    """The zero point in the dtype of `x`, if that has 8 bits and is known to hold it."""
    if (dtype := dtype_of(x)) not in _EIGHT_BIT:
        return None
    whole_range = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    if (number := _one_number(zero_point)) is not None:
        return like(x, int(number)) if number in whole_range else None
    if (known := array_of(zero_point)) is not None:
        return as_constant(known, dtype) if np.isin(known, whole_range).all() else None
    # Any wider dtype but bool holds each 8-bit value.
    narrow = (dtype_of(each) for each in _sources(zero_point) if dtype_of(each) in (*_EIGHT_BIT, "bool"))
    return as_dtype(zero_point, dtype) if next(narrow, None) == dtype else None
