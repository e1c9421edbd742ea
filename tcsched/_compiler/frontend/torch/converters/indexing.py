"""Gathers, advanced indexing, index assignment and scatters. Only advanced indexing takes a negative index."""

from typing import Any

from tvm import relax

from tcsched._compiler.frontend.ops import indexing
from tcsched._compiler.frontend.ops.checks import checked_indices, require
from tcsched._compiler.frontend.ops.compute import neutral
from tcsched._compiler.frontend.ops.reductions import reduce, scan
from tcsched._compiler.frontend.ops.selection import coordinates_of_true, offsets_of_true
from tcsched._compiler.frontend.ops.slicing import concatenate, slice_axis
from tcsched._compiler.frontend.ops.tensors import broadcast_shape, expanded, like, positions, reshaped, wide_dtype
from tcsched._compiler.frontend.torch.call import AtenCall, converts, is_value
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_constant, is_float, is_one, size_of
from tcsched._tvm.aliases import Expr

_MASKS = ("bool", "uint8")
_REDUCTIONS = {
    "none": "update",
    "add": "add",
    "multiply": "mul",
    "sum": "add",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@converts("embedding")
def _embedding(call: AtenCall, table: Expr, indices: Expr, *_only_for_gradients: Any) -> Expr:
    return indexing.index(table, [indices], from_end=False)


@converts("index_select")
def _index_select(call: AtenCall, x: Expr, axis: int, indices: Expr) -> Expr:
    x = call.with_an_axis(x)
    whole_axes = [None] * (axis % x.ty.ndim)
    return call.without_added_axis(indexing.index(x, [*whole_axes, call.with_an_axis(indices)], from_end=False))


@converts("gather")
def _gather(call: AtenCall, x: Expr, axis: int, indices: Expr, sparse_grad: bool) -> Expr:
    result = indexing.gather_elements(call.with_an_axis(x), call.with_an_axis(indices), axis, from_end=False)
    return call.without_added_axis(result)


@converts("one_hot")
def _one_hot(call: AtenCall, indices: Expr, _classes: Any) -> Expr:
    shape = call.shape
    indices = reshaped(checked_indices(indices, shape[-1], from_end=False), [*dims_of(indices), 1])
    return relax.op.equal(indices, positions(shape, len(shape) - 1))


@converts("index.Tensor")
def _index(call: AtenCall, x: Expr, indices: list[Expr | None]) -> Expr:
    return indexing.index(x, _as_integers(indices))


def _as_integers(indices: list[Expr | None]) -> list[Expr | None]:
    """A mask stands for the indices of its true elements, along each of its axes."""
    result = []
    for each in indices:
        if each is None or dtype_of(each) not in _MASKS:
            result.append(each)
        else:
            result += coordinates_of_true(each)
    return result


@converts("nonzero")
def _nonzero(call: AtenCall, x: Expr) -> Expr:
    coordinates = coordinates_of_true(call.with_an_axis(x))
    columns = [emit(relax.op.expand_dims(each, 1)) for each in coordinates]
    return slice_axis(concatenate(columns, 1), 1, 0, x.ty.ndim)


@converts("masked_select")
def _masked_select(call: AtenCall, x: Expr, mask: Expr) -> Expr:
    shape = broadcast_shape([dims_of(x), dims_of(mask)])
    x, mask = (reshaped(expanded(each, shape), [size_of(shape)]) for each in (x, mask))
    return indexing.index(x, [offsets_of_true(mask)])


@converts("index_put")
def _index_put(call: AtenCall, x: Expr, indices: list[Expr | None], values: Expr, accumulate: bool) -> Expr:
    values = call.tensor(values)
    given = [axis for axis, each in enumerate(indices) if each is not None]
    first = indices[given[0]]
    if len(given) == 1 and dtype_of(first) in _MASKS and (not is_constant(first) or not values.ty.ndim):
        return _put_where(call, x, given[0], call.tensor(first, "bool"), values, accumulate)
    return indexing.index_put(x, _as_integers(indices), values, "add" if accumulate else "update")


@converts("index_copy")
def _index_copy(call: AtenCall, x: Expr, axis: int, indices: Expr, source: Expr) -> Expr:
    x, indices, source = map(call.with_an_axis, (x, indices, source))
    result = indexing.index_put(x, [*[None] * (axis % x.ty.ndim), indices], source, from_end=False)
    return call.without_added_axis(result)


def _put_where(call: AtenCall, x: Expr, axis: int, mask: Expr, values: Expr, accumulate: bool) -> Expr:
    """`x[:, mask] = values`, which needs no count of the mask's true elements."""
    shape, end = dims_of(x), axis + mask.ty.ndim
    own = [1] * (len(shape) - mask.ty.ndim + 1 - values.ty.ndim) + dims_of(values)
    if not is_one(own[axis]):
        count = reduce("sum", call.tensor(mask, "int64"), list(range(mask.ty.ndim)))
        given = call.tensor(own[axis], "int64")
        fits = relax.op.logical_or(relax.op.equal(count, given), relax.op.equal(given, like(given, 1)))
        require(fits, "assigns more or fewer values than its mask selects")
    if same_extent(size_of(own), 0):
        return x
    values, mask = reshaped(values, own), expanded(mask, shape[axis:end])
    if is_one(own[axis]):
        values = reshaped(values, [*own[:axis], *[1] * mask.ty.ndim, *own[axis + 1 :]])
    else:
        counts = scan("cumsum", call.tensor(reshaped(mask, [size_of(shape[axis:end])]), "int64"), 0)
        rows = reshaped(counts - like(counts, 1), shape[axis:end])
        values = emit(relax.op.take(values, rows, axis, mode="clip"))
    values = expanded(values, shape)
    if accumulate:
        values = relax.op.logical_or(x, values) if call.dtype == "bool" else x + values
    return relax.op.where(reshaped(mask, [*shape[axis:end], *[1] * (len(shape) - end)]), values, x)


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter(call: AtenCall, x: Expr, axis: int, indices: Expr, values: Any, reduce: str = "none") -> Expr:
    x, indices = call.with_an_axis(x), call.with_an_axis(indices)
    if is_value(values) and values.ty.ndim:
        values = call.tensor(values)
    else:
        values = expanded(call.tensor(values), dims_of(indices))
    result = indexing.scatter_elements(x, indices, values, axis, _REDUCTIONS[reduce], from_end=False)
    return call.without_added_axis(result)


@converts("scatter_add")
def _scatter_add(call: AtenCall, x: Expr, axis: int, indices: Expr, values: Expr) -> Expr:
    return _scatter(call, x, axis, indices, values, "add")


@converts("scatter_reduce.two")
def _scatter_reduce(
    call: AtenCall, x: Expr, axis: int, indices: Expr, values: Expr, reduce: str, include_self: bool
) -> Expr:
    kind = "add" if reduce == "mean" else _REDUCTIONS[reduce]
    dtype = "int32" if call.dtype == "bool" else wide_dtype(call.dtype)
    x, values = (call.tensor(call.with_an_axis(each), dtype) for each in (x, values))
    indices = call.with_an_axis(indices)

    def scattered(start: Expr, values: Expr, kind: str) -> Expr:
        return indexing.scatter_elements(start, indices, values, axis, kind, from_end=False)

    def filled(value: float, tensor: Expr) -> Expr:
        return expanded(like(x, value), dims_of(tensor))

    start = x if include_self else scattered(x, filled(neutral(kind, dtype), indices), "update")
    result = scattered(start, values, kind)
    if reduce == "mean":
        counts = scattered(filled(int(include_self), x), filled(1, indices), "add")
        divide = relax.op.divide if is_float(dtype) else relax.op.floor_divide
        result = divide(result, relax.op.maximum(counts, like(x, 1)))
    return call.without_added_axis(result)
