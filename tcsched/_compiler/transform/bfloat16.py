"""The first step of `--cast float16` on a bfloat16 model: computing it in float32, which holds every bfloat16 value.

From there it is narrowed as a float32 model is, so only the operands of GEMMs lose bfloat16's range. Inputs, outputs
and embedding tables stay bfloat16.
"""

import tvm
from tvm import relax

from tcsched._compiler.graph.deferred import is_deferred
from tcsched._compiler.graph.exprs import dtype_of, is_constant, op_name, rebuilt
from tcsched._compiler.graph.loops import APPEND_ROW, NEXT_STATE
from tcsched._compiler.graph.packed import DEQUANTIZE_PACKED
from tcsched._compiler.graph.rewrite import Graph, dtypes_in, rewrite
from tcsched._compiler.graph.state import WRITE_ROWS
from tcsched._tvm.aliases import Expr

WIDENED_FROM = "tcsched.widened_from"  # a module attribute: the source model rounds to this dtype, though we do not


def widen_bfloat16(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _in_float32).with_attr(WIDENED_FROM, "bfloat16") if "bfloat16" in dtypes_in(mod) else mod


def _in_float32(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    table = graph.value(call.args[0]) if name == "take" else None
    # A called function has its own dtypes, and so has the state of a model or a loop.
    if (
        name in ("", WRITE_ROWS, APPEND_ROW, NEXT_STATE)
        or name.startswith("call_")
        or is_deferred(call)
        or is_constant(table)
        or is_deferred(table)
    ):
        return None
    args = [_widened(graph, arg) for arg in call.args]
    keys = [key for key in ("dtype", "out_dtype") if str(getattr(call.attrs, key, "")) == "bfloat16"]
    is_packed = name == DEQUANTIZE_PACKED and dtype_of(var) == "bfloat16"  # its scales may be float32
    if not keys and not is_packed and all(new.same_as(old) for new, old in zip(args, call.args, strict=True)):
        return None
    wide = rebuilt(call, args, **dict.fromkeys(keys, tvm.DataType("float32")))
    result = graph.emit(relax.Call(wide.op, args, wide.attrs, list(map(_widened_type, call.ty_args))))
    if isinstance(var.ty, relax.TupleType):
        fields = enumerate(var.ty.fields)
        return relax.Tuple([graph.emit(relax.op.astype(result[index], field.dtype)) for index, field in fields])
    return relax.op.astype(result, "bfloat16") if dtype_of(var) == "bfloat16" else result


def _widened_type(kind: tvm.ir.Type) -> tvm.ir.Type:
    if isinstance(kind, relax.TupleType):
        return relax.TupleType(list(map(_widened_type, kind.fields)))
    return relax.TensorType(kind.shape, "float32") if str(getattr(kind, "dtype", "")) == "bfloat16" else kind


def _widened(graph: Graph, arg: Expr) -> Expr:
    value = graph.value(arg)
    if isinstance(value, relax.TupleGetItem) and isinstance(whole := graph.value(value.tuple_value), relax.Tuple):
        value = graph.value(whole.fields[value.index])
    if isinstance(value, relax.Tuple) and "bfloat16" in map(dtype_of, value.fields):
        return relax.Tuple([_widened(graph, field) for field in value.fields])
    if dtype_of(arg) != "bfloat16":
        return arg
    if op_name(value) == "astype" and dtype_of(value.args[0]) == "float32":
        return value.args[0]
    return graph.emit(relax.op.astype(arg, "float32"))
