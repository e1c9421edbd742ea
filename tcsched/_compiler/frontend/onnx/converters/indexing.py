"""Gathers and scatters. A negative index counts from the end."""

import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx

from tcsched._compiler.frontend.limits import MOST_PARTS
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.converters.slicing import part
from tcsched._compiler.frontend.onnx.extents import Value, moved, shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops import indexing
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.state import is_state, write_run
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, positions, wide_dtype
from tcsched._compiler.frontend.values import bound_value
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    dims_of,
    dtype_of,
    is_constant,
    is_float,
    is_one,
    is_static,
    op_name,
    simplified,
)
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor

_REDUCTIONS = {"none": "update", **{name: name for name in ("add", "mul", "max", "min")}}
_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def require_within(node: Node, indices: Expr, extent: Dim) -> None:
    """Indices that follow from shapes alone, such as positions in a sequence, tell how long the axis must be."""
    if is_constant(indices):
        array = indices.value.numpy()
        needed = [int(array.max()) + 1, -int(array.min())] if array.size else []
    else:
        needed = [] if (last := _last_element(node, indices)) is None else [last + 1]
    for count in needed:
        node.relations.require_not_negative(extent - count)


def _last_element(node: Node, x: Expr) -> Dim | None:
    if is_constant(x):
        array = x.value.numpy()
        return int(array.flat[-1]) if array.size and not is_float(dtype_of(x)) else None
    call = bound_value(x)
    name = op_name(call)
    if name == "arange":
        return simplified(call.args[1] - 1) if is_one(simplified(call.args[2])) else None
    if name in (*RESHAPES, "broadcast_to", "permute_dims", "astype") and dtype_of(x) in ("int32", "int64"):
        return _last_element(node, call.args[0])
    if name not in _ARITHMETIC:
        return None
    first = _last_element(node, call.args[0])
    second = None if first is None else _last_element(node, call.args[1])
    return None if second is None else simplified(_ARITHMETIC[name](first, second))


def _gather(node: Node) -> Value:
    shape, indices = shape_of_value(node.inputs[0]), node.tensor(1)
    axis = axis_of(node.attributes["axis"], len(shape))
    require_within(node, indices, shape[axis])
    taken = [*shape[:axis], *dims_of(indices), *shape[axis + 1 :]]
    most = MOST_COMPUTED_ELEMENTS if is_constant(node.inputs[0]) else MOST_PARTS
    indices = checked_indices(indices, shape[axis])
    if is_constant(indices) and is_static(taken) and math.prod(taken) <= most:
        chosen = indices.value.numpy()
        known = moved(node.inputs[0], lambda array: np.take(array, chosen.reshape(-1), axis).reshape(taken))
        if known is not None:
            return known
    return relax.op.take(node.tensor(0), indices, axis, mode="clip")


def _gather_elements(node: Node) -> Expr:
    x, indices = node.tensors()
    axis = axis_of(node.attributes["axis"], x.ty.ndim)
    require_within(node, indices, dims_of(x)[axis])
    for other, (extent, needed) in enumerate(zip(dims_of(x), dims_of(indices), strict=True)):
        if other != axis:
            node.relations.require_not_negative(extent - needed)
    return indexing.gather_elements(x, indices, axis)


def _components(node: Node, indices: Expr, extents: list[Dim]) -> list[Expr]:
    """The index along each axis, from the last axis of `indices`. An exporter has often just joined them."""
    *shape, count = dims_of(indices)
    if not isinstance(count, int) or not 1 <= count <= len(extents):
        raise ValueError(f"its indices have {count} coordinates, for {len(extents)} axes")
    call = bound_value(indices)
    joined = list(call.args[0].fields) if op_name(call) == "concat" and call.attrs.axis == len(shape) else []
    parts = joined if len(joined) == count else [part(indices, len(shape), index, 1) for index in range(count)]
    components = [reshape(node, each, shape) for each in parts]
    for component, extent in zip(components, extents, strict=False):
        require_within(node, component, extent)
    return components


def _gather_nd(node: Node) -> Expr:
    (x, indices), batch_axes = node.tensors(), node.attributes.get("batch_dims", 0)
    indices = node.fitted(indices, [*dims_of(x)[:batch_axes], *dims_of(indices)[batch_axes:]])
    batches = [positions(dims_of(indices)[:-1], axis) for axis in range(batch_axes)]
    return indexing.index(x, [*batches, *_components(node, indices, dims_of(x)[batch_axes:])])


