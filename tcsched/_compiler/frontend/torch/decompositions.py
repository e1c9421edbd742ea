"""Reducing a program to the operators that have converters, with nothing done in place."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from tcsched._compiler.frontend.torch.call import CONVERTERS, enter_in, operators
from tcsched._compiler.frontend.torch.quantized import QUANTIZED

aten = torch.ops.aten

# PyTorch has decompositions of these, though it counts them as core operators or leaves them out of its export.
_ALSO_PYTORCHS = """elu grid_sampler_2d native_batch_norm _native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _batch_norm_no_update _addmm_activation dist"""

_OWN: dict[Any, Callable[..., Any]] = {}
_decomposes = functools.partial(enter_in, _OWN)


def decomposition_table() -> Any:
    table = torch.export.default_decompositions()
    table.update({**get_decompositions(operators(_ALSO_PYTORCHS)), **_OWN, **QUANTIZED})
    for op in CONVERTERS:
        table.pop(op, None)
    return table


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@_decomposes("instance_norm")
def _instance_norm(x: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> torch.Tensor:
    running_mean, _, use_input_stats, _, epsilon, _ = rest
    if use_input_stats and running_mean is None:
        return torch.group_norm(x, x.shape[1], weight, bias, epsilon)
    return aten.instance_norm.default.decompose(x, weight, bias, *rest)


@_decomposes("native_dropout")
def _dropout(x: torch.Tensor, probability: float, train: bool | None) -> Any:
    if train is not False and probability:
        return NotImplemented
    return x.clone(), torch.ones_like(x, dtype=torch.bool)


@_decomposes("linalg_vector_norm")
def _vector_norm(
    x: torch.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    sizes, dim = _widened(x.to(dtype or x.dtype)).abs(), [] if dim is None else dim
    if math.isinf(order):
        norm = (sizes.amax if order > 0 else sizes.amin)(dim, keepdim)
    else:
        norm = (sizes != 0).sum(dim, keepdim) if order == 0 else (sizes**order).sum(dim, keepdim) ** (1 / order)
    return norm.to(dtype or x.dtype)


@_decomposes("_cdist_forward")
def _distances(x: torch.Tensor, y: torch.Tensor, order: float, _mode: Any) -> torch.Tensor:
    return _vector_norm(_widened(x).unsqueeze(-2) - _widened(y).unsqueeze(-3), order, -1).to(x.dtype)


@_decomposes("round.decimals")
def _round(x: torch.Tensor, *, decimals: int) -> torch.Tensor:
    wide, scale = _widened(x), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


@_decomposes("fmax", torch.gt)
@_decomposes("fmin", torch.lt)
def _extreme_without_nan(wins: Callable[..., torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(wins(x, y) | y.isnan(), x, y)


@_decomposes("signbit")
def _sign_bit(x: torch.Tensor) -> torch.Tensor:
    return (torch.ones_like(x).copysign(x) if x.is_floating_point() else x) < 0


@_decomposes("kthvalue")
def _kth_value(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    # A top-k with a dynamic k would add guards to the program.
    least = x.topk(k, dim, largest=False) if isinstance(k, int) else x.sort(dim=dim, stable=True)
    kth = (each.narrow(dim, k - 1, 1) for each in least)
    return tuple((each if keepdim else each.squeeze(dim)).clone() for each in kth)


@_decomposes("median.dim")
def _median_along(x: torch.Tensor, dim: int, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    """The lower of the two in the middle; or a NaN, if there is one."""
    value, index = _kth_value(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    greatest, where = x.max(dim, keepdim)
    return torch.where(greatest.isnan(), greatest, value), torch.where(greatest.isnan(), where, index)


@_decomposes("median")
def _median(x: torch.Tensor) -> torch.Tensor:
    return _median_along(x.flatten(), 0)[0]


@_decomposes("mode")
def _mode(x: torch.Tensor, dim: int = -1, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    """The least of the most frequent values, and the index of its last occurrence."""
    if not x.ndim:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, indices = x.movedim(dim, -1).sort(stable=True)
    places = torch.arange(x.shape[dim], device=x.device)
    starts = torch.where(values != values.roll(1, -1), places, 0).cummax(-1)[0]
    end = (places - starts).argmax(-1, keepdim=True)  # of the first of the longest runs
    found = (each.gather(-1, end).movedim(-1, dim) for each in (values, indices))
    return tuple((each if keepdim else each.squeeze(dim)).contiguous() for each in found)


@_decomposes("bucketize.Tensor")
def _bucketize(x: torch.Tensor, boundaries: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.searchsorted(boundaries, x, **options)


@_decomposes("masked_scatter")
def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not source.numel():
        return x.clone()
    return torch.where(mask, source.flatten()[mask.flatten().cumsum(0) - 1].view(x.shape), x)


@_decomposes("take")
def _take(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return aten.index(x.flatten(), [index])


@_decomposes("tril", torch.le)
@_decomposes("triu", torch.ge)
def _triangle(compare: Callable[..., torch.Tensor], x: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    """By comparing two ranges, since that is how a causal mask is recognised."""
    rows = torch.arange(diagonal, diagonal + x.shape[-2], device=x.device)
    is_kept = compare(torch.arange(x.shape[-1], device=x.device), rows.unsqueeze(1))
    return (is_kept & x if x.dtype == torch.bool else torch.where(is_kept, x, 0)).contiguous()


@_decomposes("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    _scale_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    factors: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> tuple[torch.Tensor, ...]:
    """Rows of padding go into one more bag, which is dropped. The other results are for gradients."""
    count = offsets.shape[0] - include_last_offset
    bags = torch.searchsorted(offsets, torch.arange(indices.shape[0], device=table.device), right=True) - 1
    bags = torch.where(indices == padding_index, count, bags)
    rows = _widened(table.index_select(0, indices))
    rows = rows if factors is None else rows * factors.unsqueeze(1)
    zeros, how = rows.new_zeros(count + 1, table.shape[1]), ("sum", "mean", "amax")[mode]
    result = zeros.scatter_reduce(0, bags.unsqueeze(1).expand_as(rows), rows, how, include_self=False)
    return result[:count].to(table.dtype, copy=True), *(offsets.new_empty(0) for _ in range(3))


@_decomposes("put")
def _put(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor, accumulate: bool = False) -> torch.Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def _within(index: torch.Tensor, extent: int) -> torch.Tensor:
    """The same indices, after a check that refuses negative ones. PyTorch's decompositions count those from the end."""
    return torch.arange(extent, device=index.device).index_select(0, index.flatten()).view(index.shape)


