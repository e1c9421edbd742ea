"""How far a compiled model may be from its source."""

import dataclasses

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
    """Neither an offset that all scores share nor a mask's huge values may hide that their order is lost."""
    finite = np.isfinite(wanted)
    if np.count_nonzero(finite) < 2 or not is_float(wanted.dtype.name):
        return compare(name, found, wanted, tolerance)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    mean = wanted[finite].mean()
    if not (agreement := compare(name, found - mean, wanted - mean, tolerance)).ok:
        return agreement
    levels, first_places = np.unique(wanted[finite], return_index=True)
    ranks = np.arange(levels.size)
    shifts = np.interp(found[finite][first_places], levels, ranks) - ranks
    keeps_order = np.sqrt(np.mean(shifts**2)) <= 1 + tolerance * levels.size
    return agreement if keeps_order else dataclasses.replace(agreement, ok=False, mismatch="values")
