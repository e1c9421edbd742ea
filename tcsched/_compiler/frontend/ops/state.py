"""Writes into a tensor that the model changes in place. They become `write_rows`, which stores only what is new."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from tcsched._compiler.frontend.ops.checks import checked_claims
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, positions, reshaped, scalar, transposed
from tcsched._compiler.frontend.values import bound_value, current_builder, emit, same_extent
from tcsched._compiler.graph.exprs import (
    RESHAPES,
    array_in,
    as_constant,
    dims_of,
    is_constant,
    is_one,
    is_static,
    op_name,
    size_of,
)
from tcsched._compiler.graph.layouts import inverse
from tcsched._compiler.graph.state import WRITE_ROWS, axis_written, beyond_the_end, write_rows
from tcsched._compiler.graph.views import static_slices
from tcsched._tvm.aliases import Dim, Expr


def is_state(x: Expr) -> bool:
    """Whether it is a parameter that the model changes, or comes from one by views and writes.

    In a branch or a loop it is a tensor like any other, since only `main` writes in place.
    """
    while op_name(value := bound_value(x)) in (*RESHAPES, "permute_dims", "strided_slice", WRITE_ROWS):
        x = value.args[0]
    return isinstance(x, relax.Var) and x in current_builder().changed and current_builder().always_runs


def write_run(x: Expr, rows: Expr, starts: Expr, axis: int, *, wraps: bool = False) -> Expr:
    """`x` with `rows` along `axis` from `starts` on, which holds one number, or one for each index along axis 0."""
    count, capacity = dims_of(rows)[axis], dims_of(x)[axis]
    starts = as_dtype(starts, "int64")
    places = emit(positions([1, count], 1) + reshaped(starts, [size_of(dims_of(starts)), 1]))
    if wraps:
        places = _last_of_equals(emit(op.floor_mod(places, scalar(capacity, "int64"))))
    return write_at(x, rows, places if wraps else _within(places, capacity, from_end=False), axis)


def write_lines(x: Expr, rows: Expr, indices: Expr, axis: int, *, from_end: bool) -> Expr:
    """`x` with `rows` along `axis` at `indices`, which has one line, or one for each index along axis 0."""
    places = _within(as_dtype(indices, "int64"), dims_of(x)[axis], from_end=from_end)
    return write_at(
        x, rows, places if _are_distinct(indices, dims_of(x)[axis], from_end) else _last_of_equals(places), axis
    )


def write_indexed(x: Expr, axes: Sequence[int], indices: Sequence[Expr], values: Expr, *, from_end: bool) -> Expr:
    """`x` with `values` at `indices`, which are of one shape. `values` has that shape, and then the other axes."""
    shape, extents = dims_of(indices[0]), dims_of(x)
    others = [axis for axis in range(len(extents)) if axis not in axes]
    if op_name(value := bound_value(x)) == "permute_dims":
        order = [int(axis) % len(extents) for axis in value.attrs.axes or reversed(range(len(extents)))]
        rest = sorted(range(len(others)), key=lambda at: order[others[at]])
        values = transposed(values, [*range(len(shape)), *(len(shape) + at for at in rest)])
        own_axes, own_indices = zip(*sorted(zip((order[axis] for axis in axes), indices, strict=True)), strict=True)
        return transposed(write_indexed(value.args[0], own_axes, own_indices, values, from_end=from_end), order)

    def as_rows(counts: Sequence[Dim], places: Sequence[int]) -> Expr:
        """The values, with their first axes reshaped to `counts` and moved to `places`."""
        rest = [axis for axis in range(len(counts) + len(others)) if axis not in places]
        return transposed(reshaped(values, [*counts, *(extents[axis] for axis in others)]), inverse([*places, *rest]))

    if len(axes) == 1:
        line = reshaped(indices[0], [1, size_of(shape)])
        return write_lines(x, as_rows([size_of(shape)], axes), line, axes[0], from_end=from_end)
    if len(axes) == 2 and axes[0] == 0 and _counts_axis_0(indices[0], extents[0]):
        lines = reshaped(indices[1], counts := [shape[0], size_of(shape[1:])])
        return write_lines(x, as_rows(counts, axes), lines, axes[1], from_end=from_end)
    # The axes from the first that is indexed to the last are taken as one.
    first, end, count = axes[0], axes[-1] + 1, size_of(shape)
    between = [axis for axis in others if first < axis < end]
    lines = [reshaped(as_dtype(each, "int64"), [1, count]) for each in indices]
    offsets = _offsets(extents[:end], axes, lines, between, from_end)
    rows = reshaped(as_rows([count], [first]), [*extents[:first], dims_of(offsets)[1], *extents[end:]])
    flat = reshaped(x, [*extents[:first], size_of(extents[first:end]), *extents[end:]])
    return reshaped(write_at(flat, rows, offsets, first), extents)


def write_at(x: Expr, rows: Expr, places: Expr, axis: int) -> Expr:
    """`write_rows`, for places that are distinct and in range, or else −1."""
    return x if same_extent(size_of(dims_of(rows)), 0) else emit(write_rows(x, emit(rows), places, axis))


def write_slice(x: Expr, part: Expr, axis: int, first: Dim, step: int) -> Expr:
    """`x` with `part` in place of a slice. If that is the slice itself with some new rows, only those are written.

    PyTorch gives that for a write into one layer of a tensor that holds the caches of all.
    """
    shape, write = dims_of(x), bound_value(_before_reshapes(part))
    is_one_run = step == 1 and is_static([first, *shape]) and math.prod(shape[:axis]) == 1
    if is_one_run and op_name(write) == WRITE_ROWS:
        (buffer, rows, places, _), offset = write.args, first * math.prod(shape[axis + 1 :])
        (source, start), (own_source, own_start) = _run_of(x), _run_of(buffer)
        width = math.prod(dims_of(buffer)[axis_written(write) + 1 :])
        is_whole_rows = isinstance(width, int) and width and not offset % width and not math.prod(shape) % width
        if is_whole_rows and source.same_as(own_source) and start + offset == own_start:
            return _write_within(x, offset, dims_of(buffer), rows, places, axis_written(write))
    places = positions([1, dims_of(part)[axis]], 1) * scalar(step, "int64") + scalar(first, "int64")
    return write_at(x, part, emit(places), axis)


def _write_within(x: Expr, offset: int, shape: Sequence[Dim], rows: Expr, places: Expr, axis: int) -> Expr:
    """`write_rows` into the tensor of this shape that begins `offset` elements into `x`."""
    lines, count = dims_of(places)
    outer, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    starts = as_constant((offset // width + np.arange(outer) * shape[axis]).reshape(lines, -1, 1), "int64")
    places = reshaped(places, [lines, 1, count])
    places = emit(op.where(places < like(places, 0), places, places + starts))
    total = size_of([outer, count])
    flat = reshaped(x, [math.prod(dims_of(x)) // width, width])
    return reshaped(write_at(flat, reshaped(rows, [total, width]), reshaped(places, [1, total]), 0), dims_of(x))


def _run_of(x: Expr) -> tuple[Expr, int]:
    """The earliest tensor of whose elements `x` is a run, and where that begins."""
    value = bound_value(x := _before_reshapes(x))
    if op_name(value) != "strided_slice" or not is_static(shape := dims_of(value.args[0])):
        return x, 0
    if len(slices := static_slices(value) or {}) != 1:
        return x, 0
    ((axis, taken),) = slices.items()
    if taken.step != 1 or math.prod(shape[:axis]) != 1:
        return x, 0
    source, start = _run_of(value.args[0])
    return source, start + taken.start * math.prod(shape[axis + 1 :])


def _before_reshapes(x: Expr) -> Expr:
    while op_name(value := bound_value(x)) in RESHAPES:
        x = value.args[0]
    return x


def as_lines(indices: Expr, axis: int) -> Expr | None:
    """A scatter's indices as `write_lines` takes them, if they repeat along every axis but the first and `axis`."""
    count, source = dims_of(indices)[axis], _before_broadcasts(indices)
    shape = [1] * (indices.ty.ndim - source.ty.ndim) + dims_of(source)
    if not all(is_one(extent) for own, extent in enumerate(shape) if own not in (0, axis)):
        return None
    lines = shape[0] if axis else 1
    return expanded(reshaped(source, [lines, shape[axis]]), [lines, count])


