"""Operators that make tensors, or move their elements about."""

import itertools
from typing import Any

import torch
from tvm import relax, tirx

from tcsched._compiler.frontend.ops import slicing
from tcsched._compiler.frontend.ops.checks import require
from tcsched._compiler.frontend.ops.compute import compute
from tcsched._compiler.frontend.ops.indexing import index, index_put
from tcsched._compiler.frontend.ops.tensors import expanded, like, positions, reshaped, with_shape
from tcsched._compiler.frontend.torch.call import AtenCall, converts, is_value
from tcsched._compiler.frontend.torch.extents import DataDependent
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, is_float, is_one, is_static, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


@converts("alias clone _to_copy")
def _same(call: AtenCall, x: Expr, non_blocking: bool = False) -> Expr:
    return x


@converts("copy")
def _copy(call: AtenCall, x: Expr, source: Any, non_blocking: bool) -> Expr:
    return expanded(call.tensor(source), dims_of(x))


@converts("full full_like")
def _full(call: AtenCall, _size: Any, value: Any) -> Expr | torch.Tensor:
    if is_static(call.shape) and isinstance(value, int | float):
        number = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return number.to(call.example.dtype).expand(call.shape)
    return expanded(call.tensor(value), call.shape)


@converts("empty.memory_format empty_strided empty_permuted new_empty_strided")
def _empty(call: AtenCall, *_layout: Any) -> Expr | torch.Tensor:
    return _full(call, None, 0)


@converts("_local_scalar_dense scalar_tensor")
def _item(call: AtenCall, x: Any) -> Expr:
    """The number stays on the device, as a tensor with no axes."""
    return reshaped(x if is_value(x) else call.tensor(x), [])


@converts("arange.start_step")
def _arange(call: AtenCall, start: Any, _end: Any, step: Any) -> Expr:
    if not is_float(call.dtype) and isinstance(step, int) and step == 1 and not is_value(start):
        return relax.op.arange(start, simplified(start + call.shape[0]), 1, "int64")  # as a causal mask is recognised
    dtype = "float64" if is_float(call.dtype) else "int64"
    steps = call.tensor(positions(call.shape, 0), dtype)
    return steps * call.tensor(step, dtype) + call.tensor(start, dtype)


@converts("view view_copy")
def _view(call: AtenCall, x: Expr, _size: Any) -> Expr:
    own, wanted = size_of(dims_of(x)), size_of(call.shape)
    if not call.extents.relations.require_equal(own, wanted):  # as where an odd length is halved
        x = with_shape(reshaped(x, [own]), [wanted])
    return reshaped(x, call.shape)


@converts("unsqueeze")
def _unsqueeze(call: AtenCall, x: Expr, axis: int) -> Expr:
    return relax.op.expand_dims(x, axis % (x.ty.ndim + 1))


@converts("squeeze.dims")
def _squeeze(call: AtenCall, x: Expr, axes: list[int]) -> Expr:
    """PyTorch traces as if a dynamic axis were never 1, and notes no guard. At 1 the result has one axis fewer."""
    traced = call.argument(0).shape
    axes = [axis % len(traced) for axis in axes if traced]
    dropped = [axis for axis in axes if str(traced[axis]) == "1"]
    if not all(user.target is torch.ops.aten.view.default for user in call.node.users):
        for extent in (dims_of(x)[axis] for axis in axes if axis not in dropped):
            if not call.extents.relations.require(extent, "!=", 1):
                _require_not_1(call, extent)
    return _without_axes(x, dropped) if dropped else x


def _require_not_1(call: AtenCall, extent: Dim) -> None:
    """Of a length that is no condition on the inputs' sizes, as where it depends on their values."""
    failure = "meets an axis of length 1, and was traced for a longer one"
    if isinstance(extent, int):
        raise ValueError(f"it {failure}")
    require(relax.op.not_equal(*call.promoted(extent, 1, dtype="int64")), failure)


def _without_axes(x: Expr, axes: list[int]) -> Expr:
    shape = [1 if axis in axes else extent for axis, extent in enumerate(dims_of(x))]
    return relax.op.squeeze(with_shape(x, shape), axes)


@converts("permute permute_copy")
def _permute(call: AtenCall, x: Expr, axes: list[int]) -> Expr:
    return relax.op.permute_dims(x, [axis % len(axes) for axis in axes]) if len(axes) > 1 else x


@converts("expand")
def _expand(call: AtenCall, x: Expr, _size: Any, implicit: bool) -> Expr:
    return expanded(x, call.shape)


@converts("repeat")
def _repeat(call: AtenCall, x: Expr, repeats: list[Dim]) -> Expr:
    x = reshaped(x, [1] * (len(repeats) - x.ty.ndim) + dims_of(x))
    return slicing.tile(x, repeats)


@converts("flip")
def _flip(call: AtenCall, x: Expr, axes: list[int]) -> Expr:
    for axis in axes if x.ty.ndim else ():
        x = slicing.reversed_along(x, axis)
    return x


@converts("cat")
def _cat(call: AtenCall, parts: list[Expr], axis: int) -> Expr:
    """An empty vector may stand among tensors of any rank."""
    parts = [call.tensor(part) for part in parts if not (part.ty.ndim == 1 and same_extent(dims_of(part)[0], 0))]
    return slicing.concatenate(parts, axis)


@converts("slice.Tensor")
def _slice(call: AtenCall, x: Expr, axis: int, start: Any, stop: Any, step: int) -> Expr:
    if is_value(start) and call.extents.knows(call.example.shape[axis]):
        return index(x, _run_from(call, x, axis, start, call.shape[axis], step))
    if is_value(start) or is_value(stop):
        raise DataDependent
    first, length = slicing.slice_bounds(dims_of(x)[axis], start, stop, step)
    return slicing.slice_at(x, axis, first, _simplest(call, length, call.shape[axis]), step)


