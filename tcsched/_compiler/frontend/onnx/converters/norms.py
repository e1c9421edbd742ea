"""Normalisations, with onnxruntime's fused ones."""

import functools

from tvm import relax, tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.indexing import require_within
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.extents import Value
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of, in_float32
from tcsched._compiler.frontend.ops import arithmetic, indexing, norms
from tcsched._compiler.frontend.ops.compute import clamped, compute
from tcsched._compiler.frontend.ops.reductions import reduce
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def _batch_norm(node: Node) -> list[Expr]:
    x, scale, bias, mean, variance = node.tensors()
    epsilon, momentum = node.attributes["epsilon"], node.attributes["momentum"]
    if not node.attributes.get("training_mode"):
        return [norms.batch_norm(x, scale, bias, mean, variance, epsilon)]
    axes = [axis for axis in range(x.ty.ndim) if axis != 1]
    seen = [reshape(node, each, dims_of(mean)) for each in norms.moments(x, axes)]
    running = [
        as_dtype(as_dtype(old, dtype_of(new)) * like(new, momentum) + new * like(new, 1 - momentum), dtype_of(old))
        for old, new in zip((mean, variance), seen, strict=True)
    ]
    return [norms.batch_norm(x, scale, bias, seen[0], seen[1], epsilon), *running]


def _statistics(node: Node, x: Expr, axis: int) -> list[Expr | None]:
    """The mean and the inverse deviation, which are float32 whatever the input is."""
    if not (node.uses(1) or node.uses(2)):
        return [None, None]
    statistics = norms.mean_and_inverse_deviation(x, range(axis, x.ty.ndim), node.attributes["epsilon"])
    return [as_dtype(each, "float32") for each in statistics]


def _layer_norm(node: Node) -> list[Expr | None]:
    x, scale, bias = map(node.tensor, range(3))
    axis = axis_of(node.attributes["axis"], x.ty.ndim)
    result = norms.layer_norm(x, axis, scale, bias, node.attributes["epsilon"])
    return [as_dtype(result, dtype_of(scale)), *_statistics(node, x, axis)]


def _rms_norm(node: Node) -> Expr:
    x, scale = node.tensors()
    axis, dtype = axis_of(node.attributes["axis"], x.ty.ndim), dtype_of(scale)
    x = x if dtype_of(x) == dtype else widened(x)
    return as_dtype(norms.rms_norm(x, axis, scale, node.attributes["epsilon"]), dtype)


