"""Reading and writing a tensor at indices that are tensors. Writes to one place are applied in order.

An index out of range is an error. With `from_end`, a negative one counts from the end.
"""

from collections.abc import Sequence

from tvm import relax

from tcsched._compiler.frontend.ops import state
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.compute import as_index, compute
from tcsched._compiler.frontend.ops.slicing import concatenate, slice_at
from tcsched._compiler.frontend.ops.tensors import aligned, broadcast_shape, expanded, reshaped, transposed
from tcsched._compiler.frontend.values import emit, same_extent
from tcsched._compiler.graph.exprs import dims_of, is_one, same_shape, size_of
from tcsched._compiler.graph.layouts import inverse
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor

_MOST_ROWS_IN_PLACE = 2**14  # Each is compared with every other, unless their positions are known to differ.


def gather_elements(x: Expr, indices: Expr, axis: int, *, from_end: bool = True) -> Expr:
    """`result[i, j] = x[i, indices[i, j]]`, for axis 1."""
    axis %= x.ty.ndim
    indices = checked_indices(indices, dims_of(x)[axis], from_end=from_end)

    def element(index: list[PrimExpr], x: Tensor, indices: Tensor) -> PrimExpr:
        return x(*index[:axis], indices(*index), *index[axis + 1 :])

    return compute("gather", dims_of(indices), element, x, indices)


def index(x: Expr, indices: Sequence[Expr | None], *, from_end: bool = True) -> Expr:
    """NumPy's advanced indexing, with an integer tensor or None (a whole slice) for each leading axis."""
    plan = _Indexing(x, indices, from_end)
    if len(plan.axes) == 1:
        return emit(relax.op.take(x, plan.tensors[0], plan.axes[0], mode="clip"))

    def element(index: list[PrimExpr], x: Tensor, *tensors: Tensor) -> PrimExpr:
        end = plan.position + len(plan.shape)
        chosen = iter(plan.chosen(index[plan.position : end], tensors))
        rest = iter(index[: plan.position] + index[end:])
        return x(*(next(chosen if axis in plan.axes else rest) for axis in range(len(plan.extents))))

    return compute("index", plan.among(plan.extents, plan.shape), element, x, *plan.tensors)


def index_put(
    x: Expr, indices: Sequence[Expr | None], values: Expr, reduction: str = "update", *, from_end: bool = True
) -> Expr:
    """`x` after `x[indices] = values`. "add", "mul", "max" and "min" combine the values with what is there."""
    plan = _Indexing(x, indices, from_end)
    if same_extent(size_of(plan.shape), 0):
        return x
    values = expanded(values, plan.among(plan.extents, plan.shape))
    of_indices = range(plan.position, plan.position + len(plan.shape))
    values = transposed(values, _to_front(of_indices, values.ty.ndim))
    if _is_written_in_place(x, size_of(plan.shape), reduction):
        given = [expanded(each, plan.shape) for each in indices if each is not None]
        return state.write_indexed(x, plan.axes, given, values, from_end=from_end)
    # Relax indexes only leading axes.
    order = _to_front(plan.axes, x.ty.ndim)
    components = [expanded(each, plan.shape) for each in plan.tensors]
    places = concatenate([reshaped(each, [*plan.shape, 1]) for each in components], -1)
    written = emit(relax.op.scatter_nd(transposed(x, order), places, values, reduction))
    return transposed(written, inverse(order))


def scatter_elements(
    x: Expr, indices: Expr, values: Expr, axis: int, reduction: str = "update", *, from_end: bool = True
) -> Expr:
    """`x` after `x[i, indices[i, j]] = values[i, j]`, for axis 1. `indices` may be smaller than the other two."""
    if same_extent(size_of(dims_of(indices)), 0):
        return x
    axis, shape = axis % x.ty.ndim, dims_of(indices)
    checked = checked_indices(indices, dims_of(x)[axis], from_end=from_end)
    for each, extent in enumerate(shape):
        values = slice_at(values, each, 0, extent)
    are_whole_rows = same_shape([*shape[:axis], dims_of(x)[axis], *shape[axis + 1 :]], dims_of(x))
    is_in_place = are_whole_rows and _is_written_in_place(x, shape[axis], reduction)
    if is_in_place and (lines := state.as_lines(indices, axis)) is not None:
        return state.write_lines(x, values, lines, axis, from_end=from_end)
    return emit(relax.op.scatter_elements(x, checked, values, axis, reduction))


def _is_written_in_place(x: Expr, count: Dim, reduction: str) -> bool:
    return reduction == "update" and state.is_state(x) and not (isinstance(count, int) and count > _MOST_ROWS_IN_PLACE)


def _to_front(axes: Sequence[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


class _Indexing:
    """The index tensors broadcast to `shape`, which stands at `position` among the axes that are not indexed."""

    def __init__(self, x: Expr, indices: Sequence[Expr | None], from_end: bool) -> None:
        self.extents = dims_of(x)
        self.axes = [axis for axis, each in enumerate(indices) if each is not None]
        checked = (checked_indices(indices[axis], self.extents[axis], from_end=from_end) for axis in self.axes)
        self.tensors = aligned(*checked)
        self.shape = broadcast_shape([dims_of(each) for each in self.tensors])
        self.position = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    def among(self, by_axis: Sequence[Dim], broadcast: Sequence[Dim]) -> list[Dim]:
        rest = [each for axis, each in enumerate(by_axis) if axis not in self.axes]
        return [*rest[: self.position], *broadcast, *rest[self.position :]]

    def chosen(self, index: Sequence[PrimExpr], tensors: Sequence[Tensor]) -> list[PrimExpr]:
        """The index along each indexed axis, at an index into `shape`."""
        found = []
        for tensor, own in zip(tensors, map(dims_of, self.tensors), strict=True):
            pairs = zip(own, index[len(index) - len(own) :], strict=True)
            found.append(tensor(*(as_index(0) if is_one(extent) else at for extent, at in pairs)))
        return found
