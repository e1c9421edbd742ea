"""Following the elementwise work after a product, for as long as each value has one user."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax

from tcsched._graph.exprs import (
    RESHAPES,
    Dim,
    Expr,
    dtype_of,
    is_float,
    is_one,
    is_static,
    op_name,
    same_shape,
    shape_of,
)
from tcsched._graph.rewrite import Graph

_ACTIVATIONS = {
    "nn.gelu": "gelu",
    "nn.gelu_tanh": "gelu_tanh",
    "nn.silu": "silu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
}
_LONGEST_CHAIN = 24
# A constant that repeats along the batch is written out in full to be a residual, up to this many elements.
_LARGEST_BROADCAST = 2**24


@dataclass(frozen=True, eq=False)
class Link:
    """One operator of a chain.

    `kind` is `bias`, `residual` or `scale`, whose operand is an array or a Relax tensor; `clip`, whose operand is its
    bounds; `round`; an activation's name; or `same`, for a cast or a reshape.
    """

    kind: str
    operand: Any
    result: Expr


def chain_after(graph: Graph, var: Expr, channels: Dim, taken: Container[Expr]) -> Iterator[Link]:
    for _ in range(_LONGEST_CHAIN):
        user = graph.sole_user(var)
        call = None if user is None or user in taken else graph.given(user)
        step = _read(graph, var, call, channels) if op_name(call) and shape_of(user) is not None else None
        if step is None:
            return
        yield Link(*step, user)
        var = user


def _read(graph: Graph, var: Expr, call: Expr, channels: Dim) -> tuple[str, Any] | None:
    name = op_name(call)
    if name == "astype" or name in RESHAPES:
        return "same", None
    if name in _ACTIVATIONS or name == "round":
        return _ACTIVATIONS.get(name, name), None
    if name == "nn.relu":
        return "clip", (0.0, math.inf)
    if name == "clip":
        low, high = map(graph.scalar, call.args[1:])
        return None if low is None or high is None else ("clip", (low, high))
    if len(call.args) != 2 or not same_shape(shape_of(var), shape_of(call)):
        return None
    first = call.args[0].same_as(var)
    other = call.args[1 if first else 0]
    if name in ("maximum", "minimum") and (bound := graph.scalar(other)) is not None:
        return "clip", (bound, math.inf) if name == "maximum" else (-math.inf, bound)
    if name == "add" or (name == "subtract" and first):
        return _addend(graph, var, other, channels, negated=name == "subtract")
    if is_float(dtype_of(var)) and (name == "multiply" or (name == "divide" and first)):
        return _factor(graph, var, other, channels, inverted=name == "divide")
    return None


def _addend(graph: Graph, var: Expr, other: Expr, channels: Dim, *, negated: bool) -> tuple[str, Any] | None:
    values, shape, array = _per_channel(graph, var, other, channels), shape_of(var), graph.constant(other)
    if values is not None:
        return "bias", (-values if isinstance(values, np.ndarray) else graph.typed(-values)) if negated else values
    if array is not None and shape and is_static(shape) and math.prod(shape) <= max(array.size, _LARGEST_BROADCAST):
        return "residual", np.broadcast_to(-array if negated else array, shape)
    return ("residual", other) if same_shape(shape_of(other), shape) and not negated else None


def _factor(graph: Graph, var: Expr, other: Expr, channels: Dim, *, inverted: bool) -> tuple[str, Any] | None:
    scalar = graph.scalar(other)
    values = _per_channel(graph, var, other, channels) if scalar is None else np.array(scalar)
    if values is None or (inverted and not (isinstance(values, np.ndarray) and values.all())):
        return None
    return "scale", np.asarray(1 / values) if inverted else values


def _per_channel(graph: Graph, var: Expr, other: Expr, channels: Dim) -> Any | None:
    """`other` as one value for each channel, if that is all that it holds. A constant comes as a float64 array."""
    shape, own = shape_of(var), shape_of(other)
    if own is None or not all(map(is_one, own[:-1])):
        return None
    uniform = not own or is_one(own[-1])
    if not (isinstance(channels, int) if uniform else shape and same_shape(shape[-1:], [channels])):
        return None
    if (array := graph.constant(other)) is not None:
        return np.broadcast_to(array.astype(np.float64).reshape(-1), channels)
    return graph.typed(relax.op.broadcast_to(other, [*own[:-1], channels])) if uniform else other
