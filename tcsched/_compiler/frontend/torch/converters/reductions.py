"""Reductions, scans, sorting and searching."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from tvm import relax

from tcsched._compiler.frontend.ops import reductions
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.indexing import gather_elements
from tcsched._compiler.frontend.ops.norms import moments
from tcsched._compiler.frontend.ops.tensors import like, reshaped
from tcsched._compiler.frontend.torch.call import AtenCall, converts, dtype_name, is_value
from tcsched._compiler.frontend.torch.extents import DataDependent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, size_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Expr


def _axes(x: Expr, given: int | list[int] | None) -> list[int]:
    """None and an empty list both mean every axis."""
    axes = [given] if isinstance(given, int) else given or range(x.ty.ndim)
    return [axis % x.ty.ndim for axis in axes] if x.ty.ndim else []


def _require_elements(kind: str, call: AtenCall, x: Expr, given: int | list[int] | None) -> None:
    """PyTorch has no maximum or minimum of nothing. Export asserts that only of `argmax` and `argmin`."""
    for axis in _axes(x, given):
        if has_free_unbacked_symbols(call.argument(0).shape[axis]):
            require(call.tensor(dims_of(x)[axis], "int64"), f"takes the {kind} of an empty axis")


@converts("sum.dim_IntList", "sum")
@converts("mean mean.dim", "mean")
@converts("prod prod.dim_int", "prod")
@converts("max amax", "max")
@converts("min amin", "min")
def _reduce(kind: str, call: AtenCall, x: Expr, axes: Any = None, keep: bool = False) -> Expr:
    if kind in ("max", "min"):
        _require_elements(kind, call, x, axes)
    return reductions.reduce(kind, call.tensor(x), _axes(x, axes), keep)


@converts("any any.dim any.dims")
def _any(call: AtenCall, x: Expr, axes: Any = None, keep: bool = False) -> Expr:
    return reductions.reduce("any", x, [] if axes == [] else _axes(x, axes), keep)


@converts("argmax", "max")
@converts("argmin", "min")
def _arg_extreme(kind: str, call: AtenCall, x: Expr, axis: int | None, keep: bool) -> Expr:
    if axis is None or not x.ty.ndim:
        flat = reshaped(x, [size_of(dims_of(x))])
        return reshaped(reductions.arg_extreme(kind, flat, 0), call.shape)
    return reductions.arg_extreme(kind, x, axis, keep)


@converts("max.dim", "max")
@converts("min.dim", "min")
def _extreme(kind: str, call: AtenCall, x: Expr, axis: int, keep: bool) -> list[Expr]:
    return [_reduce(kind, call, x, axis, keep), _arg_extreme(kind, call, x, axis, keep)]


@converts("var_mean.correction")
def _variance_and_mean(call: AtenCall, x: Expr, given: Any, correction: float | None, keepdim: bool) -> list[Expr]:
    x = call.with_an_axis(x)
    axes = _axes(x, given)
    mean, variance = moments(x, axes)
    if correction != 0:
        count = call.tensor(size_of([dims_of(x)[axis] for axis in axes]), dtype_of(mean))
        freedom = relax.op.maximum(count - like(mean, 1 if correction is None else correction), like(mean, 0))
        variance = variance * (count / freedom)
    return [reshaped(each, call.shape) for each in (variance, mean)]


@converts("var.correction")
def _variance(call: AtenCall, x: Expr, axes: Any, correction: float | None, keepdim: bool) -> Expr:
    return _variance_and_mean(call, x, axes, correction, keepdim)[0]


@converts("cumsum", "cumsum")
@converts("cumprod", "cumprod")
def _scan(kind: str, call: AtenCall, x: Expr, axis: int) -> Expr:
    return reductions.scan(kind, call.tensor(x), axis) if x.ty.ndim else x


@converts("cummax", "max")
@converts("cummin", "min")
def _running_extreme(kind: str, call: AtenCall, x: Expr, axis: int) -> list[Expr]:
    results = reductions.running_extreme(kind, call.with_an_axis(x), axis)
    return [call.without_added_axis(each) for each in results]


@converts("sort sort.stable")
def _sort(call: AtenCall, x: Expr, dim: int, descending: bool, stable: bool | None = None) -> list[Expr]:
    return [call.without_added_axis(each) for each in reductions.sort(call.with_an_axis(x), dim, descending)]


@converts("topk")
def _top_k(call: AtenCall, x: Expr, count: Any, axis: int, largest: bool, _sorted: bool) -> list[Expr]:
    if is_value(count):
        raise DataDependent
    results = reductions.sort(call.with_an_axis(x), axis, largest, count)
    return [call.without_added_axis(each) for each in results]


@converts("searchsorted.Tensor")
def _search_sorted(
    call: AtenCall, ordered: Expr, x: Expr, out_int32: bool, right: bool, side: str | None, sorter: Expr | None
) -> Expr:
    if sorter is not None:
        ordered = gather_elements(ordered, sorter, -1)
    dtype = dtype_name(torch.result_type(call.argument(0), call.argument(1)))
    operands = [call.tensor(each, dtype) for each in (ordered, x)]
    result = relax.TensorType(dims_of(x), call.dtype)
    return call_extra("searchsorted", [*operands, right or side == "right"], result)
