"""Dtypes, constants and broadcasting."""

from collections.abc import Sequence

import numpy as np
from tvm import relax

from tcsched._compiler.frontend.ops.compute import as_index, compute
from tcsched._compiler.frontend.values import current_builder, emit, same_extent
from tcsched._compiler.graph.exprs import cast, dims_of, dtype_of, is_one, is_static, same_shape
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._tvm.aliases import Dim, Expr

HALVES = ("float16", "bfloat16")


def wide_dtype(dtype: str) -> str:
    """The dtype in which values of this one are computed."""
    return "float32" if dtype in HALVES else dtype


def as_dtype(x: Expr, dtype: str) -> Expr:
    x = emit(x)
    if dtype == "bool" and dtype_of(x) != "bool":
        x = widened(x)
        return emit(relax.op.logical_not(relax.op.equal(x, like(x, 0))))  # NaN is true
    return emit(cast(x, dtype))


def widened(x: Expr) -> Expr:
    x = emit(x)
    return as_dtype(x, wide_dtype(dtype_of(x)))


def like(x: Expr, value: float) -> Expr:
    """A scalar constant of `x`'s dtype."""
    with np.errstate(over="ignore"):
        return relax.const(value, dtype_of(x))


def scalar(value: Dim | float, dtype: str) -> Expr:
    """A number, or an expression in the model's extents, as a tensor with no axes."""
    if isinstance(value, int | float):
        with np.errstate(over="ignore"):
            return relax.const(value, dtype)
    if dtype in ("int32", "int64") and str(value.ty.dtype) == "int64":  # in the form that `host_number` reads
        return as_dtype(reshaped(relax.op.arange(value, value + 1, 1, "int64"), []), dtype)
    return as_dtype(compute("extent", [], lambda _: value), dtype)


def positions(shape: Sequence[Dim], axis: int) -> Expr:
    """0, 1, 2... along one axis, in int64. It broadcasts to `shape`."""
    own = [extent if index == axis else 1 for index, extent in enumerate(shape)]
    if isinstance(shape[axis], int) and shape[axis] <= MOST_COMPUTED_ELEMENTS:
        return relax.const(np.arange(shape[axis]).reshape(own), "int64")
    return reshaped(relax.op.arange(0, shape[axis], 1, "int64"), own)


def reshaped(x: Expr, shape: Sequence[Dim]) -> Expr:
    """The shape is taken as it is: 0 and −1 have no meaning of their own."""
    x = emit(x)
    if same_shape(dims_of(x), shape):
        return x
    if any(isinstance(extent, int) and not extent for extent in shape):  # Relax would copy an extent of `x` there
        return emit(relax.op.zeros(relax.ShapeExpr([*map(as_index, shape)]), dtype_of(x)))
    return emit(relax.op.reshape(x, relax.ShapeExpr([*map(as_index, shape)])))


def transposed(x: Expr, order: list[int]) -> Expr:
    return x if order == sorted(order) else emit(relax.op.permute_dims(x, order))


def expanded(x: Expr, shape: Sequence[Dim]) -> Expr:
    x = _broadcastable(emit(x), shape)
    if same_shape(dims_of(x), shape):
        return x
    return emit(relax.op.broadcast_to(x, relax.ShapeExpr([*map(as_index, shape)])))


def with_shape(x: Expr, shape: Sequence[Dim]) -> Expr:
    """`x`, which must have this shape. What cannot be proved now is checked when the model runs."""
    own = dims_of(x)
    if same_shape(own, shape):
        return x
    pairs = zip(own, shape, strict=False)
    if len(own) != len(shape) or any(is_static(pair) and pair[0] != pair[1] for pair in pairs):
        raise ValueError(f"a tensor has the shape {own} where {list(shape)} is needed")
    return checked_shape(x, shape)


def checked_shape(x: Expr, shape: Sequence[Dim]) -> Expr:
    """`x` with this shape of the same rank, after a check when the model runs."""
    return current_builder().match_cast(x, relax.TensorType([*map(as_index, shape)], dtype_of(x)))


def broadcast_shape(shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """A symbolic extent is taken not to be the 1 that stretches."""
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = [shape[axis] for shape in shapes if len(shape) >= -axis and not is_one(shape[axis])]
        result.append(min(extents, key=lambda extent: (not isinstance(extent, int), len(str(extent))), default=1))
    return result


def unstretched(own: Sequence[Dim], shape: Sequence[Dim]) -> list[Dim]:
    """The shape that a tensor needs to broadcast to `shape`: that one's extents, but where its own are 1."""
    return [1 if is_one(extent) else shape[axis] for axis, extent in enumerate(own, -len(own))]


def matmul_shapes(left: Sequence[Dim], right: Sequence[Dim]) -> tuple[list[Dim], list[Dim]]:
    """The shapes that a matmul's operands need, in which extents that must be equal are written alike."""
    batch = broadcast_shape([left[:-2], right[:-2]])
    inner = min(left[-1], right[-2:][0], key=lambda extent: not isinstance(extent, int))
    rows, columns = left[-2:-1], right[1:][-1:]
    return [*unstretched(left[:-2], batch), *rows, inner], [*unstretched(right[:-2], batch), inner, *columns]


def aligned(*tensors: Expr) -> list[Expr]:
    """The tensors, with extents that TVM can broadcast against each other."""
    shape = broadcast_shape([dims_of(x) for x in tensors])
    return [_broadcastable(x, shape) for x in tensors]


def _broadcastable(x: Expr, shape: Sequence[Dim]) -> Expr:
    own = dims_of(x)
    pairs = zip(own, shape[len(shape) - len(own) :], strict=True)
    return with_shape(x, [one if is_one(one) or same_extent(one, other) else other for one, other in pairs])
