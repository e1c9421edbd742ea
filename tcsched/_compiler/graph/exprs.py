"""A Relax expression's operator, dtype and shape, and the making of constants and casts."""

import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tcsched._compiler.graph.blocks import blocks_of, elementwise
from tcsched._compiler.graph.deferred import DeferredArray, Weight
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.arrays import array_over, tensor_over
from tcsched._tvm.relax_nodes import replace_attrs
from tcsched._workloads.records import MAX_EXTENT

CONVOLUTIONS = tuple(f"nn.conv{rank}d{suffix}" for suffix in ("", "_transpose") for rank in (1, 2, 3))
GEMMS = ("matmul", *CONVOLUTIONS)  # a convolution is an implicit GEMM
RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten")
LARGE_ELEMENTS = 2**18  # from here on, a copy of a constant is worth avoiding
_VECTOR_BYTES = 16  # all the alignment that code for a generic CPU needs
_arrays_by_sample: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
_OF_FLOATS = {"nearbyint": round} | {
    name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "pow", "log", "log2")
}


def op_name(value: Expr) -> str:
    """`nn.relu` for a call to `relax.nn.relu`; empty for anything but a call to an operator."""
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return value.op.name.removeprefix("relax.") if is_op else ""


def rebuilt(call: Expr, args: Sequence[Expr], **changes: Any) -> Expr:
    """The same operator on other arguments, with some attributes changed."""
    attrs = replace_attrs(call.attrs, changes) if changes else call.attrs
    return relax.Call(call.op, list(args), attrs, call.ty_args)


def is_tensor(expr: Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType)


def dtype_of(expr: Expr) -> str:
    return str(expr.ty.dtype or "") if is_tensor(expr) else ""


def is_float(dtype: str) -> bool:
    return "float" in dtype


