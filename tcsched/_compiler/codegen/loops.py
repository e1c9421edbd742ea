"""The pass that repeats each loop's step. TVM's virtual machine has no loop, so a function calls itself for that."""

import functools

import tvm
import tvm_ffi
from tvm import relax, tirx

from tcsched._compiler.codegen.loop_memory import with_pools
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.loops import is_loop, loops_of, most_steps, state_places
from tcsched._compiler.graph.subgraphs import is_subgraph
from tcsched._tvm.aliases import Expr
from tcsched._tvm.vm_calls import call_function, untyped_function


def repeat_steps(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    if not loops_of(mod):
        return mod
    functions = with_pools(mod, compilation)
    drivers = {name: _driver(name, each) for name, each in functions.items() if is_loop(each)}

    def repeated(call: Expr) -> Expr:
        if not is_subgraph(callee := functions.get(call.op)):
            return call
        args = list(call.args)
        if not is_loop(callee):
            return call_function(call.op, *args, result=call.ty)
        state = args[state_places(callee)]
        del args[state_places(callee)]
        budget = relax.ShapeExpr([most_steps(callee, call)])
        return call_function(drivers[call.op][0], budget, relax.Tuple(state), relax.Tuple(args), result=call.ty)

    mod = mod.clone()
    for name, function in (*functions.items(), *drivers.values()):
        mod[name] = tvm_ffi.structural_map(function, (relax.Call, repeated), order="post")
    return relax.transform.Normalize()(mod)


def _driver(name: Expr, loop: relax.Function) -> tuple[Expr, relax.Function]:
    """A function that takes at least `budget` steps, or all that are left, and gives the state after them.

    Each call of the machine is a call in C too, so one that went on by calling itself once would overflow the stack.
    This takes a step and calls itself twice, with half its budget. So it is never more than 64 calls deep.
    """
    places = state_places(loop)
    count, step, end = (tirx.Var(each, "int64") for each in ("budget", "step", "end"))
    more = [tirx.Var("extent", "int64") for _ in range(loop.params[places.start].ty.ndim - 2)]
    size, anything = places.stop - places.start, relax.AnyType()
    budget = relax.Var("budget", relax.ShapeType([count]))
    state = relax.Var("state", relax.TupleType([relax.ShapeType([step, end, *more]), *[anything] * (size - 1)]))
    others = relax.Var("others", relax.TupleType([anything] * (len(loop.params) - size)))

    def body(itself: Expr) -> Expr:
        args = [others[at] for at in range(len(others.ty.fields))]
        args[places.start : places.start] = [state[at] for at in range(size)]
        half = functools.partial(call_function, itself, relax.ShapeExpr([count // 2]))
        after = half(half(call_function(name, *args), others), others)
        return relax.If(tirx.all(count > 0, step < end), after, state)

    return untyped_function(f"{name.name_hint}_repeated", [budget, state, others], body)
