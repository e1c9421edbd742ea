"""RNN, GRU and LSTM, unrolled. Their inputs are projected by one GEMM, and their states are kept in float32."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.relax import op

from tcsched._compiler.frontend.onnx.converters.loops import require_few_steps
from tcsched._compiler.frontend.onnx.converters.matmul import matmul
from tcsched._compiler.frontend.onnx.converters.sequences import stack, unstack
from tcsched._compiler.frontend.onnx.converters.shapes import reshape
from tcsched._compiler.frontend.onnx.converters.slicing import split
from tcsched._compiler.frontend.onnx.node import Converter, Node
from tcsched._compiler.frontend.ops.arithmetic import clamp
from tcsched._compiler.frontend.ops.checks import checked_indices
from tcsched._compiler.frontend.ops.tensors import as_dtype, expanded, like, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of
from tcsched._tvm.aliases import Expr

_ACTIVATIONS = {"relu": op.nn.relu, "sigmoid": op.sigmoid, "tanh": op.tanh}
_REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights for the hidden state. Each has the gates one after another."""

    node: Node
    weights: Expr
    bias: Expr
    peepholes: Expr | None
    activations: list[str]

    def gates(self, x: Expr, count: int) -> list[Expr]:
        x = emit(x)
        return split(self.node, x, -1, [dims_of(x)[-1] // count] * count)

    def projected(self, x: Expr, weights: Expr, bias: Expr) -> Expr:
        x = as_dtype(x, dtype_of(weights))
        return emit(matmul(self.node, x, op.permute_dims(weights), dtype_of(bias)) + bias)

    def activated(self, which: int, x: Expr) -> Expr:
        x, limit = emit(x), self.node.attributes.get("clip")
        x = x if limit is None else clamp(x, -limit, limit)
        return emit(_ACTIVATIONS[self.activations[which].lower()](x))


def _plain_step(cell: _Cell, x: Expr, hidden: Expr) -> list[Expr]:
    return [cell.activated(0, x + cell.projected(hidden, cell.weights, cell.bias))]


def _gru_step(cell: _Cell, x: Expr, hidden: Expr) -> list[Expr]:
    own, recurred = cell.gates(x, 3), cell.gates(cell.projected(hidden, cell.weights, cell.bias), 3)
    update, reset = (cell.activated(0, own[gate] + recurred[gate]) for gate in (0, 1))
    if cell.node.attributes["linear_before_reset"]:
        recalled = reset * recurred[2]
    else:
        last = (split(cell.node, each, 0, [dims_of(hidden)[-1]] * 3)[2] for each in (cell.weights, cell.bias))
        recalled = cell.projected(reset * hidden, *last)
    return [(like(update, 1) - update) * cell.activated(1, own[2] + recalled) + update * hidden]


def _lstm_step(cell: _Cell, x: Expr, hidden: Expr, memory: Expr) -> list[Expr]:
    gates = cell.gates(x + cell.projected(hidden, cell.weights, cell.bias), 4)

    def gate(index: int, seen: Expr) -> Expr:
        peeped = gates[index] if cell.peepholes is None else gates[index] + cell.gates(cell.peepholes, 3)[index] * seen
        return cell.activated(0, peeped)

    memory = emit(gate(2, memory) * memory + gate(0, memory) * cell.activated(1, gates[3]))
    return [gate(1, memory) * _ACTIVATIONS[cell.activations[2].lower()](memory), memory]


def _unrolled(
    step: Callable[..., list[Expr]], activations: list[str], state_count: int, attributes: str = ""
) -> Converter:
    def convert(node: Node) -> list[Expr]:
        batch_first, dtype = bool(node.attributes.get("layout")), dtype_of(node.tensor(0))
        reverses, count = _REVERSES[node.attributes["direction"]], len(activations)
        names = list(node.attributes.get("activations", activations * 2))
        runs = [
            _run(node, step, state_count, side, names[side * count : (side + 1) * count], reverse=reverse)
            for side, reverse in enumerate(reverses)
        ]
        axes = [1 + batch_first, *[int(batch_first)] * state_count]
        return [as_dtype(stack(node, list(both), axis), dtype) for *both, axis in zip(*runs, axes, strict=True)]

    return Converter(convert, f"activations clip direction hidden_size layout {attributes}")


def _run(
    node: Node, step: Callable[..., list[Expr]], state_count: int, side: int, activations: list[str], *, reverse: bool
) -> list[Expr]:
    """One direction's hidden states at every step, and its last states."""
    x, lengths, time_axis = node.tensor(0), node.tensor(4), node.attributes.get("layout", 0)
    batch, zero = dims_of(x)[1 - time_axis], like(widened(x), 0)
    require_few_steps(node, dims_of(x)[time_axis])
    if lengths is not None:
        lengths = checked_indices(lengths, dims_of(x)[time_axis] + 1, from_end=False)
        lengths = node.fitted(reshape(node, lengths, [*dims_of(lengths), 1]), [batch, 1])

    def own(index: int, axis: int = 0) -> Expr | None:
        return None if node.value(index) is None else unstack(node, node.tensor(index), axis)[side]

    def wide(given: Expr | None, shape: list[Expr]) -> Expr:
        return expanded(zero, shape) if given is None else node.fitted(widened(given), shape)

    rows, width = dims_of(own(2))
    biases = split(node, wide(own(3), [2 * rows]), 0, [rows, rows])
    cell = _Cell(node, own(2), biases[1], None if own(7) is None else wide(own(7), [3 * width]), activations)
    states = [wide(own(5 + index, time_axis), [batch, width]) for index in range(state_count)]
    inputs, outputs = list(enumerate(unstack(node, cell.projected(x, own(1), biases[0]), time_axis))), {}
    for time, projected in reversed(inputs) if reverse else inputs:
        new = list(map(emit, step(cell, projected, *states)))
        outputs[time] = new[0]
        if lengths is not None:
            is_within = emit(op.greater(lengths, like(lengths, time)))
            outputs[time] = emit(op.where(is_within, new[0], zero))
            new = [emit(op.where(is_within, *pair)) for pair in zip(new, states, strict=True)]
        states = new
    return [stack(node, [outputs[time] for time in sorted(outputs)], time_axis), *states]


CONVERTERS = {
    "GRU": _unrolled(_gru_step, ["sigmoid", "tanh"], 1, "linear_before_reset"),
    "LSTM": _unrolled(_lstm_step, ["sigmoid", "tanh", "tanh"], 2),
    "RNN": _unrolled(_plain_step, ["tanh"], 1),
}
