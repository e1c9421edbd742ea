"""The transposes, casts and quantization after an attention that its kernel does as it stores."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tcsched._compiler.epilogue.requantize import as_one_quantization
from tcsched._compiler.epilogue.steps import Use, read_term
from tcsched._compiler.epilogue.terms import Term, Unfit
from tcsched._compiler.graph.exprs import RESHAPES, as_constant, dims_of, dtype_of, op_name, same_shape, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.views import View, extents
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.attention.operands import HEADS_FIRST, HEADS_LAST

_FLOATS = ("float16", "float32")
_ORDERS = {HEADS_FIRST: [0, 1, 2, 3], HEADS_LAST: [0, 2, 1, 3]}


@dataclass(frozen=True, eq=False)
class Output:
    layout: str
    variables: list[Expr]  # from the attention's own to the one that the kernel gives
    tensors: tuple[Expr, ...] = ()  # for the workload's `quantization`


def read_output(graph: Graph, var: Expr, shape: Sequence[Dim], ends: Container[Expr]) -> Output:
    """The one that covers most operators. `shape` is the batch, heads, queries and width of `var`."""
    return max(_outputs(graph, var, shape, ends), key=lambda output: len(output.variables))


def _outputs(graph: Graph, var: Expr, shape: Sequence[Dim], ends: Container[Expr]) -> Iterator[Output]:
    yield Output(HEADS_FIRST, [var])  # which is the matmul's own order
    views: dict[str, View | None] = {
        layout: View.dense(extents(shape[axis] for axis in order)).permuted(order).reshaped(extents(dims_of(var)))
        for layout, order in _ORDERS.items()
    }
    chain, terms, tensors = [var], list[Term](), tuple[Expr, ...]()
    while True:
        dense = [layout for layout, view in views.items() if view and view.is_dense]
        if dense and (tensors or not terms):
            yield Output(dense[0], list(chain), tensors)
        user = graph.sole_user(last := chain[-1])
        if user is None or user in ends or shape_of(user) is None or not op_name(call := graph.given(user)):
            return
        has_all_channels = HEADS_LAST in dense and same_shape(dims_of(last)[-1:], [shape[1] * shape[3]])
        if op_name(call) in (*RESHAPES, "permute_dims"):
            views = {layout: view and view.after(call) for layout, view in views.items()}
        elif tensors:
            return
        elif op_name(call) == "astype" and dtype_of(user) == "int8":
            try:
                tensors = _quantization(terms, shape[1], shape[3])
            except Unfit:
                return
        elif op_name(call) != "astype" or dtype_of(user) not in _FLOATS:
            # With one channel, only a step whose operand is one number is read.
            channels = shape[1] * shape[3] if has_all_channels else 1
            if (term := read_term(Use(graph, last, call, channels))) is None:
                return
            terms.append(term)
        chain.append(user)


def _quantization(terms: Sequence[Term], heads: int, width: int) -> tuple[Expr, Expr]:
    factor, *zero_point_and_range = as_one_quantization(terms, heads * width)
    factors = np.broadcast_to(factor, heads * width).reshape(heads, width)
    return as_constant(factors, "float32"), as_constant(np.array(zero_point_and_range, np.int8))
