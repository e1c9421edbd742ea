"""Moving a transpose past an operator that names its axes.

Throughout, the operator reads `permute_dims(source, axes)`, so what it calls axis i is the source's `axes[i]`.
"""

from collections.abc import Sequence

from tvm import relax

from tcsched._compiler.graph import extra_operators
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_tensor, op_name, rebuilt, shape_of
from tcsched._compiler.graph.layouts import channels_first, inverse, permuted
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr

_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2, 3))
_RESIZES = ("image.resize2d", "image.resize3d")
_CHANNEL_NORMS = ("nn.group_norm", "nn.instance_norm")
_ROW_NORMS = ("nn.layer_norm", "nn.rms_norm")
_ROW_SCANS = ("nn.softmax", "nn.log_softmax", "cumsum", "cumprod")
_REDUCTIONS = ("mean", "sum", "max", "min", "prod", "variance", "std", "argmax", "argmin")
_PER_CHANNEL = ("quantize", "dequantize", "nn.prelu")

ON_IMAGES = (*_POOLS, *extra_operators.POOLS, *_RESIZES, *_CHANNEL_NORMS)
ALONG_ROWS = (*_ROW_NORMS, *_ROW_SCANS)
# These are no worse off for reading the source, whatever the transpose was for.
IN_ANY_LAYOUT = (*ON_IMAGES, *_REDUCTIONS, *_PER_CHANNEL, "nn.pad")


def past_operator(
    graph: Graph, call: Expr, source: Expr, axes: list[int], *, only_if_rows_are_last: bool = False
) -> Expr | None:
    name, attrs = op_name(call), call.attrs
    if name in _REDUCTIONS:
        return _reduction(call, source, axes)
    if name == "take":
        return _take(call, source, axes)
    if only_if_rows_are_last:
        rows = list(attrs.axes) if name in _ROW_NORMS else [attrs.axis]
        if None in rows or min(axes[int(axis)] for axis in rows) != len(axes) - len(rows):
            return None
    moved = _of_the_same_rank(graph, call, source, axes)
    return None if moved is None else relax.op.permute_dims(moved, axes)


def _of_the_same_rank(graph: Graph, call: Expr, source: Expr, axes: list[int]) -> Expr | None:
    name, attrs, args = op_name(call), call.attrs, [source, *call.args[1:]]
    order = inverse(axes)
    if name in _POOLS or name in _RESIZES:
        layout = "".join(attrs.layout[axis] for axis in order)
        if layout not in ("NWC", "NHWC", "NDHWC") or getattr(attrs, "out_layout", attrs.layout) != attrs.layout:
            return None
        return rebuilt(call, args, layout=layout, **({"out_layout": layout} if name in _POOLS else {}))
    if name in extra_operators.POOLS and axes == channels_first(len(axes)):
        windows = [call.args[1].fields[axis] for axis in order]
        own = [permuted(graph, arg, order) if is_tensor(arg) else arg for arg in call.args[2:]]
        result = relax.TensorType([dims_of(call)[axis] for axis in order], dtype_of(call))
        return extra_operators.call_extra(name, [source, windows, *own], result)
    if name in _CHANNEL_NORMS:
        return _channel_norm(call, source, axes)
    if name in _ROW_NORMS:
        return _row_norm(graph, call, source, axes)
    if name in (*_PER_CHANNEL, *_ROW_SCANS, "flip", "repeat"):
        return None if attrs.axis is None else rebuilt(call, args, axis=axes[attrs.axis])
    if name == "nn.pad":
        return rebuilt(call, args, pad_width=[attrs.pad_width[2 * axis + side] for axis in order for side in (0, 1)])
    if name == "strided_slice" and isinstance(sliced := graph.value(args[1]), relax.Tuple):
        along = relax.Tuple([relax.prim_value(axes[axis.value]) for axis in sliced.fields])
        return rebuilt(call, [source, along, *args[2:]])
    if name == "tile" and len(attrs.repeats) <= len(axes):
        repeats = [1] * (len(axes) - len(attrs.repeats)) + list(attrs.repeats)
        return relax.op.tile(source, [repeats[axis] for axis in order])
    if name == "broadcast_to" and (shape := shape_of(call)) and len(shape) == len(axes):
        return relax.op.broadcast_to(source, [shape[axis] for axis in order])
    return None


def _channel_norm(call: Expr, source: Expr, axes: list[int]) -> Expr | None:
    """An instance norm becomes a group norm with a group for each channel."""
    attrs, last, shape = call.attrs, len(axes) - 1, shape_of(call)
    spatial = sorted(axes[int(axis)] for axis in attrs.axes)
    if shape is None or axes[attrs.channel_axis] != last or spatial != list(range(1, last)):
        return None
    groups = attrs.num_groups if op_name(call) == "nn.group_norm" else shape[attrs.channel_axis]
    if not isinstance(groups, int):
        return None
    options = attrs.epsilon, attrs.center, attrs.scale
    return relax.op.nn.group_norm(source, *call.args[1:], groups, last, spatial, *options)


def _row_norm(graph: Graph, call: Expr, source: Expr, axes: list[int]) -> Expr:
    rows = [axes[int(axis)] for axis in call.attrs.axes]
    order = [rows.index(axis) for axis in sorted(rows)]
    return rebuilt(call, [source, *(permuted(graph, weight, order) for weight in call.args[1:])], axes=sorted(rows))


def _reduction(call: Expr, source: Expr, axes: list[int]) -> Expr | None:
    attrs = call.attrs
    if attrs.axis is None:
        return None
    has_one_axis = isinstance(attrs.axis, int)
    reduced = sorted(axes[int(axis)] for axis in ([attrs.axis] if has_one_axis else attrs.axis))
    moved = rebuilt(call, [source], axis=reduced[0] if has_one_axis else reduced)
    return relax.op.permute_dims(moved, _ranks([axis for axis in axes if attrs.keepdims or axis not in reduced]))


def _take(call: Expr, source: Expr, axes: list[int]) -> Expr | None:
    """The indices' axes stand in for the one that they index."""
    if call.attrs.axis is None:
        return None
    indexed, rank = axes[call.attrs.axis], call.ty.ndim - len(axes) + 1
    result = [(axis, part) for axis in axes for part in range(rank if axis == indexed else 1)]
    return relax.op.permute_dims(rebuilt(call, [source, call.args[1]], axis=indexed), _ranks(result))


def _ranks(keys: Sequence[int] | Sequence[tuple[int, int]]) -> list[int]:
    return inverse(sorted(range(len(keys)), key=keys.__getitem__))


def past_split(graph: Graph, part: Expr, source: Expr, axes: list[int]) -> Expr | None:
    """One part of a split, as a slice of the source."""
    split = graph.value(part.tuple_value)
    if shape_of(split.args[0]) is None:
        return None
    axis = split.attrs.axis
    start = sum(earlier.shape.values[axis] for earlier in list(split.ty.fields)[: part.index])
    end = start + dims_of(part)[axis]
    sliced = relax.op.strided_slice(source, [axes[axis]], [start], [end], assume_inbound=True)
    return relax.op.permute_dims(sliced, axes)
