"""Folding constants. TVM compiles a function for each operator that it folds, so NumPy takes the common ones first."""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import relax

from tcsched._graph.exprs import RESHAPES, as_constant, dtype_of, is_float, is_numpy_dtype, is_static, op_name, shape_of
from tcsched._graph.rewrite import Graph, rewrite
from tcsched._tvm.aliases import Expr

_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "astype": np.asarray,
    "broadcast_to": np.asarray,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negative": np.negative,
}
_FLOAT_ONLY: dict[str, Callable[..., np.ndarray]] = {
    "divide": np.divide,
    "matmul": lambda x, w: np.matmul(x, w, dtype=np.float64),  # TVM would accumulate float16 in float16
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
}


def fold_constants(mod: tvm.IRModule) -> tvm.IRModule:
    left_over = []

    def fold(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        folded = fold_in_numpy(graph, var, value)
        if folded is None and op_name(value) and not any(_is_computed(graph, arg) for arg in value.args):
            left_over.append(var)
        return folded

    mod = rewrite(mod, fold)
    # TVM's pass takes a second over a large model even if it finds nothing.
    return relax.transform.FoldConstant()(mod) if left_over else mod


def _is_computed(graph: Graph, expr: Expr) -> bool:
    value = graph.value(expr)
    if isinstance(value, relax.Tuple):
        return any(_is_computed(graph, field) for field in value.fields)
    return isinstance(value, relax.Var | relax.Call | relax.TupleGetItem)


def fold_in_numpy(graph: Graph, var: Expr, value: Expr) -> Expr | None:
    name, shape, dtype = op_name(value), shape_of(var), dtype_of(var)
    if not name or shape is None or not is_static(shape) or not is_numpy_dtype(dtype):
        return None
    arrays = [graph.constant(arg) for arg in value.args if not isinstance(arg, relax.ShapeExpr)]
    known = [array for array in arrays if array is not None]
    if not known or len(known) < len(arrays):
        return None
    if name in RESHAPES:
        return as_constant(known[0].reshape(shape))
    if name == "permute_dims":
        return as_constant(known[0].transpose(value.attrs.axes and list(value.attrs.axes)))
    function = _EXACT.get(name) or (_FLOAT_ONLY.get(name) if is_float(dtype) else None)
    if function is None or dtype == "bool":
        return None
    with np.errstate(all="ignore"):
        return as_constant(np.broadcast_to(function(*known), shape), dtype)
