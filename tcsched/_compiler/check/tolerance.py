"""How far a compiled model may be from its source."""

import numpy as np
import tvm

from tcsched._compiler.graph.exprs import dtype_of, is_float, op_name
from tcsched._compiler.graph.rewrite import Graph, as_dataflow, inspect
from tcsched._compiler.transform.bfloat16 import WIDENED_FROM
from tcsched._runtime.model.agreement import TOLERANCES, Agreement, compare
from tcsched._tvm.aliases import Expr


def tolerance_for(mod: tvm.IRModule, *, only_floats: bool = False) -> float:
    """Only what the model rounds to counts: an input of bytes loses nothing."""
    dtypes = {"float32", str(mod.attrs.get(WIDENED_FROM, "float32"))}

    def look(_: Graph, var: Expr, value: Expr) -> None:
        if op_name(value) and any(is_float(dtype_of(expr)) for expr in (var, *value.args)):
            dtypes.add(dtype_of(var).removeprefix("u"))

    inspect(as_dataflow(mod), look)
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes if is_float(dtype) or not only_floats)


def compare_scores(name: str, found: np.ndarray, wanted: np.ndarray, tolerance: float) -> Agreement:
    """An offset that all scores share has no bearing on their order, so their error counts against their spread."""
    finite = wanted[np.isfinite(wanted)].astype(np.float64)
    if finite.size < 2 or not is_float(wanted.dtype.name):
        return compare(name, found, wanted, tolerance)
    mean = finite.mean()
    return compare(name, found.astype(np.float64) - mean, wanted.astype(np.float64) - mean, tolerance)
