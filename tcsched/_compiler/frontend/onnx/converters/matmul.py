"""Matrix products."""

import functools
import operator

from tvm import tirx
from tvm.relax import op

from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.compute import as_index, compute
from tcsched._compiler.frontend.ops.tensors import (
    as_dtype,
    broadcast_shape,
    like,
    matmul_shapes,
    transposed,
    wide_dtype,
)
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_float, is_one
from tcsched._compiler.transform.einsum import subscripts_of
from tcsched._tvm.aliases import Expr, PrimExpr, Tensor


def matmul(node: Node, a: Expr, b: Expr, out_dtype: str | None = None) -> Expr:
    a, b = emit(a), emit(b)
    a, b = map(node.fitted, (a, b), matmul_shapes(dims_of(a), dims_of(b)))
    return emit(op.matmul(a, b, out_dtype=out_dtype))


def gemm(node: Node) -> Expr:
    """`alpha` scales the result, not an operand, which would round it and hide it from the patterns."""
    alpha, beta, addend = node.attributes["alpha"], node.attributes.get("beta", 1.0), node.tensor(2)
    a, b = (_gemm_operand(node, index, name) for index, name in enumerate("AB"))
    dtype, is_scaled = dtype_of(a), alpha != 1 or (beta not in (0, 1) and addend is not None)
    result = matmul(node, a, b, wide_dtype(dtype) if is_scaled else None)
    if not is_float(dtype) and (alpha % 1 or beta % 1):
        result = as_dtype(result, "float64")
    if alpha != 1:
        result = emit(result * like(result, alpha))
    if addend is not None and beta != 0:
        result, addend = node.broadcastable(result, as_dtype(addend, dtype_of(result)))
        result = result + (addend if beta == 1 else addend * like(addend, beta))
    return as_dtype(result, dtype)


def _gemm_operand(node: Node, index: int, name: str) -> Expr:
    """onnxruntime's `transBatch` moves the first axis to just before the last."""
    x = node.tensor(index)
    order = list(range(x.ty.ndim))
    if node.attributes.get(f"transBatch{name}"):
        order = [*order[1:-1], 0, order[-1]]
    if node.attributes[f"trans{name}"]:
        order[-2:] = reversed(order[-2:])
    return transposed(x, order)


def _gemm_fast_gelu(node: Node) -> Expr:
    result, bias = matmul(node, node.tensor(0), node.tensor(1)), node.tensor(2)
    return op.nn.gelu_tanh(result if bias is None else result + bias)


def _einsum(node: Node) -> Expr:
    tensors = node.tensors()
    terms, output = subscripts_of(node.attributes["equation"], [x.ty.ndim for x in tensors])
    axes = [pair for term, x in zip(terms, tensors, strict=True) for pair in zip(term, dims_of(x), strict=True)]
    sizes = {letter: broadcast_shape([[one] for key, one in axes if key == letter])[0] for letter, _ in axes}
    stretched = any(is_one(extent) and not is_one(sizes[letter]) for letter, extent in axes)
    tensors = [
        node.fitted(x, [own if is_one(own) else sizes[letter] for letter, own in zip(term, dims_of(x), strict=True)])
        for term, x in zip(terms, tensors, strict=True)
    ]
    summed, dtype = [letter for letter in sizes if letter not in output], dtype_of(tensors[0])
    is_plain = not stretched and all(len(set(term)) == len(term) for term in terms)
    if is_plain and is_float(dtype) and len(terms) == 2 and summed and set(summed) <= set(terms[0]) & set(terms[1]):
        return op.einsum(tensors, f"{','.join(terms)}->{output}")  # which a later pass turns into a matmul

    def element(index: list[PrimExpr], *operands: Tensor) -> PrimExpr:
        at = dict(zip([*output, *summed], index, strict=True))
        factors = [
            x(*(as_index(0) if is_one(extent) else at[letter] for letter, extent in zip(term, shape, strict=True)))
            for x, term, shape in zip(operands, terms, map(dims_of, tensors), strict=True)
        ]
        return functools.reduce(operator.mul, (tirx.Cast(wide_dtype(dtype), factor) for factor in factors))

    shape, over = ([sizes[letter] for letter in letters] for letters in (output, summed))
    return as_dtype(compute("einsum", shape, element, *tensors, over=over), dtype)


CONVERTERS = {
    "Einsum": Converter(_einsum, "equation"),
    "Gemm": Converter(gemm, "alpha beta transA transB"),
    "MatMul": Converter(lambda node: matmul(node, *node.tensors())),
    "com.microsoft.FusedMatMul": Converter(
        gemm, "alpha transA transB transBatchA transBatchB", (0, 1), {"alpha": 1.0, "transA": 0, "transB": 0}
    ),
    "com.microsoft.GemmFastGelu": Converter(_gemm_fast_gelu, inputs=range(3)),
}
