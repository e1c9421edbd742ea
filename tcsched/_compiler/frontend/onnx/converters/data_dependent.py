"""Operators whose result has a length that depends on data. It is counted on the GPU, and read back."""

from tvm import relax, tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.shapes import concatenate, reshape
from tcsched._compiler.frontend.onnx.node import Converter, Node, axis_of
from tcsched._compiler.frontend.ops import indexing
from tcsched._compiler.frontend.ops.compute import as_index, clamped, compute
from tcsched._compiler.frontend.ops.reductions import reduce, scan
from tcsched._compiler.frontend.ops.selection import coordinates_of_true, offsets_of_true
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, positions, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, is_one, size_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Expr, PrimExpr, Tensor


def _non_zero(node: Node) -> Expr:
    x = node.tensor(0)
    coordinates = coordinates_of_true(reshape(node, x, dims_of(x) or [1]))
    return concatenate(node, [reshape(node, each, [1, *dims_of(each)]) for each in coordinates], 0)


def _along_axis(node: Node) -> tuple[Expr, int]:
    """The first input and its axis. Without one, it is flattened."""
    x, axis = node.tensor(0), node.attributes.get("axis")
    return (reshape(node, x, [size_of(dims_of(x))]), 0) if axis is None else (x, axis_of(axis, x.ty.ndim))


def _compress(node: Node) -> Expr:
    x, axis = _along_axis(node)
    return indexing.index(x, [*[None] * axis, offsets_of_true(node.tensor(1))])


def _unique(node: Node) -> list[Expr]:
    """Equal slices are neighbours once they are sorted, and the first of them is the one that came first."""
    x, axis = _along_axis(node)
    others = [other for other in range(x.ty.ndim) if other != axis]
    length, width = dims_of(x)[axis], size_of([dims_of(x)[other] for other in others])

    def argsort(vector: Expr) -> Expr:
        return emit(op.argsort(vector, 0, False, "int64"))

    def inverted(order: Expr) -> Expr:
        return emit(call_extra("inverse_permutation", [order], order.ty))

    def at(tensor: Expr, indices: Expr) -> Expr:
        return emit(op.take(tensor, indices, 0))

    rows = reshape(node, emit(op.permute_dims(x, [axis, *others])), [length, width])
    if is_one(width):
        order = argsort(reshape(node, rows, [length]))
    else:
        order = emit(call_extra("argsort_rows", [rows], relax.TensorType([length], "int64")))
    is_first = _differs_from_the_last(at(rows, order))
    starts = offsets_of_true(is_first)
    (count,) = dims_of(starts)

    def group_size(index: list[PrimExpr], starts: Tensor) -> PrimExpr:
        following = index[0] + 1
        return tirx.Select(following < count, starts(clamped(following, count)), as_index(length)) - starts(index[0])

    indices, counts = at(order, starts), compute("unique_count", [count], group_size, starts)
    groups = scan("cumsum", as_dtype(is_first, "int64"), 0)
    inverse = at(emit(groups - like(groups, 1)), inverted(order))
    if not node.attributes["sorted"]:
        as_they_came = argsort(indices)
        indices, counts = at(indices, as_they_came), at(counts, as_they_came)
        inverse = at(inverted(as_they_came), inverse)
    return [op.take(x, indices, axis), indices, inverse, counts]


def _differs_from_the_last(rows: Expr) -> Expr:
    """Whether each row of a matrix differs from the one before it, as the first does. NaN equals NaN."""
    rows = as_dtype(rows, "int32") if dtype_of(rows) == "bool" else widened(rows)
    length = dims_of(rows)[0]

    def differs(index: list[PrimExpr], rows: Tensor) -> PrimExpr:
        own, last = rows(*index), rows(clamped(index[0] - 1, length), index[1])
        both_nan = [tirx.all(tirx.isnan(own), tirx.isnan(last))] if is_float(str(own.ty.dtype)) else []
        return tirx.Not(tirx.any(tirx.EQ(own, last), *both_nan))

    elements = compute("differs", dims_of(rows), differs, rows)
    numbers = positions([length], 0)
    return emit(op.logical_or(reduce("any", elements, [1]), op.equal(numbers, like(numbers, 0))))


CONVERTERS = {
    "Compress": Converter(_compress, "axis"),
    "NonZero": Converter(_non_zero),
    "Unique": Converter(_unique, "axis sorted"),
}
