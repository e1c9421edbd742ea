"""Operators whose result has a length that depends on data. It is counted on the GPU, and read back."""

import numpy as np
from tvm import tirx
from tvm.relax import op

from tcsched._frontend.onnx.converters.shapes import reshape
from tcsched._frontend.onnx.node import Converter, Node, axis_of
from tcsched._frontend.ops.compute import as_index, compute
from tcsched._frontend.ops.selection import offsets_of_true
from tcsched._frontend.ops.tensors import like, widened
from tcsched._graph.exprs import as_constant, dims_of, dtype_of, is_constant, is_float, size_of
from tcsched._tvm.aliases import Expr, PrimExpr, Tensor


def _non_zero(node: Node) -> Expr:
    x = node.tensor(0)
    if is_constant(x):
        return as_constant(np.array(np.nonzero(np.atleast_1d(x.value.numpy()))), "int64")
    shape, offsets = dims_of(x) or [1], offsets_of_true(node.builder, x)
    if len(shape) == 1:
        return reshape(node, offsets, [1, *dims_of(offsets)])

    def element(index: list[PrimExpr], offsets: Tensor) -> PrimExpr:
        along = [offsets(index[1]) // size_of(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]
        return sum(tirx.Select(tirx.EQ(index[0], as_index(axis)), at, as_index(0)) for axis, at in enumerate(along))

    return compute(node.builder, "unravel", [len(shape), *dims_of(offsets)], element, offsets)


def _along_axis(node: Node) -> tuple[Expr, int]:
    """The first input and its axis. Without one, it is flattened."""
    x, axis = node.tensor(0), node.attributes.get("axis")
    return (reshape(node, x, [size_of(dims_of(x))]), 0) if axis is None else (x, axis_of(axis, x.ty.ndim))


def _compress(node: Node) -> Expr:
    x, axis = _along_axis(node)
    return op.take(x, offsets_of_true(node.builder, node.tensor(1)), axis, mode="wrap")


def _unique(node: Node) -> list[Expr]:
    """Each slice is compared with every other, so n of them take n² comparisons."""
    builder, (x, axis) = node.builder, _along_axis(node)
    others = [other for other in range(x.ty.ndim) if other != axis]
    length, width = dims_of(x)[axis], size_of([dims_of(x)[other] for other in others])
    rows = reshape(node, node.emit(op.permute_dims(x, [axis, *others])), [length, width])
    rows = node.cast(rows, "int32") if dtype_of(rows) == "bool" else widened(builder, rows)

    def less(a: PrimExpr, b: PrimExpr) -> PrimExpr:
        return tirx.any(a < b, tirx.all(tirx.isnan(b), tirx.Not(tirx.isnan(a)))) if is_float(dtype_of(rows)) else a < b

    def differs_at(index: list[PrimExpr], rows: Tensor) -> PrimExpr:
        a, b = (rows(row, index[2]) for row in index[:2])
        return tirx.Select(tirx.any(less(a, b), less(b, a)), index[2], as_index(width) - 1)

    tables = [rows, compute(builder, "first_difference", [length] * 2, differs_at, rows, over=[width], reduction="min")]
    tables = tables if others else tables[:1]

    def precedes(one: PrimExpr, other: PrimExpr, rows: Tensor, *differences: Tensor) -> PrimExpr:
        column = differences[0](one, other) if differences else as_index(0)
        return less(rows(one, column), rows(other, column))

    def twin(index: list[PrimExpr], *tables: Tensor) -> PrimExpr:
        own, other = index
        return tirx.Select(tirx.any(precedes(own, other, *tables), precedes(other, own, *tables)), own, other)

    def earlier(index: list[PrimExpr], firsts: Tensor, *tables: Tensor) -> PrimExpr:
        own, other = index
        is_earlier = precedes(other, own, *tables) if node.attributes["sorted"] else other < firsts(own)
        return tirx.all(tirx.EQ(firsts(other), other), is_earlier).astype("int64")

    def holder(index: list[PrimExpr], inverse: Tensor) -> PrimExpr:
        return tirx.Select(tirx.EQ(inverse(index[1]), index[0]), index[1], as_index(length))

    firsts = compute(builder, "first_twin", [length], twin, *tables, over=[length], reduction="min")
    inverse = compute(builder, "unique_rank", [length], earlier, firsts, *tables, over=[length])
    count = node.read_back(op.max(inverse) + like(inverse, 1))
    indices = compute(builder, "unique_index", count, holder, inverse, over=[length], reduction="min")
    counts = compute(
        builder, "unique_count", count, lambda i, x: tirx.EQ(x(i[1]), i[0]).astype("int64"), inverse, over=[length]
    )
    return [op.take(x, indices, axis, mode="wrap"), indices, inverse, counts]


CONVERTERS = {
    "Compress": Converter(_compress, "axis"),
    "NonZero": Converter(_non_zero),
    "Unique": Converter(_unique, "axis sorted"),
}
