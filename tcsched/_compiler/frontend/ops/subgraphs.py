"""Emitting a part of a model as a function of its own. `graph/subgraphs.py` describes the result."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import tvm
from tvm import relax

from tcsched._compiler.frontend.relations import Relations
from tcsched._compiler.frontend.values import bound_value, current_builder
from tcsched._compiler.graph.exprs import dtype_of, op_name
from tcsched._compiler.graph.subgraphs import SUBGRAPH
from tcsched._tvm.aliases import Expr
from tcsched._tvm.relax_nodes import open_block, untyped_name
from tcsched._tvm.walks import substituted


class Body:
    """It may be emitted in several parts, or be abandoned. It reads the variables around it as they are."""

    def __init__(self, relations: Relations | None = None) -> None:
        self.relations = relations or current_builder().relations
        self.bindings: list[relax.Binding] = []
        self._assertions: list[Expr] = []

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """What is emitted within is part of the body."""
        builder = current_builder()
        outer = builder.relations, builder.assertions, builder.always_runs
        builder.relations, builder.assertions, builder.always_runs = self.relations, self._assertions, False
        outer_offsets, builder.offsets_of_true = builder.offsets_of_true, {}
        try:
            with open_block(builder, self.bindings):
                yield
        finally:
            builder.relations, builder.assertions, builder.always_runs = outer
            builder.offsets_of_true = outer_offsets

    def finished(self, results: Sequence[Expr]) -> relax.SeqExpr:
        """Its value is a tuple of the results."""
        return self.giving(relax.Tuple(results))

    def giving(self, value: Expr) -> relax.SeqExpr:
        with self.resumed():
            result = current_builder().emit_output(value)
        assertions = _without_results(list(map(relax.op.assert_op, self._assertions)))
        return relax.SeqExpr([_with_weights(self.bindings, self.may_copy), assertions], result)

    def may_copy(self, value: Expr) -> bool:
        """Whether the body may compute a value again that follows from weights and sizes."""
        return True


def host_checks(claims: Sequence[tuple[Expr, str]]) -> relax.BindingBlock:
    """Of expressions in sizes, each with its error. That is an argument, since a format's braces are not text."""
    return _without_results([relax.op.assert_op(claim, [tvm.ir.StringImm(error)], "{}") for claim, error in claims])


def call_subgraph(
    layer: str, body: Expr, params: Mapping[Expr, Expr] | None = None, attrs: Mapping[str, object] | None = None
) -> Expr:
    """A call of a new function. After `params`, it takes the sizes and the tensors that `body` reads from outside.

    `params` gives each its argument. The result needs a `match_cast` to have a type.
    """
    builder, own = current_builder(), dict(params or {})
    captured = {var: relax.Var("operand", var.ty) for var in _tensors_read_by(body) if var not in own}
    body = substituted(body, captured)
    draft = relax.Function([*own, *captured.values()], body, relax.AnyType())
    inner = set(relax.analysis.bound_vars(draft))
    # One that a match_cast here would seem to define must still be checked against its value outside.
    matched = (each for each in relax.analysis.defined_symbolic_vars(draft) if builder.is_defined_outside(each, inner))
    if sizes := list(dict.fromkeys([*relax.analysis.free_symbolic_vars(draft), *matched])):
        own[relax.Var("sizes", relax.ShapeType(sizes))] = relax.ShapeExpr(sizes)
    function = relax.Function([*own, *captured.values()], body, relax.AnyType())
    function = function.with_attrs({"relax.force_pure": True, SUBGRAPH: layer, **(attrs or {})})
    function = relax.utils.copy_with_new_vars(relax.BlockBuilder().normalize(function))
    builder.update_func(name := untyped_name(builder.get_unique_name("subgraph")), function)
    return name(*own.values(), *captured)


def _without_results(calls: Sequence[Expr]) -> relax.BindingBlock:
    return relax.BindingBlock([relax.VarBinding(relax.Var("assertion", relax.TupleType([])), each) for each in calls])


def _tensors_read_by(expr: Expr) -> list[Expr]:
    return [each for each in relax.analysis.free_vars(expr) if not tvm.ir.is_prim_expr(each)]


def _is_from_integers(value: Expr) -> bool:
    return op_name(value) == "dequantize" or (op_name(value) == "astype" and "int" in dtype_of(value.args[0]))


def _with_weights(bindings: list[relax.Binding], may_copy: Callable[[Expr], bool]) -> relax.DataflowBlock:
    """A block of these bindings, after copies of those outside that passes must see to match a GEMM.

    Those are whatever is computed from weights and sizes alone, and the dequantizing or casting of integers.
    """
    copies: dict[Expr, relax.VarBinding] = {}
    is_fixed: dict[Expr, bool] = {}

    def follows_from_weights(var: Expr) -> bool:
        pending = [var]
        while pending:
            value = bound_value(pending[-1])
            is_operator = isinstance(value, relax.Tuple | relax.TupleGetItem) or op_name(value)
            operands = _tensors_read_by(value) if is_operator and may_copy(value) else None
            if operands and (unknown := [each for each in operands if each not in is_fixed]):
                pending += unknown
            else:
                is_fixed[pending.pop()] = operands is not None and all(map(is_fixed.__getitem__, operands))
        return is_fixed[var]

    def copy(var: Expr) -> None:
        value = bound_value(var)
        if var not in copies and (_is_from_integers(value) or follows_from_weights(var)):
            for operand in _tensors_read_by(value):
                copy(operand)
            copies[var] = relax.VarBinding(relax.DataflowVar(var.name, var.ty), value)

    for var in _tensors_read_by(relax.SeqExpr([relax.DataflowBlock(bindings)], bindings[-1].var)):
        copy(var)
    block = relax.DataflowBlock([*copies.values(), *bindings])
    return substituted(block, {var: binding.var for var, binding in copies.items()})
