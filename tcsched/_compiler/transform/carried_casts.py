"""A loop that narrows a carried tensor as a step begins carries the narrow tensor too.

The kernel that computes the next value then stores both, and the cast needs no launch. The values are the same.
"""

import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import dtype_of, op_name
from tcsched._compiler.graph.loops import LOOP, NewState, loops_of, next_state, state_places
from tcsched._compiler.graph.rewrite import Graph, rewrite_bindings, tidy
from tcsched._compiler.graph.subgraphs import bindings_in
from tcsched._tvm.aliases import Expr

_NARROW = "float16"


def carry_casts(mod: tvm.IRModule) -> tvm.IRModule:
    loops = {name: loop for name, loop in loops_of(mod).items() if _casts_in(loop)}
    if not loops:
        return mod
    casts = {var: param for loop in loops.values() for var, param in _casts_in(loop).items()}
    narrow = {param: relax.Var("carried", relax.TensorType(param.ty.shape, _NARROW)) for param in casts.values()}
    places = {name: [at for at, each in enumerate(loop.params) if each in narrow] for name, loop in loops.items()}
    results = {NewState(loop).variable: name for name, loop in loops.items()}

    def narrowed(graph: Graph, values: list[Expr], name: Expr) -> list[Expr]:
        return [graph.emit(relax.op.astype(values[at], _NARROW)) for at in places[name]]

    def rule(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if var in casts:
            return relax.op.reshape(narrow[casts[var]], var.ty.shape)
        if var in results:
            return next_state(*value.args, *narrowed(graph, value.args, results[var]))
        if not isinstance(value, relax.Call) or value.op not in loops:
            return None
        args, end = list(value.args), state_places(loops[value.op]).stop
        return relax.Call(value.op, [*args[:end], *narrowed(graph, args, value.op), *args[end:]], ret_ty=value.ty)

    def without_added_results(graph: Graph, var: Expr, value: Expr) -> Expr | None:
        if not isinstance(call := graph.given(value), relax.Call) or call.op not in loops:
            return None
        kinds = [*var.ty.fields, *[relax.AnyType()] * len(places[call.op])]
        whole = graph.builder.match_cast(value, relax.TupleType(kinds), var.name)
        return relax.Tuple([graph.emit(whole[at]) for at in range(len(var.ty.fields))])

    builder = relax.BlockBuilder(mod)
    for name, loop in loops.items():
        added, end = [narrow[loop.params[at]] for at in places[name]], state_places(loop).stop
        params = [*loop.params[:end], *added, *loop.params[end:]]
        longer = relax.Function(params, loop.body, loop.ret_ty, loop.is_pure, loop.attrs)
        builder.update_func(name, longer.with_attr(LOOP, end + len(added)))
    return tidy(rewrite_bindings(builder.get(), rule, without_added_results))


def _casts_in(loop: relax.Function) -> dict[Expr, Expr]:
    """The carried tensor that each narrows, perhaps reshaped."""
    state, carried = NewState(loop), set(loop.params[state_places(loop)])
    casts = (
        each for each in bindings_in(loop.body) if op_name(each.value) == "astype" and dtype_of(each.var) == _NARROW
    )
    sources = {each.var: state.source(each.value.args[0]) for each in casts}
    return {var: source for var, source in sources.items() if source in carried and dtype_of(source) == "float32"}
