"""Constant folding. Each operator is computed in at least float32, and rounded once to its own dtype.

TVM's FoldConstant computes float16 in float16, drops NaNs and compiles a function for each operator. So NumPy takes the
common operators, and TVM gets some others one at a time, in float64 if they round. The rest are left to run time.

A pass holds the module that it reads until it ends. So large constants are folded in rounds, each of which makes few.

An operator on a weight that is stored apart is folded too, into the recipe that makes that weight at loading.
"""

import functools
import math

import ml_dtypes
import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.bit_fields import PACK, UNPACK
from tcsched._compiler.graph.blocks import elementwise
from tcsched._compiler.graph.deferred import is_deferred
from tcsched._compiler.graph.exprs import (
    CONVOLUTIONS,
    GEMMS,
    array_in,
    as_constant,
    dtype_of,
    is_constant,
    is_float,
    is_known_dtype,
    is_large,
    is_static,
    is_tensor,
    op_name,
    rebuilt,
    same_shape,
    shape_of,
)
from tcsched._compiler.graph.garbage import collect_if_grown
from tcsched._compiler.graph.limits import MOST_COMPUTED_ELEMENTS
from tcsched._compiler.graph.rewrite import Graph, Rule, expressions_in, rewrite
from tcsched._compiler.transform.checks import folded_check
from tcsched._compiler.transform.numpy_operators import ELEMENTWISE, EXACT, FLOAT_ONLY, MOVES
from tcsched._compiler.transform.recipes import deferred_result
from tcsched._tvm.aliases import Expr
from tcsched._tvm.floats import opaque_on_host, with_floats_as_written

