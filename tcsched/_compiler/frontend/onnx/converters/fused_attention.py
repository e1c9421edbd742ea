"""The attention operators that onnxruntime's optimizer and model builder write."""

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.attention import (
    after_past,
    attend,
    by_sequence,
    join_heads,
    key_positions,
    rotated,
    rows_at,
    split_heads,
)
from tcsched._compiler.frontend.onnx.converters.matmul import matmul
from tcsched._compiler.frontend.onnx.converters.quantized import real_product
from tcsched._compiler.frontend.onnx.converters.sequences import stack, unstack
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.converters.slicing import split
from tcsched._compiler.frontend.onnx.extents import as_tensor, from_extents
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.norms import rms_norm
from tcsched._compiler.frontend.ops.state import is_state, write_run
from tcsched._compiler.frontend.ops.tensors import like, positions
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, is_one, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor
from tcsched._workloads.records import MAX_EXTENT

_LOWEST = float(np.finfo(np.float32).min)


def _padding_bias(node: Node, mask: Expr | None, key: Expr) -> Expr | None:
    """onnxruntime adds a large negative number to the scores of padding, rather than hiding it."""
    if mask is None:
        return None
    shape, batch = dims_of(mask), dims_of(key)[0]
    if len(shape) == 1 and same_extent(shape[0], 2 * batch):
        ends, starts = (by_sequence(each) for each in split(node, mask, 0, [batch, batch]))
        places = key_positions(key)
        is_token = op.logical_and(op.less(places, ends), op.greater_equal(places, starts))
    elif len(shape) == 1:
        is_token = op.less(key_positions(key), by_sequence(node.fitted(mask, [batch])))
    elif len(shape) == 2 and is_one(shape[1]):
        return None  # it is the same for every key
    elif len(shape) <= 3:
        mask = reshape(node, mask, [shape[0], *[1] * (4 - len(shape)), *shape[1:]])
        is_token = op.greater(mask, like(mask, 0))
    else:
        raise ValueError("its mask has four axes")
    return op.where(is_token, relax.const(0, "float32"), relax.const(node.attributes["mask_filter_value"], "float32"))


def _masked_attention(node: Node, query: Expr, key: Expr, value: Expr, mask: Expr, bias: Expr, past: Expr) -> Expr:
    first, ahead = 0 if past is None else dims_of(past)[2], 0 if node.attributes["unidirectional"] else -1
    if not ahead:
        key = node.fitted(key, [*dims_of(key)[:2], first + dims_of(query)[2], dims_of(key)[3]])
    padding = _padding_bias(node, mask, key)
    if not ahead and (bias is not None or (padding is not None and node.attributes["mask_filter_value"] <= _LOWEST)):
        padding, ahead = _with_lowest_future(padding, query, key, first), -1
    attention = attend(node, query, key, value, [padding, bias], first=first, ahead=ahead)
    return join_heads(node, emit(attention.as_call()))


def _with_lowest_future(padding: Expr | None, query: Expr, key: Expr, first: Dim) -> Expr:
    """onnxruntime gives future keys the lowest float32, so a query whose other keys are as low attends to them too."""
    own = positions([1, 1, dims_of(query)[2], 1], 2) + as_tensor(from_extents(first))
    past = relax.const(0, "float32") if padding is None else padding
    return op.where(op.less_equal(key_positions(key), own), past, relax.const(_LOWEST, "float32"))


def _projected_attention(node: Node) -> list[Expr | None]:
    x, weights, bias, mask, past, score_bias = map(node.tensor, range(6))
    projected = matmul(node, x, weights)
    return _packed_attention(node, projected if bias is None else projected + bias, mask, past, score_bias)


