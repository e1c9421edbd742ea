"""ONNX's Attention and the rotary embeddings, with the steps that onnxruntime's attention operators share.

Queries, keys and values are [batch, heads, length, width] here.
"""

import functools
import math

from tvm import relax
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.indexing import require_within
from tcsched._compiler.frontend.onnx.converters.shapes import concatenate, reshape
from tcsched._compiler.frontend.onnx.extents import as_tensor, from_extents
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops import indexing, slicing
from tcsched._compiler.frontend.ops.padding import pad
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, positions, reshaped, unstretched, widened
from tcsched._compiler.frontend.values import current_builder, emit, same_extent
from tcsched._compiler.graph.attention import AttentionCall, scaled_dot_product_attention
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_one, simplified
from tcsched._tvm.aliases import Dim, Expr


def split_heads(node: Node, x: Expr, heads: int) -> Expr:
    batch, length, width = dims_of(x)
    return emit(op.permute_dims(reshape(node, x, [batch, length, heads, width // heads]), [0, 2, 1, 3]))


def join_heads(node: Node, x: Expr) -> Expr:
    batch, heads, length, width = dims_of(x)
    return reshape(node, emit(op.permute_dims(x, [0, 2, 1, 3])), [batch, length, heads * width])


def after_past(node: Node, past: Expr | None, new: Expr) -> Expr:
    return new if past is None else emit(concatenate(node, [past, new], 2))


def by_sequence(numbers: Expr) -> Expr:
    """A number for each sequence in the batch, in int64, so that it broadcasts over the scores."""
    return as_dtype(op.reshape(numbers, [-1, 1, 1, 1]), "int64")


def key_positions(key: Expr) -> Expr:
    return positions([1, 1, 1, dims_of(key)[2]], 3)


def attend(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    masks: list[Expr | None],
    *,
    first: Dim | Expr = 0,
    behind: int = -1,
    ahead: int = -1,
) -> AttentionCall:
    """Each mask is boolean or additive. The first query stands at the key `first`, which may differ by sequence.

    A query sees up to `behind` keys before its own and `ahead` after it; −1 is no limit.
    """
    batch, heads, length, width = dims_of(query)
    _, key_heads, key_length, _ = dims_of(key)
    key = node.fitted(key, [batch, key_heads, key_length, width])
    value = node.fitted(value, [batch, key_heads, key_length, dims_of(value)[3]])
    if heads % key_heads:
        raise ValueError(f"its {heads} heads of queries are not a multiple of its {key_heads} heads of keys")
    is_extent = not isinstance(first.ty, relax.TensorType) if isinstance(first, relax.Expr) else True
    if is_extent and ahead >= 0 and node.relations.proves_not_negative(first + ahead + 1 - key_length):
        ahead = -1  # a decoding step sees every key
    causal = is_extent and ahead == 0 and same_extent(first, 0)
    if behind >= 0 or (ahead >= 0 and not causal):
        own = positions([1, 1, length, 1], 2) + (as_tensor(from_extents(first)) if is_extent else first)
        gaps = emit(key_positions(key) - own)
        masks = [*masks, op.greater_equal(gaps, like(gaps, -behind)) if behind >= 0 else None]
        masks.append(op.less_equal(gaps, like(gaps, ahead)) if ahead >= 0 and not causal else None)
    mask = _merged(node, [emit(each) for each in masks if each is not None], [batch, heads, length, key_length])
    scale, softcap = node.attributes.get("scale") or None, node.attributes.get("softcap", 0)
    return scaled_dot_product_attention(
        current_builder(), query, key, value, mask=mask, causal=causal, scale=scale, softcap=softcap
    )


def _merged(node: Node, masks: list[Expr], scores: list[Dim]) -> Expr | None:
    fitted = [node.fitted(mask, unstretched(dims_of(mask), scores)) for mask in masks]
    tests = [mask for mask in fitted if dtype_of(mask) == "bool"]
    biases = [mask for mask in fitted if dtype_of(mask) != "bool"]
    allowed = emit(functools.reduce(op.logical_and, tests)) if tests else None
    if not biases or (len(biases) == 1 and not tests):
        return biases[0] if biases else allowed
    bias = emit(functools.reduce(op.add, (as_dtype(each, "float32") for each in biases)))
    return bias if allowed is None else emit(op.where(allowed, bias, like(bias, -math.inf)))


def _attention(node: Node) -> list[Expr]:
    query, key, value, mask, past_key, past_value, lengths = map(node.tensor, range(7))
    attributes, is_packed = node.attributes, query.ty.ndim == 3
    if is_packed:
        query = split_heads(node, query, attributes["q_num_heads"])
        key, value = (split_heads(node, each, attributes["kv_num_heads"]) for each in (key, value))
    key, value = after_past(node, past_key, key), after_past(node, past_value, value)
    masks, first = [mask], 0 if past_key is None else dims_of(past_key)[2]
    if mask is not None and mask.ty.ndim:
        # A mask that is too short hides the keys beyond its end.
        missing = simplified(dims_of(key)[2] - dims_of(mask)[-1])
        if node.relations.proves_not_negative(missing) and (node.opset >= 24 or not is_one(dims_of(mask)[-1])):
            widths = [(0, 0)] * (mask.ty.ndim - 1) + [(0, missing)]
            masks = [pad(mask, widths, value=0 if dtype_of(mask) == "bool" else -math.inf)]
    if lengths is not None:
        lengths = by_sequence(lengths)
        masks.append(op.less(key_positions(key), lengths))
        first = emit(lengths - as_tensor(from_extents(dims_of(query)[2])))
    ahead = 0 if attributes["is_causal"] else attributes.get("right_window_size", -1)
    attention = attend(
        node, query, key, value, masks, first=first, behind=attributes.get("left_window_size", -1), ahead=ahead
    )
    result, scores = attention.as_call(), None
    if node.uses(3):
        _, scaled, *later, weights, result = attention.decomposed(current_builder())
        capped = later[2] if attributes.get("softcap", 0) > 0 else scaled
        modes = [scaled, capped, [scaled, *later][-1], weights]
        scores = as_dtype(modes[attributes["qk_matmul_output_mode"]], dtype_of(query))
    return [join_heads(node, emit(result)) if is_packed else result, key, value, scores]


def rotated(node: Node, x: Expr, cosines: Expr, sines: Expr, *, interleaved: bool) -> Expr:
    """The tables are [batch or 1, length, pairs]. They turn the first pairs of each head, and leave the rest."""
    batch, _, length, width = dims_of(x)
    table_batch, _, pairs = dims_of(cosines)
    if 2 * pairs > width:
        raise ValueError(f"it turns {2 * pairs} elements of a head that has {width}")
    table_batch = 1 if is_one(table_batch) else batch

    def paired(first: Expr, second: Expr) -> Expr:
        """Each has one column of every pair."""
        if not interleaved:
            return slicing.concatenate([emit(first), second], -1)
        both = slicing.concatenate([emit(op.expand_dims(each, -1)) for each in (first, second)], -1)
        return reshaped(both, [*dims_of(second)[:-1], 2 * pairs])

    def by_column(table: Expr) -> Expr:
        table = widened(reshaped(node.fitted(table, [table_batch, length, pairs]), [table_batch, 1, length, pairs]))
        return paired(table, table)

    own = widened(slicing.slice_at(x, 3, 0, 2 * pairs))
    step, gap = (2, 1) if interleaved else (1, pairs)
    first, second = (slicing.slice_at(own, 3, start, pairs, step) for start in (0, gap))
    turned = as_dtype(own * by_column(cosines) + paired(op.negative(second), first) * by_column(sines), dtype_of(x))
    if same_extent(2 * pairs, width):
        return turned
    return slicing.concatenate([turned, slicing.slice_at(x, 3, 2 * pairs, width - 2 * pairs)], 3)


def rows_at(node: Node, tables: list[Expr], places: Expr) -> list[Expr]:
    places = emit(places)
    require_within(node, places, dims_of(tables[0])[0])
    from_end = node.op == "RotaryEmbedding"  # ONNX defines it by a Gather, and onnxruntime's own take no negative place
    return [indexing.index(table, [places], from_end=from_end) for table in tables]


def _rotary(node: Node, x: Expr, tables: list[Expr]) -> Expr:
    pairs, is_packed = dims_of(tables[0])[-1], x.ty.ndim == 3
    if is_packed:
        x = split_heads(node, x, node.attributes.get("num_heads") or dims_of(x)[2] // (2 * pairs))
    if (node.attributes["rotary_embedding_dim"] or dims_of(x)[3]) != 2 * pairs:
        raise ValueError(f"its tables hold {pairs} angles, which is not one for each pair that it turns")
    result = rotated(node, x, *tables, interleaved=bool(node.attributes["interleaved"]))
    return join_heads(node, result) if is_packed else result


def _standard_rotary(node: Node) -> Expr:
    x, *tables, places = map(node.tensor, range(4))
    return _rotary(node, x, tables if places is None else rows_at(node, tables, places))


def _fused_rotary(node: Node) -> Expr:
    """onnxruntime's. A lone position is that of the first token."""
    x, places, *tables = node.tensors()
    if all(map(is_one, dims_of(places))):
        places = positions([1, dims_of(x)[-2]], 1) + reshape(node, places, [])
    return _rotary(node, x, rows_at(node, tables, places))


_ROTARY = "interleaved num_heads rotary_embedding_dim"

CONVERTERS = {
    # The softmax is in float32 or better, whatever `softmax_precision` allows.
    "Attention": Converter(
        _attention,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap "
        "softmax_precision",
    ),
    "RotaryEmbedding": Converter(_standard_rotary, _ROTARY),
    "com.microsoft.RotaryEmbedding": Converter(
        _fused_rotary,
        _ROTARY,
        range(4),
        {"interleaved": 0, "is_packed_batching": 0, "rotary_embedding_dim": 0, "scale": 1.0},
    ),
}