def _scattered(node: Node, write: Callable[[Expr, Expr, str], Expr], x: Expr, updates: Expr) -> Expr:
    reduction = node.attributes.get("reduction", "none")
    if reduction != "mean":
        return write(x, updates, _REDUCTIONS[reduction])
    wide = wide_dtype(dtype_of(x)) if is_float(dtype_of(x)) else "int64"
    total = write(as_dtype(x, wide), as_dtype(updates, wide), "add")
    once, each_update = (expanded(like(total, 1), dims_of(each)) for each in (x, updates))
    count = write(once, each_update, "add")
    return as_dtype(total / count if is_float(wide) else relax.op.floor_divide(total, count), dtype_of(x))


def _scatter_elements(node: Node) -> Expr:
    x, indices, updates = node.tensors()
    axis = axis_of(node.attributes["axis"], x.ty.ndim)
    require_within(node, indices, dims_of(x)[axis])
    updates = node.fitted(updates, dims_of(indices))
    return _scattered(node, lambda x, new, how: indexing.scatter_elements(x, indices, new, axis, how), x, updates)


def _scatter_nd(node: Node) -> Expr:
    x, indices, updates = node.tensors()
    components = _components(node, indices, dims_of(x))
    updates = node.fitted(updates, [*dims_of(indices)[:-1], *dims_of(x)[len(components) :]])
    return _scattered(node, lambda x, new, how: indexing.index_put(x, components, new, how), x, updates)


def _tensor_scatter(node: Node) -> Expr:
    """New keys or values, written into a cache of fixed length at each sequence's own position."""
    cache, update, starts = map(node.tensor, range(3))
    shape = dims_of(cache)
    axis = axis_of(node.attributes["axis"], len(shape))
    wraps = {"linear": False, "circular": True}[node.attributes["mode"]]
    length = dims_of(update)[axis]
    update = node.fitted(update, [*shape[:axis], length, *shape[axis + 1 :]])
    starts = expanded(relax.const(0, "int64"), shape[:1]) if starts is None else node.fitted(starts, shape[:1])
    if is_state(cache):
        return write_run(cache, update, starts, axis, wraps=wraps)
    if not wraps:
        starts = checked_indices(starts, simplified(shape[axis] - length + 1), from_end=False)

    def element(index: list[PrimExpr], cache: Tensor, update: Tensor, starts: Tensor) -> PrimExpr:
        offset = index[axis] - starts(index[0])
        offset = tirx.floormod(offset, as_index(shape[axis])) if wraps else offset
        new = update(*index[:axis], clamped(offset, length), *index[axis + 1 :])
        return tirx.if_then_else(tirx.all(offset >= 0, offset < length), new, cache(*index))

    return compute("tensor_scatter", shape, element, cache, update, starts)


def reverse_sequences(node: Node, x: Expr, lengths: Expr, batch_axis: int, time_axis: int) -> Expr:
    shape = dims_of(x)
    lengths = checked_indices(lengths, simplified(shape[time_axis] + 1), from_end=False)

    def element(index: list[PrimExpr], x: Tensor, lengths: Tensor) -> PrimExpr:
        time, length = index[time_axis], lengths(index[batch_axis])
        source = clamped(tirx.Select(time < length, length - 1 - time, time), shape[time_axis])
        return x(*index[:time_axis], source, *index[time_axis + 1 :])

    return compute("reverse_sequence", shape, element, x, node.fitted(lengths, [shape[batch_axis]]))


CONVERTERS = {
    "Gather": Converter(_gather, "axis"),
    "GatherElements": Converter(_gather_elements, "axis"),
    "GatherND": Converter(_gather_nd, "batch_dims"),
    "ReverseSequence": Converter(
        lambda node: reverse_sequences(node, *node.tensors(), **node.attributes), "batch_axis time_axis"
    ),
    "Scatter": Converter(_scatter_elements, "axis"),
    "ScatterElements": Converter(_scatter_elements, "axis reduction"),
    "ScatterND": Converter(_scatter_nd, "reduction"),
    "TensorScatter": Converter(_tensor_scatter, "axis mode"),
}
