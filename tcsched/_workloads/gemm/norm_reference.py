"""A norm in NumPy and float64, and how far a kernel's float16 operand may land from it."""

from collections.abc import Sequence

import numpy as np

from tcsched._workloads.gemm.norm import LAYER, Norm
from tcsched._workloads.step_math import Bounded

_ROUNDING = 2.0**-24  # of one float32 operation
# A warp sums a row: each lane adds its share one by one, and five exchanges join the lanes. A division follows.
_LANES, _JOINING_ROUNDINGS = 32, 6
_VECTOR = 8  # a lane's share is whole vectors
_ROOT_ROUNDINGS = 4  # rsqrt is within two ulps


def normalized(norm: Norm, x: np.ndarray, tensors: Sequence[np.ndarray]) -> Bounded:
    """The float16 values of these rows. The error is 0, except where float32's own errors could tip a rounding."""
    weight, *bias = (tensor.astype(np.float64) for tensor in tensors)
    with np.errstate(all="ignore"):
        value, error = _standardized(norm, x.astype(np.float64))
        if norm.rounded:
            value, error = _in_float16(value, error)
        if norm.offset:
            weight = (1 + weight).astype(np.float32)
        value, error = value * weight, error * abs(weight)
        # A float32 holds the product of two float16 values exactly.
        if not norm.rounded or norm.offset or norm.float32_weight:
            error = error + _ROUNDING * (abs(value) + error)
        if bias:
            value = value + bias[0]
            error = error + _ROUNDING * (abs(value) + error)
        return Bounded(*_in_float16(value, error), exact=False)


def _standardized(norm: Norm, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows before the weight, and their errors."""
    mean_error = (x.shape[-1] / _LANES + _VECTOR + _JOINING_ROUNDINGS) * _ROUNDING  # as a share of the mean magnitude
    shift = np.zeros(())  # how far the kernel's centre may be from the true one
    if norm.kind == LAYER:
        shift = mean_error * abs(x).mean(-1, keepdims=True)
        x = x - x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
    # A shifted centre adds its square to the variance. The root halves the variance's error.
    variance_error = mean_error + 4 * _ROUNDING + (shift * inverse) ** 2
    relative = variance_error / 2 + (_ROOT_ROUNDINGS + 2) * _ROUNDING
    return x * inverse, (abs(x) * relative + shift * (1 + relative)) * inverse


def _in_float16(value: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, nearest, high = (each.astype(np.float16).astype(np.float64) for each in (value - error, value, value + error))
    return nearest, np.where(np.isfinite(nearest), np.maximum(high - nearest, nearest - low), 0)
