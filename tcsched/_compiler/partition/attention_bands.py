"""Masks that depend only on how far a key lies from a query: a constant one, or comparisons of their positions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tcsched._compiler.graph.exprs import (
    RESHAPES,
    dims_of,
    dtype_of,
    is_one,
    op_name,
    same_shape,
    shape_of,
    simplified,
    size_of,
)
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.partition.attention_offsets import Offsets
from tcsched._tvm.aliases import Dim, Expr

CONJUNCTIONS = ("logical_and", "bitwise_and")
_DISJUNCTIONS = ("logical_or", "bitwise_or")
_POSITION_DTYPES = ("int32", "int64")
_BATCH, _QUERIES, _KEYS, _OTHER = "batch", "queries", "keys", "other"  # axes of the scores
_DEEPEST = 16
_GREATEST_SHIFT = 2**24  # so that a few added to a position cannot wrap


@dataclass(frozen=True, eq=False)
class Band:
    """Query i attends to key j if j − i is at least `low` and less than `high`. None is no bound."""

    low: Dim | None = None
    high: Dim | None = None


class _Linear(NamedTuple):
    """A tensor of integers, by the positions that it is broadcast to."""

    keys: int
    queries: int
    offset: Dim

    def plus(self, other: "_Linear", sign: int) -> "_Linear":
        return _Linear(*(own + sign * added for own, added in zip(self, other, strict=True)))


def constant_band(attends: np.ndarray, scores: Sequence[Dim]) -> Band | None:
    """`scores` is the number of queries and that of keys."""
    if not same_shape((1, 1, *attends.shape)[-2:], scores) or not attends.any():
        return None
    queries, keys = (1, 1, *attends.shape)[-2:]
    plane = attends.reshape(-1, queries, keys)[0]
    rows = np.flatnonzero(plane.any(axis=1))
    low = int((plane.argmax(axis=1)[rows] - rows).min(initial=keys))
    high = int((keys - plane[:, ::-1].argmax(axis=1)[rows] - rows).max(initial=-queries))
    if not (attends == (np.tri(queries, keys, high - 1, bool) & ~np.tri(queries, keys, low - 1, bool))).all():
        return None
    return Band(low if low > 1 - queries else None, high if high < keys else None)


def band_of(
    graph: Graph,
    mask: Expr,
    attends_where: bool,
    scores: Sequence[Dim],
    offsets: Offsets | None = None,
    depth: int = _DEEPEST,
) -> Band | None:
    """Of a boolean tensor that is broadcast to scores of this shape. With `offsets`, its bounds may depend on data."""
    if graph.scalar(mask) == attends_where:
        return Band()
    if (array := graph.constant(mask)) is not None:
        return constant_band(array == attends_where, scores[-2:])
    call = graph.value(_before_leading_axes(graph, mask))
    name = op_name(call) if depth else ""
    if name == "logical_not":
        return band_of(graph, call.args[0], not attends_where, scores, offsets, depth - 1)
    if name in (CONJUNCTIONS if attends_where else _DISJUNCTIONS):
        return _intersection([band_of(graph, arg, attends_where, scores, offsets, depth - 1) for arg in call.args])
    if name not in ("less", "less_equal", "greater", "greater_equal"):
        return None
    lower, upper = call.args if ("less" in name) == attends_where else list(call.args)[::-1]
    gap = int(("equal" not in name) == attends_where)  # attends where lower + gap ≤ upper
    distance = graph.operand(lower, "abs")
    left, right = (
        _positions(graph, each, scores, offsets) for each in (lower if distance is None else distance, upper)
    )
    if left is None or right is None:
        return None
    signs = (1,) if distance is None else (1, -1)
    return _intersection([_at_least(right.plus(left, -sign), gap, scores[-2]) for sign in signs])


def _at_least(positions: _Linear, gap: int, query_count: Dim) -> Band | None:
    keys, queries, offset = positions
    if abs(keys) != 1 or not (queries == -keys or is_one(query_count)):
        return None
    return Band(low=simplified(gap - offset)) if keys == 1 else Band(high=simplified(offset - gap + 1))


def _intersection(bands: Sequence[Band | None]) -> Band | None:
    known = [band for band in bands if band is not None]
    lows = [band.low for band in known if band.low is not None]
    highs = [band.high for band in known if band.high is not None]
    can_be_ordered = all(isinstance(_difference(each, side[0]), int) for side in (lows, highs) for each in side)
    if len(known) < len(bands) or not can_be_ordered:
        return None
    order = functools.cmp_to_key(_difference)
    return Band(max(lows, key=order, default=None), min(highs, key=order, default=None))


def _difference(one: Dim, other: Dim) -> Dim:
    return simplified(one - other)


def _before_leading_axes(graph: Graph, expr: Expr) -> Expr:
    """What `expr` is a broadcast of, also by a reshape that only puts axes of 1 in front."""
    while (call := graph.call(expr, "broadcast_to", *RESHAPES)) is not None:
        own, source = shape_of(expr), shape_of(call.args[0])
        if own is None or source is None:
            break
        if op_name(call) != "broadcast_to" and not same_shape(own, [1] * (len(own) - len(source)) + list(source)):
            break
        expr = call.args[0]
    return expr


def _positions(graph: Graph, expr: Expr, scores: Sequence[Dim], offsets: Offsets | None) -> _Linear | None:
    """Of a tensor that is broadcast to the scores."""
    axes = [_OTHER] * (len(scores) - 2) + [_QUERIES, _KEYS]
    if offsets and len(scores) > 2 and same_shape(scores[:1], [offsets.batch]):
        axes[0] = _BATCH
    along = _varying_axes(expr, scores, axes)
    return None if along is None else _linear(graph, expr, along, offsets, _DEEPEST)


def _varying_axes(expr: Expr, shape: Sequence[Dim], axes: Sequence[str]) -> list[str] | None:
    """`expr` is broadcast to `shape`, whose axes have these names. The result names those of `expr` that are not 1."""
    if (own := shape_of(expr)) is None or len(own) > len(shape):
        return None
    varying = [axis for axis in range(-len(own), 0) if not is_one(own[axis])]
    return [axes[axis] for axis in varying] if all(same_shape([own[axis]], [shape[axis]]) for axis in varying) else None


def _linear(graph: Graph, expr: Expr, along: Sequence[str], offsets: Offsets | None, depth: int) -> _Linear | None:
    """`along` names the axis of the scores that each of the tensor's axes runs along, but for those of extent 1."""
    if dtype_of(expr) not in _POSITION_DTYPES or not depth:
        return None
    if along in ([], [_KEYS], [_QUERIES]) and (first := first_of_run(graph, expr)) is not None:
        return _Linear(int(_KEYS in along), int(_QUERIES in along), first)
    call, shape, names = graph.value(expr), dims_of(expr), iter(along)
    name, axes = op_name(call), [_OTHER if is_one(extent) else next(names) for extent in shape]

    def of_operand(operand: Expr) -> _Linear | None:
        own = _varying_axes(operand, shape, axes)
        return None if own is None else _linear(graph, operand, own, offsets, depth - 1)

    found = None
    if name in RESHAPES and same_shape(_without_ones(shape_of(call.args[0])), _without_ones(shape)):
        found = _linear(graph, call.args[0], along, offsets, depth - 1)
    elif name == "broadcast_to" or (name == "astype" and dtype_of(expr) == "int64"):
        found = of_operand(call.args[0])
    elif name in ("add", "subtract"):
        left, right = map(of_operand, call.args)
        found = None if left is None or right is None else left.plus(right, 1 if name == "add" else -1)
    if found is None and offsets and along in ([], [_BATCH]):
        return _Linear(0, 0, offsets.variable_for(expr))
    return found


