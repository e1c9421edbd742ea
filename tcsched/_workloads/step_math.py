"""The arithmetic that epilogue steps are made of, in float64, and how far a kernel's float32 may land from it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

# One float32 step of an epilogue: four ulps, for an activation's approximation and its roundings.
_STEP_ERROR = 2.0**-21

_erf = np.vectorize(math.erf, otypes=[np.float64])


class Bounded(NamedTuple):
    """A reference value, and the most that a kernel's may differ from it."""

    value: np.ndarray
    error: np.ndarray
    exact: bool  # the values are integers that the kernel adds without rounding


Constants: TypeAlias = tuple[float, ...]
# Each takes the running value, the step's operand and its constants.
StepFunction: TypeAlias = Callable[[np.ndarray, np.ndarray, Constants], np.ndarray]
ErrorBound: TypeAlias = Callable[[Bounded, np.ndarray, Constants], np.ndarray]


def sigmoid(value: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(value / 2)) / 2


def gelu(value: np.ndarray) -> np.ndarray:
    return value / 2 * (1 + _erf(value / math.sqrt(2)))


def gelu_tanh(value: np.ndarray) -> np.ndarray:
    return value / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (value + 0.044715 * value**3)))


def requantize(value: np.ndarray, factor: np.ndarray, constants: Constants) -> np.ndarray:
    return _to_int8(value * factor, constants)


def dequantize(quantized: np.ndarray, constants: Constants) -> np.ndarray:
    scale, zero_point = constants
    return (quantized - zero_point) * scale


def wrapped_to_int32(value: np.ndarray) -> np.ndarray:
    return (value + 2**31) % 2**32 - 2**31


def _to_int8(value: np.ndarray, constants: Constants) -> np.ndarray:
    return np.clip(np.rint(value) + (constants[0] if constants else 0), -128, 127)


def add_error(before: Bounded, addend: np.ndarray, _: Constants) -> np.ndarray:
    # The compiler may fuse this add with a multiply before it, so the error follows both terms.
    return before.error if before.exact else before.error + _STEP_ERROR * (abs(before.value) + abs(addend))


def quantized_add_error(before: Bounded, addend: np.ndarray, constants: Constants) -> np.ndarray:
    return before.error + _STEP_ERROR * (abs(before.value) + abs(dequantize(addend, constants)))


def round_error(before: Bounded, _operand: np.ndarray, _constants: Constants) -> np.ndarray:
    low, nearest, high = (np.rint(before.value + sign * before.error) for sign in (-1, 0, 1))
    return np.maximum(high - nearest, nearest - low)


def clamp_error(before: Bounded, _operand: np.ndarray, _constants: Constants) -> np.ndarray:
    return before.error


def multiply_error(before: Bounded, factor: np.ndarray, _: Constants) -> np.ndarray:
    return before.error * abs(factor) + _STEP_ERROR * abs(before.value * factor)


def product(a: Bounded, b: Bounded) -> Bounded:
    """Of two values that each have an error."""
    value = a.value * b.value
    error = a.error * abs(b.value) + b.error * abs(a.value) + a.error * b.error
    return Bounded(value, error + _STEP_ERROR * (abs(value) + error), exact=False)


def requantize_error(before: Bounded, factor: np.ndarray, constants: Constants) -> np.ndarray:
    value, error = before.value * factor, multiply_error(before, factor, constants)
    low, nearest, high = (_to_int8(end, constants) for end in (value - error, value, value + error))
    return np.maximum(high - nearest, nearest - low)


def smooth_error(slope: float, *, saturates: bool) -> ErrorBound:
    """For a function no steeper than `slope`. Its own error is absolute if it `saturates` at ±1, and else relative."""
    return lambda before, *_: before.error * slope + _STEP_ERROR * (1 if saturates else abs(before.value))
