"""Operators that move elements and compute nothing."""

import functools
from collections.abc import Sequence

from tcsched._compiler.fallback.ir.checks import after
from tcsched._compiler.fallback.ir.indices import (
    ONE,
    ZERO,
    Index,
    as_index,
    as_value,
    in_range,
    less,
    maximum,
    minimum,
    subscript,
)
from tcsched._compiler.fallback.ir.tensors import Elementwise, Indices, Read, Tensor, mapped, reshaped
from tcsched._compiler.fallback.ir.values import Value, all_of, apply, constant, select
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced
from tcsched._compiler.graph.exprs import RESHAPES

_MOST_PARTS = 16  # of a concat. Each element tests every part, and each part is a parameter of the kernel.


def _permute(call: OperatorCall) -> Tensor:
    x, rank = call.args[0], len(call.shape)
    order = list(reversed(range(rank))) if call.attrs.axes is None else [int(axis) % rank for axis in call.attrs.axes]
    return Elementwise(call.shape, x.dtype, lambda read, at: read(x, [at[order.index(axis)] for axis in range(rank)]))


def _pixel_shuffle(call: OperatorCall) -> Tensor:
    x, factor = call.args[0], int(call.attrs.upscale_factor)

    def body(read: Read, at: Indices) -> Value:
        (row, down), (column, across) = divmod(at[-2], factor), divmod(at[-1], factor)
        return read(x, (*at[:-3], (at[-3] * factor + down) * factor + across, row, column))

    return Elementwise(call.shape, x.dtype, body)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) > _MOST_PARTS:
        groups = [_joined(parts[first : first + _MOST_PARTS], axis) for first in range(0, len(parts), _MOST_PARTS)]
        for group in groups:
            group.always_stored = True
        return _joined(groups, axis)
    starts = [sum((part.shape[axis] for part in parts[:end]), ZERO) for end in range(len(parts) + 1)]

    def body(read: Read, at: Indices) -> Value:
        result = None
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            if part.shape[axis] != 0:
                reached = less(start - 1, at[axis])
                bounds = [reached] * (start != 0) + [less(at[axis], end)] * (end != starts[-1])
                element = read(part, replaced(at, axis, at[axis] - start), all_of(*bounds))
                result = element if result is None else select(reached, element, result)
        return constant(0, parts[0].dtype) if result is None else result

    return Elementwise(replaced(parts[0].shape, axis, starts[-1]), parts[0].dtype, body)


def _concat(call: OperatorCall) -> Tensor:
    if call.attrs.axis is None:
        return call.result(_joined([reshaped(part, [part.size]) for part in call.args[0]], 0))
    return call.result(_joined(call.args[0], int(call.attrs.axis) % len(call.shape)))


def _stack(call: OperatorCall) -> Tensor:
    axis = int(call.attrs.axis or 0) % len(call.shape)
    return _joined([reshaped(part, replaced(call.shape, axis, ONE)) for part in call.args[0]], axis)


def _split(call: OperatorCall) -> list[Tensor]:
    x, (axis,) = call.args[0], call.axes(call.attrs.axis)

    def body(start: Index, read: Read, at: Indices) -> Value:
        return read(x, replaced(at, axis, at[axis] + start))

    starts = [sum((shape[axis] for shape in call.shapes[:end]), ZERO) for end in range(len(call.shapes))]
    return [
        Elementwise(shape, x.dtype, functools.partial(body, start))
        for shape, start in zip(call.shapes, starts, strict=True)
    ]


def _take(call: OperatorCall) -> Tensor:
    x, indices = call.args
    x, axis = (reshaped(x, [x.size]), 0) if call.attrs.axis is None else (x, call.axes(call.attrs.axis)[0])
    rank, extent, mode = len(indices.shape) if isinstance(indices, Tensor) else 0, x.shape[axis], call.attrs.mode

    def body(read: Read, at: Indices) -> Value:
        if isinstance(indices, Index):
            return read(x, (*at[:axis], minimum(indices, extent - 1) % extent, *at[axis:]), less(0, extent))
        given = read(indices, at[axis : axis + rank])
        if mode == "wrap" and given.dtype == "uint64":  # an index holds only the lower half of its range
            given = apply("mod", given, as_value(maximum(extent, 1), "uint64"))
        position = as_index(given) % extent if mode == "wrap" else subscript(given, extent)
        if mode == "clip":
            position = maximum(minimum(as_index(given), extent - 1), 0)
        element = read(x, (*at[:axis], position, *at[axis + rank :]), less(0, extent))
        if mode != "nan":
            return after(element, given)
        inside = in_range(as_index(given), extent)
        return select(inside, element, constant(float("nan") if "float" in x.dtype else 0, x.dtype))

    return Elementwise(call.shape, x.dtype, body)


DEFINITIONS: dict[str, Definer] = {
    **dict.fromkeys(RESHAPES, lambda call: reshaped(call.args[0], call.shape)),
    "broadcast_to": lambda call: mapped(call.dtype, lambda x: x, call.args[0], shape=call.shape),
    "permute_dims": _permute,
    "nn.pixel_shuffle": _pixel_shuffle,
    "concat": _concat,
    "stack": _stack,
    "split": _split,
    "take": _take,
}
