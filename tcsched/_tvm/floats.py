"""Keeping TVM's simplifier away from floats, which it takes for reals: x × 0 becomes 0, and (x + c) − c becomes x."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import tirx

from tcsched._tvm.aliases import PrimExpr, PrimFunc
from tcsched._tvm.walks import nodes_in

C_FLOATS = {"float16": "half", "float32": "float", "float64": "double"}
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def opaque(value: PrimExpr) -> PrimExpr:
    """The same float, behind a call that is a cast in CUDA."""
    dtype = str(value.ty.dtype)
    return tirx.call_pure_extern(dtype, C_FLOATS[dtype], value)


def opaque_on_host(value: PrimExpr) -> PrimExpr:
    """The same float, as its bits and back. TVM's CUDA for that does not compile where it is a constant."""
    dtype = str(value.ty.dtype)
    bits = tirx.call_intrin(dtype.replace("float", "uint"), "tirx.reinterpret", value)
    return tirx.call_intrin(dtype, "tirx.reinterpret", bits)


def with_floats_as_written(code: PrimFunc | PrimExpr, hide: Callable[[PrimExpr], PrimExpr]) -> PrimFunc | PrimExpr:
    """`hide` is `opaque` or `opaque_on_host`."""

    def as_written(operation: PrimExpr) -> PrimExpr:
        if str(operation.a.ty.dtype) not in C_FLOATS or not _depends_on_data(operation):
            return operation
        # The operands must not look alike either, or x − x would become 0, and x == x true.
        return type(operation)(hide(operation.a), hide(hide(operation.b)))

    return tvm_ffi.structural_map(code, [(kind, as_written) for kind in _ARITHMETIC + _COMPARISONS], order="post")


def is_tensor_read(call: PrimExpr) -> bool:
    """In a te.compute, an element of a tensor is a call."""
    return getattr(call.op, "name", None) == "te.tensor_load"


def _depends_on_data(expr: PrimExpr) -> bool:
    """Arithmetic on sizes alone may be in a shape or a grid, which the host computes."""
    if nodes_in(expr, tvm.ir.TensorLoad) or any(map(is_tensor_read, nodes_in(expr, tvm.ir.Call))):
        return True
    return any(str(getattr(each.ty, "dtype", "")) in C_FLOATS for each in nodes_in(expr, tvm.ir.Var))
