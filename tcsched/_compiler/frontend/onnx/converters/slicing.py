"""Slices, splits and padding."""

import itertools
from collections.abc import Sequence

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from tcsched._compiler.frontend.limits import require_few_parts
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.extents import Value, as_tensor, from_extents, is_small, moved, shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.ops.reductions import reduce
from tcsched._compiler.frontend.ops.selection import read_length
from tcsched._compiler.frontend.ops.slicing import TO_THE_END, slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, like
from tcsched._compiler.frontend.values import bound_value, emit
from tcsched._compiler.graph.deferred import is_deferred
from tcsched._compiler.graph.exprs import dims_of, is_constant, is_static, simplified
from tcsched._tvm.aliases import Dim, Expr


def part(value: Value, axis: int, first: Dim, length: Dim, step: int = 1) -> Value:
    """`length` elements from `first` on, all within the axis."""
    if is_static([first, length]):
        known = moved(value, lambda array: np.take(array, first + step * np.arange(length), axis))
        if known is not None:
            return known
    return slice_at(as_tensor(value), axis, first, length, step)


def _slice(node: Node) -> Value:
    value = node.inputs[0]
    shape = shape_of_value(value)
    starts, ends = (node.attributes.get(key) or node.integers(index) for index, key in enumerate(("starts", "ends"), 1))
    count = len(starts) if starts is not None else dims_of(node.tensor(1))[0]
    require_few_parts(count)
    axes, steps = node.argument("axes", 3) or range(count), node.argument("steps", 4) or [1] * count
    if not is_static(steps) or 0 in steps:
        raise ValueError("each step must be a constant other than 0")
    for number, (axis, step) in enumerate(zip((axis_of(axis, len(shape)) for axis in axes), steps, strict=True)):
        if starts is None or ends is None:
            value = _slice_by_data(node, as_tensor(value), axis, number, step)
        else:
            value = part(value, axis, *_span(node, starts[number], ends[number], step, shape[axis]), step)
    return value


