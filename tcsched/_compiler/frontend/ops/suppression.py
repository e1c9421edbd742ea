"""Non-maximum suppression. A kernel fills a list for each class of each image, and the lists are then joined."""

from tvm import relax, tirx
from tvm.relax import op

from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.reductions import reduce, scan
from tcsched._compiler.frontend.ops.selection import read_length
from tcsched._compiler.frontend.ops.slicing import slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, positions, reshaped, scalar, widened
from tcsched._compiler.frontend.values import current_builder, emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_one, is_tensor, size_of
from tcsched._compiler.graph.extra_operators import NON_MAX_SUPPRESSION, call_extra
from tcsched._tvm.aliases import Dim, Expr


def as_float32(x: Expr) -> Expr:
    """Boxes, scores or a threshold. Nothing is narrowed."""
    if dtype_of(x := widened(x)) != "float32":
        raise ValueError(f"it takes float32, float16 or bfloat16, not {dtype_of(x)}")
    return x


def suppress(
    corners: Expr, scores: Expr, limit: Expr | Dim, iou_threshold: Expr, score_threshold: Expr | None = None
) -> tuple[Expr, Expr]:
    """For each box that is kept: the number of its list, which is image × classes + class, and its own number.

    `corners` is [images, boxes, 4], with the lower corner first, and `scores` is [images, classes, boxes]. A list holds
    up to `limit` boxes, by falling score. The tensors among the other arguments have no axes.
    """
    images, classes, boxes = dims_of(scores)
    lists, capacity = size_of([images, classes]), boxes
    if isinstance(limit, int) or not is_tensor(limit):
        capacity = current_builder().relations.simplified(tirx.min(as_index(boxes), tirx.max(as_index(limit), 0)))
        limit = scalar(limit, "int64")
    thresholds = [iou_threshold, iou_threshold if score_threshold is None else score_threshold]
    types = relax.TensorType([lists, capacity], "int32"), relax.TensorType([lists], "int64")
    args = [corners, scores, limit, *thresholds, score_threshold is not None]
    results = emit(call_extra(NON_MAX_SUPPRESSION, args, *types))
    most = size_of([lists, capacity])
    selected, counts = reshaped(results[0], [most]), emit(results[1])
    if is_one(lists):
        total = read_length(counts, most)
        return expanded(scalar(0, "int64"), [total]), as_dtype(slice_at(selected, 0, 0, total), "int64")
    ends = scan("cumsum", counts, 0)
    total = read_length(reduce("sum", counts, [0]), most)
    rows = positions([total], 0)
    owners = emit(call_extra("searchsorted", [ends, rows, True], rows.ty))
    ranks = rows - op.take(ends - counts, owners, 0, mode="clip")
    return owners, as_dtype(op.take(selected, owners * scalar(capacity, "int64") + ranks, 0, mode="clip"), "int64")
