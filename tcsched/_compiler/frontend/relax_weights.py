"""Setting a Relax module's weights apart. They are the parameters that its `params` attribute gives values for.

A module that has none holds its weights as constants. Those have no names, and are numbered in the order of their use.
"""

import tvm
from tvm import relax

from tcsched._compiler.frontend.source_weights import SourceWeights, is_mask, is_symmetric_zero_point, may_be_learned
from tcsched._compiler.graph.exprs import array_in, dtype_of, is_constant, is_known_dtype, name_of
from tcsched._compiler.graph.rewrite import expressions_of
from tcsched._tvm.aliases import Expr


def with_weights_apart(mod: tvm.IRModule, source: SourceWeights) -> tvm.IRModule:
    used = expressions_of(mod["main"])
    constants = [each for each in dict.fromkeys(filter(is_constant, used)) if is_known_dtype(dtype_of(each))]
    stored: dict[Expr, Expr] = {}
    if named := {each: name for each in constants if (name := name_of(each)) is not None}:
        for constant, name in named.items():
            if may_be_learned(array := array_in(constant)) and not is_symmetric_zero_point(array):
                stored[constant] = source.store([name], array)
            else:
                source.fix([name], array)
    else:
        for constant in constants:
            array = array_in(constant)
            if may_be_learned(array) and array.size > 1 and not (is_mask(array) or is_symmetric_zero_point(array)):
                stored[constant] = source.store([f"constant_{len(stored)}"], array)
    mod = mod.clone()
    mod["main"] = _Replacer(stored).visit_expr(mod["main"])
    return relax.transform.ConvertToDataflow(min_size=1)(mod)


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    """Binds a weight anew at each use, so that the block that uses it can see what it is."""

    def __init__(self, stored: dict[Expr, Expr]) -> None:
        super().__init__()
        self._stored = stored

    def visit_generic_const_(self, constant: Expr) -> Expr:
        return self.builder_.emit(self._stored[constant]) if constant in self._stored else constant