def _span(node: Node, start: Dim, end: Dim, step: int, extent: Dim) -> tuple[Dim, Dim]:
    """A slice's first index and its length."""
    if step > 0:
        first, last = (_within(node, bound, extent, 0, extent) for bound in (start, end))
    else:
        first = extent - 1 if isinstance(start, int) and start == -1 else _within(node, start, extent, 0, extent - 1)
        if not isinstance(extent, int):  # An axis that is empty as the model runs has no element to start at.
            first = node.relations.at_most(first, extent - 1)
        # As in onnxruntime, "to the end" goes in the step's direction.
        last = -1 if isinstance(end, int) and end >= TO_THE_END else _within(node, end, extent, -1, extent - 1)
    distance = node.relations.at_least_zero(last - first if step > 0 else first - last)
    return first, 0 if isinstance(extent, int) and not extent else simplified((distance + abs(step) - 1) // abs(step))


def _within(node: Node, bound: Dim, extent: Dim, low: int, high: Dim) -> Dim:
    """A bound, which may count from the end, as an index from `low` to `high`."""
    relations = node.relations
    if isinstance(bound, int) and abs(bound) >= TO_THE_END:
        return high if bound > 0 else low
    is_table = is_constant(node.inputs[0]) or is_deferred(bound_value(node.inputs[0]))
    if isinstance(bound, tirx.Var) and isinstance(high, int) and not low and is_table:
        relations.limit(bound, high)  # a position table, which is no use if it is cut short
    if relations.proves_not_negative(bound):
        return relations.at_most(bound, high)
    if relations.proves_not_negative(-1 - bound):
        return simplified(extent - relations.at_most(-bound, extent - low))
    counted = tirx.Select(bound < 0, bound + extent, bound)
    return relations.simplified(te.max(te.min(counted, as_index(high)), as_index(low)))


def _slice_by_data(node: Node, x: Expr, axis: int, number: int, step: int) -> Expr:
    extent = as_tensor(from_extents(dims_of(x)[axis]))
    zero, one = like(extent, 0), like(extent, 1)

    def bound(index: int, low: Expr) -> Expr:
        given = as_dtype(op.take(node.tensor(index), like(extent, number), 0, mode="wrap"), "int64")
        counted = op.where(op.less(given, zero), given + extent, given)
        return emit(op.maximum(op.minimum(counted, extent if step > 0 else extent - one), low))

    first, last = bound(1, zero), bound(2, zero if step > 0 else like(extent, -1))
    distance = op.minimum(op.maximum(last - first if step > 0 else first - last, zero), extent)
    length = read_length((distance + like(extent, abs(step) - 1)) / like(extent, abs(step)), dims_of(x)[axis])
    return emit(op.take(x, first + op.arange(0, length, 1, "int64") * like(extent, step), axis, mode="wrap"))


def split(node: Node, value: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    require_few_parts(len(lengths))
    shape = shape_of_value(value)
    axis = axis_of(axis, len(shape))
    shape[axis] = simplified(sum(lengths))
    if not is_small(value) or not is_static(shape) or shape != shape_of_value(value):
        value = node.fitted(as_tensor(value), shape)
    firsts = map(simplified, itertools.accumulate([0, *lengths]))
    return [part(value, axis, first, length) for first, length in zip(firsts, lengths, strict=False)]


def _split(node: Node) -> list[Value]:
    shape, axis = shape_of_value(node.inputs[0]), node.attributes["axis"]
    lengths = list(node.attributes.get("split", ())) if node.value(1) is None else node.extents(1)
    if not lengths:
        extent, count = shape[axis_of(axis, len(shape))], node.attributes.get("num_outputs", len(node.used))
        require_few_parts(count)
        if "num_outputs" in node.attributes:
            whole = simplified((extent + count - 1) // count)
            lengths = [*[whole] * (count - 1), simplified(extent - whole * (count - 1))]
        else:
            lengths = [simplified(extent // count)] * count
    if any(isinstance(length, int) and length < 0 for length in lengths):
        raise ValueError("a part's length is negative")
    return split(node, node.inputs[0], axis, lengths)


def _pad(node: Node) -> Value:
    x, mode = node.tensor(0), node.attributes["mode"]
    rank = x.ty.ndim
    axes = [axis_of(axis, rank) for axis in node.argument("axes", 3) or range(rank)]
    if mode == "constant" and node.value(1) is not None and node.integers(1) is None:
        given = _pads_from_data(node, [dims_of(x)[axis] for axis in axes])
    else:
        given = node.argument("pads", 1) or []
    if len(given) != 2 * len(axes):
        raise ValueError(f"it has {len(given)} pads for {len(axes)} axes")
    by_axis = dict(zip(axes, zip(given[: len(axes)], given[len(axes) :], strict=True), strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    if mode != "constant" and any(isinstance(width, int) and width < 0 for width in given):
        # What is cropped is gone before the edge is copied.
        x = pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
        widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    fill = node.attributes.get("value", 0) if node.value(2) is None else reshape(node, node.tensor(2), [])
    return pad(x, widths, mode, fill.value.numpy().item() if is_constant(fill) else fill)


def _pads_from_data(node: Node, extents: list[Dim]) -> list[Dim]:
    """Only what is never negative can be read back: the result's extents, and what is added and cropped before."""
    count, pads = len(extents), as_dtype(node.fitted(node.tensor(1), [2 * len(extents)]), "int64")
    before, after = (slice_at(pads, 0, first, count) for first in (0, count))
    lengths, zero = emit(as_tensor(from_extents(extents)) + before + after), like(pads, 0)
    require(reduce("all", emit(op.less_equal(zero, lengths)), [0]), "crops more than an axis has")
    found = node.read_back(op.maximum(op.concat([lengths, before, op.negative(before)]), zero))
    starts = [added - cropped for added, cropped in zip(found[count:], found[2 * count :], strict=False)]
    return [*starts, *(length - extent - start for length, extent, start in zip(found, extents, starts, strict=False))]


CONVERTERS = {
    "Pad": Converter(_pad, "mode pads value"),
    "Slice": Converter(_slice, "starts ends axes"),
    "Split": Converter(_split, "axis num_outputs split"),
}
