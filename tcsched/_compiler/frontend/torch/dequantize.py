"""PT2E's `quantized_decomposed.dequantize_*`, as the arithmetic in which a packed weight is later found."""

from collections.abc import Callable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # which registers the operators
from torch import Tensor


def dequantizations() -> dict[Any, Callable[..., Tensor]]:
    operators = torch.ops.quantized_decomposed
    return {
        operators.dequantize_per_tensor.default: _per_tensor,
        operators.dequantize_per_channel.default: _per_channel,
        operators.dequantize_per_channel_group.default: _per_group,
    }


def _per_tensor(x: Tensor, scale: float, zero_point: int, *_range: Any, out_dtype: torch.dtype | None = None) -> Tensor:
    real = x.to(out_dtype or torch.float32) - zero_point
    return (real.float() * scale).to(real.dtype)


def _per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_range: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    shape = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
    return _dequantized(x, scales, zero_points, shape).to(out_dtype or torch.float32)


def _per_group(x: Tensor, scales: Tensor, zero_points: Tensor | None, *others: Any) -> Tensor:
    *_range, block, dtype = others
    rows, columns = x.shape
    groups = x.reshape(rows, -1, min(block, columns))
    return _dequantized(groups, scales, zero_points, [rows, -1, 1]).reshape(x.shape).to(dtype)


def _dequantized(x: Tensor, scales: Tensor, zero_points: Tensor | None, shape: list[int]) -> Tensor:
    return (x if zero_points is None else x - zero_points.reshape(shape)) * scales.reshape(shape)
