"""The keys that an attention's queries see. In a cache of fixed size, the kernel is told which of them are live.

Where a mask compares positions with a length, that length is proved to say the same, and replaces it. Any other mask
over a cache stays, and the live keys are computed from its values. Neither depends on the layer, so layers share them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from tcsched._compiler.graph.attention import AttentionCall
from tcsched._compiler.graph.exprs import is_one, op_name, same_shape, simplified
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.state import WRITE_ROWS
from tcsched._compiler.graph.views import VIEWS
from tcsched._compiler.partition.attention_bands import Band, band_of
from tcsched._compiler.partition.attention_masks import (
    MaskTensor,
    band_and_rest,
    combined,
    has_only_bounds,
    not_undone,
    outweighing_mask,
    simple_parts,
)
from tcsched._compiler.partition.attention_offsets import Offsets
from tcsched._compiler.partition.attention_steps import Mask, greatest_score
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.attention.workload import BOTTOM_RIGHT

CACHE_WRITES = (WRITE_ROWS, "scatter_nd", "scatter_elements")
_INT32_MAX = 2**31 - 1
_WIDEST_WINDOW = 2**30  # so that a length which saturates in int32 still leaves its window beyond the cache
_MILD_MASK = -1024.0  # a key with at least this mask, as under a position bias, outweighs those that a fill hides


class VisibleKeys(NamedTuple):
    """In the terms of the workload. `lengths` and `starts` are not bound yet."""

    causal: str
    window: int
    mask: MaskTensor | None
    lengths: Expr | None = None
    starts: Expr | None = None


class _Length(NamedTuple):
    """One way to give some masks by a length."""

    length: Dim
    causal: str
    window: int
    replaced: list[Mask]


def visible_keys(
    graph: Graph, attention: AttentionCall, masks: Sequence[Mask], shape: Sequence[Dim], ranges: AxisRanges
) -> VisibleKeys:
    """`shape` is that of the scores: batch, heads, queries and keys."""
    parts, greatest = simple_parts(graph, masks), greatest_score(graph, attention)
    if not same_shape(shape[2:3], shape[3:]) and (proved := _from_positions(graph, parts, shape)):
        return proved
    causal, window, rest = band_and_rest(graph, parts, greatest, ranges)
    mask = combined(graph, rest, shape)
    if causal or window or mask is None or "k" not in mask.axes or not _is_cache(graph, attention.transposed_key):
        return VisibleKeys(causal, window, mask)
    return _from_values(mask, shape, greatest)


def _is_cache(graph: Graph, key: Expr) -> bool:
    return op_name(graph.value(graph.before(key, *VIEWS, "astype"))) in CACHE_WRITES


def _from_positions(graph: Graph, parts: Sequence[Mask], shape: Sequence[Dim]) -> VisibleKeys | None:
    batch, _, queries, keys = shape
    offsets = Offsets(batch)

    def bands_for(query_count: Dim) -> Iterator[tuple[Mask, Band]]:
        for part in not_undone(parts):
            scores = [*part.scores_shape[:-2], query_count, keys]
            if part.fill == -math.inf and (band := band_of(graph, part.tensor, part.attends_where, scores, offsets)):
                yield part, band

    # A mask that is the same for all queries is a band for one query, whose bounds are the keys' own positions.
    diagonals, ranges_of_keys = dict(bands_for(queries)), dict(bands_for(1))
    options = list(_lengths(diagonals, ranges_of_keys, queries, offsets))
    if not options:
        return None
    length, causal, window, replaced = max(options, key=lambda option: (bool(option.causal), len(option.replaced)))
    rest = [part for part in parts if part not in replaced]
    mask, starts = combined(graph, rest, shape), None
    may_hide_first_keys = any(part not in ranges_of_keys or ranges_of_keys[part].low is not None for part in rest)
    if mask and mask.dtype == "bool" and "k" in mask.axes and "q" not in mask.axes and may_hide_first_keys:
        starts = _first_keys(mask.expr, shape)
    within_int32 = op.minimum(op.maximum(offsets.as_tensor(length), _int64(0)), _int64(_INT32_MAX))
    return VisibleKeys(causal, window, mask, op.broadcast_to(op.astype(within_int32, "int32"), [batch]), starts)


def _lengths(
    diagonals: Mapping[Mask, Band], ranges_of_keys: Mapping[Mask, Band], queries: Dim, offsets: Offsets
) -> Iterator[_Length]:
    def ending_at(length: Dim) -> list[Mask]:
        return [part for part, band in ranges_of_keys.items() if has_only_bounds(band, None, length)]

    def run_time_highs(bands: Mapping[Mask, Band]) -> list[Dim]:
        return [band.high for band in bands.values() if band.high is not None and offsets.appear_in(band.high)]

    for high in run_time_highs(diagonals):
        widths = [simplified(high - band.low) for band in diagonals.values() if band.low is not None]
        window = min((each for each in widths if isinstance(each, int) and 0 < each <= _WIDEST_WINDOW), default=0)
        low, length = high - window if window else None, simplified(high + queries - 1)
        replaced = [part for part, band in diagonals.items() if has_only_bounds(band, low, high)]
        yield _Length(length, BOTTOM_RIGHT, window, list(dict.fromkeys(replaced + ending_at(length))))
    for end in run_time_highs(ranges_of_keys):
        yield _Length(end, "", 0, ending_at(end))


def _from_values(mask: MaskTensor, shape: Sequence[Dim], greatest_score: float) -> VisibleKeys:
    """Where the queries differ, the length is that of the lowest diagonal that has no visible key above it."""
    batch, _, queries, keys = shape
    is_live, ends = _may_matter(mask, greatest_score), op.arange(1, keys + 1, 1, "int32")
    row_ends = op.max(op.where(is_live, ends, _int32(0)), 3)
    causal = BOTTOM_RIGHT if "q" in mask.axes and not is_one(queries) else ""
    if causal:
        from_last_query = op.arange(1 - queries, 1, 1, "int32")
        row_ends = op.where(row_ends > _int32(0), row_ends - from_last_query, _int32(0))
    return VisibleKeys(causal, 0, mask, op.broadcast_to(op.max(row_ends, [1, 2]), [batch]), _first_keys(is_live, shape))


def _may_matter(mask: MaskTensor, greatest_score: float) -> Expr:
    """False only where a key's probability is zero. In a row that a finite fill hides wholly, every key matters."""
    if mask.dtype == "bool":
        return mask.expr
    values, barred = mask.widened(), relax.const(-math.inf, "float32")
    hiding = 1.01 * (_MILD_MASK + outweighing_mask(greatest_score))  # with room for the rounding of the sums
    if hiding < float(np.finfo(mask.dtype).min):
        return op.logical_not(op.equal(values, barred))
    has_visible_key = op.max(values, 3, keepdims=True) >= relax.const(_MILD_MASK, "float32")
    return op.logical_not(values <= op.where(has_visible_key, relax.const(hiding, "float32"), barred))


def _first_keys(is_live: Expr, shape: Sequence[Dim]) -> Expr:
    batch, *_, keys = shape
    row_starts = op.min(op.where(is_live, op.arange(0, keys, 1, "int32"), _int32(_INT32_MAX)), 3)
    return op.broadcast_to(op.min(row_starts, [1, 2]), [batch])


def _int32(value: int) -> Expr:
    return relax.const(value, "int32")


def _int64(value: int) -> Expr:
    return relax.const(value, "int64")
