"""What the host needs to choose each branch, and which bindings a call of the model reaches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import tvm
from tvm import relax, tirx

from tcsched._base.sizes import Size, Symbolic, symbol
from tcsched._compiler.compilation import Compilation
from tcsched._compiler.graph.exprs import (
    array_in,
    dtype_of,
    is_constant,
    is_float,
    is_one,
    is_tensor,
    op_name,
    shape_of,
)
from tcsched._compiler.graph.layers import label_of, layers_of
from tcsched._compiler.graph.loops import is_loop, typical_steps
from tcsched._compiler.graph.rewrite import expressions_in
from tcsched._compiler.graph.subgraphs import OF_A_CHOICE, bindings_in, bodies_of, subgraph_callee
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.sizes import from_tir

_OPERATORS = {
    **{tirx.EQ: "==", tirx.NE: "!=", tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">="},
    **{tirx.And: "and", tirx.Or: "or"},
}
_COMPARISONS = {  # with the distances from the constant that are worth trying
    **dict.fromkeys(("equal", "not_equal"), (0,)),
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal"), (-1, 1)),
}
_DATA = -1  # among the places of the parameters that a value follows from, it stands for anything else


def note_branches(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    """Before the fallback gives a condition and other values one kernel, which would hide what it follows from."""
    if compilation.manifest is None or not (choices := _choices_in(mod)):
        return mod
    inputs, layers, main = compilation.manifest.inputs, layers_of(mod), mod["main"]
    sources = {
        param: frozenset([at if at < len(inputs) and _is_a_switch(param) else _DATA])
        for at, param in enumerate(main.params)
    }
    found = list(_choices_with_sources(mod, main.body, sources))
    for var, choice, places in found:
        label, on_host = label_of(var), not is_tensor(choice.cond)
        compilation.branches.append(
            {
                "layer": var.name if label is None or label >= len(layers) else layers[label].name,
                "decided_by": "data" if _DATA in places and not on_host else "inputs" if places - {_DATA} else "sizes",
                "errors": [each for side in (choice.true_branch, choice.false_branch) for each in _sure_errors(side)],
            }
        )
    read = set().union(*(places for _, _, places in found))
    compared = {inputs[at].name: own for at, own in _values_compared_with(mod, sources).items() if at in read}
    compilation.manifest = replace(compilation.manifest, condition_values=compared)
    if _DATA not in read and {choice for _, choice, _ in found} >= set(choices):
        compilation.manifest = replace(compilation.manifest, condition_inputs=[inputs[at].name for at in sorted(read)])
    return mod


def note_reading_of_conditions(mod: tvm.IRModule, compilation: Compilation) -> tvm.IRModule:
    reads = any(not tvm.ir.is_prim_expr(choice.cond) for choice in _choices_in(mod))
    for name, manifest in compilation.manifests.items():
        compilation.manifests[name] = replace(manifest, reads_conditions=reads)
    return mod


def _choices_in(mod: tvm.IRModule) -> list[relax.If]:
    return [each for each in expressions_in(mod) if isinstance(each, relax.If)]


def _is_a_switch(param: Expr) -> bool:
    """One bool or integer, whose few values are each worth a CUDA graph."""
    return (shape := shape_of(param)) is not None and all(map(is_one, shape)) and not is_float(dtype_of(param))


def _choices_with_sources(
    mod: tvm.IRModule, sequence: relax.SeqExpr, sources: dict[Expr, frozenset[int]]
) -> Iterator[tuple[Expr, relax.If, frozenset[int]]]:
    """Each `If` with its variable, and the places of the parameters whose values its condition follows from."""

    def sources_of(expr: Expr) -> frozenset[int]:
        tensors = (each for each in relax.analysis.free_vars(expr) if not tvm.ir.is_prim_expr(each))
        return frozenset().union(*(sources.get(each, [_DATA]) for each in tensors))

    for binding in bindings_in(sequence):
        value, callee = binding.value, subgraph_callee(mod, binding.value)
        sources[binding.var] = sources_of(value) if _is_repeatable(mod, value) else frozenset([_DATA])
        if isinstance(value, relax.If):
            yield binding.var, value, sources_of(value.cond)
        elif callee is not None:
            # A loop's later steps get values that follow from any of its arguments.
            for param, arg in zip(callee.params, value.args, strict=True):
                sources[param] = sources_of(arg if OF_A_CHOICE in callee.attrs else value)
        for body in bodies_of(mod, value):
            yield from _choices_with_sources(mod, body, sources)


def _values_compared_with(mod: tvm.IRModule, sources: Mapping[Expr, frozenset[int]]) -> dict[int, list[int]]:
    """By an integer input's place, the values at which a comparison of it with a constant changes its result."""
    values: dict[int, set[int]] = {}
    for call in (each for each in expressions_in(mod) if op_name(each) in _COMPARISONS):
        for tensor, constant in (call.args, call.args[::-1]):
            places = sources.get(tensor, frozenset())
            if len(places) == 1 and _DATA not in places and is_constant(constant) and _is_a_switch(constant):
                value = int(array_in(constant).item())
                values.setdefault(min(places), set()).update(value + step for step in _COMPARISONS[op_name(call)])
    return {at: sorted(own) for at, own in values.items()}


