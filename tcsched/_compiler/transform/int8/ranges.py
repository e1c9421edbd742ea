"""Bounds on the values of an integer tensor, which prove that a rewrite cannot overflow."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tcsched._compiler.graph.deferred import DeferredArray
from tcsched._compiler.graph.exprs import GEMMS, RESHAPES, dtype_of, is_static, op_name, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.transform.int8.operands import Operand, summed_weight_axes
from tcsched._compiler.transform.int8.tensors import Tensor, is_known, read
from tcsched._tvm.aliases import Expr

_ARITHMETIC = {"add": int.__add__, "subtract": int.__sub__, "multiply": int.__mul__}
_DEEPEST = 12


class Bounds(NamedTuple):
    low: int
    high: int

    def fit(self, dtype: str) -> bool:
        limits = np.iinfo(dtype)
        return limits.min <= self.low and self.high <= limits.max

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def bounds_of(graph: Graph, tensor: Tensor, depth: int = _DEEPEST) -> Bounds:
    """What is not understood, or may have wrapped around, has its dtype's whole range."""
    if is_known(tensor := read(graph, tensor)):
        return Bounds(int(tensor.min()), int(tensor.max())) if tensor.size else Bounds(0, 0)
    tensor = tensor.recipe if isinstance(tensor, DeferredArray) else tensor
    dtype = dtype_of(tensor)
    derived = _derived(graph, graph.value(tensor), depth - 1) if depth else None
    return derived if derived and derived.fit(dtype) else Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)


def _derived(graph: Graph, call: Expr, depth: int) -> Bounds | None:
    name = op_name(call)
    if not name or not all(dtype_of(arg).startswith(("int", "uint")) for arg in call.args if dtype_of(arg)):
        return None
    if name in ("astype", "repeat", *RESHAPES):
        return bounds_of(graph, call.args[0], depth)
    if name in _ARITHMETIC:
        corners = itertools.product(*(bounds_of(graph, arg, depth) for arg in call.args))
        results = list(itertools.starmap(_ARITHMETIC[name], corners))
        return Bounds(min(results), max(results))
    if name == "sum" and (terms := _length(call.args[0], call.attrs.axis)) is not None:
        return Bounds(*(terms * end for end in bounds_of(graph, call.args[0], depth)))
    return _of_gemm(graph, call, depth) if name in GEMMS else None


def _of_gemm(graph: Graph, call: Expr, depth: int) -> Bounds | None:
    x, w = call.args
    if dtype_of(w) != "int8" or (terms := _length(w, axes := summed_weight_axes(call))) is None:
        return None
    if (weights := graph.constant(w)) is None:
        total = terms * bounds_of(graph, w, depth).magnitude
    else:
        total = int(Operand(weights, np.array(0)).centred_sums(axes, np.abs).max(initial=0))
    greatest = total * bounds_of(graph, x, depth).magnitude
    return Bounds(-greatest, greatest)


def _length(tensor: Expr, axes: list[int] | None) -> int | None:
    shape = shape_of(tensor)
    if shape is None or axes is None or not is_static(lengths := [shape[int(axis)] for axis in axes]):
        return None
    return math.prod(lengths)