def _group_norm(node: Node) -> Expr:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    x, scale, bias = node.tensors()
    channels = dims_of(x)[1]
    groups: Dim = node.attributes.get("num_groups", channels)
    if not isinstance(channels, int) or channels % groups:
        raise ValueError(f"its channels must be a fixed multiple of its {groups} groups")
    if dims_of(scale) == [groups] != [channels]:
        scale, bias = (emit(op.repeat(each, channels // groups, 0)) for each in (scale, bias))
    return norms.group_norm(x, groups, scale, bias, node.attributes["epsilon"])


@in_float32
def _mean_variance_norm(node: Node) -> Expr:
    x = node.tensor(0)
    mean, variance = norms.moments(x, node.attributes["axes"] or range(x.ty.ndim))
    return (x - mean) / (op.sqrt(variance) + like(x, node.attributes.get("epsilon", 1e-9)))


@in_float32
def _lp_norm(node: Node) -> Expr:
    """The input is first divided by its peak, so that the squares neither overflow nor vanish."""
    x, is_euclidean = node.tensor(0), {1: False, 2: True}[node.attributes["p"]]
    axes, zero, one = [axis_of(node.attributes["axis"], x.ty.ndim)], like(x, 0), like(x, 1)
    peak = reduce("max", emit(op.abs(x)), axes, keep=True)
    x = emit(x / op.where(op.logical_and(op.greater(peak, zero), op.isfinite(peak)), peak, one))
    total = reduce("sum", emit(x * x if is_euclidean else op.abs(x)), axes, keep=True)
    return x / op.where(op.equal(total, zero), one, op.sqrt(total) if is_euclidean else total)


@in_float32
def _local_response_norm(node: Node) -> Expr:
    x, size = node.tensor(0), node.attributes["size"]
    shape = dims_of(x)

    def square(index: list[PrimExpr], x: Tensor) -> PrimExpr:
        channel = index[1] + index[-1] - (size - 1) // 2
        value = x(index[0], clamped(channel, shape[1]), *index[2:-1])
        return tirx.Select(tirx.all(channel >= 0, channel < shape[1]), value * value, tirx.const(0, x.dtype))

    squares = compute("neighbours_squares", shape, square, x, over=[size])
    base = emit(squares * like(x, node.attributes["alpha"] / size) + like(x, node.attributes["bias"]))
    return x / arithmetic.power(base, like(x, node.attributes["beta"]))


def _skip_sum(node: Node, bias: Expr | None) -> Expr:
    """In the model's dtype, as before onnxruntime fused it, so that both additions join the GEMM before them."""
    x = node.tensor(0) if bias is None else node.tensor(0) + bias
    return emit(op.add(*node.broadcastable(x, node.tensor(1))))


def _skip_layer_norm(node: Node) -> list[Expr | None]:
    x = _skip_sum(node, node.tensor(4))
    result = norms.layer_norm(x, -1, node.tensor(2), node.tensor(3), node.attributes["epsilon"])
    return [result, *_statistics(node, x, x.ty.ndim - 1), x]


def _skip_rms_norm(node: Node) -> list[Expr | None]:
    x = _skip_sum(node, node.tensor(3))
    return [norms.rms_norm(x, -1, node.tensor(2), node.attributes["epsilon"]), None, None, x]


def _embed_layer_norm(node: Node) -> list[Value]:
    words, segments, word_table, position_table, segment_table, scale, bias, mask, places = map(node.tensor, range(9))
    batch, length = dims_of(words)
    places = emit(op.arange(0, length, 1, "int64")) if places is None else places
    require_within(node, places, dims_of(position_table)[0])
    lookups = ((word_table, words), (position_table, places), (segment_table, segments))
    rows = [widened(indexing.index(table, [ids], from_end=False)) for table, ids in lookups if ids is not None]
    total, dtype = emit(functools.reduce(op.add, node.broadcastable(*rows))), dtype_of(word_table)
    result = norms.layer_norm(total, -1, scale, bias, node.attributes["epsilon"])
    if mask is None:
        lengths = expanded(relax.const(0, "int32"), [batch])
    else:
        lengths = reduce("sum", as_dtype(op.equal(mask, like(mask, 1)), "int32"), [1])
    return [as_dtype(result, dtype), lengths, as_dtype(total, dtype)]


_FUSED = {"epsilon": 1e-12}

# Statistics are kept in float32 or better, so `stash_type` could ask only for less.
CONVERTERS = {
    "BatchNormalization": Converter(_batch_norm, "epsilon momentum training_mode"),
    "GroupNormalization": Converter(_group_norm, "epsilon num_groups stash_type"),
    "InstanceNormalization": Converter(_group_norm, "epsilon"),
    "LRN": Converter(_local_response_norm, "alpha beta bias size"),
    "LayerNormalization": Converter(_layer_norm, "axis epsilon stash_type"),
    "LpNormalization": Converter(_lp_norm, "axis p"),
    "MeanVarianceNormalization": Converter(_mean_variance_norm, "axes epsilon"),
    "RMSNormalization": Converter(_rms_norm, "axis epsilon stash_type"),
    "SimplifiedLayerNormalization": Converter(
        _rms_norm, "axis epsilon stash_type", inputs=(0, 1), defaults={"axis": -1, "epsilon": 1e-5}
    ),
    "com.microsoft.EmbedLayerNormalization": Converter(_embed_layer_norm, "epsilon mask_index_type", range(9), _FUSED),
    "com.microsoft.SkipLayerNormalization": Converter(_skip_layer_norm, "epsilon", range(5), _FUSED),
    "com.microsoft.SkipSimplifiedLayerNormalization": Converter(_skip_rms_norm, "epsilon", range(4), _FUSED),
}
