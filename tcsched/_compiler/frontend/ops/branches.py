"""Emitting two branches, of which a call runs one."""

import functools
from collections.abc import Sequence

from tvm import relax, tirx

from tcsched._compiler.frontend.branch_relations import BranchRelations
from tcsched._compiler.frontend.ops.compute import as_index
from tcsched._compiler.frontend.ops.conditions import as_flag
from tcsched._compiler.frontend.ops.subgraphs import Body, call_subgraph, host_checks
from tcsched._compiler.frontend.ops.tensors import with_shape
from tcsched._compiler.frontend.values import current_builder, emit, has_shape, same_extent
from tcsched._compiler.graph.exprs import dims_of, dtype_of, shape_of, variables_of
from tcsched._compiler.graph.layers import begin_layer
from tcsched._compiler.graph.subgraphs import OF_A_CHOICE
from tcsched._tvm.aliases import Dim, Expr
from tcsched._tvm.walks import nodes_in

_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod)


class Branch(Body):
    """One walk of one side. If its relations are stale afterwards, it must be walked again with them."""

    relations: BranchRelations

    def __init__(self, relations: BranchRelations) -> None:
        super().__init__(relations)
        self.failure: str | None = None  # why it is an error to take it
        relations.begin_walk()

    def captured(self, tensor: Expr) -> Expr:
        """A tensor from outside, with the shape that it has wherever this branch is taken."""
        return with_shape(tensor, list(map(self.relations.restated, dims_of(tensor)))) if has_shape(tensor) else tensor

    def as_sequence(self, results: Sequence[Expr], layer: str, side: str) -> relax.SeqExpr:
        """It calls a function of its own, since TVM's memory plan would give one branch the other's storage."""
        subject = f"the layer {layer!r} takes its {side} branch, which"
        if self.failure:
            # Its value is no tuple, so the caller's match_cast stays, and keeps the call alive.
            error = host_checks([(tirx.const(False), f"{subject} {self.failure}")])
            return relax.SeqExpr([error], relax.op.null_value())
        call = call_subgraph(layer, self.finished(results), attrs={OF_A_CHOICE: True})
        needs = host_checks([(claim, f"{subject} needs {text}.") for claim, text in self.relations.needs()])
        if all(_is_safe_outside(dim) for each in results for dim in shape_of(each) or ()):
            return relax.SeqExpr([needs], call)
        kind = relax.analysis.get_static_type(relax.TupleType([each.ty for each in results]))
        cast = relax.MatchCast(relax.Var("results", kind), call, kind)
        return relax.SeqExpr([needs, relax.BindingBlock([cast])], cast.var)


def shared_extent(branches: Sequence[Branch], extents: Sequence[Dim]) -> Dim | None:
    """One expression for an extent of each branch, if there is any. Where n is 1, an extent of 1 is n."""
    pairs = list(zip(branches, extents, strict=True))
    for owner, candidate in sorted(pairs, key=lambda pair: isinstance(pair[1], int)):
        inner = {binding.var for binding in owner.bindings} if variables_of(candidate) else set()
        is_known = all(current_builder().is_defined_outside(each, inner) for each in variables_of(candidate))
        if (
            is_known
            and _is_safe_outside(candidate)
            and all(same_extent(*map(each.relations.restated, (own, candidate))) for each, own in pairs)
        ):
            return candidate
    return None


def _is_safe_outside(extent: Dim) -> bool:
    """A function computes the sizes in its types as it starts, before any branch has checked their divisors."""
    divisions = (each for kind in _DIVISIONS if not isinstance(extent, int) for each in nodes_in(extent, kind))
    return all(current_builder().relations.proves_not_negative(each.b - 1) for each in divisions)


def join(layer: str, condition: Expr, branches: Sequence[Branch], results: Sequence[Sequence[Expr]]) -> list[Expr]:
    """The results of the branch that is taken, given those of each that has no failure.

    An extent in which they differ is a new one, and a tensor whose rank differs has no known shape.
    """
    builder, possible = current_builder(), [each for each in branches if not each.failure]
    if not results[0]:  # the virtual machine has no register for an empty tuple
        join(layer, condition, branches, [[relax.const(True)]] * len(results))
        return []
    _learn_shared_relations(possible)
    new_extents: dict[tuple[str, ...], Dim] = {}

    def extent(*own: Dim) -> Dim:
        if (shared := shared_extent(possible, own)) is not None:
            return as_index(shared)
        if (key := tuple(map(str, own))) not in new_extents:
            new_extents[key] = builder.relations.new_length(functools.reduce(tirx.max, map(as_index, own)))
        return new_extents[key]

    def kind(*tensors: Expr) -> relax.TensorType:
        if not all(map(has_shape, tensors)) or len({each.ty.ndim for each in tensors}) > 1:
            return relax.TensorType(dtype=dtype_of(tensors[0]))
        return relax.TensorType(list(map(extent, *map(dims_of, tensors))), dtype_of(tensors[0]))

    types, by_branch = list(map(kind, *results)), dict(zip(possible, results, strict=True))
    sides = [
        each.as_sequence(by_branch.get(each, ()), layer, side)
        for each, side in zip(branches, ("then", "else"), strict=True)
    ]
    begin_layer(builder, layer)
    call = emit(call_subgraph(layer, relax.If(as_flag(condition), *sides), attrs={OF_A_CHOICE: True}))
    whole = builder.match_cast(call, relax.TupleType(types))
    return [emit(relax.TupleGetItem(whole, index)) for index in range(len(types))]


def _learn_shared_relations(branches: Sequence[Branch]) -> None:
    """Axes that both branches need to be related are so in every call."""
    if len(branches) == 2:
        relations, (ones, others) = current_builder().relations, (each.relations.newly_derived for each in branches)
        for name, value in ones.items():
            if name in others and variables_of(value) and same_extent(value, others[name]):
                relations.equate(relations.axes[name][0], value)
