"""Arithmetic on shapes, done while importing so that none of it is left to run on the GPU.

Exporters compute a Reshape's target with small integer tensors. Those are NumPy arrays here, of dtype object when an
element is a run-time extent.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx
import tvm
from tvm import relax, tirx

from tcsched._frontend.values import extent_tensor
from tcsched._graph.exprs import dims_of, dtype_of, is_constant, simplified
from tcsched._tvm.aliases import Dim, Expr

# What a node reads or gives: a Relax expression, an array of run-time extents, or None for an input that is left out.
Value: TypeAlias = Any

_MOST_ELEMENTS = 64


def as_array(value: Value) -> np.ndarray | None:
    """The value's elements, if it is a small integer or boolean tensor that does not depend on the model's data."""
    if isinstance(value, np.ndarray):
        return value
    if not is_constant(value) or not dtype_of(value).startswith(("int32", "int64", "bool")):
        return None
    return value.value.numpy() if math.prod(dims_of(value)) <= _MOST_ELEMENTS else None


def as_tensor(builder: relax.BlockBuilder, extents: np.ndarray) -> Expr:
    parts = [extent_tensor(extent, "int64") for extent in extents.flat]
    return builder.normalize(relax.op.reshape(relax.op.concat(parts), list(extents.shape)))


def from_extents(extents: Dim | list[Dim] | np.ndarray) -> Value:
    """A constant if every extent is a number, else their array."""
    array = np.array(_each(simplified, _objects(extents)), dtype=object)
    if all(isinstance(extent, int) for extent in array.flat):
        return relax.const(array.astype(np.int64), "int64")
    return array


def fold(op: str, inputs: list[Value], attributes: dict[str, Any]) -> Value:
    """The result of a node that only does arithmetic on shapes, or None for any other node."""
    if op not in _FOLDS:
        return None
    arrays = [as_array(value) for value in inputs if value is not None]
    if any(array is None for array in arrays):
        return None
    result = _FOLDS[op](*(None if value is None else as_array(value) for value in inputs), **attributes)
    if result is None:
        return None
    result = np.asarray(result) if isinstance(result, np.ndarray | np.generic) else _objects(result)
    return from_extents(result) if result.dtype == object else relax.const(result, str(result.dtype))


def _objects(values: Any) -> np.ndarray:
    """An array of dtype object. NumPy must not look inside an expression for a sequence."""
    if isinstance(values, np.ndarray):
        return values.astype(object)
    listed = isinstance(values, list)
    array = np.empty(len(values) if listed else 1, dtype=object)
    for index, value in enumerate(values if listed else [values]):
        array[index] = value
    return array if listed else array.reshape(())


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    spread = np.broadcast_arrays(*(array.astype(object) for array in arrays))
    results = [function(*values) for values in zip(*(array.flat for array in spread), strict=True)]
    return _objects(results).reshape(spread[0].shape)


def _arithmetic(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    def apply(*arrays: np.ndarray) -> np.ndarray:
        result = functools.reduce(functools.partial(_each, function), arrays)
        return result if any(array.dtype == object for array in arrays) else result.astype(arrays[0].dtype)

    return apply


def _on_extents(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    def widen(value: Dim) -> Dim:
        return tirx.IntImm("int64", value) if isinstance(value, int) else value

    return _arithmetic(lambda left, right: simplified(function(widen(left), widen(right))))


def _equal(left: np.ndarray, right: np.ndarray) -> np.ndarray | None:
    """Exporters compare a shape with −1 before an Expand, and no extent is negative."""

    def decide(one: Dim, other: Dim) -> bool | None:
        numbers = [value for value in (one, other) if isinstance(value, int)]
        if len(numbers) == 1:
            return False if numbers[0] < 0 else None
        difference = simplified(one - other)
        return difference == 0 if isinstance(difference, int) else None

    answers = _each(decide, left, right)
    return None if any(answer is None for answer in answers.flat) else answers.astype(bool)


def _cast(data: np.ndarray, *, to: int, **_: Any) -> np.ndarray | None:
    if data.dtype == object:
        return data if to == onnx.TensorProto.INT64 else None
    return data.astype(onnx.helper.tensor_dtype_to_np_dtype(to))


def _gather(data: np.ndarray, indices: np.ndarray, axis: int = 0) -> Any:
    return None if indices.dtype == object else np.take(data, indices, axis)


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def _reshape(data: np.ndarray, shape: np.ndarray, **_: Any) -> np.ndarray | None:
    return None if shape.dtype == object or 0 in shape else data.reshape(shape)


def _slice(data: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray | None:
    bounds = [np.ravel(bound) for bound in (starts, ends, 1 if steps is None else steps)]
    if data.ndim != 1 or any(bound.dtype == object for bound in bounds):
        return None
    return data[slice(*(int(bound[0]) for bound in bounds))]


def _product(data: np.ndarray, axes: Any = None, *, keepdims: int = 1, **_: Any) -> np.ndarray | None:
    if data.ndim != 1:
        return None
    total = _objects([math.prod(data.tolist())]).astype(data.dtype)
    return total if keepdims else total.reshape(())


_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": _on_extents(lambda left, right: left + right),
    "Sub": _on_extents(lambda left, right: left - right),
    "Mul": _on_extents(lambda left, right: left * right),
    "Div": _on_extents(tirx.truncdiv),
    "Min": _on_extents(tvm.te.min),
    "Max": _on_extents(tvm.te.max),
    "Equal": _equal,
    "Where": lambda condition, chosen, other: np.where(condition, chosen, other),
    "Cast": _cast,
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Gather": _gather,
    "Identity": lambda data: data,
    "ReduceProd": _product,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda data, axes=None: np.squeeze(data, _axes(axes)),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, _axes(axes) or ()),
}