def _along_an_axis(op: Any, x: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
    return get_decompositions([op])[op](x, dim, _within(index, x.shape[dim] if x.ndim else 1), *rest, **options)


def _unpool(op: Any, x: torch.Tensor, index: torch.Tensor, size: list[int], *rest: Any) -> torch.Tensor:
    """An index beyond its own channel would reach the next one."""
    return get_decompositions([op])[op](x, _within(index, math.prod(size)), size, *rest)


_OWN.update({op: functools.partial(_along_an_axis, op) for op in operators("index_add")})
_OWN.update({op: functools.partial(_unpool, op) for op in operators("max_unpool2d max_unpool3d")})


@_decomposes("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """PyTorch's goes through `index_copy`, though this takes negative indices."""
    whole = torch.atleast_1d(x)
    fill = value.to(x.dtype) if isinstance(value, torch.Tensor) else x.new_full((), value)
    return aten.index_put(whole, [*[None] * (dim % whole.ndim), index.flatten()], fill).view(x.shape)


@_decomposes("index_reduce")
def _index_reduce(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *how: Any, **more: Any) -> Any:
    along = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return x.scatter_reduce(dim, index.long().view(along).expand(source.shape), source, *how, **more)


@_decomposes("diagonal_scatter")
def _diagonal_scatter(x: torch.Tensor, source: torch.Tensor, offset: int = 0, rows: int = 0, columns: int = 1) -> Any:
    steps = torch.arange(source.shape[-1], device=x.device)
    indices = [*[None] * (x.ndim - 2), steps + max(-offset, 0), steps + max(offset, 0)]
    return aten.index_put(x.movedim((rows, columns), (-2, -1)), indices, source).movedim((-2, -1), (rows, columns))


@_decomposes("addbmm")
def _addbmm(addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> torch.Tensor:
    return torch.addmm(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)
