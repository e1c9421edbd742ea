"""Operators that make a tensor, or a pattern in one."""

import math

import numpy as np
import onnx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.elementwise import cast_to
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.definitions import dtype_named
from tcsched._compiler.frontend.onnx.extents import MOST_ELEMENTS, Value, as_tensor, dtype_of_value, from_extents
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of, in_float32
from tcsched._compiler.frontend.ops.checks import checked_divisor, require
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, positions
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import as_constant, dims_of, dtype_of, is_constant, is_float, is_static, simplified
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._tvm.aliases import Dim, Expr

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def _constant(node: Node) -> Expr:
    ((key, value),) = node.attributes.items()
    return as_constant(onnx.numpy_helper.to_array(value) if key == "value" else np.array(value, _CONSTANT_DTYPES[key]))


def _constant_of_shape(node: Node) -> Expr:
    shape, given = node.extents(0), node.attributes.get("value")
    value = np.zeros((), np.float32) if given is None else onnx.numpy_helper.to_array(given).reshape(())
    if is_static(shape) and math.prod(shape) <= MOST_ELEMENTS:
        return as_constant(np.full(shape, value))
    return expanded(as_constant(value), shape)


@in_float32
def _range(node: Node) -> Expr:
    dtype = dtype_of_value(node.inputs[0])
    if all(map(is_constant, node.inputs)):
        first, end, delta = (value.value.numpy().reshape(()) for value in node.inputs)
        if not delta:
            raise ValueError("its step is 0")
        if is_float(dtype):
            count = math.ceil(float(end - first) / float(delta))
        else:
            count = -((int(first) - int(end)) // int(delta))
        if count > MOST_COMPUTED_ELEMENTS:
            raise ValueError(f"it is a constant of {count:,} elements, and the limit is {MOST_COMPUTED_ELEMENTS:,}")
        return as_constant(np.arange(max(count, 0)).astype(dtype) * delta + first)
    bounds: list[Dim] = [_whole_number(node, index) for index in range(3)]
    start, limit, step = bounds
    if any(bound is None for bound in bounds) or not isinstance(step, int) or not step:
        return _range_of_data(node, dtype)
    distance = node.relations.at_least_zero(limit - start if step > 0 else start - limit)
    count = simplified((distance + abs(step) - 1) // abs(step))
    if step == 1:
        return as_dtype(op.arange(start, simplified(start + count), 1, "int64"), dtype)
    offsets = emit(op.arange(0, count, 1, "int64"))
    return as_dtype(offsets * like(offsets, step), dtype) + reshape(node, node.tensor(0), [])


def _whole_number(node: Node, index: int) -> Dim | None:
    array, found = node.array(index), node.integers(index)
    return None if found is None or (array is not None and array.item() != found[0]) else found[0]


def _range_of_data(node: Node, dtype: str) -> Expr:
    start, limit, step = (reshape(node, x, []) for x in node.tensors())
    if is_float(dtype):
        moves = emit(op.not_equal(step, like(step, 0)))
        require(moves, "has a step of zero")
        count = emit(op.ceil(as_dtype(limit - start, "float64") / as_dtype(step, "float64")))
        count = op.where(moves, count, like(count, 0))
    else:
        divisor = checked_divisor(as_dtype(step, "int64"))
        count = -op.floor_divide(as_dtype(start, "int64") - as_dtype(limit, "int64"), divisor)
    count = as_dtype(count, "int64")
    (length,) = node.read_back(op.maximum(count, like(count, 0)))
    return as_dtype(op.arange(0, length, 1, "int64"), dtype) * step + start


def _diagonals(shape: list[Dim]) -> Expr:
    """For each element of a matrix, how far it is above the main diagonal."""
    return emit(positions(shape[-2:], 1) - positions(shape[-2:], 0))


def _eye(node: Node) -> Expr:
    x, code = node.tensor(0), node.attributes.get("dtype")
    diagonals = _diagonals(dims_of(x))
    is_on_diagonal = op.equal(diagonals, like(diagonals, node.attributes["k"]))
    return as_dtype(is_on_diagonal, dtype_named(code) if code else dtype_of(x))


def _triangle(node: Node) -> Expr:
    x = node.tensor(0)
    diagonals = _diagonals(dims_of(x))
    k = like(diagonals, 0) if node.value(1) is None else reshape(node, node.tensor(1), [])
    return op.where((op.greater_equal if node.attributes["upper"] else op.less_equal)(diagonals, k), x, like(x, 0))


def _one_hot(node: Node) -> Value:
    indices, values = as_tensor(cast_to(node, node.inputs[0], "int64")), node.tensor(2)
    (depth,) = node.extents(1)
    shape = dims_of(indices)
    axis = axis_of(node.attributes["axis"], len(shape) + 1)
    indices = reshape(node, indices, [*shape[:axis], 1, *shape[axis:]])
    classes = positions([*shape[:axis], depth, *shape[axis:]], axis)
    from_end = classes - as_tensor(from_extents(depth))
    off, on = (op.take(values, like(classes, index), 0, mode="wrap") for index in (0, 1))
    return op.where(op.logical_or(op.equal(indices, classes), op.equal(indices, from_end)), on, off)


CONVERTERS = {
    "Constant": Converter(_constant, " ".join(["value", *_CONSTANT_DTYPES])),
    "ConstantOfShape": Converter(_constant_of_shape, "value"),
    "EyeLike": Converter(_eye, "dtype k"),
    "OneHot": Converter(_one_hot, "axis"),
    "Range": Converter(_range, "stash_type"),
    "Trilu": Converter(_triangle, "upper"),
}
