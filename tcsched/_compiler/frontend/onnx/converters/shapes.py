"""Operators that read a shape, or give a tensor's elements another one."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from tcsched._compiler.frontend.limits import require_few_parts
from tcsched._compiler.frontend.onnx.arithmetic import as_extents, with_common_divisor
from tcsched._compiler.frontend.onnx.extents import (
    MOST_ELEMENTS,
    Extents,
    Value,
    as_tensor,
    dtype_of_value,
    from_extents,
    is_small,
    moved,
    shape_of_value,
)
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.onnx.squeeze import whether_one
from tcsched._compiler.frontend.ops.slicing import tile
from tcsched._compiler.frontend.ops.tensors import broadcast_shape, checked_shape, expanded, like, reshaped, unstretched
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import (
    array_in,
    as_constant,
    dims_of,
    is_constant,
    is_large,
    is_one,
    is_static,
    same_shape,
    simplified,
    size_of,
)
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._tvm.aliases import Dim, Expr


def _shape(node: Node) -> Value:
    return from_extents(shape_of_value(node.inputs[0])[node.attributes.get("start") : node.attributes.get("end")])


def reshape(node: Node, value: Value, shape: Sequence[Dim]) -> Value:
    """The shape is taken as it is, and must have as many elements."""
    sizes = [size_of(shape_of_value(value)), size_of(shape)]
    if is_static(sizes) and sizes[0] != sizes[1]:
        raise ValueError(f"its {sizes[0]} elements do not fill the shape {list(shape)}")
    if is_static(shape) and not math.prod(shape) and _is(sizes[0], 0):
        return as_constant(np.zeros(shape, dtype_of_value(value)))
    if is_static(shape) and (known := moved(value, lambda array: array.reshape(shape))) is not None:
        return known
    x = as_tensor(value)
    own, wanted = map(size_of, _cancelled(dims_of(x), shape))
    if not same_extent(own, wanted) and not same_extent(size_of(dims_of(x)), size_of(shape)):
        node.relations.equate(own, wanted)
        x = node.fitted(reshaped(x, [size_of(dims_of(x))]), [size_of(shape)])
    return reshaped(x, shape)


def _is(extent: Dim, number: int) -> bool:
    return isinstance(extent, int) and extent == number


def _reshape(node: Node) -> Value:
    own, target = shape_of_value(node.inputs[0]), node.integers(1)
    if target is None:
        return reshape(node, node.inputs[0], node.read_back(_target_on_device(node, own)))
    if not node.attributes.get("allowzero"):
        target = [own[axis] if _is(extent, 0) else extent for axis, extent in enumerate(target)]
    if any(_is(extent, -1) for extent in target):
        above, below = _cancelled(own, [extent for extent in target if not _is(extent, -1)])
        for divisor in below:
            node.relations.require_not_negative(divisor - 1)
        target = [simplified(math.prod(above) // math.prod(below)) if _is(one, -1) else one for one in target]
    return reshape(node, node.inputs[0], target)


def _target_on_device(node: Node, own: list[Dim]) -> Expr:
    target = node.tensor(1)
    (rank,) = dims_of(target)
    require_few_parts(rank)
    if not node.attributes.get("allowzero"):
        copied = as_tensor(from_extents((own + [0] * rank)[:rank]))
        target = emit(op.where(op.equal(target, like(target, 0)), copied, target))
    rest = as_tensor(from_extents(size_of(own))) / op.maximum(op.abs(op.prod(target)), like(target, 1))
    return op.where(op.less(target, like(target, 0)), rest, target)


def _cancelled(first: Sequence[Dim], second: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """The factors of two products, less those that they share. TVM's simplifier cancels only some of them."""
    above, below = [factor for extent in first for factor in _factors(extent)], []
    for factor in (factor for extent in second for factor in _factors(extent)):
        twins = [index for index, other in enumerate(above) if same_extent(factor, other)]
        if twins:
            del above[twins[0]]
        else:
            below.append(factor)
    return above, below


def _factors(extent: Dim) -> list[Dim]:
    return [*_factors(extent.a), *_factors(extent.b)] if isinstance(extent, tirx.Mul) else [simplified(extent)]


def _flatten(node: Node) -> Value:
    shape, axis = shape_of_value(node.inputs[0]), node.attributes["axis"]
    axis = axis if axis == len(shape) else axis_of(axis, len(shape))
    return reshape(node, node.inputs[0], [size_of(shape[:axis]), size_of(shape[axis:])])


def _squeeze(node: Node) -> Value:
    shape, axes = shape_of_value(node.inputs[0]), node.argument("axes", 1)
    if not axes:
        are_one = list(map(whether_one, shape))
        if not all(isinstance(each, bool) for each in are_one):
            raise ValueError("its axes are an empty tensor, so its rank would depend on whether a dynamic axis is 1")
        axes = [axis for axis, is_dropped in enumerate(are_one) if is_dropped]
    axes = [axis_of(axis, len(shape)) for axis in axes]
    return reshape(node, node.inputs[0], [extent for axis, extent in enumerate(shape) if axis not in axes])


def _unsqueeze(node: Node) -> Value:
    shape, axes = shape_of_value(node.inputs[0]), node.argument("axes", 1) or []
    rank = len(shape) + len(axes)
    for axis in sorted(axis_of(axis, rank) for axis in axes):
        shape.insert(axis, 1)
    return reshape(node, node.inputs[0], shape)


def _transpose(node: Node) -> Value:
    x, rank = node.inputs[0], len(shape_of_value(node.inputs[0]))
    order = list(node.attributes.get("perm") or reversed(range(rank)))
    known = None if is_large(x) else moved(x, lambda array: array.transpose(order))
    return x if rank < 2 else op.permute_dims(x, order) if known is None else known


