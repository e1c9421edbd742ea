"""Keeping each `match_cast` that needs two extents to be equal.

TVM's CanonicalizeBindings takes one that matches an extent to a bare variable as a fact. It then puts one in place of
the other, in some types but not all, and drops the check. So this pass must run before any that canonicalizes.
"""

from typing import Any

import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import dtype_of, same_shape, shape_of, variables_of
from tcsched._compiler.graph.rewrite import relax_functions
from tcsched._tvm.aliases import Dim


def keep_shape_checks(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, function in relax_functions(mod).items():
        mod[name] = _Restater(function).visit_expr(function)
    return mod


def sizes_in(kind: Any) -> set[Dim]:
    """The variables in a type's shapes."""
    if isinstance(kind, relax.TupleType):
        return set().union(*map(sizes_in, kind.fields))
    shape = kind.shape if isinstance(kind, relax.TensorType) else kind
    return {variable for dim in getattr(shape, "values", None) or () for variable in variables_of(dim)}


@relax.expr_functor.mutator
class _Restater(relax.PyExprMutator):
    """Matches an extent to `2 × wanted − own`, from which TVM infers nothing, and then reshapes."""

    def __init__(self, function: relax.Function) -> None:
        super().__init__()
        self._defined = set().union(*(sizes_in(param.ty) for param in function.params))

    def visit_match_cast_(self, binding: relax.MatchCast) -> None:
        value = self.visit_expr(binding.value)
        own, wanted = shape_of(value) or (), shape_of(binding.var) or ()
        checked = [
            2 * other - one if other in self._defined and not same_shape([one], [other]) else other
            for one, other in zip(own, wanted, strict=False)
        ]
        self._defined |= sizes_in(binding.var.ty)
        if len(own) != len(wanted) or same_shape(checked, wanted):
            super().visit_match_cast_(binding)
            return
        cast = self.builder_.match_cast(value, relax.TensorType(checked, dtype_of(binding.var)), binding.var.name)
        reshaped = self.builder_.normalize(relax.op.reshape(cast, binding.var.ty.shape))
        self.builder_.emit_normalized(relax.VarBinding(binding.var, reshaped))