def _offsets(
    extents: Sequence[Dim], axes: Sequence[int], lines: Sequence[Expr], between: Sequence[int], from_end: bool
) -> Expr:
    """One line of offsets, for each of the indices and then each index of the axes `between`. A dropped one is −1."""

    def stride(axis: int) -> Expr:
        return scalar(size_of(extents[axis + 1 :]), "int64")

    zero, none = relax.const(0, "int64"), relax.const(-1, "int64")
    offsets = zero
    for axis, line in zip(axes, lines, strict=True):
        places = _within(line, extents[axis], from_end=from_end)
        offsets = emit(op.where(op.minimum(offsets, places) < zero, none, offsets + places * stride(axis)))
    offsets = _last_of_equals(offsets)
    for axis in between:
        offsets = reshaped(offsets, [dims_of(offsets)[1], 1])
        offsets = emit(op.where(offsets < zero, none, offsets + positions([1, extents[axis]], 1) * stride(axis)))
        offsets = reshaped(offsets, [1, size_of(dims_of(offsets))])
    return offsets


def _within(places: Expr, capacity: Dim, *, from_end: bool) -> Expr:
    """One that is out of range is an error, and becomes −1. Clamping it would overwrite a row that is in use."""
    end, zero = scalar(capacity, "int64"), like(places, 0)
    if from_end:
        places = emit(op.where(places < zero, places + end, places))
    failure = beyond_the_end(capacity)
    return emit(
        op.where(checked_claims(op.logical_and(places >= zero, places < end), failure), places, like(places, -1))
    )


