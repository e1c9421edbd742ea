"""Decompositions of pt2e's `quantized_decomposed` operators, but for those that have converters.

Each takes the steps of PyTorch's own kernel in the same dtypes, since a difference in the last bit can move a value to
the next integer. Most of those kernels cannot be traced, because they branch on values.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.out_dtype import out_dtype, out_dtype_fallback
from torch.ao.quantization.fx import _decomposed  # which registers the operators, so that torchao is not needed

from tcsched._compiler.frontend.torch.call import enter_in

# The reference representation computes in integers, with `out_dtype`.
QUANTIZED: dict[Any, Callable[..., Any]] = {out_dtype: out_dtype_fallback}


def _decomposes(name: str, *bound: Any) -> Callable[..., Any]:
    return enter_in(QUANTIZED, f"quantized_decomposed::{name}", *bound)


_decomposes("choose_qparams_per_token")(_decomposed.choose_qparams_per_token)
_decomposes("convert_element_type.no_fuse")(functools.partial(Tensor.to, copy=True))


@_decomposes("choose_qparams.tensor", False)
@_decomposes("choose_qparams_symmetric.tensor", True)
def _choose_qparams(
    is_symmetric: bool, x: Tensor, low: int, high: int, epsilon: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    least, greatest = x.amin().reshape(1).clamp(max=0), x.amax().reshape(1).clamp(min=0)
    if is_symmetric:
        scale = (torch.maximum(-least, greatest) / ((high - low) / 2)).float().clamp(min=epsilon)
        return scale.double(), torch.full_like(scale, 128 if dtype == torch.uint8 else 0, dtype=torch.int64)
    scale = ((greatest - least) / (high - low)).float().clamp(min=epsilon)
    zero_point = (low - (least / scale).round()).clamp(low, high)
    return scale.double(), zero_point.to(dtype).long()  # by way of `dtype`, which shows that it fits


@_decomposes("choose_qparams_per_token_asymmetric")
def _choose_qparams_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales, zero_points = _decomposed.choose_qparams_per_token_asymmetric(x, dtype)
    return scales, zero_points.char().long()  # They are clamped to int8, whatever `dtype` is.


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape([-1 if each == axis % x.ndim else 1 for each in range(x.ndim)])


@_decomposes("quantize_per_channel")
def _quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = (x.float() * _along(scales.reciprocal(), axis, x)).round()
    return (steps + _along(zero_points, axis, x)).clamp(low, high).to(dtype)


@_decomposes("fake_quant_per_channel")
def _fake_quantize_per_channel(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int) -> Any:
    scales, zero_points = scales.float(), zero_points.int()
    steps = _quantize_per_channel(x, scales, zero_points, axis, low, high, torch.float32)
    return (steps - _along(zero_points, axis, x)) * _along(scales, axis, x)


@_decomposes("quantize_per_token")
def _quantize_per_token(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """Unlike those by tensor and by channel, it adds the zero point before it rounds."""
    return (x * scales.reciprocal() + zero_points).round().clamp(low, high).to(dtype)


@_decomposes("dequantize_per_token")
def _dequantize_per_token(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype, real: torch.dtype
) -> Tensor:
    """The tokens are the channels of a matrix, which is the form that an int8 GEMM is found in."""
    if not all(each.ndim == x.ndim and each.shape[-1] == 1 for each in (scales, zero_points)):
        return ((x - zero_points) * scales).to(real)
    scales, zero_points = (each.expand(*x.shape[:-1], 1).flatten() for each in (scales, zero_points))
    by_channel = torch.ops.quantized_decomposed.dequantize_per_channel
    rows = by_channel(x.reshape(-1, x.shape[-1]), scales, zero_points, 0, low, high, x.dtype, out_dtype=real)
    return rows.reshape(x.shape)


def _in_groups(x: Tensor, size: int, *by_group: Tensor | None) -> list[Any]:
    rows, columns = x.shape
    others = (each if each is None else each.reshape(rows, -1, 1) for each in by_group)
    return [x.reshape(rows, -1, min(size, columns)), *others]


@_decomposes("quantize_per_channel_group")
def _quantize_per_group(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    return _quantize_per_token(*_in_groups(x, size, scales, zero_points), low, high, dtype).reshape(x.shape)


@_decomposes("dequantize_per_channel_group")
def _dequantize_per_group(x: Tensor, scales: Tensor, zero_points: Tensor | None, *others: Any) -> Tensor:
    """As the arithmetic in which a packed weight is later found."""
    *_range, size, dtype = others
    groups, scales, zero_points = _in_groups(x, size, scales, zero_points)
    return ((groups if zero_points is None else groups - zero_points) * scales).reshape(x.shape).to(dtype)
