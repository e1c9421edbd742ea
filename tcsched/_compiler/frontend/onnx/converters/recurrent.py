"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters import elementwise
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.arithmetic import clamp
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.recurrent import (
    Activation,
    Cell,
    Linear,
    RecurrentLayer,
    gru_cell,
    lstm_cell,
    plain_cell,
)
from tcsched._compiler.frontend.ops.slicing import concatenate, slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, reshaped, transposed
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_static
from tcsched._tvm.aliases import Dim, Expr

_REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# Each activation's alpha and beta, if it has them, where the node gives none.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **{"Affine": (1.0, 0.0), "Elu": (1.0,), "HardSigmoid": (0.2, 0.5), "LeakyRelu": (0.01,)},
    **{"ScaledTanh": (1.0, 1.0), "ThresholdedRelu": (1.0,)},
}
_FORMULAS: dict[str, Callable[..., Expr]] = {
    "Affine": lambda x, alpha, beta: x * alpha + beta,
    "ScaledTanh": lambda x, alpha, beta: op.tanh(x * beta) * alpha,
    "ThresholdedRelu": lambda x, alpha: op.where(op.greater(x, alpha), x, like(x, 0)),
}


def _activations(node: Node, defaults: list[str], directions: int) -> list[Activation]:
    """Those of one direction. Each takes a tensor with all directions."""
    names = node.attributes.get("activations", defaults * directions)[: len(defaults) * directions]
    if len(names) != len(defaults) * directions:
        raise ValueError(f"it needs {len(defaults)} activations for each direction")
    given = [iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")]
    specs = [_with_parameters(name, given) for name in names]

    def activated(which: int, x: Expr) -> Expr:
        own = specs[which :: len(defaults)]
        if (limit := node.attributes.get("clip")) is not None and which < 2:  # an LSTM's memory is not clipped
            x = emit(clamp(x, -limit, limit))
        if len(set(own)) == 1:
            return _activated(node, *own[0], x)
        return concatenate([_activated(node, *spec, slice_at(x, 0, at, 1)) for at, spec in enumerate(own)], 0)

    return [functools.partial(activated, which) for which in range(len(defaults))]


def _with_parameters(name: str, given: list[Iterator[float]]) -> tuple[str, tuple[float, ...]]:
    """The activations that have an alpha take the node's in turn, and so with beta."""
    known = next((each for each in _PARAMETERS if each.lower() == name.lower()), None)
    if known is None:
        raise ValueError(f"there is no activation {name!r}")
    return known, tuple(map(next, given, _PARAMETERS[known]))


def _activated(node: Node, name: str, parameters: tuple[float, ...], x: Expr) -> Expr:
    if name in _FORMULAS:
        return emit(_FORMULAS[name](x, *(like(x, each) for each in parameters)))
    attributes = dict(zip(("alpha", "beta"), parameters, strict=False))
    return emit(elementwise.CONVERTERS[name].convert(replace(node, op=name, inputs=[x], attributes=attributes)))


def _plain(_: Node, recurrence: Linear, activations: list[Activation]) -> Cell:
    return plain_cell(recurrence, *activations)


def _gru(node: Node, recurrence: Linear, activations: list[Activation]) -> Cell:
    is_linear_first = bool(node.attributes.get("linear_before_reset"))
    return gru_cell(recurrence, activations, update_first=True, linear_before_reset=is_linear_first)


def _lstm(node: Node, recurrence: Linear, activations: list[Activation]) -> Cell:
    directions, _, width = dims_of(recurrence.weight)
    peepholes, couples = _optional(node, 7, [directions, 3 * width]), bool(node.attributes["input_forget"])
    return lstm_cell(recurrence, activations, "iofc", peepholes=peepholes, couples_input_and_forget=couples)


def _optional(node: Node, index: int, shape: list[Dim]) -> Expr | None:
    if (tensor := node.tensor(index)) is not None and tensor.ty.ndim != len(shape):
        raise ValueError(f"its input {index} must have {len(shape)} axes")
    return None if tensor is None else node.fitted(tensor, shape)


def _recurrent(
    make_cell: Callable[[Node, Linear, list[Activation]], Cell], gates: int, defaults: list[str], attributes: str = ""
) -> Converter:
    def convert(node: Node) -> list[Expr | None]:
        x, time_axis = node.tensor(0), node.attributes.get("layout", 0)
        reverses, width = _REVERSES[node.attributes["direction"]], dims_of(node.tensor(2))[-1]
        if x.ty.ndim != 3 or not is_static([width]) or node.attributes.get("hidden_size", width) != width:
            raise ValueError("its input must have 3 axes, and its weights a fixed width that is its hidden_size")
        length, batch, features = dims_of(x)[time_axis], dims_of(x)[1 - time_axis], dims_of(node.tensor(1))[-1]
        x, directions, rows = node.fitted(x, [*dims_of(x)[:2], features]), len(reverses), gates * width
        both = _optional(node, 3, [directions, 2 * rows])
        biases = [None if both is None else slice_at(both, 1, first, rows) for first in (0, rows)]
        projection = Linear(_optional(node, 1, [directions, rows, features]), biases[0])
        recurrence = Linear(_optional(node, 2, [directions, rows, width]), biases[1])
        if (lengths := _optional(node, 4, [batch])) is not None:
            lengths = checked_indices(lengths, length + 1, from_end=False)

        def in_layout(state: Expr) -> Expr:
            return transposed(state, [time_axis, 1 - time_axis, 2])

        shape = [batch, directions, width] if time_axis else [directions, batch, width]
        given = [_optional(node, index, shape) for index in ((5, 6) if node.op == "LSTM" else (5,))]
        initial = [in_layout(expanded(like(x, 0), shape) if each is None else each) for each in given]
        cell = make_cell(node, recurrence, _activations(node, defaults, directions))
        layer = RecurrentLayer(node.name, projection, gates, cell, reverses)
        output, last = layer(x, time_axis, initial, lengths=lengths, has_output=node.uses(0))
        if lengths is not None:  # as in onnxruntime, an empty sequence ends with states of 0
            is_empty = emit(op.equal(reshaped(lengths, [batch, 1]), like(lengths, 0)))
            last = [
                state if first is None else emit(op.where(is_empty, like(state, 0), state))
                for state, first in zip(last, given, strict=True)
            ]
        output = transposed(output, [2, 0, 1, 3]) if time_axis and output is not None else output
        return [output, *(as_dtype(in_layout(state), dtype_of(x)) for state in last)]

    shared = "activation_alpha activation_beta activations clip direction hidden_size layout"
    return Converter(convert, f"{shared} {attributes}")


CONVERTERS = {
    "GRU": _recurrent(_gru, 3, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": _recurrent(_lstm, 4, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
    "RNN": _recurrent(_plain, 1, ["Tanh"]),
}
