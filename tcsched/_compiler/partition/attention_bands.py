"""Masks that depend only on how far a key lies from a query: a constant one, or comparisons of their positions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tcsched._compiler.graph.exprs import (
    RESHAPES,
    dtype_of,
    is_one,
    op_name,
    same_shape,
    shape_of,
    simplified,
    size_of,
)
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

CONJUNCTIONS = ("logical_and", "bitwise_and")
_DISJUNCTIONS = ("logical_or", "bitwise_or")
_DEEPEST = 12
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


def band_of(graph: Graph, mask: Expr, attends_where: bool, scores: Sequence[Dim], depth: int = _DEEPEST) -> Band | None:
    """Of a boolean tensor that is broadcast to the scores."""
    if graph.scalar(mask) == attends_where:
        return Band()
    if (array := graph.constant(mask)) is not None:
        return constant_band(array == attends_where, scores)
    call = graph.value(_before_leading_axes(graph, mask))
    name = op_name(call) if depth else ""
    if name == "logical_not":
        return band_of(graph, call.args[0], not attends_where, scores, depth - 1)
    if name in (CONJUNCTIONS if attends_where else _DISJUNCTIONS):
        return _intersection([band_of(graph, arg, attends_where, scores, depth - 1) for arg in call.args])
    if name not in ("less", "less_equal", "greater", "greater_equal"):
        return None
    lower, upper = call.args if ("less" in name) == attends_where else list(call.args)[::-1]
    gap = int(("equal" not in name) == attends_where)  # attends where lower + gap ≤ upper
    if (distance := graph.operand(lower, "abs")) is not None:
        return _intersection([_compared(graph, distance, sign, upper, gap, scores) for sign in (1, -1)])
    return _compared(graph, lower, 1, upper, gap, scores)


def _compared(graph: Graph, lower: Expr, sign: int, upper: Expr, gap: int, scores: Sequence[Dim]) -> Band | None:
    """Where sign × lower + gap ≤ upper."""
    left, right = (_linear(graph, each, scores, _DEEPEST) for each in (lower, upper))
    if left is None or right is None:
        return None
    keys, queries, offset = right.plus(left, -sign)
    if abs(keys) != 1 or not (queries == -keys or is_one(scores[0])):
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


def _linear(graph: Graph, expr: Expr, scores: Sequence[Dim], depth: int) -> _Linear | None:
    expr = _before_leading_axes(graph, expr)
    if (own := shape_of(expr)) is None or dtype_of(expr) not in ("int32", "int64"):
        return None
    if (first := first_of_run(graph, expr)) is not None:
        for shape, factors in (([], (0, 0)), ([scores[1]], (1, 0)), ([scores[0], 1], (0, 1))):
            if same_shape(own, [1] * (len(own) - len(shape)) + shape):
                return _Linear(*factors, first)
    if not depth or (call := graph.call(expr, "add", "subtract")) is None:
        return None
    left, right = (_linear(graph, arg, scores, depth - 1) for arg in call.args)
    return None if left is None or right is None else left.plus(right, 1 if op_name(call) == "add" else -1)


def first_of_run(graph: Graph, expr: Expr, depth: int = _DEEPEST) -> Dim | None:
    """The first value of a tensor of consecutive integers. Narrow ones could wrap."""
    if dtype_of(expr) not in ("int32", "int64") or not depth:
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