def at_least_float32(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def is_numpy_dtype(dtype: str) -> bool:
    return re.fullmatch("bool|float(16|32|64)|u?int(8|16|32|64)", dtype) is not None


def is_known_dtype(dtype: str) -> bool:
    return is_numpy_dtype(dtype) or dtype == "bfloat16"


def shape_of(expr: Expr) -> tuple[Dim, ...] | None:
    if not is_tensor(expr) or not isinstance(expr.ty.shape, relax.ShapeExpr):
        return None
    return tuple(map(simplified, expr.ty.shape.values))


def dims_of(value: Expr) -> list[Dim]:
    """The shape of a tensor that must have one."""
    shape = shape_of(value)
    if shape is None:
        raise ValueError("an input's shape depends on the model's data")
    return list(shape)


def simplified(dim: Dim) -> Dim:
    if not isinstance(dim, int | tvm.tirx.IntImm | relax.Var):
        dim = tvm.sym.Analyzer().simplify(dim)
        if not isinstance(dim, tvm.tirx.IntImm) and not variables_of(dim):
            dim = tvm.sym.Analyzer().simplify(tvm_ffi.structural_map(dim, (tvm.ir.Call, _folded), order="post"))
    return dim.value if isinstance(dim, tvm.tirx.IntImm) else dim


def _folded(call: Expr) -> Expr:
    """A size may be made of floats, as where an image is scaled by 1.7, and TVM does not fold their functions."""
    function = _OF_FLOATS.get(getattr(call.op, "name", "").rpartition(".")[2])
    args = [tvm.sym.Analyzer().simplify(arg) for arg in call.args] if function else []
    if function is None or not all(isinstance(arg, tvm.tirx.FloatImm) for arg in args):
        return call
    return tvm.tirx.const(float(function(*(arg.value for arg in args))), call.ty.dtype)


def variables_of(dim: Dim) -> list[Dim]:
    return [] if isinstance(dim, int) else list(tvm.tirx.analysis.undefined_vars(dim))


def axis_names(dim: Dim) -> set[str]:
    return {variable.name for variable in variables_of(dim)}


def with_axes(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim`, simplified, with these values in the place of the axes that they name."""

    def value_of(variable: Dim) -> Dim:
        value = values.get(variable.name, variable)
        return tvm.tirx.IntImm(variable.ty.dtype, value) if isinstance(value, int) else value

    return dim if isinstance(dim, int) else simplified(tvm_ffi.structural_map(dim, (relax.Var, value_of)))


def analyzer_for(dim: Dim, range_of: Callable[[str], tuple[int, int]] = lambda _: (0, MAX_EXTENT)) -> tvm.sym.Analyzer:
    """One that knows the least and the greatest value of each variable of `dim`."""
    analyzer = tvm.sym.Analyzer()
    for variable in variables_of(dim):
        analyzer.update(variable, tvm.sym.ConstIntBound(*range_of(variable.name)))
    return analyzer


def linear_terms(dim: Dim) -> dict[str, int] | None:
    """The factor of each variable by name, and the constant under "". None if `dim` is not of that form."""
    variables = variables_of(dim := simplified(dim))
    factors = list(map(simplified, tvm.sym.detect_linear_equation(dim, variables))) if variables else [dim]
    if not factors or not is_static(factors):
        return None
    return dict(zip([*(variable.name for variable in variables), ""], factors, strict=True))


def size_of(dims: Sequence[Dim]) -> Dim:
    return simplified(math.prod(dims))


def is_static(dims: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def is_one(dim: Dim) -> bool:
    return isinstance(dim, int) and dim == 1


def same_shape(first: Sequence[Dim] | None, second: Sequence[Dim] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    differences = [simplified(one - other) for one, other in zip(first, second, strict=True)]
    return is_static(differences) and not any(differences)


def as_constant(array: Weight, dtype: str | None = None) -> Expr:
    """A large array is shared if it can be, so it must not change afterwards."""
    if isinstance(array, DeferredArray):
        return array.astype(dtype or array.dtype).as_call()
    array = np.asarray(array)
    wanted = np.dtype(dtype or array.dtype)
    if array.size < LARGE_ELEMENTS or not is_known_dtype(wanted.name):
        return relax.const(tvm.runtime.tensor(np.asarray(array, wanted, order="C")))
    if array.dtype != wanted or not array.flags.c_contiguous or array.ctypes.data % _VECTOR_BYTES:
        array = elementwise(lambda part: part, [array], wanted)
    return relax.const(tensor_over(_one_of_equals(array)))


def _one_of_equals(array: np.ndarray) -> np.ndarray:
    """Layers may share a weight, and a pass then makes the same array for each of them."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if not isinstance(owner, np.ndarray | bytes):  # another library's memory, which may change after this model is done
        return array
    content = array.reshape(-1).view(np.uint8)
    sample = content[:: content.size // 256 | 1].tobytes()
    first = _arrays_by_sample.setdefault((array.shape, array.dtype, sample), array)
    theirs = first.reshape(-1).view(np.uint8)
    is_equal = first is array or all(np.array_equal(theirs[at], content[at]) for at in blocks_of(content.shape))
    return first if is_equal else array


def as_weight(array: Weight, dtype: str | None = None) -> Expr:
    """A large array that lies in memory with its axes in another order stays so, behind a transpose."""
    if isinstance(array, DeferredArray):
        return as_constant(array, dtype)
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.size < LARGE_ELEMENTS or array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
        return as_constant(array, dtype)
    return relax.op.permute_dims(as_constant(array.transpose(order), dtype), np.argsort(order).tolist())


def array_in(constant: Expr) -> np.ndarray:
    """A constant's values, to be read only."""
    tensor = constant.value
    return array_over(tensor) if is_large(constant) and tensor.device == tvm.cpu() else tensor.numpy()


def is_large(value: Expr) -> bool:
    """Whether it is a large constant."""
    return is_constant(value) and math.prod(value.value.shape) >= LARGE_ELEMENTS and is_known_dtype(dtype_of(value))


def cast(expr: Expr, dtype: str) -> Expr:
    """`expr`, which must have a type already, as `dtype`."""
    return expr if dtype_of(expr) == dtype else relax.op.astype(expr, dtype)


def is_constant(value: object) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def named_constant(array: np.ndarray, name: str) -> Expr:
    """A weight that remembers what the model calls it, for messages. The name is its span, which makes no code."""
    return named(as_constant(array), name)


def named(constant: Expr, name: str) -> Expr:
    return tvm.ir.GenericConst(constant.value, constant.ty, tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0))


def name_of(weight: Expr) -> str | None:
    return None if weight.span is None else weight.span.source_name.name


def memory_source(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """The variable or the constant that gives `expr` its memory, once reshapes are views. `values` are the bindings."""
    while expr in values:
        value = values[expr]
        if isinstance(value, relax.TupleGetItem):
            whole = values.get(memory_source(value.tuple_value, values))
            value = whole.fields[value.index] if isinstance(whole, relax.Tuple) else value
        if not isinstance(value, relax.Var | tvm.ir.Constant) and op_name(value) not in RESHAPES:
            break
        expr = value.args[0] if op_name(value) else value
    return expr
