"""The operator that rotates the queries and keys of a merged projection, and leaves its values as they are.

Its arguments are the projection, then the tensors of `Rotary.tensors`, and then the `Rotary`, which has no cache.
"""

import json

from tvm import relax

from tcsched._compiler.graph.exprs import as_constant, dims_of, size_of
from tcsched._compiler.graph.extra_operators import call_extra
from tcsched._tvm.aliases import Expr
from tcsched._tvm.operators import define_operator
from tcsched._workloads.gemm.rotary import Rotary

ROTARY = "rotary_embedding"


def rotary_embedding(projection: Expr, rotary: Rotary, tensors: list[Expr]) -> Expr:
    return call_extra(ROTARY, [projection, *tensors, json.dumps(vars(rotary))], projection.ty)


def rotary_of(call: Expr) -> tuple[Rotary, list[Expr]]:
    """With its tensors."""
    _, *tensors, fields = call.args
    return Rotary(**json.loads(fields.value) | {"cache": ()}), tensors


def _written_out(builder: relax.BlockBuilder, call: Expr) -> Expr:
    """For a projection that is not on tensor cores."""
    op, projection, (rotary, (cos, sin, *weight)) = relax.op, call.args[0], rotary_of(call)
    rows = size_of(dims_of(projection)[:-1])

    def part(x: Expr, axis: int, start: int, end: int) -> Expr:
        return builder.emit(op.strided_slice(x, [axis], [start], [end]))

    heads = op.astype(op.reshape(projection, (rows, rotary.all_heads, rotary.head_dim)), "float32")
    x = part(heads, 1, 0, rotary.rotated_heads)
    if weight:
        of_heads = op.take(weight[0], as_constant([0] * rotary.heads + [1] * rotary.heads_kv, "int64"), axis=0)
        variance = op.mean(x * x, axis=2, keepdims=True) + relax.const(rotary.head_norm, "float32")
        x = builder.emit(x * op.rsqrt(variance) * of_heads)
    partners = op.take(x, as_constant(rotary.partners, "int64"), axis=2) * as_constant(rotary.signs, "float32")
    rotated = part(x, 2, 0, rotary.rotary_dim) * op.expand_dims(cos, 1) + partners * op.expand_dims(sin, 1)
    if rotary.rotary_dim < rotary.head_dim:
        rotated = op.concat([rotated, part(x, 2, rotary.rotary_dim, rotary.head_dim)], axis=2)
    whole = op.concat([rotated, part(heads, 1, rotary.rotated_heads, rotary.all_heads)], axis=1)
    return op.reshape(op.astype(whole, "float16"), dims_of(projection))


define_operator(ROTARY, definition=_written_out)
