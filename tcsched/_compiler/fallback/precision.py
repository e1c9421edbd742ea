"""Making TVM's own definitions of operators as precise as the model asks.

The fallback borrows a few of them. A reference that runs on the CPU uses them all.
"""

import tvm
from tvm import relax

from tcsched._compiler.fallback.ir.values import HALVES
from tcsched._compiler.graph.exprs import CONVOLUTIONS, GEMMS, cast, dtype_of, is_float, op_name, rebuilt
from tcsched._compiler.graph.layouts import in_layout, spatial_letters
from tcsched._compiler.graph.rewrite import Graph, dtypes_in, rewrite
from tcsched._tvm.aliases import Expr

_POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3))
_ACCUMULATING = ("sum", "mean", "variance", "std", "nn.softmax", "nn.log_softmax", "nn.rms_norm", *_POOLS)
# Those that the fallback borrows, and that TVM would round after every step.
_COMPOSITES = frozenset(
    """einsum image.affine_grid image.grid_sample nn.cross_entropy_with_logits nn.nll_loss vision.roi_align
    vision.roi_pool""".split()  # noqa: SIM905
)
_FUNCTIONS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cos cosh erf exp floor_divide floor_mod log log_add_exp mod nn.gelu
    nn.gelu_tanh nn.selu nn.silu nn.softplus power round rsqrt sigmoid sin sinh tan tanh trunc""".split()  # noqa: SIM905
)


def widen_composites(mod: tvm.IRModule) -> tvm.IRModule:
    """Half precision is computed in float32 and rounded once. The casts fuse away."""
    return mod if dtypes_in(mod).isdisjoint(HALVES) else rewrite(mod, _composite_in_float32)


def _composite_in_float32(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    if op_name(call) not in _COMPOSITES or dtype_of(var) not in HALVES:
        return None

    def wide(arg: Expr) -> Expr:
        if isinstance(operands := graph.value(arg), relax.Tuple):
            return relax.Tuple(list(map(wide, operands.fields)))
        return cast(arg, "float32") if dtype_of(arg) in HALVES else arg

    return relax.op.astype(rebuilt(call, list(map(wide, call.args))), dtype_of(var))


def to_supported_layouts(graph: Graph, _: Expr, call: Expr) -> Expr | None:
    """TVM defines a transposed convolution only with channels first, and no convolution that changes its layout."""
    name = op_name(call)
    if name not in CONVOLUTIONS or (spatial := spatial_letters(call)) is None:
        return None
    attrs = call.attrs
    own = attrs.data_layout, attrs.kernel_layout
    wanted = (f"NC{spatial}", f"IO{spatial}") if name.endswith("transpose") else own
    fits = own == wanted and attrs.out_layout == attrs.data_layout
    return None if fits else in_layout(graph, call, *wanted)


def widen_accumulators(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """TVM accumulates in the output's dtype, and casts a GEMM's operands to it. Use at least float32 instead."""
    name, dtype = op_name(call), dtype_of(var)
    if name in GEMMS and is_float(dtype):
        wide = "float64" if "float64" in (dtype, *map(dtype_of, call.args)) else "float32"
        return None if dtype == wide else relax.op.astype(rebuilt(call, call.args, out_dtype=wide), dtype)
    if name in ("min", "max") and dtype == "bool":  # TVM knows no greatest or least bool to start from
        return relax.op.astype(rebuilt(call, [cast(call.args[0], "int32")]), dtype)
    if dtype not in HALVES:
        return None
    if isinstance(call, relax.TupleGetItem) and (norm := graph.call(call.tuple_value, "nn.batch_norm")) is not None:
        return relax.op.astype(rebuilt(norm, [cast(arg, "float32") for arg in norm.args])[call.index], dtype)
    if name in _ACCUMULATING or name in _FUNCTIONS:
        return relax.op.astype(rebuilt(call, [cast(arg, "float32") for arg in call.args]), dtype)
    return _composite_in_float32(graph, var, call)
