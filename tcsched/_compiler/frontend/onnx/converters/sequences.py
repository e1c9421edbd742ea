"""Sequences and optionals, which exist only while importing: a sequence is a tuple of values, or a stack."""

from dataclasses import replace

import numpy as np
from tvm.relax import op

from tcsched._compiler.frontend.limits import MOST_PARTS, require_few_parts
from tcsched._compiler.frontend.onnx.converters.shapes import concatenate, reshape
from tcsched._compiler.frontend.onnx.converters.slicing import split
from tcsched._compiler.frontend.onnx.extents import Stacked, Unstacked, Value, as_tensor, from_extents, shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops import slicing
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.tensors import transposed
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import as_constant, dims_of, is_one, is_static, same_shape, size_of
from tcsched._tvm.aliases import Dim, Expr

_NO_ELEMENT = object()


class Probe(tuple[Value, ...]):
    """A sequence that raises `Appended` with the first item that is inserted. Only its items' shapes count."""


class Appended(Exception):
    def __init__(self, item: Value) -> None:
        self.item = item


def _items(node: Node) -> tuple[Value, ...]:
    if isinstance(node.inputs[0], Stacked):
        raise ValueError(f"it changes a sequence whose length is not fixed, or is above {MOST_PARTS:,}")
    return node.inputs[0]


def _stack_of(sequence: Stacked | Unstacked) -> Expr:
    if isinstance(sequence, Stacked) and sequence.joined_axis is not None:
        raise ValueError(
            f"a loop appends tensors to its sequence that may differ along axis {sequence.joined_axis}, "
            "so they can only be concatenated along that"
        )
    return sequence.tensor


def _length(sequence: Value) -> Dim:
    return dims_of(_stack_of(sequence))[0] if isinstance(sequence, Stacked) else len(sequence)


def _position(node: Node, index: int, default: int, *, beyond: int = 0) -> int:
    (position,) = node.argument("position", index) or [default]
    length = len(node.inputs[0])
    if not isinstance(position, int) or not -length <= position < length + beyond:
        raise ValueError(f"there is no position {position} in a sequence of {length}")
    return position + length if position < 0 else position


def appended(node: Node, sequence: Stacked, item: Value) -> Stacked:
    if (axis := sequence.joined_axis) is None:
        axis, item = 0, reshape(node, item, [1, *shape_of_value(item)])
    if not same_shape(*(dims[:axis] + dims[axis + 1 :] for dims in map(shape_of_value, (item, sequence.tensor)))):
        raise ValueError("the tensors of a sequence whose length is not fixed may differ in shape")
    return replace(sequence, tensor=slicing.concatenate([sequence.tensor, as_tensor(item)], axis))


def _insert(node: Node) -> Value:
    if isinstance(node.inputs[0], Probe):
        raise Appended(node.inputs[1])
    if isinstance(node.inputs[0], Stacked) and node.value(2) is None:
        return appended(node, *node.inputs[:2])
    items, position = _items(node), _position(node, 2, len(_items(node)), beyond=1)
    return (*items[:position], node.inputs[1], *items[position:])


def _erase(node: Node) -> tuple[Value, ...]:
    items, position = _items(node), _position(node, 1, -1)
    return (*items[:position], *items[position + 1 :])


def stack(node: Node, values: list[Value], axis: int) -> Value:
    if not values:
        raise ValueError("it has no tensors to stack")
    shapes = list(map(shape_of_value, values))
    axis = axis_of(axis, len(shapes[0]) + 1)
    parts = [reshape(node, x, [*shape[:axis], 1, *shape[axis:]]) for x, shape in zip(values, shapes, strict=True)]
    return emit(concatenate(node, parts, axis))


def unstack(node: Node, value: Value, axis: int) -> list[Value]:
    shape = shape_of_value(value)
    axis = axis_of(axis, len(shape))
    count = shape.pop(axis)
    if not isinstance(count, int):
        raise ValueError(f"it takes a tensor apart along axis {axis}, so that axis must be fixed")
    require_few_parts(count)
    return [reshape(node, part, shape) for part in split(node, value, axis, [1] * count)]