# A result that is larger than this and than its arguments, such as a long sequence's mask, is computed at run time.
_MOST_NEW_ELEMENTS = 2**22
# So is one that takes more operations than this, and than so many for each element of its arguments.
_MOST_OPERATIONS, _OPERATIONS_AN_ELEMENT = 2**30, 64
_ROUND_BYTES = 2**27
_DEFERRED = ("permute_dims", "astype")
_AS_THEY_ARE = (
    *("call_tir", "quantize", "dequantize", "arange", "full_like", "zeros_like", "ones_like"),
    *("split", "stack", "tile", "repeat", "flip", "tril", "triu", "nn.pad", "gather_elements", "layout_transform"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "isnan", "isinf", "isfinite"),
    *("shape_to_tensor", "tensor_to_shape"),
)
_IN_FLOAT64 = (
    *("nn.softmax", "nn.log_softmax", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softplus", *CONVOLUTIONS),
    *("divide", "floor_divide", "floor_mod", "mod", "power"),
)
_IN_NUMPY = {*MOVES, *EXACT, *FLOAT_ONLY}
# A recipe may hold any operator that the fallback computes. A PrimFunc would have to go with it.
_AT_LOADING = {*_IN_NUMPY, *_AS_THEY_ARE, *_IN_FLOAT64, "left_shift", "right_shift", "nn.layer_norm"} - {"call_tir"}


def fold_constants(mod: tvm.IRModule) -> tvm.IRModule:
    def fold(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if _waits_for_its_gemm(graph, var) or _is_quantized_residual(graph, var, value):
            return None
        if (checked := folded_check(mod, graph, var, value)) is not None:
            return checked
        if (deferred := _defer(graph, var, value, _AT_LOADING)) is not None:
            return deferred
        folded = _fold_in_numpy(graph, var, value)
        return _fold_in_tvm(mod, graph, var, value) if folded is None else folded

    return _in_rounds(mod, fold)


def fold_in_numpy(mod: tvm.IRModule) -> tvm.IRModule:
    """Only the common operators. Quantized weights stay quantized."""

    def fold(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if _waits_for_its_gemm(graph, var) or _widens_8_bits_for_a_gemm(graph, var, value):
            return None
        deferred = _defer(graph, var, value, _IN_NUMPY)
        return _fold_in_numpy(graph, var, value) if deferred is None else deferred

    return _in_rounds(mod, fold)


def fold_weights(mod: tvm.IRModule) -> tvm.IRModule:
    """The transposes and casts of large constants that have waited until each GEMM's kernel was chosen.

    And all that passes have done to weights that are stored apart, unless it makes them larger.
    """

    def fold(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if (deferred := _defer(graph, var, value, _AT_LOADING, most_new_elements=0)) is not None:
            return deferred
        is_of_weight = op_name(value) in _DEFERRED and is_large(graph.value(value.args[0]))
        return _fold_in_numpy(graph, var, value) if is_of_weight else None

    return _in_rounds(mod, fold)


def _defer(
    graph: Graph, var: Expr, call: Expr, operators: set[str], most_new_elements: int = _MOST_NEW_ELEMENTS
) -> Expr | None:
    return deferred_result(graph, var, call, most_new_elements) if op_name(call) in operators else None


def _in_rounds(mod: tvm.IRModule, fold: Rule) -> tvm.IRModule:
    """Each round but the last is written into `mod`, which computes the same, so that whoever holds it lets go too."""
    made, is_done = 0, True
    all_elements = functools.cache(lambda: sum(map(_elements, filter(is_constant, expressions_in(mod)))))

    def fold_some(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        nonlocal made, is_done
        # Results that are no larger than their arguments can still double at each step.
        if op_name(value) and (size := _elements(var)) > MOST_COMPUTED_ELEMENTS and size > all_elements():
            return None
        if made > _ROUND_BYTES and any(is_large(graph.value(part)) for part in graph.arguments(value)):
            is_done = False
            return None
        folded = fold(graph, var, value)
        if op_name(value) and folded is not None:
            made += sum(array_in(part).nbytes for part in getattr(folded, "fields", [folded]) if is_large(part))
        return folded

    while True:
        result = rewrite(mod, fold_some)
        if is_done:
            return result
        mod.update(result)
        del result
        made, is_done = 0, True
        collect_if_grown()


def _waits_for_its_gemm(graph: Graph, var: Expr) -> bool:
    """A kernel may want a large weight transposed back, and `--cast` narrows one that was widened."""
    source = var
    while (call := graph.given(source)) is not None and op_name(call) in _DEFERRED:
        if op_name(call) == "astype" and (dtype_of(call.args[0]), dtype_of(call)) != ("bfloat16", "float32"):
            break
        source = call.args[0]
        if is_large(graph.value(source)):
            return _is_only_a_weight(graph, var)
    return False


def _is_only_a_weight(graph: Graph, var: Expr) -> bool:
    def reads_as_weight(user: Expr) -> bool:
        call: Expr = graph.given(user)
        if op_name(call) == "permute_dims":
            is_widening = dtype_of(var) == "float32" and op_name(graph.given(var)) == "astype"
            return is_widening and _is_only_a_weight(graph, user)
        return op_name(call) == "matmul" and not (call.args[0].same_as(var) or is_constant(graph.value(call.args[0])))

    return isinstance(var, relax.DataflowVar) and all(map(reads_as_weight, graph.users(var)))


def _is_quantized_residual(graph: Graph, var: Expr, call: Expr) -> bool:
    """Whether `quantized_residual` has added it to a GEMM's result. A kernel that writes int8 can add only int8."""
    if op_name(call) != "dequantize" or (user := graph.sole_user(var)) is None:
        return False
    whole, source = graph.as_given(), user
    for name in ("add", "multiply", "clip", "round"):
        source = whole.operand(source, name)
    return source is not None and same_shape(shape_of(var), shape_of(user))


def _widens_8_bits_for_a_gemm(graph: Graph, var: Expr, call: Expr) -> bool:
    """The int8 passes see through this cast and a zero point, so a large weight need not be held in int32."""
    if op_name(call) != "astype" or dtype_of(var) != "int32" or dtype_of(call.args[0]) not in ("int8", "uint8"):
        return False
    users = graph.users(var)
    if all(op_name(graph.given(user)) == "subtract" for user in users):
        users = [reader for user in users for reader in graph.users(user)]
    weight = graph.value(call.args[0])
    return (is_large(weight) or is_deferred(weight)) and all(op_name(graph.given(user)) in GEMMS for user in users)


def _fold_in_numpy(graph: Graph, var: Expr, value: Expr) -> Expr | None:
    if isinstance(value, relax.TupleGetItem) and isinstance(whole := graph.value(value.tuple_value), relax.Tuple):
        field = graph.value(whole.fields[value.index])
        return field if is_constant(field) else None
    name, shape, dtype = op_name(value), shape_of(var), dtype_of(var)
    evaluate = MOVES.get(name) or EXACT.get(name) or (FLOAT_ONLY.get(name) if is_float(dtype) else None)
    if evaluate is None or shape is None or not is_static(shape) or not is_known_dtype(dtype):
        return None
    arrays = _arrays(graph, value)
    # What is unpacked on the way to another layout is let go within its round.
    if arrays is None or (name not in (UNPACK, PACK) and _grows_too_much(var, arrays)):
        return None
    if name not in MOVES:
        if not all(array.size for array in arrays):
            return None
        arrays = arrays if name in ELEMENTWISE else [_widened(array) for array in arrays]
    with np.errstate(all="ignore"):
        if name in ELEMENTWISE:
            result = elementwise(lambda *parts: evaluate(value, *map(_widened, parts)), arrays, dtype)
        else:
            result = evaluate(value, *arrays)
        return None if result is None else as_constant(np.broadcast_to(result, shape), dtype)


def _fold_in_tvm(mod: tvm.IRModule, graph: Graph, var: Expr, call: Expr) -> Expr | None:
    arrays = _arrays(graph, call) if op_name(call) in _AS_THEY_ARE + _IN_FLOAT64 else None
    if arrays is None or _grows_too_much(var, arrays) or _takes_too_long(mod, var, call, arrays):
        return None
    widens = op_name(call) in _IN_FLOAT64 and all(map(is_float, _result_dtypes(var)))

    def inlined(arg: Expr) -> Expr:
        value = graph.value(arg)
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(inlined, value.fields)))
        is_widened = widens and is_constant(value) and is_float(dtype_of(value))
        return as_constant(array_in(value), "float64") if is_widened else value

    keys = [key for key in ("dtype", "out_dtype") if widens and hasattr(call.attrs, key)]
    alone = rebuilt(call, list(map(inlined, call.args)), **dict.fromkeys(keys, tvm.DataType("float64")))
    callees = {arg: mod[arg] for arg in call.args if isinstance(arg, tvm.ir.GlobalVar)}
    result = _evaluated(alone, callees)
    if not is_tensor(var) and not isinstance(var.ty, relax.TupleType):
        return result if isinstance(result, relax.ShapeExpr) else None
    fields = list(result.fields) if isinstance(result, relax.Tuple) else [result]
    if not all(map(is_constant, fields)):
        return None
    with np.errstate(all="ignore"):
        pairs = zip(fields, _result_dtypes(var), strict=True)
        rounded = [as_constant(array_in(field), dtype) for field, dtype in pairs]
    return rounded[0] if is_tensor(var) else relax.Tuple(rounded)


def _evaluated(call: Expr, callees: dict[Expr, Expr]) -> Expr:
    builder = relax.BlockBuilder(tvm.IRModule(callees))
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(call)
        builder.emit_func_output(result)
    mod = relax.transform.LegalizeOps()(builder.get())
    for name, function in mod.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc):
            mod[name] = with_floats_as_written(function, opaque_on_host)
    folded = relax.transform.CanonicalizeBindings()(relax.transform.FoldConstant()(mod))["main"].body
    values = {binding.var: binding.value for block in folded.blocks for binding in block.bindings}
    return values.get(folded.body, folded.body)


def _arrays(graph: Graph, call: Expr) -> list[np.ndarray] | None:
    """The call's tensors and scalars, in order. None if any argument is known only at run time."""
    arrays = []
    for arg in map(graph.value, call.args):
        for part in map(graph.value, arg.fields) if isinstance(arg, relax.Tuple) else [arg]:
            if is_constant(part) and is_known_dtype(dtype_of(part)):
                arrays.append(array_in(part))
            elif isinstance(part, tvm.tirx.IntImm | tvm.tirx.FloatImm):
                arrays += [] if isinstance(arg, relax.Tuple) else [np.array(part.value)]
            elif not (isinstance(part, tvm.ir.GlobalVar) or _is_static_shape(part)):
                return None
    return arrays


def _is_static_shape(expr: Expr) -> bool:
    return isinstance(expr, relax.ShapeExpr) and all(isinstance(dim, tvm.tirx.IntImm) for dim in expr.values)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype in (np.float16, ml_dtypes.bfloat16) else array


def _result_dtypes(var: Expr) -> list[str]:
    types = var.ty.fields if isinstance(var.ty, relax.TupleType) else [var.ty]
    return [str(getattr(one, "dtype", "")) for one in types]


def _grows_too_much(var: Expr, arrays: list[np.ndarray]) -> bool:
    return _elements(var) > max(_MOST_NEW_ELEMENTS, sum(array.size for array in arrays))


def _takes_too_long(mod: tvm.IRModule, var: Expr, call: Expr, arrays: list[np.ndarray]) -> bool:
    """TVM evaluates it with plain loops on one core."""
    operations = 0.0
    if op_name(call) == "call_tir":
        operations = tvm.s_tir.analysis.estimate_tir_flops(mod[call.args[0]].body)
    elif op_name(call) in CONVOLUTIONS:
        filters = arrays[1].shape[str(call.attrs.kernel_layout).index("O")]
        operations = _elements(var) * arrays[1].size / max(filters, 1)
    return operations > max(_MOST_OPERATIONS, _OPERATIONS_AN_ELEMENT * sum(array.size for array in arrays))


def _elements(var: Expr) -> int:
    """Of its tensors whose shapes are static."""
    parts = [relax.Var("field", each) for each in var.ty.fields] if isinstance(var.ty, relax.TupleType) else [var]
    return sum(math.prod(shape) for shape in map(shape_of, parts) if shape is not None and is_static(shape))
