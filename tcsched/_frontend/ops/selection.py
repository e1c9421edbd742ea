"""Results whose length depends on data. It is counted on the GPU, and read back."""

import numpy as np
from tvm import relax, tirx

from tcsched._frontend.ops.compute import as_index, clamped, compute
from tcsched._frontend.ops.reductions import reduce, scan
from tcsched._frontend.ops.tensors import as_dtype, reshaped, typed
from tcsched._graph.exprs import as_constant, dims_of, is_constant, op_name, simplified, size_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr, Tensor

# The search for the k-th true element looks at the end of each block of this many, and then within one block.
_BLOCK = 512


def read_back(builder: relax.BlockBuilder, tensor: Expr) -> list[Dim]:
    """A vector of integers from 0 up as new run-time extents. The host waits for the GPU to compute them."""
    vector = as_dtype(builder, relax.op.reshape(typed(builder, tensor), [-1]), "int64")
    (count,) = dims_of(vector)
    if not isinstance(count, int):
        raise ValueError("the rank of its result depends on a dynamic axis")
    shape = builder.emit(relax.op.tensor_to_shape(vector))
    extents = [tirx.Var(builder.get_unique_name("extent"), "int64") for _ in range(count)]
    builder.match_cast(shape, relax.ShapeType(extents))
    return extents


def offsets_of_true(builder: relax.BlockBuilder, x: Expr) -> Expr:
    """Where the elements that are not zero lie, as row-major offsets."""
    size = size_of(dims_of(x))
    if is_constant(x):
        return as_constant(np.flatnonzero(x.value.numpy()), "int64")
    if _is_filled_with_true(builder, x):
        return builder.emit(relax.op.arange(0, size, 1, "int64"))
    flags = as_dtype(builder, as_dtype(builder, reshaped(builder, x, [size]), "bool"), "int64")
    totals = scan(builder, "cumsum", flags, 0)
    (count,) = read_back(builder, reduce(builder, "sum", flags, [0]))

    def is_before(offset: PrimExpr, number: PrimExpr, totals: Tensor) -> PrimExpr:
        return tirx.Select(totals(clamped(offset, size)) <= number, as_index(1), as_index(0))

    def whole_block(index: list[PrimExpr], totals: Tensor) -> PrimExpr:
        return is_before(index[1] * _BLOCK + _BLOCK - 1, index[0], totals) * _BLOCK

    def within_block(index: list[PrimExpr], totals: Tensor, starts: Tensor) -> PrimExpr:
        return is_before(starts(index[0]) + index[1], index[0], totals)

    starts = compute(builder, "nonzero_block", [count], whole_block, totals, over=[simplified(size // _BLOCK + 1)])
    taps = min(size, _BLOCK) if isinstance(size, int) else _BLOCK
    return builder.emit(starts + compute(builder, "nonzero", [count], within_block, totals, starts, over=[taps]))


def _is_filled_with_true(builder: relax.BlockBuilder, x: Expr) -> bool:
    """ONNX's opset 9 has no Range, and exporters write one as the NonZero of ones."""
    call: Expr = builder.lookup_binding(x) if isinstance(x, relax.Var) else None
    return op_name(call) == "broadcast_to" and is_constant(call.args[0]) and bool(call.args[0].value.numpy().all())