def _is_repeatable(mod: tvm.IRModule, value: Expr) -> bool:
    """A function from outside the module may keep state, or draw random numbers."""
    if isinstance(value, relax.If):
        return all(_is_repeatable(mod, each.value) for body in bodies_of(mod, value) for each in bindings_in(body))
    if not isinstance(value, relax.Call) or subgraph_callee(mod, value) is not None:
        return True
    return op_name(value) not in ("", "call_pure_packed", "call_inplace_packed", "call_dps_packed", "call_py_func")


def _sure_errors(branch: relax.SeqExpr) -> Iterator[str]:
    for call in (each.value for each in bindings_in(branch) if op_name(each.value) == "assert_op"):
        if isinstance(call.args[0], tirx.IntImm) and not call.args[0].value:
            yield str(call.args[-1].value)


class Reached(NamedTuple):
    binding: relax.Binding
    when: Size = 1  # the condition on the inputs' sizes under which it counts
    steps: Dim = 1  # of the loops around it, multiplied


def reached_bindings(
    mod: tvm.IRModule, sequence: relax.SeqExpr, axes: Mapping[str, str], cost: Callable[[relax.Binding], int]
) -> Iterator[Reached]:
    """Each binding, in subgraphs too. Of two branches that sizes do not choose between, the costlier counts."""
    for binding in bindings_in(sequence):
        bodies = [list(reached_bindings(mod, body, axes, cost)) for body in bodies_of(mod, binding.value)]
        conditions: list[Size] = [1] * len(bodies)
        if isinstance(binding.value, relax.If):
            if (test := of_input_sizes(binding.value.cond, axes)) is not None:
                conditions = [test, Symbolic("not", (test,))]
            else:
                then, other = (sum(cost(each.binding) for each in body if each.when != 0) for body in bodies)
                conditions = [int(then >= other), int(then < other)]
        steps = typical_steps(callee, binding.value) if is_loop(callee := subgraph_callee(mod, binding.value)) else 1
        for body, condition in zip(bodies, conditions, strict=True):
            yield from (Reached(each.binding, _both(condition, each.when), each.steps * steps) for each in body)
        yield Reached(binding)


def _both(one: Size, other: Size) -> Size:
    if isinstance(one, int) or isinstance(other, int):
        return 0 if 0 in (one, other) else other if one == 1 else one
    return Symbolic("and", (one, other))


def of_input_sizes(expr: Expr, axes: Mapping[str, str]) -> Size | None:
    """A size or a condition, if it is integer arithmetic on the inputs' sizes. `axes` gives their names."""

    def leaf(part: PrimExpr) -> Size:
        if type(part) in _OPERATORS:
            return Symbolic(_OPERATORS[type(part)], (from_tir(part.a, leaf), from_tir(part.b, leaf)))
        if isinstance(part, tirx.Not):
            return Symbolic("not", (from_tir(part.a, leaf),))
        if not tvm.ir.is_prim_expr(part) or not isinstance(part, relax.Var) or part.name not in axes:
            raise ValueError("it does not follow from the inputs' sizes")
        return symbol(axes[part.name])

    try:
        return from_tir(expr, leaf)
    except ValueError:
        return None
