"""The form that an importer gives a part of a model that does not run exactly once, such as an If's two branches.

Relax allows no control flow in a dataflow block. So that is in a private function, which the model's one block calls.
Each body there has a dataflow block, which passes rewrite as they do any other, and its axes have the model's names.
What a body needs of their sizes is an `assert_op` of an expression, which the host checks.
"""

from collections.abc import Iterator

import tvm
from tvm import relax

from tcsched._tvm.aliases import Expr

SUBGRAPH = "tcsched.subgraph"  # an attribute of such a function: the name of its layer
OF_A_CHOICE = "tcsched.of_a_choice"  # another, if the function is an `If` or one of its branches, and so no loop


def is_subgraph(function: Expr) -> bool:
    return isinstance(function, relax.Function) and SUBGRAPH in function.attrs


def subgraphs_of(mod: tvm.IRModule) -> dict[Expr, relax.Function]:
    return {name: each for name, each in mod.functions_items() if is_subgraph(each)}


def subgraph_callee(mod: tvm.IRModule, value: Expr) -> relax.Function | None:
    is_call = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.GlobalVar)
    return mod[value.op] if is_call and is_subgraph(mod[value.op]) else None


def bodies_of(mod: tvm.IRModule, value: Expr) -> list[relax.SeqExpr]:
    """What a binding's value may run: the branches of an `If`, or the body of the subgraph that it calls."""
    if isinstance(value, relax.If):
        return [value.true_branch, value.false_branch]
    return [] if (callee := subgraph_callee(mod, value)) is None else [callee.body]


def bindings_in(sequence: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in sequence.blocks for binding in block.bindings]


def nested_bindings(mod: tvm.IRModule, sequence: relax.SeqExpr) -> Iterator[relax.Binding]:
    """Each binding, after those of its bodies."""
    for binding in bindings_in(sequence):
        for body in bodies_of(mod, binding.value):
            yield from nested_bindings(mod, body)
        yield binding


def inline_subroutines(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM inlines every function that has no symbol, so subgraphs have one meanwhile."""
    mod = mod.clone()
    for name, function in subgraphs_of(mod).items():
        mod[name] = function.with_attr("global_symbol", name.name_hint)
    mod = tvm.transform.Sequential([relax.transform.InlinePrivateFunctions()])(mod)
    for name, function in subgraphs_of(mod).items():
        mod[name] = function.without_attr("global_symbol")
    return mod
