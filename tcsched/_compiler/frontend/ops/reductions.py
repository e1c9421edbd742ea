"""Reductions, scans and sorting. NaN is the maximum and the minimum, and sorts as the greatest."""

import math
from collections.abc import Sequence

from tvm import relax

from tcsched._compiler.frontend.ops.compute import neutral
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, positions, scalar, wide_dtype, widened
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, size_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Dim, Expr


def reduce(kind: str, x: Expr, axes: Sequence[int], keep: bool = False) -> Expr:
    """`kind` is "sum", "mean", "prod", "max", "min", "any" or "all". With no axes, nothing is reduced."""
    if kind in ("any", "all"):
        return reduce("max" if kind == "any" else "min", as_dtype(x, "bool"), axes, keep)
    shape, dtype = dims_of(x), dtype_of(x)
    axes = sorted({axis % len(shape) for axis in axes})
    if not axes:
        return x
    if same_extent(size_of(shape), 0):
        left = [1 if axis in axes else extent for axis, extent in enumerate(shape) if keep or axis not in axes]
        return expanded(scalar(_of_nothing(kind, dtype), dtype), left)
    if dtype == "bool":
        if kind in ("min", "prod"):
            return emit(relax.op.logical_not(reduce("any", emit(relax.op.logical_not(x)), axes, keep)))
        counts = emit(relax.op.sum(as_dtype(x, "int32"), axes, keep))  # TVM has no max of booleans
        return emit(relax.op.greater(counts, like(counts, 0)))
    # The fallback accumulates a sum or a mean of halves in float32, and a layer norm is recognised without casts.
    x = widened(x) if kind == "prod" else x
    return as_dtype(getattr(relax.op, kind)(x, axes, keep), dtype)


def arg_extreme(kind: str, x: Expr, axis: int, keep: bool = False, last: bool = False) -> Expr:
    """The first index of the "max" or the "min", or the last."""
    x, axis = as_dtype(x, "int32") if dtype_of(x) == "bool" else x, axis % x.ty.ndim
    first = getattr(relax.op, f"arg{kind}")
    if last:
        return emit(scalar(dims_of(x)[axis] - 1, "int64") - first(relax.op.flip(x, axis), axis, keep))
    return emit(first(x, axis, keep))


def scan(kind: str, x: Expr, axis: int, exclusive: bool = False) -> Expr:
    """`kind` is "cumsum" or "cumprod"."""
    dtype = dtype_of(x)
    result = getattr(relax.op, kind)(widened(x), axis % x.ty.ndim, wide_dtype(dtype), exclusive)
    return as_dtype(result, dtype)


def running_extreme(kind: str, x: Expr, axis: int) -> tuple[Expr, Expr]:
    """The "max" or the "min" so far, and the index of the last element that equals it."""
    x, axis = as_dtype(x, "int32") if dtype_of(x) == "bool" else widened(x), axis % x.ty.ndim

    def running(name: str, x: Expr) -> Expr:
        return emit(call_extra(name, [x, axis], x.ty))

    extremes = running(f"cum{kind}", x)
    is_found = relax.op.equal(x, extremes)
    if is_float(dtype_of(x)):
        is_found = relax.op.logical_or(is_found, relax.op.isnan(x))
    found = relax.op.where(is_found, positions(dims_of(x), axis), scalar(0, "int64"))
    return extremes, running("cummax", emit(found))


def sort(x: Expr, axis: int, descending: bool = False, count: Dim | None = None) -> tuple[Expr, Expr]:
    """The values in order and their indices; only the first `count`, for a top-k. Equal values keep their order."""
    shape, axis = dims_of(x), axis % x.ty.ndim
    if count is None or (isinstance(count, int) and count > 0):
        call = relax.op.topk(x, count or 0, axis, "both", descending, "int64")  # To Relax, a k of 0 means all.
    else:
        shape[axis] = count
        types = [relax.TensorType(shape, dtype) for dtype in (dtype_of(x), "int64")]
        call = call_extra("dynamic_topk", [x, axis, descending], *types)
    both = emit(call)
    return emit(both[0]), emit(both[1])


def _of_nothing(kind: str, dtype: str) -> float:
    if dtype == "bool":
        return kind in ("min", "prod")
    if kind == "mean":
        return math.nan if is_float(dtype) else 0
    return neutral({"sum": "add", "prod": "mul"}.get(kind, kind), dtype)