def _run_from(call: AtenCall, x: Expr, axis: int, start: Expr, length: Dim, step: int) -> list[Expr | None]:
    """A slice's indices, where a tensor gives its start. PyTorch knows its length only if it is not cut short."""
    steps = positions([length], 0)
    steps = steps if step == 1 else emit(steps * like(steps, step))
    return [*[None] * (axis % x.ty.ndim), emit(steps + call.tensor(start, "int64"))]


def _simplest(call: AtenCall, own: Dim, pytorchs: Dim) -> Dim:
    """Where the axis's range shows that `x[:n]` is n long, min(n, length) would match no other tensor's shape."""
    return pytorchs if call.extents.relations.require_equal(own, pytorchs) else own


@converts("select.int")
def _select(call: AtenCall, x: Expr, axis: int, position: Any) -> Expr:
    axis %= x.ty.ndim
    if is_value(position):
        return index(x, [*[None] * axis, position])
    first, rest = slicing.slice_bounds(dims_of(x)[axis], position, None)
    length = min(rest, 1) if isinstance(rest, int) else _simplest(call, simplified(tirx.min(rest, 1)), 1)
    return _without_axes(slicing.slice_at(x, axis, first, length), [axis])


@converts("split_with_sizes")
def _split(call: AtenCall, x: Expr, _sizes: Any, axis: int) -> list[Expr]:
    sizes = [call.extents.shape(part)[axis] for part in call.node.meta["val"]]
    *starts, total = map(simplified, itertools.accumulate(sizes, initial=0))
    shape = dims_of(x)
    shape[axis] = _simplest(call, total, shape[axis])
    x = with_shape(x, shape)
    return [slicing.slice_at(x, axis, *bounds) for bounds in zip(starts, sizes, strict=True)]


@converts("slice_scatter")
def _slice_scatter(call: AtenCall, x: Expr, part: Expr, axis: int, start: Any, stop: Any, step: int) -> Expr:
    if is_value(start) and call.extents.knows(call.argument(1).shape[axis]):
        return index_put(x, _run_from(call, x, axis, start, dims_of(part)[axis], step), call.tensor(part))
    if is_value(start) or is_value(stop):
        raise ValueError("where its slice lies depends on the model's data")
    first, length = slicing.slice_bounds(dims_of(x)[axis], start, stop, step)
    shape = dims_of(part)
    shape[axis] = _simplest(call, length, shape[axis])
    if same_extent(shape[axis], 0):
        return x
    return slicing.with_slice(x, with_shape(call.tensor(part), shape), axis, first, step)


@converts("select_scatter")
def _select_scatter(call: AtenCall, x: Expr, part: Expr, axis: int, position: Any) -> Expr:
    axis %= x.ty.ndim
    if is_value(position):
        return index_put(x, [*[None] * axis, position], call.tensor(part))
    first, _ = slicing.slice_bounds(dims_of(x)[axis], position, None)
    return slicing.with_slice(x, emit(relax.op.expand_dims(call.tensor(part), axis)), axis, first)


@converts("diagonal")
def _diagonal(call: AtenCall, x: Expr, offset: int, rows: int, columns: int) -> Expr:
    starts = {rows % x.ty.ndim: max(-offset, 0), columns % x.ty.ndim: max(offset, 0)}

    def element(at: list[PrimExpr], x: Tensor) -> PrimExpr:
        rest = iter(at)
        return x(*(at[-1] + starts[axis] if axis in starts else next(rest) for axis in range(x.ndim)))

    return compute("diagonal", call.shape, element, x)


@converts("unfold")
def _unfold(call: AtenCall, x: Expr, axis: int, _size: Dim, step: Dim) -> Expr:
    if not x.ty.ndim:
        return reshaped(x, [1])
    axis %= x.ty.ndim

    def element(at: list[PrimExpr], x: Tensor) -> PrimExpr:
        return x(*at[:axis], at[axis] * step + at[-1], *at[axis + 1 : -1])

    return compute("unfold", call.shape, element, x)


@converts("as_strided as_strided_copy")
def _as_strided(call: AtenCall, x: Expr, _size: Any, strides: list[Dim], offset: Dim | None) -> Expr:
    """The strides count in the memory that PyTorch gave the tensor, so it must fill a stretch of that memory."""
    traced, shape = call.argument(0), dims_of(x)
    order = [int(axis) for axis in traced.dim_order()]
    for place, axis in enumerate(order):
        stride, dense = traced.stride(axis), size_of([shape[inner] for inner in order[place + 1 :]])
        if not is_one(shape[axis]) and not call.extents.relations.require_equal(call.extents.value(stride), dense):
            raise ValueError("its input is a view with gaps or overlaps; call contiguous() first")
    first = 0 if offset is None else simplified(offset - call.extents.value(traced.storage_offset()))
    size = size_of(shape)
    last = simplified(first + sum((extent - 1) * stride for extent, stride in zip(call.shape, strides, strict=True)))
    if (isinstance(first, int) and first < 0) or (is_static([last, size]) and last >= size):
        raise ValueError("it reads memory outside its input")
    flat = reshaped(_permute(call, x, order), [size])

    def element(at: list[PrimExpr], flat: Tensor) -> PrimExpr:
        return flat((first + sum(i * stride for i, stride in zip(at, strides, strict=True))) % flat.shape[0])

    return compute("as_strided", call.shape, element, flat)
