"""Arithmetic on tensors that may or may not be known at build time. A known one is a NumPy array.

A weight that is stored apart is a DeferredArray: the same arithmetic applies to it, but its values are not known.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from tvm import relax

from tcsched._compiler.graph.deferred import is_weight
from tcsched._compiler.graph.exprs import as_weight, cast, is_one, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

Tensor: TypeAlias = Any


def read(graph: Graph, tensor: Tensor) -> Tensor:
    array = tensor if is_weight(tensor) else graph.weight(tensor)
    return tensor if array is None else array


def is_known(tensor: Tensor) -> bool:
    return isinstance(tensor, np.ndarray)


def is_zero(tensor: Tensor) -> bool:
    return is_known(tensor) and not tensor.any()


def as_expr(tensor: Tensor) -> Expr:
    return as_weight(tensor) if is_weight(tensor) else tensor


def shape(tensor: Tensor) -> tuple[Dim, ...]:
    dims = tensor.shape if is_weight(tensor) else shape_of(tensor)
    assert dims is not None
    return dims


def is_scalar(tensor: Tensor) -> bool:
    return all(map(is_one, shape(tensor)))


def converted(graph: Graph, tensor: Tensor, dtype: str) -> Tensor:
    return tensor.astype(dtype) if is_weight(tensor) else graph.emit(cast(tensor, dtype))


def reshaped(graph: Graph, tensor: Tensor, dims: Sequence[Dim]) -> Tensor:
    return tensor.reshape(dims) if is_weight(tensor) else graph.emit(relax.op.reshape(tensor, list(dims)))


def combined(graph: Graph, op: str, left: Tensor, right: Tensor) -> Tensor:
    """`op` is a name that NumPy and Relax share, such as add or divide."""
    if is_weight(left) and is_weight(right):
        result = getattr(np, op)(left, right)
        return result if is_weight(result) else np.asarray(result)  # NumPy gives a number for arrays with no axes
    return graph.emit(getattr(relax.op, op)(as_expr(left), as_expr(right)))


def summed(graph: Graph, tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The int32 sum, with the summed axes kept."""
    if is_weight(tensor):
        return np.sum(tensor, tuple(axes), np.int32, keepdims=True)
    return graph.emit(relax.op.sum(cast(tensor, "int32"), list(axes), keepdims=True))


def along(graph: Graph, values: Tensor, axis: int, rank: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast along one axis of a tensor. If it is one value, it has no axes."""
    if is_known(values) and (values == values.flat[0]).all():
        return np.asarray(values.flat[0])
    if is_scalar(values):
        return reshaped(graph, values, []) if shape(values) else values
    return reshaped(graph, values, [shape(values)[0] if index == axis % rank else 1 for index in range(rank)])


def varying_axes(tensor: Tensor, rank: int) -> set[int]:
    """The axes, of a tensor of this rank, along which `tensor` changes when it is broadcast to it."""
    dims = shape(tensor)
    return {rank - len(dims) + index for index, size in enumerate(dims) if not is_one(size)}