def as_sequence(node: Node, value: Value, axis: int = 0) -> Value:
    """The slices of a tensor, without that axis."""
    shape = shape_of_value(value)
    count = shape[axis := axis_of(axis, len(shape))]
    tensor = transposed(as_tensor(value), [axis, *(other for other in range(len(shape)) if other != axis)])
    if not isinstance(count, int) or count > MOST_PARTS:
        return Stacked(tensor)
    items = Unstacked(unstack(node, value, axis))
    items.tensor = tensor
    return items


def with_first_axis_at(x: Expr, axis: int) -> Expr:
    order = list(range(1, x.ty.ndim))
    order.insert(axis_of(axis, x.ty.ndim), 0)
    return transposed(x, order)


def _join(node: Node) -> Value:
    sequence, axis, is_new = node.inputs[0], node.attributes["axis"], node.attributes["new_axis"]
    if not isinstance(sequence, Stacked | Unstacked):
        return (stack if is_new else concatenate)(node, list(sequence), axis)
    rank = sequence.tensor.ty.ndim
    if isinstance(sequence, Stacked) and not is_new and sequence.joined_axis == axis_of(axis, rank):
        return sequence.tensor
    x = _stack_of(sequence)
    axis = axis if is_new else axis_of(axis, rank - 1)
    shape = dims_of(x := with_first_axis_at(x, axis))
    return x if is_new else reshape(node, x, [*shape[:axis], size_of(shape[axis : axis + 2]), *shape[axis + 2 :]])


def _item(node: Node) -> Value:
    sequence, known = node.inputs[0], node.integers(1)
    if isinstance(sequence, Probe) and sequence:
        return sequence[-1]
    if not isinstance(sequence, Stacked) and (not isinstance(sequence, Unstacked) or (known and is_static(known))):
        return sequence[_position(node, 1, 0)]
    position = checked_indices(reshape(node, node.tensor(1), []), _length(sequence))
    return op.take(sequence.tensor, position, 0, mode="clip")


def _split(node: Node) -> Value:
    x, axis, lengths = node.inputs[0], node.attributes["axis"], node.argument("split", 1)
    # The standard ignores keepdims beside a split. onnxruntime heeds it for a split of 1, which is PyTorch's `unbind`.
    is_by_ones = lengths is None or (not shape_of_value(node.inputs[1]) and is_one(lengths[0]))
    if is_by_ones and not node.attributes["keepdims"]:
        return as_sequence(node, x, axis)
    if lengths is None or not shape_of_value(node.inputs[1]):
        extent, (length,) = shape_of_value(x)[axis], lengths or [1]
        if not is_static([extent]) and is_one(length):
            shape, axis = shape_of_value(x), axis_of(axis, len(shape_of_value(x)))
            return as_sequence(node, reshape(node, x, [*shape[: axis + 1], 1, *shape[axis + 1 :]]), axis)
        if not is_static([extent, length]):
            raise ValueError("the number of its parts depends on a dynamic axis")
        firsts = range(0, extent, length)
        require_few_parts(len(firsts))
        lengths = [min(length, extent - first) for first in firsts]
    return tuple(split(node, x, axis, lengths))


def _has_element(node: Node) -> bool:
    return node.value(0) is not None and node.value(0) is not _NO_ELEMENT


def _element(node: Node) -> list[Value]:
    if not _has_element(node):
        raise ValueError("the optional is empty")
    return [node.inputs[0]]


CONVERTERS = {
    "ConcatFromSequence": Converter(_join, "axis new_axis"),
    "Optional": Converter(lambda node: node.value(0) if _has_element(node) else _NO_ELEMENT, "type"),
    "OptionalGetElement": Converter(_element),
    "OptionalHasElement": Converter(lambda node: as_constant(np.array(_has_element(node)))),
    "SequenceAt": Converter(_item),
    "SequenceConstruct": Converter(lambda node: tuple(node.inputs)),
    "SequenceEmpty": Converter(lambda _: (), "dtype"),
    "SequenceErase": Converter(_erase),
    "SequenceInsert": Converter(_insert),
    "SequenceLength": Converter(lambda node: from_extents(_length(node.inputs[0]))),
    "SplitToSequence": Converter(_split, "axis keepdims"),
}
