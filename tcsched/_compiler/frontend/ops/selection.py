"""Results whose length depends on data. It is counted on the GPU, and read back."""

import numpy as np
from tvm import relax, tirx

from tcsched._compiler.frontend.ops.reductions import reduce
from tcsched._compiler.frontend.ops.slicing import slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, reshaped, scalar
from tcsched._compiler.frontend.values import bound_value, current_builder, emit
from tcsched._compiler.graph.exprs import as_constant, dims_of, is_constant, op_name, size_of
from tcsched._tvm.aliases import Dim, Expr


def read_back(tensor: Expr) -> list[Dim]:
    """A vector of integers from 0 up as new run-time extents. The host waits for the GPU to compute them."""
    tensor = emit(tensor)
    if not isinstance(count := size_of(dims_of(tensor)), int):
        raise ValueError("the rank of its result depends on a dynamic axis")
    return _read_into([tirx.Var(current_builder().get_unique_name("extent"), "int64") for _ in range(count)], tensor)


def read_length(tensor: Expr, most: Dim) -> Dim:
    """One such extent, which is never above `most`. Sorts and scans along it take the launches that this needs."""
    (length,) = _read_into([current_builder().relations.new_length(most)], tensor)
    return length


def _read_into(extents: list[Dim], tensor: Expr) -> list[Dim]:
    shape = emit(relax.op.tensor_to_shape(as_dtype(reshaped(tensor, [len(extents)]), "int64")))
    current_builder().match_cast(shape, relax.ShapeType(extents))
    return extents


def offsets_of_true(x: Expr) -> Expr:
    """Where the elements that are not zero lie, as row-major offsets."""
    size = size_of(dims_of(x))
    if is_constant(x):
        return as_constant(np.flatnonzero(x.value.numpy()), "int64")
    if _is_filled_with_true(x):
        return emit(relax.op.arange(0, size, 1, "int64"))
    # A detector selects from several tensors by one mask. They then have one length, and the host waits once.
    if x not in (known := current_builder().offsets_of_true):
        flags = as_dtype(reshaped(x, [size]), "bool")
        true_first = emit(relax.op.argsort(flags, 0, True, "int64"))  # Booleans are sorted in linear time.
        known[x] = slice_at(true_first, 0, 0, read_length(reduce("sum", as_dtype(flags, "int64"), [0]), size))
    return known[x]


def coordinates_of_true(x: Expr) -> list[Expr]:
    """Where the elements that are not zero lie, along each axis."""
    if is_constant(x):
        return [as_constant(each, "int64") for each in np.nonzero(x.value.numpy())]
    rest, coordinates = offsets_of_true(x), []
    for extent in (scalar(each, "int64") for each in reversed(dims_of(x)[1:])):
        coordinates.append(emit(relax.op.floor_mod(rest, extent)))
        rest = emit(relax.op.floor_divide(rest, extent))
    return [rest, *reversed(coordinates)]


def _is_filled_with_true(x: Expr) -> bool:
    """ONNX's opset 9 has no Range, and exporters write one as the NonZero of ones."""
    call = bound_value(x)
    return op_name(call) == "broadcast_to" and is_constant(call.args[0]) and bool(call.args[0].value.numpy().all())
