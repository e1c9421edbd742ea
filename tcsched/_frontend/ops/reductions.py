"""Reductions, scans and sorting. NaN is the maximum and the minimum, and sorts as the greatest."""

import math
from collections.abc import Sequence

from tvm import relax, tirx

from tcsched._frontend.ops.compute import as_index, compute, neutral
from tcsched._frontend.ops.indexing import gather_elements
from tcsched._frontend.ops.tensors import as_dtype, expanded, like, positions, scalar, wide_dtype, widened
from tcsched._frontend.values import same_extent
from tcsched._graph.exprs import dims_of, dtype_of, is_float, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def reduce(builder: relax.BlockBuilder, kind: str, x: Expr, axes: Sequence[int], keep: bool = False) -> Expr:
    """`kind` is "sum", "mean", "prod", "max", "min", "any" or "all". With no axes, nothing is reduced."""
    if kind in ("any", "all"):
        return reduce(builder, "max" if kind == "any" else "min", as_dtype(builder, x, "bool"), axes, keep)
    shape, dtype = dims_of(x), dtype_of(x)
    axes = sorted({axis % len(shape) for axis in axes})
    if not axes:
        return x
    if same_extent(size_of(shape), 0):
        left = [1 if axis in axes else extent for axis, extent in enumerate(shape) if keep or axis not in axes]
        return expanded(builder, scalar(builder, _of_nothing(kind, dtype), dtype), left)
    if dtype == "bool":
        if kind in ("min", "prod"):
            return builder.emit(
                relax.op.logical_not(reduce(builder, "any", builder.emit(relax.op.logical_not(x)), axes, keep))
            )
        counts = builder.emit(relax.op.sum(as_dtype(builder, x, "int32"), axes, keep))  # TVM has no max of booleans
        return builder.emit(relax.op.greater(counts, like(counts, 0)))
    # The fallback accumulates a sum or a mean of halves in float32, and a layer norm is recognised without casts.
    x = widened(builder, x) if kind == "prod" else x
    return as_dtype(builder, getattr(relax.op, kind)(x, axes, keep), dtype)


def arg_extreme(
    builder: relax.BlockBuilder, kind: str, x: Expr, axis: int, keep: bool = False, last: bool = False
) -> Expr:
    """The first index of the "max" or the "min", or the last."""
    x = _comparable(builder, x)
    shape, axis = dims_of(x), axis % x.ty.ndim
    is_found = relax.op.equal(x, reduce(builder, kind, x, [axis], keep=True))
    if is_float(dtype_of(x)):
        is_found = relax.op.logical_or(is_found, relax.op.isnan(x))
    otherwise = scalar(builder, 0 if last else neutral("min", "int32"), "int64")
    found = builder.emit(relax.op.where(is_found, positions(builder, shape, axis), otherwise))
    return reduce(builder, "max" if last else "min", found, [axis], keep)


def scan(builder: relax.BlockBuilder, kind: str, x: Expr, axis: int, exclusive: bool = False) -> Expr:
    """`kind` is "cumsum" or "cumprod"."""
    dtype = dtype_of(x)
    result = getattr(relax.op, kind)(widened(builder, x), axis % x.ty.ndim, wide_dtype(dtype), exclusive)
    return as_dtype(builder, result, dtype)


def sort(
    builder: relax.BlockBuilder, x: Expr, axis: int, descending: bool = False, count: Dim | None = None
) -> tuple[Expr, Expr]:
    """The values in order and their indices; only the first `count`, for a top-k. Equal values keep their order.

    An element's rank is the number of those that come before it, so a row of n takes n² comparisons.
    """
    keys, shape, axis = _comparable(builder, x), dims_of(x), axis % x.ty.ndim
    length = shape[axis]

    def precedes(index: list[PrimExpr], keys: Tensor) -> PrimExpr:
        *own, other = index
        pair = [keys(*own[:axis], other, *own[axis + 1 :]), keys(*own)]
        first, second = reversed(pair) if descending else pair
        return tirx.Select(other < own[axis], _at_most(first, second), tirx.Not(_at_most(second, first))).astype(
            "int32"
        )

    def holder(index: list[PrimExpr], ranks: Tensor) -> PrimExpr:
        *own, other = index
        rank = ranks(*own[:axis], other, *own[axis + 1 :]).astype("int64")
        return tirx.Select(tirx.EQ(rank, own[axis]), other, as_index(0))

    ranks = compute(builder, "rank", shape, precedes, keys, over=[length])
    shape[axis] = length if count is None else count
    order = compute(builder, "argsort", shape, holder, ranks, over=[length])
    return gather_elements(builder, x, order, axis), order


def _at_most(first: PrimExpr, second: PrimExpr) -> PrimExpr:
    return tirx.any(first <= second, tirx.isnan(second)) if is_float(str(first.ty.dtype)) else first <= second


def _comparable(builder: relax.BlockBuilder, x: Expr) -> Expr:
    return as_dtype(builder, x, "int32") if dtype_of(x) == "bool" else widened(builder, x)


def _of_nothing(kind: str, dtype: str) -> float:
    if dtype == "bool":
        return kind in ("min", "prod")
    if kind == "mean":
        return math.nan if is_float(dtype) else 0
    return neutral({"sum": "add", "prod": "mul"}.get(kind, kind), dtype)
