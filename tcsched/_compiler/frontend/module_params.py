"""Setting apart the weights of a module that `tvm.compile` builds: each function's parameters after `num_input`."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.graph.attributes import FUNCTIONS_WITH_PARAMS, PARAMS_TYPE, TRANSFORM_PARAMS
from tcsched._compiler.graph.deferred import stored_weight
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static, shape_of
from tcsched._compiler.graph.rewrite import public_functions
from tcsched._tvm.aliases import Expr


def with_params_apart(mod: tvm.IRModule) -> tvm.IRModule:
    """The functions lose those parameters, and read stored weights instead, which are named by their places."""
    functions = public_functions(mod)
    if TRANSFORM_PARAMS in functions:
        raise Refused(f"the module has a function {TRANSFORM_PARAMS!r} already, so its weights cannot be set apart.")
    params = {name: own for name, each in functions.items() if (own := _weight_params(each))}
    if not params:
        raise Refused("the module has no weights to set apart: no function has parameters after its `num_input`.")
    types = {name: relax.TupleType([each.ty for each in _weights_in(own)]) for name, own in params.items()}
    (first, kind), *others = types.items()
    for name, other in others:
        if not tvm_ffi.structural_equal(other, kind):
            raise Refused(f"{first!r} and {name!r} take different weights, and one transform must serve them both.")
    mod = mod.clone()
    for name, own in params.items():
        function = _Replacer(own).visit_expr(functions[name])
        inputs = list(function.params)[: -len(own)]
        mod[name] = relax.Function(inputs, function.body, function.ret_ty, function.is_pure, function.attrs)
    mod = mod.with_attrs({PARAMS_TYPE: kind, FUNCTIONS_WITH_PARAMS: list(params)})
    return relax.transform.ConvertToDataflow(min_size=1)(mod)


def has_weight_params(mod: tvm.IRModule) -> bool:
    """Whether its caller passes weights. Those whose values are in the attribute `params` are compiled in instead."""
    return any(_weight_params(each) and "params" not in each.attrs for each in public_functions(mod).values())


def _weight_params(function: relax.Function) -> list[Expr]:
    return list(function.params)[int(function.attrs.get("num_input", len(function.params))) :]


def _weights_in(params: Sequence[Expr]) -> list[Expr]:
    """A variable for each parameter, or for each field of a packed one."""
    weights = []
    for param in params:
        for kind in getattr(param.ty, "fields", [param.ty]):
            weight = relax.Var("weight", kind)
            if not dtype_of(weight) or (shape := shape_of(weight)) is None or not is_static(shape):
                raise Refused(f"to be set apart, {param.name!r} may hold only tensors of a fixed shape and dtype.")
            weights.append(weight)
    return weights


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    """Binds a weight anew at each use, so that the block that uses it can see what it is."""

    def __init__(self, params: Sequence[Expr]) -> None:
        super().__init__()
        self._stored: dict[Expr, list[Expr]] = {}
        place = 0
        for param in params:
            weights = list(enumerate(_weights_in([param]), place))
            self._stored[param] = [stored_weight(str(at), dims_of(each), dtype_of(each)) for at, each in weights]
            place += len(weights)

    def visit_tuple_getitem_(self, item: Expr) -> Expr:
        if item.tuple_value in self._stored:
            return self.builder_.emit(self._stored[item.tuple_value][item.index])
        return self.visit_expr_post_order(item)

    def visit_var_(self, var: Expr) -> Expr:
        if var not in self._stored:
            return self.visit_expr_post_order(var)
        weights = list(map(self.builder_.emit, self._stored[var]))
        return relax.Tuple(weights) if isinstance(var.ty, relax.TupleType) else weights[0]