def _last_of_equals(places: Expr) -> Expr:
    """Writes to one place are applied in order, so each but the last is dropped."""
    lines, count = dims_of(places)
    if is_one(count):
        return places
    is_later = positions([1, 1, count], 2) > positions([1, count, 1], 1)
    is_equal = op.equal(reshaped(places, [lines, count, 1]), reshaped(places, [lines, 1, count]))
    is_overwritten = emit(op.max(as_dtype(op.logical_and(is_equal, is_later), "int32"), 2))
    return emit(op.where(is_overwritten > like(is_overwritten, 0), like(places, -1), places))


def _are_distinct(indices: Expr, capacity: Dim, from_end: bool) -> bool:
    """Whether the indices along the last axis are known to name different places."""
    if is_constant(indices) and isinstance(capacity, int):
        return bool(np.diff(np.sort(array_in(indices).astype(np.int64) % max(capacity, 1))).all())
    # Of neighbouring numbers, a negative one and another name one place only if there are more than the places.
    count = dims_of(indices)[-1]
    return _is_consecutive(indices) and (
        not from_end or current_builder().relations.proves_not_negative(capacity - count)
    )


def _is_consecutive(x: Expr) -> bool:
    """Whether each number along the last axis is one more than the one before."""
    count, value = (dims_of(x) or [1])[-1], bound_value(x)
    if is_constant(x):
        return not x.ty.ndim or bool((np.diff(array_in(x).astype(np.int64)) == 1).all())
    if is_one(count) or (op_name(value) == "arange" and same_extent(value.args[2], 1)):
        return True
    if op_name(value) not in (*RESHAPES, "broadcast_to", "add") or str(x.ty.dtype) != "int64":
        return False
    tensors = value.args[: 2 if op_name(value) == "add" else 1]
    varying = [each for each in tensors if not is_one((dims_of(each) or [1])[-1])]
    return len(varying) == 1 and same_extent(dims_of(varying[0])[-1], count) and _is_consecutive(varying[0])


def _counts_axis_0(indices: Expr, extent: Dim) -> bool:
    """Whether each is its own index along the first axis, of which there are `extent`."""
    shape, source = dims_of(indices), _before_broadcasts(indices)
    if not shape or not same_extent(shape[0], extent):
        return False
    if is_constant(source) and isinstance(extent, int):
        return bool((array_in(source) == np.arange(extent).reshape(-1, *[1] * (len(shape) - 1))).all())
    if source.ty.ndim != len(shape) or not same_extent(math.prod(dims_of(source)[1:]), 1):
        return False
    value = bound_value(_before_reshapes(source))
    return op_name(value) == "arange" and all(map(same_extent, value.args, (0, extent, 1)))


def _before_broadcasts(x: Expr) -> Expr:
    while op_name(value := bound_value(x)) == "broadcast_to":
        x = value.args[0]
    return x
