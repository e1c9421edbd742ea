"""Slices as Python takes them, and the joining of tensors."""

from collections.abc import Sequence

from tvm import relax, tirx

from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.state import is_state, write_slice
from tcsched._compiler.frontend.ops.tensors import expanded, with_shape
from tcsched._compiler.frontend.values import current_builder, emit, same_extent
from tcsched._compiler.graph.exprs import analyzer_for, dims_of, is_one, is_static, same_shape, shape_of, simplified
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor

# Exporters write "to the end" as the largest int32 or int64.
TO_THE_END = 2**31 - 1


def slice_axis(x: Expr, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Expr:
    """`x[start:stop:step]` along one axis."""
    return slice_at(x, axis, *slice_bounds(dims_of(x)[axis], start, stop, step), step)


def slice_bounds(extent: Dim, start: Dim | None, stop: Dim | None, step: int = 1) -> tuple[Dim, Dim]:
    """A slice's first index, and its length, which is never negative."""
    if is_static([each for each in (extent, start, stop) if each is not None]):
        taken = range(extent)[start:stop:step]
        return max(taken.start, 0), len(taken)
    extent = as_index(extent)
    low, high = (as_index(0), extent) if step > 0 else (as_index(-1), extent - 1)

    def within(end: Dim | None, default: PrimExpr) -> PrimExpr:
        if end is None:
            return default
        if isinstance(end, int) and abs(end) >= TO_THE_END:
            return high if end > 0 else low
        end = as_index(end)
        return _for_extents(tirx.Select(end < 0, tirx.max(end + extent, low), tirx.min(end, high)))

    first, last = (within(start, low), within(stop, high)) if step > 0 else (within(start, high), within(stop, low))
    span = _for_extents(tirx.max(last - first if step > 0 else first - last, as_index(0)))
    return simplified(first), simplified((span + abs(step) - 1) // abs(step))


def slice_at(x: Expr, axis: int, first: Dim, length: Dim, step: int = 1) -> Expr:
    """`length` elements from `first` on, all of which must lie within `x`."""
    shape = dims_of(x)
    axis %= len(shape)
    extent, shape[axis] = shape[axis], length
    if step == 1 and same_extent(length, extent):
        return x
    # TVM's own slice loses track of a symbolic extent in the other cases.
    is_plain = (is_static([extent]) and step > 0) if isinstance(length, int) else step == 1
    if is_plain and isinstance(first, int):
        stop = simplified(first + (length - 1) * step + 1)
        sliced = relax.op.strided_slice(x, [axis], [first], [stop], [step], assume_inbound=True)
        if same_shape(shape_of(current_builder().normalize(sliced)), shape):
            return emit(sliced)
    return compute("slice", shape, lambda i, x: x(*i[:axis], first + i[axis] * step, *i[axis + 1 :]), x)


def reversed_along(x: Expr, axis: int) -> Expr:
    return slice_at(x, axis, dims_of(x)[axis] - 1, dims_of(x)[axis], -1)


def with_slice(x: Expr, part: Expr, axis: int, first: Dim, step: int = 1) -> Expr:
    """`x`, with `part` in place of a slice that begins at `first`."""
    shape, length = dims_of(x), dims_of(part)[axis]
    axis %= len(shape)
    part = with_shape(part, [*shape[:axis], length, *shape[axis + 1 :]])
    if step == 1 and same_extent(length, shape[axis]):
        return part
    if is_state(x):
        return write_slice(x, part, axis, first, step)

    def element(index: list[PrimExpr], x: Tensor, part: Tensor) -> PrimExpr:
        offset = index[axis] - first
        is_replaced = tirx.all(offset >= 0, offset < as_index(length) * step, tirx.EQ(offset % step, as_index(0)))
        new = part(*index[:axis], clamped(offset // step, length), *index[axis + 1 :])
        return tirx.if_then_else(is_replaced, new, x(*index))

    return compute("slice_scatter", shape, element, x, part)


def concatenate(parts: Sequence[Expr], axis: int) -> Expr:
    """Parts that are empty along the axis are left out."""
    shape = dims_of(parts[0])
    axis %= len(shape)
    parts = [part for part in parts if not same_extent(dims_of(part)[axis], 0)] or parts[:1]
    parts = [with_shape(part, [*shape[:axis], dims_of(part)[axis], *shape[axis + 1 :]]) for part in parts]
    return parts[0] if len(parts) == 1 else emit(relax.op.concat(parts, axis))


def tile(x: Expr, counts: Sequence[Dim]) -> Expr:
    """`x`, repeated along each axis."""
    extents = dims_of(x)
    shape = [simplified(extent * count) for extent, count in zip(extents, counts, strict=True)]
    if all(is_one(extent) or is_one(count) for extent, count in zip(extents, counts, strict=True)):
        return expanded(x, shape)
    return compute("tile", shape, lambda at, x: x(*(i % n for i, n in zip(at, extents, strict=True))), x)


def _for_extents(expr: PrimExpr) -> PrimExpr:
    """Simplified, knowing that no variable is negative."""
    return analyzer_for(expr).simplify(expr)
