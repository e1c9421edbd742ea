"""What each workload computes, in NumPy and float64. It shares no indexing with the kernels' views."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.epilogue import Step
from tcsched._workloads.gemm.conv import Conv
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.records import Workload

# The error of a sum of K products, per unit of √K × Σ|x·w|. Tensor cores truncate as they add, so float32 gets eight
# of its last places; a float16 accumulator is rounded only once in eight or more products.
_SUM_ERROR = {"float32": 2.0**-20, "float16": 2.0**-12, "int32": 0.0}
_FLOAT16_TINY = 2.0**-24
# One float32 step of an epilogue: CUDA documents erff, expf and tanhf to two last places each.
_STEP_ERROR = 2.0**-21
_STEEPEST_ACTIVATION = 1.13  # gelu's greatest slope

_erf = np.vectorize(math.erf, otypes=[np.float64])


def reference(workload: Workload, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The correctly rounded output of a static workload."""
    total = product_sums(workload, inputs[0], inputs[1])
    value, _ = _apply_epilogue(workload, total, np.zeros(()), broadcast_epilogue(workload, inputs), exact=True)
    return _rounded(value, workload.out)


def allowed_range(workload: Workload, inputs: Sequence[np.ndarray], *, exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest right value of each output. `exact` says that the inputs are small integers."""
    x, w = inputs[:2]
    magnitude = np.zeros(()) if exact or is_integer(workload.dtype) else product_sums(workload, abs(x), abs(w))
    return range_from_sums(
        workload, product_sums(workload, x, w), magnitude, broadcast_epilogue(workload, inputs), exact=exact
    )


def range_from_sums(
    workload: Workload, total: np.ndarray, magnitude: np.ndarray, extras: Sequence[np.ndarray], *, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """`allowed_range` for any set of outputs, given their Σx·w, their Σ|x·w| and the epilogue's values there."""
    growth = math.sqrt(workload.reduction_length) + 4
    error = growth * _SUM_ERROR[workload.accumulate] * magnitude
    if workload.accumulate == "float16" and not exact:
        error = error + growth * _FLOAT16_TINY
    value, error = _apply_epilogue(workload, total, error, extras, exact=exact)
    return _rounded(value - error, workload.out), _rounded(value + error, workload.out)


def broadcast_epilogue(workload: Workload, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The epilogue's tensors, shaped to broadcast against the output."""
    trailing = (1,) * (len(workload.output_shape) - 1 - workload.channel_axis)
    return [extra.reshape(-1, *trailing) if extra.ndim == 1 else extra for extra in inputs[2:]]


def product_sums(workload: Workload, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The product alone. float64 holds every int8 sum exactly."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    if isinstance(workload, Matmul):
        return (x.swapaxes(-1, -2) if workload.transpose_a else x) @ (w.swapaxes(-1, -2) if workload.transpose_b else w)
    assert isinstance(workload, Conv)
    x = np.moveaxis(x, workload.channel_axis, -1)
    w = w.transpose([workload.kernel_layout.index(letter) for letter in workload.spatial + "IO"])
    out = _scatter(workload, x, w) if workload.transposed else _gather(workload, x, w)
    return np.moveaxis(out, -1, workload.channel_axis)


def _windows(conv: Conv, counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each tap, with the slice of a padded channels-last image that `counts` strided positions meet through it."""
    for tap in itertools.product(*map(range, conv.kernel)):
        spans = zip(tap, conv.dilation, conv.stride, counts, strict=True)
        yield tap, (slice(None), *(slice(t * d, t * d + (count - 1) * s + 1, s) for t, d, s, count in spans))


def _gather(conv: Conv, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    padded = np.pad(x, [(0, 0), *zip(conv.pad[: conv.rank], conv.pad[conv.rank :], strict=True), (0, 0)])
    out = np.zeros((len(x), *conv.output_image, conv.co))
    for tap, window in _windows(conv, conv.output_image):
        out += _grouped_product(padded[window], np.split(w[tap], conv.groups, axis=1))
    return out


def _scatter(conv: Conv, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    sides = list(zip(conv.pad[: conv.rank], conv.output_image, conv.pad[conv.rank :], strict=True))
    padded = np.zeros((len(x), *map(sum, sides), conv.co))
    for tap, window in _windows(conv, conv.image):
        padded[window] += _grouped_product(x, np.split(w[tap], conv.groups, axis=0))
    unpadded = (slice(None), *(slice(before, before + size) for before, size, _ in sides))
    return padded[unpadded]


def _grouped_product(pixels: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    groups = zip(np.split(pixels, len(weights), axis=-1), weights, strict=True)
    return np.concatenate([np.tensordot(part, weight, axes=1) for part, weight in groups], axis=-1)


def _apply_epilogue(
    workload: Workload, value: np.ndarray, error: np.ndarray, extras: Sequence[np.ndarray], *, exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The epilogue's result, and how far from it float32 arithmetic may land."""
    tensors = iter(extras)
    exact = exact or is_integer(workload.dtype)
    for step in workload.epilogue:
        operand = next(tensors).astype(np.float64) if step.takes_tensor else np.zeros(())
        if step.name in ("bias", "residual"):
            # The compiler may fuse this sum with a product before it, so the error follows both terms.
            error = error if exact else error + _STEP_ERROR * (abs(value) + abs(operand))
            value = value + operand
        elif step.name in ("relu", "clip"):
            value = np.clip(value, *(step.args or (0, None)))
            exact = exact and all(bound.is_integer() for bound in step.args)
        elif step.leaves_integers:
            factor = operand if step.takes_tensor else np.float64(step.args[0])
            value, exact = value * factor, False
            error = error * abs(factor) + _STEP_ERROR * abs(value)
            if step.name == "requantize":
                low, high = (
                    np.clip(np.rint(end) + step.zero_point, -128, 127) for end in (value - error, value + error)
                )
                nearest = np.clip(np.rint(value) + step.zero_point, -128, 127)
                value, error = nearest, np.maximum(high - nearest, nearest - low)
        else:
            error = error * _STEEPEST_ACTIVATION + _STEP_ERROR * (abs(value) if "lu" in step.name else 1)
            value, exact = _activation(step, value), False
    return value, error


def _activation(step: Step, value: np.ndarray) -> np.ndarray:
    if step.name == "gelu":
        return value / 2 * (1 + _erf(value / math.sqrt(2)))
    if step.name == "gelu_tanh":
        return value / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3)))
    if step.name == "tanh":
        return np.tanh(value)
    sigmoid = (1 + np.tanh(value / 2)) / 2
    return value * sigmoid if step.name == "silu" else sigmoid


def _rounded(value: np.ndarray, dtype: str) -> np.ndarray:
    if is_integer(dtype):
        return np.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    with np.errstate(over="ignore"):
        return value.astype(dtype)
