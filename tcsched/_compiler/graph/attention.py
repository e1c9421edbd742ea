"""The attention operator: two matmuls, and the steps that lead from the first one's scores to the probabilities.

Importers emit it, and written-out attention becomes it. It keeps the model's own steps in their order, so one that no
kernel takes is decomposed into just what the model wrote.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tcsched._compiler.graph.exprs import at_least_float32, cast, dims_of, dtype_of, same_shape
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Expr
from tcsched._tvm.operators import define_operator

ATTENTION = "attention"


class Step(NamedTuple):
    """A Relax operator on the scores. The first step is "matmul", whose operand is their dtype.

    The operand of "softmax" names the rows that get zeros in place of NaN: "none", "empty" for those whose scores are
    all −∞, or "nan" for those that a NaN or +∞ spoils, too.
    """

    operator: str
    operands: tuple[Any, ...] = ()  # but for the scores
    position: int = 0  # of the scores among the operator's arguments
    variable: str = ""  # the name of its result, which tells its layer

    def applied_to(self, scores: Expr) -> Expr:
        if self.operator != "softmax":
            args = [*self.operands[: self.position], scores, *self.operands[self.position :]]
            return getattr(relax.op, self.operator)(*args)
        weights, zero, (zeroed,) = relax.op.nn.softmax(scores, -1), relax.const(0, dtype_of(scores)), self.operands
        if zeroed == "empty":
            is_barred = relax.op.equal(scores, relax.const(-math.inf, dtype_of(scores)))
            return relax.op.where(relax.op.min(is_barred, -1, keepdims=True), zero, weights)
        return relax.op.where(relax.op.isnan(weights), zero, weights) if zeroed == "nan" else weights


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """The operands are those of the two matmuls. The probabilities are rounded to the values' dtype."""

    query: Expr
    transposed_key: Expr
    value: Expr
    steps: tuple[Step, ...]
    dtype: str  # of the result

    @classmethod
    def of(cls, call: Expr) -> "AttentionCall":
        query, transposed_key, value, steps = map(_decoded, call.args)
        return cls(query, transposed_key, value, tuple(Step(*fields) for fields in steps), dtype_of(call))

    def as_call(self) -> Expr:
        weights = relax.Var("weights", self.scores()[-1].ty)
        result = relax.BlockBuilder().normalize(relax.op.matmul(weights, self.value, out_dtype=self.dtype))
        return call_extra(ATTENTION, [self.query, self.transposed_key, self.value, self.steps], result.ty)

    def scores(self) -> list[Expr]:
        """For each step, an unbound variable that has the type of its result."""
        typed = relax.BlockBuilder().normalize
        scores = [relax.Var("scores", typed(self._product()).ty)]
        for step in self.steps[1:]:
            result = scores[-1] if step.operator == "softmax" else typed(step.applied_to(scores[-1]))
            scores.append(relax.Var("scores", result.ty))
        return scores

    def decomposed(self, builder: relax.BlockBuilder, variable: str = "") -> list[Expr]:
        """The result of each step, and then the second matmul. `variable` names those that have no name."""
        results = [builder.emit(self._product(), self.steps[0].variable or variable)]
        for step in self.steps[1:]:
            results.append(builder.emit(step.applied_to(results[-1]), step.variable or variable))
        return [*results, relax.op.matmul(cast(results[-1], dtype_of(self.value)), self.value, out_dtype=self.dtype)]

    def _product(self) -> Expr:
        return relax.op.matmul(self.query, self.transposed_key, out_dtype=self.steps[0].operands[0])


def _decoded(arg: Expr) -> Any:
    if isinstance(arg, relax.Tuple):
        return tuple(map(_decoded, arg.fields))
    return arg.value if isinstance(arg, tvm.ir.StringImm | tvm.tirx.IntImm) else arg


def scaled_dot_product_attention(
    builder: relax.BlockBuilder,
    query: Expr,
    key: Expr,
    value: Expr,
    *,
    mask: Expr | None,
    causal: bool,
    scale: float | None,
    softcap: float = 0,
    safe_softmax: bool = False,
) -> AttentionCall:
    """The operands are [..., heads, length, width]. A mask is boolean (true attends), or is added to the scores.

    As in PyTorch's GPU kernels, the scores and the softmax are at least float32. With a mask or `safe_softmax`, a query
    whose scores are all −∞ gets zeros.
    """
    op, wide = relax.op, at_least_float32(dtype_of(query))
    key, value = (_with_heads_of(builder, query, tensor) for tensor in (key, value))
    factor = dims_of(query)[-1] ** -0.5 if scale is None else scale
    barred, cap = relax.const(-math.inf, wide), relax.const(softcap, wide)
    steps = [Step("matmul", (wide,)), Step("multiply", (relax.const(factor, wide),))]
    if softcap > 0:
        steps += [Step("divide", (cap,)), Step("tanh"), Step("multiply", (cap,))]
    if causal:
        queries, keys = (op.arange(0, dims_of(each)[-2], 1, "int64") for each in (query, key))
        steps.append(Step("where", (builder.emit(op.less_equal(keys, op.expand_dims(queries, 1))), barred), 1))
    if mask is not None and dtype_of(mask) == "bool":
        steps.append(Step("where", (mask, barred), 1))
    elif mask is not None:
        steps.append(Step("add", (builder.emit(cast(mask, wide)),)))
    steps.append(Step("softmax", ("empty" if mask is not None or safe_softmax else "none",)))
    *outer, rows, columns = range(key.ty.ndim)
    transposed_key = builder.emit(op.permute_dims(key, [*outer, columns, rows]))
    return AttentionCall(query, transposed_key, value, tuple(steps), dtype_of(query))


def _with_heads_of(builder: relax.BlockBuilder, query: Expr, tensor: Expr) -> Expr:
    """In grouped-query attention, several of the query's heads share one head of keys and values."""
    if query.ty.ndim < 3 or tensor.ty.ndim < 3:
        return tensor
    heads, own = dims_of(query)[-3], dims_of(tensor)[-3]
    if same_shape([heads], [own]) or same_shape([heads], [1]):
        return tensor
    return builder.emit(relax.op.repeat(tensor, heads // own, tensor.ty.ndim - 3))


define_operator(ATTENTION, definition=lambda builder, call: AttentionCall.of(call).decomposed(builder)[-1])
