"""Counting the multiply-accumulates of matmuls and convolutions that are written in TIR, as an einsum comes to be."""

import math

import tvm
from tvm import s_tir, tirx

from tcsched._compiler.graph.exprs import shape_of, simplified, variables_of
from tcsched._tvm.aliases import Dim, Expr, PrimExpr
from tcsched._tvm.walks import nodes_in, substituted


def tir_multiply_accumulates(mod: tvm.IRModule, call: Expr) -> Dim:
    """Of a `call_tir`, in terms of the caller's axes."""
    if not isinstance(function := mod[call.args[0]], tirx.PrimFunc):
        return 0
    blocks = nodes_in(function.body, s_tir.SBlock)
    total = sum(math.prod(_wide(axis.dom.extent) for axis in each.iter_vars) for each in blocks if _contracts(each))
    if isinstance(total, int):
        return total
    sizes = {
        own: _wide(given)
        for param, arg in zip(function.params, getattr(call.args[1], "fields", ()), strict=False)
        for own, given in zip(getattr(param.ty, "shape", ()), shape_of(arg) or (), strict=False)
        if isinstance(own, tvm.ir.Var)
    }
    return simplified(substituted(total, sizes))


def _wide(dim: Dim) -> PrimExpr:
    return tirx.IntImm("int64", dim) if isinstance(dim, int) else dim.astype("int64")


def _contracts(block: s_tir.SBlock) -> bool:
    """Whether it sums products of tensors that are reused along some axis. A sum of squares is no matmul."""
    if not isinstance(block.body, tirx.BufferStore) or not isinstance(block.body.value, tirx.Add):
        return False
    summed = {axis.var for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce}
    for term in (block.body.value.a, block.body.value.b):
        axes = [frozenset(var for index in load.indices for var in variables_of(index)) for load in _loads(term)]
        if len({each for each in axes if each & summed}) > 1:
            return True
    return False


def _loads(term: PrimExpr) -> list[PrimExpr]:
    """The factors of a product that are elements of tensors."""
    if isinstance(term, tirx.Cast):
        return _loads(term.value)
    if isinstance(term, tirx.Mul):
        return _loads(term.a) + _loads(term.b)
    return [term] if isinstance(term, tvm.ir.TensorLoad) else []
