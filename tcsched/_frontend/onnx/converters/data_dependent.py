"""Operators whose result has a length that depends on data. It is counted on the GPU, and read back."""

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from tcsched._frontend.onnx.converters.shapes import reshape
from tcsched._frontend.onnx.node import Converter, Node, axis_of
from tcsched._frontend.ops.compute import as_index, clamped, compute
from tcsched._frontend.ops.reductions import reduce, scan
from tcsched._frontend.ops.tensors import like, widened
from tcsched._graph.exprs import as_constant, dims_of, dtype_of, is_constant, is_float, op_name, simplified, size_of
from tcsched._tvm.aliases import Expr, PrimExpr, Tensor

# The search for the k-th true element looks at the end of each block of this many, and then within one block.
_BLOCK = 512


def _offsets_of_true(node: Node, x: Expr) -> Expr:
    """Where the elements that are not zero lie, as row-major offsets."""
    builder, size = node.builder, size_of(dims_of(x))
    if is_constant(x):
        return as_constant(np.flatnonzero(x.value.numpy()), "int64")
    if _is_filled_with_true(node, x):
        return node.emit(op.arange(0, size, 1, "int64"))
    flags = node.cast(node.cast(reshape(node, x, [size]), "bool"), "int64")
    totals = scan(builder, "cumsum", flags, 0)
    (count,) = node.read_back(reduce(builder, "sum", flags, [0]))

    def is_before(offset: PrimExpr, number: PrimExpr, totals: Tensor) -> PrimExpr:
        return tirx.Select(totals(clamped(offset, size)) <= number, as_index(1), as_index(0))

    def whole_block(index: list[PrimExpr], totals: Tensor) -> PrimExpr:
        return is_before(index[1] * _BLOCK + _BLOCK - 1, index[0], totals) * _BLOCK

    def within_block(index: list[PrimExpr], totals: Tensor, starts: Tensor) -> PrimExpr:
        return is_before(starts(index[0]) + index[1], index[0], totals)

    starts = compute(builder, "nonzero_block", [count], whole_block, totals, over=[simplified(size // _BLOCK + 1)])
    taps = min(size, _BLOCK) if isinstance(size, int) else _BLOCK
    return node.emit(starts + compute(builder, "nonzero", [count], within_block, totals, starts, over=[taps]))


def _is_filled_with_true(node: Node, x: Expr) -> bool:
    """Opset 9 has no Range, and exporters write one as the NonZero of ones."""
    call = node.builder.lookup_binding(x) if isinstance(x, relax.Var) else None
    return op_name(call) == "broadcast_to" and is_constant(call.args[0]) and bool(call.args[0].value.numpy().all())


def _non_zero(node: Node) -> Expr:
    x = node.tensor(0)
    if is_constant(x):
        return as_constant(np.array(np.nonzero(np.atleast_1d(x.value.numpy()))), "int64")
    shape, offsets = dims_of(x) or [1], _offsets_of_true(node, x)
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
    return op.take(x, _offsets_of_true(node, node.tensor(1)), axis, mode="wrap")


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
