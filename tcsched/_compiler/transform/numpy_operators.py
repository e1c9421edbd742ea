"""Relax operators in NumPy, for constant folding. Each takes the call, and then its tensor arguments as arrays."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tcsched._compiler.graph.bit_fields import PACK, UNPACK, bits_of, packed_array, unpacked_array
from tcsched._compiler.graph.exprs import RESHAPES, dims_of, dtype_of, simplified
from tcsched._tvm.aliases import Expr

Evaluate: TypeAlias = Callable[..., Any]

_EXACT_FUNCTIONS = (
    *("add", "subtract", "multiply", "negative", "abs", "square", "sign", "maximum", "minimum"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
)
_FLOAT_FUNCTIONS = (
    *("divide", "power", "sqrt", "exp", "log", "floor", "ceil", "round"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
)
ELEMENTWISE = {*_EXACT_FUNCTIONS, *_FLOAT_FUNCTIONS, "astype", "nn.relu", "clip", "rsqrt", "sigmoid", "erf"}


def _axis(call: Expr) -> int | None:
    return None if call.attrs.axis is None else int(call.attrs.axis)


def _elementwise(function: Callable[..., Any]) -> Evaluate:
    return lambda _, *arrays: function(*arrays)


def _reduction(function: Callable[..., Any]) -> Evaluate:
    def reduce(call: Expr, x: np.ndarray) -> Any:
        axes = None if call.attrs.axis is None else tuple(map(int, call.attrs.axis))
        # Along an outer axis NumPy adds one value at a time, and float32 stops counting at 2²⁴.
        wide = {"dtype": np.float64} if x.dtype.kind == "f" and function not in (np.max, np.min) else {}
        return function(x, axis=axes, keepdims=call.attrs.keepdims, **wide)

    return reduce


def _place_of(function: Callable[..., Any]) -> Evaluate:
    return lambda call, x: function(x, _axis(call), keepdims=call.attrs.keepdims)


def _cumsum(call: Expr, x: np.ndarray) -> np.ndarray | None:
    if call.attrs.exclusive or (call.attrs.dtype and str(call.attrs.dtype) != x.dtype.name and x.dtype.kind == "f"):
        return None
    return np.cumsum(x, _axis(call), np.float64 if x.dtype.kind == "f" else np.int64)


def _strided_slice(call: Expr, x: np.ndarray) -> np.ndarray | None:
    axes, *bounds = ([simplified(field) for field in arg.fields] for arg in call.args[1:])
    slices = [slice(None)] * x.ndim
    for axis, *own in zip(axes, *bounds, strict=True):
        if not all(isinstance(bound, int) for bound in own):
            return None
        slices[axis] = slice(*own)
    return x[tuple(slices)]


def _take(call: Expr, x: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
    axis = _axis(call)
    size = x.size if axis is None else x.shape[axis]
    # What any other index gives depends on the call's mode.
    return np.take(x, indices, axis) if ((indices >= 0) & (indices < size)).all() else None


# These only move values, so they keep the dtype.
MOVES: dict[str, Evaluate] = {
    **dict.fromkeys(RESHAPES, lambda call, x: x.reshape(dims_of(call))),
    "permute_dims": lambda call, x: x.transpose(call.attrs.axes and list(call.attrs.axes)),
    "broadcast_to": lambda _, x: x,
    "concat": lambda call, *parts: np.concatenate(parts, _axis(call)),
    "strided_slice": _strided_slice,
    "take": _take,
    UNPACK: lambda call, words, _: unpacked_array(words, bits_of(call), dims_of(call)[-1], dtype_of(call)),
    PACK: lambda call, values, _: packed_array(values, bits_of(call), dims_of(call)[-1]),
    "where": _elementwise(np.where),
    "full": lambda _, value: value,
    "zeros": lambda _: np.array(0),
    "ones": lambda _: np.array(1),
}
# These give what the GPU gives for every dtype.
EXACT: dict[str, Evaluate] = {
    "astype": lambda _, x: x,
    **{name: _elementwise(getattr(np, name)) for name in _EXACT_FUNCTIONS},
    "cumsum": _cumsum,
    **{name: _place_of(getattr(np, name)) for name in ("argmax", "argmin")},  # the first NaN, if there is one
    "nn.relu": lambda _, x: np.maximum(x, 0),
    "clip": lambda _, x, low, high: np.minimum(np.maximum(x, low), high),
    **{name: _reduction(getattr(np, name)) for name in ("sum", "prod", "max", "min")},
}
FLOAT_ONLY: dict[str, Evaluate] = {
    **{name: _elementwise(getattr(np, re.sub("^a", "arc", name))) for name in _FLOAT_FUNCTIONS},
    "rsqrt": lambda _, x: 1 / np.sqrt(x),
    "sigmoid": lambda _, x: 1 / (1 + np.exp(-x)),
    "erf": _elementwise(np.vectorize(math.erf, otypes=[np.float64])),
    "matmul": lambda _, x, w: np.matmul(x, w, dtype=np.float64),
    "mean": _reduction(np.mean),
    "variance": _reduction(np.var),
    "std": _reduction(np.std),
}
