"""The passes that copy what a loop's step passes on, where no kernel has left it as the next step needs it."""

from collections.abc import Iterator

import tvm
from tvm import relax

from tcsched._compiler.codegen.copies import MOST_COPIES, call_copies
from tcsched._compiler.codegen.entry import FLAGS
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import op_name, rebuilt
from tcsched._compiler.graph.loops import ZERO_IF_FAILED, NewState, loops_of, next_state, state_places
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.subgraphs import bindings_in, nested_bindings
from tcsched._tvm.aliases import Expr
from tcsched._tvm.walks import nodes_in


def own_new_state(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Afterwards a kernel of the step itself stores each row, and each value that changes.

    Any other lies in memory that the next step may overwrite while it reads it, or that is no part of the stack.
    """
    loops = {NewState(loop).variable: loop for loop in loops_of(mod).values()}

    def with_copies(graph: Graph, var: Expr, _: Expr) -> Expr | None:
        if var not in loops:
            return None
        state = NewState(loops[var])
        values, foreign = list(state.values), list(_foreign(loops[var], state))
        for first in range(0, len(foreign), MOST_COPIES):
            places, tensors = zip(*foreign[first : first + MOST_COPIES], strict=True)
            copies = graph.emit(call_copies(mod, compilation, tensors, unless_failed=False))
            for number, at in enumerate(places):
                copy, append = copies if len(places) == 1 else graph.emit(copies[number]), state.append(values[at])
                values[at] = (
                    copy if append is None else graph.emit(rebuilt(append, [append.args[0], copy, append.args[2]]))
                )
        return next_state(*values) if foreign else None

    return rewrite(mod, with_copies) if loops else mod


def stop_at_failures(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Only a loop with a check in it needs a launch for `zero_if_failed`."""

    def has_checks(loop: relax.Function) -> bool:
        functions = (
            each for binding in nested_bindings(mod, loop.body) for each in nodes_in(binding.value, relax.ExternFunc)
        )
        return any(each.global_symbol == FLAGS for each in functions)

    loops = loops_of(mod).values()
    checked = {binding.var for loop in filter(has_checks, loops) for binding in bindings_in(loop.body)}

    def lowered(_: Graph, var: Expr, call: Expr) -> Expr | None:
        if op_name(call) != ZERO_IF_FAILED:
            return None
        return (
            call_copies(mod, compilation, call.args, unless_failed=True, else_zero=True)
            if var in checked
            else call.args[0]
        )

    return rewrite(mod, lowered) if loops else mod


def _foreign(loop: relax.Function, state: NewState) -> Iterator[tuple[int, Expr]]:
    """The tensors to copy, each with its place in the state."""
    rows: set[Expr] = set()
    for at, (old, new) in list(enumerate(zip(loop.params[state_places(loop)], state.values, strict=True)))[1:]:
        if (append := state.append(new)) is None:
            if not (state.source(new).same_as(old) or state.is_from_a_kernel(new)):
                yield at, new
        elif state.is_from_a_kernel(row := append.args[1]) and state.source(row) not in rows:
            rows.add(state.source(row))
        else:
            yield at, row