def _without_ones(shape: Sequence[Dim] | None) -> list[Dim] | None:
    return None if shape is None else [extent for extent in shape if not is_one(extent)]


def first_of_run(graph: Graph, expr: Expr, depth: int = _DEEPEST) -> Dim | None:
    """The first value of a tensor of consecutive integers. Narrow ones could wrap."""
    if dtype_of(expr) not in _POSITION_DTYPES or not depth:
        return None
    expr = graph.before(expr, *RESHAPES)
    if (array := graph.constant(expr)) is not None:
        is_run = array.size and abs(int(array.flat[0])) <= _GREATEST_SHIFT and (np.diff(array.ravel()) == 1).all()
        return int(array.flat[0]) if is_run else None
    if (call := graph.call(expr, "add", "subtract")) is not None:
        is_added = op_name(call) == "add"
        run, shift = call.args if not is_added or _is_one_number(call.args[1]) else list(call.args)[::-1]
        if not _is_one_number(shift):
            return None
        first, by = (first_of_run(graph, each, depth - 1) for each in (run, shift))
        return None if first is None or by is None else simplified(first + by if is_added else first - by)
    arange = graph.call(expr, "arange")
    return simplified(arange.args[0]) if arange is not None and is_one(simplified(arange.args[2])) else None


def _is_one_number(expr: Expr) -> bool:
    return (shape := shape_of(expr)) is not None and is_one(size_of(shape))
