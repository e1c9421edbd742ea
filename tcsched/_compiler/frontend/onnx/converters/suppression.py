"""NonMaxSuppression, with onnxruntime's order and arithmetic."""

import numpy as np
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.slicing import concatenate, slice_at
from tcsched._compiler.frontend.ops.suppression import as_float32, suppress
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, reshaped, scalar
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import as_constant, dims_of, is_constant, size_of
from tcsched._tvm.aliases import Dim, Expr


def _non_max_suppression(node: Node) -> Expr:
    boxes, scores = (as_float32(node.tensor(index)) for index in (0, 1))
    if boxes.ty.ndim != 3 or scores.ty.ndim != 3:
        raise ValueError(
            "it takes boxes of the shape [batch, boxes, 4] and scores of the shape [batch, classes, boxes]"
        )
    images, classes, count = dims_of(scores)
    corners = _corners(node.fitted(boxes, [images, count, 4]), node.attributes["center_point_box"])
    limit, iou_threshold, score_threshold = _limit(node), _iou_threshold(node), _number(node, 4)
    if (isinstance(limit, int) and limit <= 0) or same_extent(size_of(dims_of(scores)), 0):
        return as_constant(np.zeros((0, 3), np.int64))
    score_threshold = None if score_threshold is None else as_float32(score_threshold)
    lists, kept = suppress(corners, scores, limit, iou_threshold, score_threshold)
    divisor = scalar(classes, "int64")
    columns = op.floor_divide(lists, divisor), op.floor_mod(lists, divisor), kept
    return concatenate([reshaped(each, [*dims_of(kept), 1]) for each in columns], 1)


def _corners(boxes: Expr, center_point_box: int) -> Expr:
    """A box is any two opposite corners, or a centre and a size. One of negative size overlaps nothing."""
    first, second = (slice_at(boxes, 2, start, 2) for start in (0, 2))
    if center_point_box == 0:
        return concatenate([emit(op.minimum(first, second)), emit(op.maximum(first, second))], 2)
    if center_point_box != 1:
        raise ValueError(f"center_point_box must be 0 or 1, not {center_point_box}")
    half = emit(second * like(second, 0.5))
    return concatenate([emit(first - half), emit(first + half)], 2)


def _number(node: Node, index: int) -> Expr | None:
    """An optional input, with no axes. As in ONNX's reference, an empty tensor counts as left out."""
    given = node.tensor(index)
    return None if given is None or same_extent(size_of(dims_of(given)), 0) else reshape(node, given, [])


def _limit(node: Node) -> Expr | Dim:
    if (known := node.integers(2)) is not None and len(known) == 1:
        return known[0]
    return 0 if (given := _number(node, 2)) is None else as_dtype(given, "int64")


def _iou_threshold(node: Node) -> Expr:
    if (given := _number(node, 3)) is None:
        return scalar(0, "float32")
    threshold = as_float32(given)
    if is_constant(given):
        is_valid = as_constant(np.array(0 <= given.value.numpy() <= 1))
    else:
        is_valid = op.logical_and(
            op.less_equal(like(threshold, 0), threshold), op.less_equal(threshold, like(threshold, 1))
        )
    require(is_valid, "has an iou_threshold that is not from 0 to 1")
    return threshold


CONVERTERS = {"NonMaxSuppression": Converter(_non_max_suppression, "center_point_box")}
