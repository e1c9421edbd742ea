"""Sequences and optionals, which exist only while importing: a sequence is a tuple of values."""

import numpy as np

from tcsched._compiler.frontend.limits import require_few_parts
from tcsched._compiler.frontend.onnx.converters.shapes import concatenate, reshape
from tcsched._compiler.frontend.onnx.converters.slicing import split
from tcsched._compiler.frontend.onnx.extents import Value, from_extents, shape_of_value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import as_constant, is_static

_NO_ELEMENT = object()


def _position(node: Node, index: int, default: int, *, beyond: int = 0) -> int:
    (position,) = node.argument("position", index) or [default]
    length = len(node.inputs[0])
    if not isinstance(position, int) or not -length <= position < length + beyond:
        raise ValueError(f"there is no position {position} in a sequence of {length}")
    return position + length if position < 0 else position


def _insert(node: Node) -> tuple[Value, ...]:
    items, position = node.inputs[0], _position(node, 2, len(node.inputs[0]), beyond=1)
    return (*items[:position], node.inputs[1], *items[position:])


def _erase(node: Node) -> tuple[Value, ...]:
    items, position = node.inputs[0], _position(node, 1, -1)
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
        raise ValueError(f"it is unrolled along axis {axis}, so that axis must be fixed")
    require_few_parts(count)
    return [reshape(node, part, shape) for part in split(node, value, axis, [1] * count)]


def _join(node: Node) -> Value:
    return (stack if node.attributes["new_axis"] else concatenate)(node, list(node.inputs[0]), node.attributes["axis"])


def _split(node: Node) -> tuple[Value, ...]:
    x, axis, lengths = node.inputs[0], node.attributes["axis"], node.argument("split", 1)
    if lengths is None and not node.attributes["keepdims"]:
        return tuple(unstack(node, x, axis))
    if lengths is None or not shape_of_value(node.inputs[1]):
        extent, (length,) = shape_of_value(x)[axis], lengths or [1]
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
    "SequenceAt": Converter(lambda node: node.inputs[0][_position(node, 1, 0)]),
    "SequenceConstruct": Converter(lambda node: tuple(node.inputs)),
    "SequenceEmpty": Converter(lambda _: (), "dtype"),
    "SequenceErase": Converter(_erase),
    "SequenceInsert": Converter(_insert),
    "SequenceLength": Converter(lambda node: from_extents(len(node.inputs[0]))),
    "SplitToSequence": Converter(_split, "axis keepdims"),
}