def _stays_small(value: Value, shape: Sequence[Dim]) -> bool:
    return is_small(value) and is_static(shape) and math.prod(shape) <= MOST_ELEMENTS


def _expand(node: Node) -> Value:
    x, target = node.inputs[0], node.integers(1)
    own = shape_of_value(x)
    asked = node.extents(1)
    if target is None:
        # An extent that is read back may be 1, so it counts only where the tensor's own is.
        padded = [1] * len(asked) + own
        target = [extent if is_one(padded[axis]) else 1 for axis, extent in enumerate(asked, -len(asked))]
    shape = broadcast_shape([own, [1 if _is(extent, -1) else extent for extent in target]])
    for extent, wanted in zip(reversed(target), reversed(shape), strict=False):
        if not (is_one(extent) or _is(extent, -1)):
            node.relations.equate(extent, wanted)
    if _stays_small(x, shape):
        return moved(x, lambda array: np.broadcast_to(array, shape))
    x = node.fitted(node.tensor(0), unstretched(own, shape))
    return expanded(_not_stretched(x, asked), shape)


def _not_stretched(x: Expr, asked: list[Dim]) -> Expr:
    """A dynamic axis keeps its size, so where no relation says so, the model checks that no more is asked of it."""
    own, checked = dims_of(x), dims_of(x)
    for axis in range(-min(len(own), len(asked)), 0):
        if not isinstance(own[axis], int) and not is_static([asked[axis]]) and not same_extent(own[axis], asked[axis]):
            checked[axis] = own[axis] + te.max(asked[axis] - own[axis], 0)
    return x if same_shape(own, checked) else reshaped(checked_shape(x, checked), own)


def _tile(node: Node) -> Value:
    own, counts = shape_of_value(node.inputs[0]), node.extents(1)
    shape = [simplified(extent * count) for extent, count in zip(own, counts, strict=True)]
    if _stays_small(node.inputs[0], shape):
        return moved(node.inputs[0], lambda array: np.tile(array, counts))
    return tile(node.tensor(0), counts)


def concatenate(node: Node, values: Sequence[Value], axis: int) -> Value:
    """Exporters join an empty tensor of any rank to a KV cache, so empty ones are left out first."""
    parts = [value for value in values if not _is(size_of(shape_of_value(value)), 0)] or list(values)
    shape = shape_of_value(parts[0])
    axis = axis_of(axis, len(shape))
    if len(parts) == 1:
        return parts[0]
    size = sum(size_of(shape_of_value(part)) for part in parts)
    if all(map(is_constant, parts)) and size <= MOST_COMPUTED_ELEMENTS:
        return as_constant(np.concatenate([array_in(part) for part in parts], axis))
    known = [extents for part in parts if is_small(part) and (extents := as_extents(part)) is not None]
    if len(known) == len(parts):
        require_few_parts(size)
        known = with_common_divisor(known)
        return Extents(np.concatenate([part.values for part in known], axis), known[0].dtype, known[0].divisor)
    tensors = list(map(as_tensor, parts))
    return op.concat([node.fitted(x, [*shape[:axis], dims_of(x)[axis], *shape[axis + 1 :]]) for x in tensors], axis)


def _space_to_depth(node: Node) -> Expr:
    x, block = node.tensor(0), node.attributes["blocksize"]
    batch, channels, height, width = dims_of(x)
    order = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}[node.attributes.get("mode", "DCR")]
    blocks = reshape(node, x, [batch, channels, height // block, block, width // block, block])
    shape = [batch, channels * block * block, height // block, width // block]
    return reshape(node, emit(op.permute_dims(blocks, order)), shape)


def _depth_to_space(node: Node) -> Expr:
    x, block = node.tensor(0), node.attributes["blocksize"]
    batch, depth, height, width = dims_of(x)
    channels = simplified(depth // block**2)
    parts, order = {
        "DCR": ([block, block, channels], [0, 3, 4, 1, 5, 2]),
        "CRD": ([channels, block, block], [0, 1, 4, 2, 5, 3]),
    }[node.attributes.get("mode", "DCR")]
    blocks = emit(op.permute_dims(reshape(node, x, [batch, *parts, height, width]), order))
    return reshape(node, blocks, [batch, channels, height * block, width * block])


def _dropout(node: Node) -> list[Value]:
    ratio, training = node.array(1), node.array(2)
    if node.value(2) is not None and (training is None or training) and (ratio is None or ratio):
        raise ValueError("it draws random numbers in training mode. Export the model in evaluation mode")
    x = node.tensor(0)
    kept = like(x, 1) if node.opset < 10 else as_constant(np.array(True))
    return [x, expanded(kept, dims_of(x)) if node.uses(1) else None]


CONVERTERS = {
    "Concat": Converter(lambda node: concatenate(node, node.inputs, node.attributes["axis"]), "axis"),
    "DepthToSpace": Converter(_depth_to_space, "blocksize mode"),
    "Dropout": Converter(_dropout, "ratio seed"),
    "Expand": Converter(_expand),
    "Flatten": Converter(_flatten, "axis"),
    "Identity": Converter(lambda node: [node.inputs[0]]),
    "Reshape": Converter(_reshape, "allowzero"),
    "Shape": Converter(_shape, "start end"),
    "Size": Converter(lambda node: from_extents(size_of(shape_of_value(node.inputs[0])))),
    "SpaceToDepth": Converter(_space_to_depth, "blocksize mode"),
    "Squeeze": Converter(_squeeze, "axes"),
    "Tile": Converter(_tile),
    "Transpose": Converter(_transpose, "perm"),
    "Unsqueeze": Converter(_unsqueeze, "axes"),
}