def _quantized_attention(node: Node) -> list[Expr | None]:
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = map(node.tensor, range(9))
    projected = real_product(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _packed_attention(node, projected, mask, past, None)


def _packed_attention(node: Node, projected: Expr, mask: Expr, past: Expr, score_bias: Expr) -> list[Expr | None]:
    """The queries, keys and values lie side by side in `projected`."""
    projected = emit(projected)
    widths = node.attributes.get("qkv_hidden_sizes") or [dims_of(projected)[2] // 3] * 3
    heads = node.attributes["num_heads"]
    query, key, value = (split_heads(node, each, heads) for each in split(node, projected, 2, widths))
    past_key, past_value = (None, None) if past is None else unstack(node, past, 0)
    key, value = after_past(node, past_key, key), after_past(node, past_value, value)
    result = _masked_attention(node, query, key, value, mask, score_bias, past_key)
    return [result, stack(node, [key, value], 0) if node.uses(1) else None]


def _multi_head_attention(node: Node) -> list[Expr]:
    *given, bias, mask, score_bias, past_key, past_value = map(node.tensor, range(8))
    heads, operands = node.attributes["num_heads"], []
    for x in given:
        if x is not None and x.ty.ndim == 5:  # several operands, packed as [batch, length, heads, operand, width]
            operands += [reshape(node, each, [*dims_of(x)[:2], heads * dims_of(x)[4]]) for each in unstack(node, x, 3)]
        elif x is not None:
            operands.append(x)
    widths = [dims_of(x)[-1] * (heads if x.ty.ndim == 4 else 1) for x in operands]
    biases = [None] * 3 if bias is None else split(node, bias, 0, widths)
    # Keys and values that are split into heads already have been projected before, with their biases.
    query, key, value = (
        x if x.ty.ndim == 4 else split_heads(node, x if own is None else emit(x + own), heads)
        for x, own in zip(operands, biases, strict=True)
    )
    key, value = after_past(node, past_key, key), after_past(node, past_value, value)
    return [_masked_attention(node, query, key, value, mask, score_bias, past_key), key, value]


def _group_query_attention(node: Node) -> list[Expr]:
    """Each sequence has a length of its own, and the cache may have room to spare, so both come from `seqlens_k`."""
    query, key, value, past_key, past_value, last, _, cosines, sines, places, bias = map(node.tensor, range(11))
    attributes = node.attributes
    heads = [attributes[name] for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    operands = [query, key, value]
    if key is None:
        operands = split(node, query, 2, [dims_of(query)[2] // sum(heads) * count for count in heads])
    query, key, value = (split_heads(node, *pair) for pair in zip(operands, heads, strict=True))
    if node.value(14) is not None:
        query, key = (
            rms_norm(x, -1, node.tensor(index), attributes.get(name, attributes["qk_norm_epsilon"]))
            for x, index, name in ((query, 14, "q_norm_epsilon"), (key, 15, "k_norm_epsilon"))
        )
    (batch, _, length, width), pasts = dims_of(query), (past_key, past_value)
    for past in pasts if past_key is not None and isinstance(width, int) else ():
        node.relations.fix(dims_of(past)[3], width)  # onnxruntime-genai's exports only name the head size
    is_in_place = past_key is not None and all(map(is_state, pasts))
    total = dims_of(past_key)[2] if is_in_place else _present_length(node, past_key)
    # A write in place checks for itself, and its error says that the cache is full.
    last = checked_indices(last, MAX_EXTENT if is_in_place else total, from_end=False)
    ends = by_sequence(node.fitted(reshape(node, last, [size_of(dims_of(last))]), [batch]))
    ends = emit(ends + like(ends, 1))
    # A first prompt is padded at its end, so it begins at 0 however short it is.
    first = emit(op.maximum(ends - as_tensor(from_extents(length)), like(ends, 0)))
    if attributes["do_rotary"]:
        counted = positions([1, length], 1) + reshape(node, first, [batch, 1])
        tables = rows_at(node, [cosines, sines], counted if places is None else places)
        interleaved = bool(attributes["rotary_interleaved"])
        query, key = (rotated(node, x, *tables, interleaved=interleaved) for x in (query, key))
    key, value = (
        (_written if is_in_place else _present)(node, past, new, first, total)
        for past, new in zip(pasts, (key, value), strict=True)
    )
    window, masks = attributes["local_window_size"], [op.less(key_positions(key), ends), bias]
    behind, ahead = window - 1 if window > 0 else -1, 0 if attributes["causal"] else -1
    start = 0 if same_extent(total, length) else first  # no sequence is longer than the total
    attention = attend(node, query, key, value, masks, first=start, behind=behind, ahead=ahead)
    return [join_heads(node, emit(attention.as_call())), key, value]


def _present_length(node: Node, past: Expr | None) -> Dim:
    (total,) = node.extents(6)
    return total if past is None else node.relations.simplified(te.max(as_index(total), as_index(dims_of(past)[2])))


def _written(node: Node, past: Expr, new: Expr, first: Expr, total: Dim) -> Expr:
    """As onnxruntime does when past and present share a buffer: the other rows stay as they are."""
    batch, heads, _, width = dims_of(new)
    return write_run(node.fitted(past, [batch, heads, total, width]), new, first, 2)


def _present(node: Node, past: Expr | None, new: Expr, first: Expr, total: Dim) -> Expr:
    """The cache up to each sequence's `first`, then the new keys or values, then zeros."""
    batch, heads, length, width = dims_of(new)
    kept = 0 if past is None else dims_of(past)[2]
    caches = [] if same_extent(kept, 0) else [node.fitted(past, [batch, heads, kept, width])]

    def element(index: list[PrimExpr], new: Tensor, first: Tensor, *caches: Tensor) -> PrimExpr:
        offset, zero = index[2] - first(index[0], 0, 0, 0), tirx.const(0, new.dtype)
        is_new = tirx.all(offset >= 0, offset < length)
        fresh = tirx.Select(is_new, new(*index[:2], clamped(offset, length), index[3]), zero)
        if not caches:
            return fresh
        return tirx.if_then_else(offset < 0, caches[0](*index[:2], clamped(index[2], kept), index[3]), fresh)

    return compute("kv_cache", [batch, heads, total, width], element, new, first, *caches)


_MASKED = "mask_filter_value num_heads scale unidirectional"
_MASKED_DEFAULTS = {"mask_filter_value": -10000.0, "unidirectional": 0}
_PROJECTED_DEFAULTS = {**_MASKED_DEFAULTS, "do_rotary": 0, "past_present_share_buffer": 0}

CONVERTERS = {
    "com.microsoft.Attention": Converter(
        _projected_attention,
        f"{_MASKED} qkv_hidden_sizes rotary_embedding_dim",
        range(6),
        _PROJECTED_DEFAULTS,
    ),
    "com.microsoft.GroupQueryAttention": Converter(
        _group_query_attention,
        "causal do_rotary k_norm_epsilon kv_num_heads local_window_size num_heads q_norm_epsilon qk_norm_epsilon "
        "rotary_interleaved scale softcap",
        (*range(11), 14, 15),
        {
            **dict.fromkeys(
                ("do_rotary", "qk_output", "rotary_interleaved", "sliding_window_cache", "smooth_softmax"), 0
            ),
            **dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE"),
            **{"causal": 1, "local_window_size": -1, "qk_norm_epsilon": 1e-6},
        },
    ),
    "com.microsoft.MultiHeadAttention": Converter(_multi_head_attention, _MASKED, range(8), _MASKED_DEFAULTS),
    "com.microsoft.QAttention": Converter(_quantized_attention, _MASKED, range(9), _PROJECTED_DEFAULTS),
}
