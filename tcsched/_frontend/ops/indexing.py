"""Reading and writing a tensor at indices that are tensors. An index wraps round, so −1 is the last.

A write is stated as a read: each element of the result looks through the indices for those that name it. That needs no
atomics, and where indices repeat the last one wins, as on a CPU. It costs a comparison for each element and index.
"""

from collections.abc import Callable, Sequence

from tvm import relax, tirx

from tcsched._frontend.ops.compute import as_index, combined, compute, neutral
from tcsched._frontend.ops.tensors import aligned, as_dtype, broadcast_shape, expanded, wide_dtype
from tcsched._frontend.values import same_extent
from tcsched._graph.exprs import dims_of, dtype_of, is_one, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor


def gather_elements(builder: relax.BlockBuilder, x: Expr, indices: Expr, axis: int) -> Expr:
    """`result[i, j] = x[i, indices[i, j]]`, for axis 1."""
    axis %= x.ty.ndim
    extent = dims_of(x)[axis]

    def element(index: list[PrimExpr], x: Tensor, indices: Tensor) -> PrimExpr:
        return x(*index[:axis], _wrapped(indices(*index), extent), *index[axis + 1 :])

    return compute(builder, "gather", dims_of(indices), element, x, indices)


def index(builder: relax.BlockBuilder, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    """NumPy's advanced indexing, with an integer tensor or None (a whole slice) for each leading axis."""
    plan = _Indexing(builder, x, indices)
    if len(plan.axes) == 1:
        return builder.emit(relax.op.take(x, as_dtype(builder, plan.tensors[0], "int64"), plan.axes[0], mode="wrap"))

    def element(index: list[PrimExpr], x: Tensor, *tensors: Tensor) -> PrimExpr:
        end = plan.position + len(plan.shape)
        chosen, rest = (
            iter(plan.chosen(index[plan.position : end], tensors)),
            iter(index[: plan.position] + index[end:]),
        )
        return x(*(next(chosen if axis in plan.axes else rest) for axis in range(len(plan.extents))))

    return compute(builder, "index", plan.among(plan.extents, plan.shape), element, x, *plan.tensors)


def index_put(
    builder: relax.BlockBuilder, x: Expr, indices: Sequence[Expr | None], values: Expr, reduction: str = "none"
) -> Expr:
    """`x` after `x[indices] = values`. "add", "mul", "max" and "min" combine the values with what is there."""
    plan = _Indexing(builder, x, indices)
    count = size_of(plan.shape)
    if same_extent(count, 0):
        return x
    values = expanded(builder, values, plan.among(plan.extents, plan.shape))

    def names(target: list[PrimExpr], number: PrimExpr, *tensors: Tensor) -> PrimExpr:
        return tirx.all(*map(tirx.EQ, plan.chosen(_unravelled(number, plan.shape), tensors), target))

    def value(index: list[PrimExpr], number: PrimExpr, values: Tensor) -> PrimExpr:
        return values(*plan.among(index, _unravelled(number, plan.shape)))

    return _scatter(builder, x, plan.axes, count, plan.tensors, names, values, value, reduction)


def scatter_elements(
    builder: relax.BlockBuilder, x: Expr, indices: Expr, values: Expr, axis: int, reduction: str = "none"
) -> Expr:
    """`x` after `x[i, indices[i, j]] = values[i, j]`, for axis 1. `indices` may be smaller than the other two."""
    axis %= x.ty.ndim
    extents, shape = dims_of(x), dims_of(indices)
    if same_extent(size_of(shape), 0):
        return x
    smaller = [each for each in range(len(shape)) if each != axis and not same_extent(shape[each], extents[each])]

    def source(index: list[PrimExpr], number: PrimExpr) -> list[PrimExpr]:
        inside = [tirx.min(at, as_index(shape[each]) - 1) if each in smaller else at for each, at in enumerate(index)]
        return [*inside[:axis], number, *inside[axis + 1 :]]

    def names(target: list[PrimExpr], number: PrimExpr, indices: Tensor) -> PrimExpr:
        chosen = _wrapped(indices(*source(target, number)), extents[axis])
        return tirx.all(tirx.EQ(chosen, target[axis]), *(target[each] < shape[each] for each in smaller))

    def value(index: list[PrimExpr], number: PrimExpr, values: Tensor) -> PrimExpr:
        return values(*source(index, number))

    return _scatter(builder, x, range(len(extents)), shape[axis], [indices], names, values, value, reduction)


def _scatter(
    builder: relax.BlockBuilder,
    x: Expr,
    axes: Sequence[int],
    count: Dim,
    indices: Sequence[Expr],
    names: Callable[..., PrimExpr],
    values: Expr,
    value: Callable[..., PrimExpr],
    reduction: str,
) -> Expr:
    """Of `count` writes, `names` tells whether one is to the given index along `axes`, and `value` what it writes."""
    shape, dtype = dims_of(x), dtype_of(x)
    if reduction == "none":

        def writer(index: list[PrimExpr], *indices: Tensor) -> PrimExpr:
            return tirx.Select(names(index[:-1], index[-1], *indices), index[-1], as_index(-1))

        def element(index: list[PrimExpr], x: Tensor, values: Tensor, last: Tensor) -> PrimExpr:
            number = last(*(index[axis] for axis in axes))
            return tirx.if_then_else(number >= 0, value(index, tirx.max(number, as_index(0)), values), x(*index))

        targets = [shape[axis] for axis in axes]
        last = compute(builder, "last_write", targets, writer, *indices, over=[count], reduction="max")
        return compute(builder, "scatter", shape, element, x, values, last)

    wide = "int32" if dtype == "bool" else wide_dtype(dtype)

    def term(index: list[PrimExpr], values: Tensor, *indices: Tensor) -> PrimExpr:
        *own, number = index
        is_named = names([own[axis] for axis in axes], number, *indices)
        skipped = tirx.const(neutral(reduction, wide), wide)
        return tirx.if_then_else(is_named, value(own, number, values).astype(wide), skipped)

    def updated(index: list[PrimExpr], x: Tensor, written: Tensor) -> PrimExpr:
        return combined(reduction, x(*index).astype(wide), written(*index))

    written = compute(builder, f"scatter_{reduction}", shape, term, values, *indices, over=[count], reduction=reduction)
    return as_dtype(builder, compute(builder, "scatter", shape, updated, x, written), dtype)


class _Indexing:
    """The index tensors broadcast to `shape`, which stands at `position` among the axes that are not indexed."""

    def __init__(self, builder: relax.BlockBuilder, x: Expr, indices: Sequence[Expr | None]) -> None:
        self.extents = dims_of(x)
        self.axes = [axis for axis, each in enumerate(indices) if each is not None]
        self.tensors = aligned(builder, *(each for each in indices if each is not None))
        self.shape = broadcast_shape([dims_of(each) for each in self.tensors])
        self.position = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def among(self, by_axis: Sequence[Dim], broadcast: Sequence[Dim]) -> list[Dim]:
        rest = [each for axis, each in enumerate(by_axis) if axis not in self.axes]
        return [*rest[: self.position], *broadcast, *rest[self.position :]]

    def chosen(self, index: Sequence[PrimExpr], tensors: Sequence[Tensor]) -> list[PrimExpr]:
        """The index along each indexed axis, at an index into `shape`."""
        found = []
        for axis, tensor, own in zip(self.axes, tensors, map(dims_of, self.tensors), strict=True):
            pairs = zip(own, index[len(index) - len(own) :], strict=True)
            value = tensor(*(as_index(0) if is_one(extent) else at for extent, at in pairs))
            found.append(_wrapped(value, self.extents[axis]))
        return found


def _wrapped(index: PrimExpr, extent: Dim) -> PrimExpr:
    return tirx.floormod(index.astype("int64"), as_index(extent))


def _unravelled(number: PrimExpr, shape: Sequence[Dim]) -> list[PrimExpr]:
    return [number // size_of(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]
