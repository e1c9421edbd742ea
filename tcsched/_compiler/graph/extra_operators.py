"""Operators that Relax lacks, such as `cummax` or a top-k whose k is dynamic. The fallback defines them.

Attributes are arguments, so they may be dynamic, and a call carries the type of its result.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from tcsched._tvm.aliases import Expr
from tcsched._tvm.operators import define_operator

# Their arguments are a tensor, a window for each of its axes, and then their own. A window is empty if the axis is not
# pooled, (size,) if it is adaptive, and else (kernel, stride, dilation, padding before, padding after).
POOLS = ("average_pool", "max_pool", "max_pool_indices", "sum_pool")
_SORTS = ("argsort_rows", "dynamic_topk", "inverse_permutation", "searchsorted")
# Of corners, scores, a limit, the thresholds of IoU and score, and whether the latter counts. It gives a list of the
# kept boxes' numbers for each class of each image, and each list's length.
NON_MAX_SUPPRESSION = "non_max_suppression"

for _name in (*POOLS, *_SORTS, NON_MAX_SUPPRESSION, "cummax", "cummin"):
    define_operator(_name)


def call_extra(name: str, args: Sequence[Any], *results: relax.TensorType) -> Expr:
    """An argument is an expression, an integer, a string, or a sequence of those. Several results are a tuple."""
    kind = results[0] if len(results) == 1 else tvm.ir.TupleType(results)
    return relax.Call(tvm.ir.Op.get(f"relax.{name}"), list(map(_argument, args)), ty_args=[kind])


def _argument(value: Any) -> Expr:
    if isinstance(value, list | tuple):
        return relax.Tuple(list(map(_argument, value)))
    if isinstance(value, str):
        return tvm.ir.StringImm(value)
    return relax.prim_value(int(value)) if isinstance(value, int) else value
