"""Relax operators that check a tensor's values when the model runs.

A check passes its tensor on, so it is fused into the kernel that reads it and needs no launch. Its arguments are the
tensor, the conditions of the branches that it is in, the words for a failure, and then its own. An assertion has no
reader, so an `assert_op` of its result keeps it alive until it has a kernel.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import dtype_of, is_static, op_name, simplified
from tcsched._compiler.graph.layers import label_named, layers_of
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.operators import define_operator

CHECK_INDEX, CHECK_NONZERO = "check_index", "check_nonzero"
HAS_CHECKS = "tcsched.has_checks"  # a module attribute: each operator that needs a check has one
WEIGHT_VARIABLE = "checked_weight"  # names a check that runs at loading, when the loader knows whose weight it is
BAD_INDEX, ZERO_DIVISOR = "has an index out of range", "divides an integer by zero"


def check_index(indices: Expr, extents: Sequence[Dim], from_end: bool, conditions: Sequence[Expr] = ()) -> Expr:
    """The indices as int64, from 0 to below their extent. Several extents are for the positions of the last axis.

    With `from_end`, a negative index counts from the end.
    """
    (extent, *others) = extents
    if not others and isinstance(extent, int) and extent:
        failure = f"{BAD_INDEX}: it takes {-extent * from_end} to {extent - 1}"
    else:
        failure = BAD_INDEX if from_end else f"{BAD_INDEX}, or a negative one"
    own = relax.Tuple(list(map(relax.prim_value, extents))), relax.prim_value(int(from_end))
    return _check(CHECK_INDEX, indices, conditions, failure, *own)


def check_nonzero(x: Expr, failure: str, conditions: Sequence[Expr] = ()) -> Expr:
    """`x`, which has integers or bools. `failure` goes after a layer's name, as `ZERO_DIVISOR` does."""
    return _check(CHECK_NONZERO, x, conditions, failure)


def with_images_checked(regions: Expr, check: Callable[[Expr], Expr]) -> Expr:
    """Regions of interest, whose first column holds the index of an image as a float. `check` is given that column."""
    images, corners = (relax.op.strided_slice(regions, [1], [start], [end]) for start, end in ((0, 1), (1, 5)))
    return relax.op.concat([relax.op.astype(check(relax.op.astype(images, "int64")), dtype_of(regions)), corners], 1)


def failed_assertion(message: str) -> str:
    return f"fails an assertion: {message!r}" if message else "fails an assertion"


def _check(name: str, x: Expr, conditions: Sequence[Expr], failure: str, *own: Expr) -> Expr:
    return relax.Call(tvm.ir.Op.get(f"relax.{name}"), [x, relax.Tuple(conditions), tvm.ir.StringImm(failure), *own])


def checked_constant(check: Expr, array: np.ndarray) -> np.ndarray | None:
    """The check's result for these values, or None if only a run can tell. Raises ValueError if it always fails."""
    if op_name(check) == CHECK_INDEX:
        extents = list(map(simplified, check.args[3].fields))
        if not is_static(extents):
            return None
        extent = np.array(extents).squeeze()
        array = array.astype(np.int64) + (array < 0) * extent * simplified(check.args[4])
        passes = ((array >= 0) & (array < extent)).all()
    else:
        passes = array.all()
    if not passes and not check.args[1].fields:
        raise ValueError(check.args[2].value)
    return array if passes else None


def error_messages(mod: tvm.IRModule, failures: Sequence[tuple[str, str]]) -> list[str]:
    """For each pair of a variable's name and a failure, a sentence that names the layer."""
    layers = layers_of(mod) if failures else []

    def subject(variable: str) -> str:
        if variable.startswith(WEIGHT_VARIABLE):
            return "a weight"
        label = label_named(variable)
        return f"the layer {variable if label is None or label >= len(layers) else layers[label].name!r}"

    return [f"{subject(variable)} {failure}." for variable, failure in failures]


def _index_type(call: Expr) -> relax.TensorType:
    kind = call.args[0].ty
    shape = {"ndim": kind.ndim} if kind.shape is None else {"shape": kind.shape}
    return relax.TensorType(dtype="int64", **shape)


def _clamped_index(_: relax.BlockBuilder, call: Expr) -> Expr:
    op, zero, one = relax.op, relax.const(0, "int64"), relax.const(1, "int64")
    indices, extents = op.astype(call.args[0], "int64"), [op.arange(n, n + 1, 1, "int64") for n in call.args[3].fields]
    extent = op.concat(extents) if len(extents) > 1 else op.reshape(extents[0], ())
    return op.maximum(op.minimum(op.where(indices < zero, indices + extent, indices), extent - one), zero)


def _one_for_zero(_: relax.BlockBuilder, call: Expr) -> Expr:
    x = call.args[0]
    if dtype_of(x) == "bool":
        return relax.op.ones_like(x)
    return relax.op.where(relax.op.equal(x, relax.const(0, dtype_of(x))), relax.const(1, dtype_of(x)), x)


# A reference on the CPU raises nothing, but it too must stay in bounds.
define_operator(CHECK_INDEX, _index_type, _clamped_index)
define_operator(CHECK_NONZERO, lambda call: call.args[0].ty, _one_for_zero)
