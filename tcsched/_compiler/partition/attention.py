"""Reading an attention as a workload, with each operand where it lies and the output as its reader wants it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from tvm import relax

from tcsched._base.dtypes import canonical_dtype
from tcsched._base.errors import Refused
from tcsched._compiler.graph.attention import AttentionCall
from tcsched._compiler.graph.exprs import (
    dims_of,
    dtype_of,
    is_static,
    same_shape,
    shape_of,
    simplified,
    size_of,
)
from tcsched._compiler.graph.products import ONE, ZERO, Product
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.views import View, extents, views_into
from tcsched._compiler.partition.attention_cache import visible_keys
from tcsched._compiler.partition.attention_output import read_output
from tcsched._compiler.partition.attention_steps import Mask, scale_cap_and_masks
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._compiler.partition.match import Match
from tcsched._compiler.transform.attention import MIXED_DTYPES
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.attention.operands import HEADS_FIRST, HEADS_LAST
from tcsched._workloads.attention.workload import MASK_AXES, VECTOR, Attention


@dataclass(frozen=True)
class _Storage:
    heads: int
    layout: str
    pitch: int = 0
    offset: int = 0
    is_broadcast: bool = False


@dataclass(frozen=True, eq=False)
class _Source:
    tensor: Expr
    storage: _Storage
    copies: int  # the operators that must still run to give `tensor`, and that an earlier tensor would spare


def read_attention(graph: Graph, var: Expr, ranges: AxisRanges, ends: Container[Expr]) -> tuple[Match, list[Expr]]:
    """The match, and the variables that it covers, which are none of `ends`. Raises Refused with the reason."""
    attention = AttentionCall.of(graph.given(var))
    query, value, scores = attention.query, attention.value, attention.scores()
    scale, soft_cap, given_masks = scale_cap_and_masks(graph, attention)
    _check_fusable(attention, scores, var)
    *scores_leading, seq_q, seq_kv = dims_of(scores[0])
    head_dim, value_dim = dims_of(query)[-1], dims_of(value)[-1]
    if not is_static([head_dim, value_dim]):
        raise Refused("the size of a head must be static.")
    tensors = query, attention.transposed_key, value
    leading = [scores_leading, scores_leading, dims_of(var)[:-2]]

    def sources(batch: Dim, heads: int) -> list[_Source]:
        shapes = [(batch, heads, *own) for own in ((seq_q, head_dim), (seq_kv, head_dim), (seq_kv, value_dim))]
        q, k, v = (
            list(_sources(graph, tensor, lead, shape, is_transposed=name == "k"))
            for name, tensor, lead, shape in zip("qkv", tensors, leading, shapes, strict=True)
        )
        pairs = [(one, other) for one in k for other in v if one.storage.heads == other.storage.heads]
        chosen = [next(one for one in q if one.storage.heads == heads), *min(pairs, key=_copies)]
        # One operand must have the whole batch, and the last source of each does.
        return [q[-1], *chosen[1:]] if all(one.storage.is_broadcast for one in chosen) else chosen

    options = {split: sources(*split) for split in _batch_and_heads(graph, scores_leading, given_masks, query)}
    (batch, heads), operands = min(options.items(), key=lambda option: _copies(option[1]))
    causal, window, mask, lengths, starts = visible_keys(
        graph, attention, given_masks, (batch, heads, seq_q, seq_kv), ranges
    )
    (zeroed,) = next(step.operands for step in attention.steps if step.operator == "softmax")
    empty_rows = "nan" if zeroed == "none" else "zero"
    if empty_rows == "nan" and not same_shape([seq_q], [seq_kv]) and not ranges.proves_positive(seq_kv):
        raise Refused("it may have no keys, for which the model gives zeros and a kernel's softmax gives NaN.")
    output = read_output(graph, var, (batch, heads, seq_q, value_dim), ends)

    sizes = {"b": batch, "seq_q": seq_q, "seq_kv": seq_kv}
    dynamic = {key: size for key, size in sizes.items() if not isinstance(size, int)}
    storages = [operand.storage for operand in operands]
    workload = Attention(
        **{**sizes, **{key: ranges.least(size) for key, size in dynamic.items()}},
        heads=heads,
        kv_heads=storages[1].heads,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=scale,
        causal=causal,
        window=window,
        soft_cap=soft_cap,
        mask=mask.dtype if mask else "",
        masked_fill=mask is not None and mask.filled is not None,
        mask_axes="".join(mask.axes) if mask else MASK_AXES,
        lengths=lengths is not None,
        starts=starts is not None,
        empty_rows=empty_rows,
        nan_rows="zero" if zeroed == "nan" else "nan",
        layout=(*(storage.layout for storage in storages), output.layout),
        pitch=tuple(storage.pitch for storage in storages),
        offset=tuple(storage.offset for storage in storages),
        broadcast=tuple(name for name, storage in zip("qkv", storages, strict=True) if storage.is_broadcast),
        dtype=canonical_dtype(dtype_of(query)),
        out=canonical_dtype(dtype_of(output.variables[-1])),
        dynamic=tuple(dynamic),
    )
    bounds = (each for each in (lengths, starts) if each is not None)
    inputs = (*(operand.tensor for operand in operands), *(mask.inputs if mask else ()), *bounds, *output.tensors)
    return Match(workload, inputs, dynamic, output.variables[-1]), output.variables


def _check_fusable(attention: AttentionCall, scores: Sequence[Expr], result: Expr) -> None:
    if "float64" in map(dtype_of, scores):
        raise Refused("its scores are float64, and a fused kernel keeps them in float32.")
    if shape_of(result) is None or not same_shape(dims_of(scores[-1])[:-2], dims_of(result)[:-2]):
        raise Refused("its values have more heads or a larger batch than its scores.")
    dtypes = set(map(dtype_of, (attention.query, attention.transposed_key, attention.value)))
    if len(dtypes) > 1:
        raise Refused(MIXED_DTYPES.format(" and ".join(sorted(dtypes))))


def _copies(sources: Sequence[_Source]) -> int:
    return sum(source.copies for source in sources)


def _batch_and_heads(graph: Graph, leading: list[Dim], masks: Sequence[Mask], query: Expr) -> list[tuple[Dim, int]]:
    """The ways to read the scores' leading axes as a batch and heads, the likeliest first."""
    shapes = [leading, *(mask.scores_shape[:-2] for mask in masks)]
    counts = [size_of(shape[1:]) for shape in shapes if len(shape) > 1]
    if len(leading) == 1:  # batch and heads are one axis, as for torch.bmm
        views = [view for _, view in views_into(graph, query) if view and len(view.axes) == 3]
        counts += [view.axes[0][-1][0].static for view in views if len(view.axes[0]) > 1]
    total = size_of(leading)
    static = dict.fromkeys(count for count in (*counts, total, 1) if isinstance(count, int) and count)
    splits = [(simplified(total // heads), heads) for heads in static]
    return [(batch, heads) for batch, heads in splits if same_shape([batch * heads], [total])]


def _sources(
    graph: Graph, tensor: Expr, leading: Sequence[Dim], shape: Sequence[Dim], *, is_transposed: bool
) -> Iterator[_Source]:
    """The tensors from which a kernel can read this operand, as `shape`. The last is a copy made for the purpose."""
    whole, rank = [*leading, *dims_of(tensor)[-2:]], len(leading) + 2
    order = [*range(rank - 2), *((rank - 1, rank - 2) if is_transposed else (rank - 2, rank - 1))]
    copies = 0
    for source, view in views_into(graph, tensor):
        view = view and view.broadcast(extents(whole))
        view = view and view.permuted(order).reshaped(extents(shape))
        if view and (storage := _storage(view, Product.of(*dims_of(source)), shape[1], shape[3])):
            yield _Source(source, storage, copies)
        copies += 1
    copy = relax.op.permute_dims(relax.op.broadcast_to(tensor, whole), order)
    yield _Source(copy, _Storage(shape[1], HEADS_FIRST), copies)


def _storage(view: View, elements: Product, heads: int, width: int) -> _Storage | None:
    """How a tensor of this many elements holds the operand that is this view of it."""
    batch, _, length, _ = view.shape
    is_broadcast = view.axes[0] == ((batch, ZERO),)
    group = view.axes[1][-1][0].static if view.axes[1] and view.axes[1][-1][1] == ZERO else 1
    row = elements.divided_by(length if is_broadcast else batch * length)
    if group is None or row is None or (pitch := row.static) is None:
        return None
    own_heads = heads // group
    is_merged = pitch != own_heads * width
    if view.offset + own_heads * width > pitch or (is_merged and (pitch % VECTOR or view.offset % VECTOR)):
        return None
    strides = {HEADS_FIRST: (length * Product(width), Product(width)), HEADS_LAST: (Product(width), row)}
    for layout in [HEADS_LAST] if is_merged else [HEADS_FIRST, HEADS_LAST]:
        along_heads, along_length = strides[layout]
        axes = [
            [(batch, ZERO if is_broadcast else length * row)],
            [(Product(own_heads), along_heads), (Product(group), ZERO)],
            [(length, along_length)],
            [(Product(width), ONE)],
        ]
        if view == View.of(axes, view.offset):
            return _Storage(own_heads, layout, pitch * is_merged, view.offset, is_broadcast)
    return None
