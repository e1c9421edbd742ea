"""An attention's masks, however many there are, as a diagonal, a window and the one mask that a kernel takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import relax

from tcsched._compiler.graph.exprs import (
    dims_of,
    dtype_of,
    is_one,
    op_name,
    rebuilt,
    same_shape,
    shape_of,
    simplified,
)
from tcsched._compiler.graph.products import ONE, ZERO, Product, product
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.views import View, extents, views_into
from tcsched._compiler.partition.attention_bands import CONJUNCTIONS, Band, band_of, constant_band, first_of_run
from tcsched._compiler.partition.attention_steps import Mask
from tcsched._compiler.partition.dynamic import AxisRanges
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.attention.workload import BOTTOM_RIGHT, MASK_AXES, TOP_LEFT
from tcsched._workloads.records import MAX_EXTENT

_WIDENING = ("float16", "float32")
_ELEMENTWISE = (*CONJUNCTIONS, "logical_or", "logical_not", "equal", "where", "astype", "subtract", "multiply")
_DEEPEST = 6
_VANISHING = -128  # a score this far below another has a probability of zero in float32
_ROUNDING_MARGIN = 1.01


@dataclass(frozen=True, eq=False)
class MaskTensor:
    """Four axes, of which those not in `axes` have extent 1. The expression is not bound yet, and so has no type."""

    expr: Expr
    dtype: str
    axes: frozenset[str]
    filled: Expr | None = None  # booleans of the same shape: where `expr` replaces the score, and is not added to it

    @property
    def inputs(self) -> list[Expr]:
        return [self.expr] if self.filled is None else [self.expr, self.filled]

    def widened(self) -> Expr:
        return self.expr if self.dtype == "float32" else relax.op.astype(self.expr, "float32")


def simple_parts(graph: Graph, masks: Sequence[Mask]) -> list[Mask]:
    return [part for mask in masks for part in _parts(graph, mask) if not _changes_nothing(graph, part)]


def not_undone(parts: Sequence[Mask]) -> Iterator[Mask]:
    """A finite value that replaces scores undoes the masks before it, even one of −∞."""
    for place, part in enumerate(parts):
        if all(later.fill in (None, -math.inf) for later in parts[place + 1 :]):
            yield part


def band_and_rest(
    graph: Graph, parts: list[Mask], greatest_score: float, ranges: AxisRanges
) -> tuple[str, int, list[Mask]]:
    """The causal alignment, the window, and the parts that those do not replace. No score is beyond ±`greatest_score`.

    The kernel drops the keys outside the band. That is right for −∞, and for a finite value alone if it outweighs
    every score.
    """
    bands = {}
    for part in not_undone(parts):
        if (found := _band_and_fill(graph, part)) is not None:
            band, fill = found
            # Under a finite fill, a row that another mask empties attends to its future too.
            if fill == -math.inf or (len(parts) == 1 and _outweighs(part, band, fill, greatest_score, ranges)):
                bands[part] = band
    if not bands:
        return "", 0, parts
    queries, keys = parts[0].scores_shape[-2:]
    for causal, diagonal in ((TOP_LEFT, 0), (BOTTOM_RIGHT, keys - queries), ("", 0)):
        windows = [simplified(diagonal + 1 - band.low) for band in bands.values() if band.low is not None]
        window = min((each for each in windows if isinstance(each, int) and 0 < each <= MAX_EXTENT), default=0)
        low, high = diagonal + 1 - window if window else None, diagonal + 1 if causal else window
        is_step = causal == BOTTOM_RIGHT and window and is_one(queries)  # whose one query has no future to hide
        if (causal or window) and (is_step or any(_is_bound(band.high, high) for band in bands.values())):
            replaced = [part for part, band in bands.items() if has_only_bounds(band, low, high)]
            return causal, window, [part for part in parts if part not in replaced]
    return "", 0, parts


def has_only_bounds(band: Band, low: Dim | None, high: Dim | None) -> bool:
    """Whether each bound that the band has is the given one."""
    return all(own is None or _is_bound(own, bound) for own, bound in ((band.low, low), (band.high, high)))


def _is_bound(one: Dim | None, other: Dim | None) -> bool:
    return one is not None and other is not None and same_shape([one], [other])


def _band_and_fill(graph: Graph, mask: Mask) -> tuple[Band, float] | None:
    """With the greatest value that it gives or adds to what it hides, as the softmax meets it."""
    scores, band, fill = mask.scores_shape, None, mask.fill
    if fill is not None:
        band = band_of(graph, mask.tensor, mask.attends_where, scores)
    elif (array := graph.constant(mask.tensor)) is not None:
        if (band := constant_band(array == 0, scores[-2:])) is not None:
            return band, float((array[array != 0].astype(np.float64) * mask.factor).max(initial=-math.inf))
    elif (where := graph.call(mask.tensor, "where")) is not None:
        if_true, if_false = map(graph.scalar, where.args[1:])
        if 0 in (if_true, if_false):
            band, fill = band_of(graph, where.args[0], if_true == 0, scores), if_true if if_false == 0 else if_false
    return None if band is None or fill is None else (band, fill * mask.factor)


def _outweighs(mask: Mask, band: Band, fill: float, greatest_score: float, ranges: AxisRanges) -> bool:
    """Whether every row has a key in the band, beside which those with this fill have a probability of zero."""
    queries, keys = mask.scores_shape[-2:]
    margins = [band.high, None if band.low is None else keys - queries - band.low + 1]  # of the first and last rows
    margins.append(None if band.high is None or band.low is None else band.high - band.low)  # its width
    if not all(margin is None or ranges.proves_positive(simplified(margin)) for margin in margins):
        return False
    return fill < outweighing_mask(greatest_score)


def outweighing_mask(greatest_score: float) -> float:
    """A key whose mask is below this has a probability of zero beside a key whose mask is zero."""
    return _VANISHING - 2 * greatest_score * _ROUNDING_MARGIN


def combined(graph: Graph, masks: Sequence[Mask], shape: Sequence[Dim]) -> MaskTensor | None:
    """`shape` is that of the scores: batch, heads, queries and keys."""
    is_boolean = all(mask.fill == -math.inf for mask in masks)
    result = None
    for mask in masks:
        own = _in_four_axes(graph, mask, shape)
        if mask.fill is None:
            result = _added(result, own, mask.factor)
            continue
        axes = own.axes | (result.axes if result else frozenset())
        attends = own.expr if mask.attends_where else relax.op.logical_not(own.expr)
        if is_boolean:
            result = MaskTensor(attends if result is None else relax.op.logical_and(result.expr, attends), "bool", axes)
            continue
        kept = relax.const(0, "float32") if result is None else result.widened()
        with np.errstate(over="ignore"):
            fill = relax.const(np.float32(mask.fill * mask.factor), "float32")
        filled = result.filled if result else None
        if not mask.is_added:
            hides = relax.op.logical_not(attends)
            filled = hides if filled is None else relax.op.logical_or(filled, hides)
        result = MaskTensor(relax.op.where(attends, kept, fill), "float32", axes, filled)
    if result is None or result.filled is None:
        return result
    return replace(result, filled=relax.op.broadcast_to(result.filled, _four_extents(shape, result.axes)))


def _added(before: MaskTensor | None, own: MaskTensor, factor: float) -> MaskTensor:
    if factor != 1:
        own = replace(own, expr=own.widened() * relax.const(factor, "float32"), dtype="float32")
    if before is None:
        return own
    return MaskTensor(before.widened() + own.widened(), "float32", before.axes | own.axes, before.filled)


def _parts(graph: Graph, mask: Mask) -> Iterator[Mask]:
    """The same mask in simpler tensors: narrower, not broadcast, and with each condition of a conjunction apart."""
    call = graph.value(mask.tensor)
    name = op_name(call)
    if name and any(dtype_of(arg) and shape_of(arg) is None for arg in call.args):
        name = ""
    if name == "broadcast_to" or (name == "astype" and (dtype_of(call.args[0]), dtype_of(call)) == _WIDENING):
        yield from _parts(graph, replace(mask, tensor=call.args[0]))
    elif name == "logical_not":
        yield from _parts(graph, replace(mask, tensor=call.args[0], attends_where=not mask.attends_where))
    elif name in CONJUNCTIONS and mask.attends_where and mask.fill == -math.inf:
        for arg in call.args:
            yield from _parts(graph, replace(mask, tensor=arg))
    elif name == "where" and mask.fill is None and mask.factor > 0 and _bars(graph, call.args[1:]):
        attends_where = graph.scalar(call.args[1]) == 0
        barring = replace(mask, tensor=call.args[0], fill=-math.inf, attends_where=attends_where, is_added=True)
        yield from _parts(graph, barring)
    else:
        yield mask


def _bars(graph: Graph, choices: Sequence[Expr]) -> bool:
    return set(map(graph.scalar, choices)) == {0, -math.inf}


def _changes_nothing(graph: Graph, mask: Mask) -> bool:
    return _uniform_value(graph, mask.tensor) == (0 if mask.fill is None else mask.attends_where)


def _uniform_value(graph: Graph, tensor: Expr) -> float | None:
    if (bound := graph.call(tensor, "greater_equal")) is not None:
        # transformers spells a mask that hides nothing as `query_position >= 0`.
        first, least = first_of_run(graph, bound.args[0]), graph.scalar(bound.args[1])
        return 1 if isinstance(first, int) and least is not None and first >= least else None
    return graph.scalar(tensor)


def _unbroadcast(graph: Graph, tensor: Expr, depth: int) -> tuple[Expr, Expr]:
    """Models broadcast a padding mask over the queries and then compute with it. This computes first.

    The result broadcasts to `tensor`. It may not be bound, so it comes with a stand-in that has its type.
    """
    call, shape = graph.value(tensor), shape_of(tensor)
    if not depth or not shape or any(dtype_of(arg) and shape_of(arg) is None for arg in graph.arguments(call)):
        return tensor, tensor
    if (value := _uniform_value(graph, tensor)) is not None and dtype_of(tensor) in ("bool", *_WIDENING):
        return (relax.const(value, dtype_of(tensor)),) * 2
    if op_name(call) == "broadcast_to":
        return _unbroadcast(graph, call.args[0], depth)
    if op_name(call) in _ELEMENTWISE:
        args, stand_ins = zip(*(_unbroadcast(graph, arg, depth - 1) for arg in call.args), strict=True)
        smaller = relax.Var("mask", relax.BlockBuilder().normalize(rebuilt(call, stand_ins)).ty)
        if shape_of(smaller) is not None and not same_shape(shape_of(smaller), shape):
            return rebuilt(call, args), smaller
    return tensor, tensor


def _in_four_axes(graph: Graph, mask: Mask, shape: Sequence[Dim]) -> MaskTensor:
    """The earliest tensor that the mask is a broadcast of, along whole axes of the scores."""
    tensor, stand_in = _unbroadcast(graph, mask.tensor, _DEEPEST)
    whole = relax.op.broadcast_to(tensor, mask.scores_shape), frozenset(MASK_AXES)
    source, axes = next(_broadcast_from(graph, replace(mask, tensor=stand_in), extents(shape)), whole)
    source = tensor if source.same_as(stand_in) else source
    return MaskTensor(relax.op.reshape(source, _four_extents(shape, axes)), dtype_of(mask.tensor), axes)


def _four_extents(shape: Sequence[Dim], axes: frozenset[str]) -> list[Dim]:
    return [extent if letter in axes else 1 for letter, extent in zip(MASK_AXES, shape, strict=True)]


def _broadcast_from(graph: Graph, mask: Mask, shape: Sequence[Product]) -> Iterator[tuple[Expr, frozenset[str]]]:
    """Each such tensor, with the axes along which it varies."""
    for tensor, view in views_into(graph, mask.tensor):
        view = view and view.broadcast(extents(mask.scores_shape))
        if (view := view and view.reshaped(shape)) is None:
            continue
        varies = [any(stride != ZERO for _, stride in axis) for axis in view.axes]
        own = [extent if kept else ONE for extent, kept in zip(shape, varies, strict=True)]
        if Product.of(*dims_of(tensor)) == product(own) and view == View.dense(own).broadcast(shape):
            yield tensor, frozenset(axis for axis, kept in zip(MASK_AXES, varies, strict=True) if kept)
