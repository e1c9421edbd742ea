"""Making TVM's own definitions of operators as precise as the model asks, for a reference that runs on the CPU."""

import tvm
from tvm import relax

from tcsched._graph.exprs import CONVOLUTIONS, GEMMS, cast, dtype_of, is_float, op_name, rebuilt
from tcsched._graph.layouts import in_layout, spatial_letters
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Expr

_NARROW_FLOATS = ("float16", "bfloat16")
_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3))
_ACCUMULATING = ("sum", "mean", "variance", "std", "nn.softmax", "nn.log_softmax", "nn.rms_norm", *_POOLS)
# CUDA lacks several of these in float16, and the rest are rough there. The casts around them fuse away.
_FUNCTIONS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cos cosh erf exp floor_divide floor_mod log log_add_exp mod nn.gelu
    nn.gelu_tanh nn.selu nn.silu nn.softplus power round rsqrt sigmoid sin sinh tan tanh trunc""".split()  # noqa: SIM905
)


def to_supported_layouts(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM defines a transposed convolution only with channels first, and no convolution that changes its layout."""
    return rewrite(mod, _in_a_layout_that_tvm_has)


def widen_accumulators(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM accumulates in the output's dtype, and casts a GEMM's operands to it. Use at least float32 instead."""
    return rewrite(mod, _widened)


def _in_a_layout_that_tvm_has(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    name = op_name(call)
    if name not in CONVOLUTIONS or (spatial := spatial_letters(call)) is None:
        return None
    attrs = call.attrs
    wanted = (
        (f"NC{spatial}", f"IO{spatial}") if name.endswith("transpose") else (attrs.data_layout, attrs.kernel_layout)
    )
    fits = (attrs.data_layout, attrs.kernel_layout) == wanted and attrs.out_layout == attrs.data_layout
    return None if fits else in_layout(graph, call, *wanted)


def _widened(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    name, dtype = op_name(call), dtype_of(var)
    if name in GEMMS and is_float(dtype):
        wide = "float64" if "float64" in (dtype, *map(dtype_of, call.args)) else "float32"
        return None if dtype == wide else relax.op.astype(rebuilt(call, call.args, out_dtype=wide), dtype)
    if dtype not in _NARROW_FLOATS:
        return None
    if isinstance(call, relax.TupleGetItem) and (norm := graph.call(call.tuple_value, "nn.batch_norm")) is not None:
        return relax.op.astype(rebuilt(norm, [cast(arg, "float32") for arg in norm.args])[call.index], dtype)
    if name == "einsum" and isinstance(operands := graph.value(call.args[0]), relax.Tuple):
        args = [relax.Tuple([cast(operand, "float32") for operand in operands.fields])]
    elif name in _ACCUMULATING or name in _FUNCTIONS:
        args = [cast(arg, "float32") for arg in call.args]
    else:
        return None
    return relax.op.astype(rebuilt(call, args), dtype)
