"""Recurrent layers. One GEMM projects the inputs of all steps, and one loop runs a layer's directions side by side.

A state is a tensor of [direction, batch, width] in float32. So is each gate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm.relax import op

from tcsched._compiler.frontend.ops.loop_body import row_at
from tcsched._compiler.frontend.ops.loops import Loop, Step, repeat
from tcsched._compiler.frontend.ops.slicing import concatenate, reversed_along, slice_at
from tcsched._compiler.frontend.ops.tensors import as_dtype, like, reshaped, scalar, transposed, wide_dtype, widened
from tcsched._compiler.frontend.values import emit
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_one
from tcsched._tvm.aliases import Dim, Expr

Activation: TypeAlias = Callable[[Expr], Expr]
# Gives the next states from the input's share of each gate, and the states. The first state is the layer's output.
Cell: TypeAlias = Callable[[list[Expr], list[Expr]], list[Expr]]


@dataclass(frozen=True)
class Linear:
    """A weight of [direction, output, input] and a bias of [direction, output]. Gates lie one after another."""

    weight: Expr
    bias: Expr | None = None

    def __call__(self, state: Expr, gates: int = 1) -> list[Expr]:
        """Each gate gets its bias apart, in the kernel that reads it. A batched GEMM could not add it."""
        (directions, outputs, inputs), batch = dims_of(self.weight), dims_of(state)[1]
        if is_one(directions):
            product = _matmul(
                reshaped(state, [batch, inputs]), transposed(reshaped(self.weight, [outputs, inputs]), [1, 0])
            )
        else:
            product = _matmul(state, transposed(self.weight, [0, 2, 1]))
        products = _gates(reshaped(product, [directions, batch, outputs]), gates)
        if self.bias is None:
            return products
        biases = _gates(reshaped(widened(self.bias), [directions, 1, outputs]), gates)
        return [emit(product + bias) for product, bias in zip(products, biases, strict=True)]

    def of_all_directions(self, x: Expr) -> Expr:
        """They follow one another along the last axis."""
        directions, outputs, inputs = dims_of(self.weight)
        product = _matmul(x, transposed(reshaped(self.weight, [directions * outputs, inputs]), [1, 0]))
        return product if self.bias is None else emit(product + reshaped(widened(self.bias), [directions * outputs]))

    def part(self, first: int, outputs: int) -> "Linear":
        return Linear(
            *(None if each is None else slice_at(each, 1, first, outputs) for each in (self.weight, self.bias))
        )


def _matmul(x: Expr, weight: Expr) -> Expr:
    return emit(op.matmul(as_dtype(x, dtype_of(weight)), weight, out_dtype=wide_dtype(dtype_of(weight))))


def _gates(x: Expr, count: int) -> list[Expr]:
    width = dims_of(x)[-1] // count
    return [slice_at(x, -1, gate * width, width) for gate in range(count)]


def plain_cell(recurrence: Linear, activation: Activation) -> Cell:
    return lambda own, states: [activation(emit(own[0] + recurrence(states[0])[0]))]


def gru_cell(
    recurrence: Linear, activations: Sequence[Activation], *, update_first: bool, linear_before_reset: bool
) -> Cell:
    """The reset and the update gate come before the new state's."""

    def cell(own: list[Expr], states: list[Expr]) -> list[Expr]:
        (hidden,), width = states, dims_of(states[0])[-1]
        count = 3 if linear_before_reset else 2
        recurred = recurrence.part(0, count * width)(hidden, count)
        reset, update = (activations[0](emit(own[at] + recurred[at])) for at in ((1, 0) if update_first else (0, 1)))
        if linear_before_reset:
            recalled = reset * recurred[2]
        else:
            (recalled,) = recurrence.part(2 * width, width)(emit(reset * hidden))
        return [emit((like(update, 1) - update) * activations[1](emit(own[2] + recalled)) + update * hidden)]

    return cell


def lstm_cell(
    recurrence: Linear,
    activations: Sequence[Activation],
    order: str,
    *,
    peepholes: Expr | None = None,
    projection: Linear | None = None,
    couples_input_and_forget: bool = False,
) -> Cell:
    """`order` has the initials of the input, forget, cell and output gates. `peepholes` has all but the cell's."""

    def cell(own: list[Expr], states: list[Expr]) -> list[Expr]:
        hidden, memory = states
        sums = {name: emit(x + y) for name, x, y in zip(order, own, recurrence(hidden, 4), strict=True)}

        def gate(name: str, seen: Expr) -> Expr:
            if peepholes is None:
                return activations[0](sums[name])
            weight = _gates(widened(peepholes), 3)[order.replace("c", "").index(name)]
            return activations[0](emit(sums[name] + op.expand_dims(weight, 1) * seen))

        admitted = gate("i", memory)
        kept = like(admitted, 1) - admitted if couples_input_and_forget else gate("f", memory)
        memory = emit(kept * memory + admitted * activations[1](sums["c"]))
        hidden = emit(gate("o", memory) * activations[2](memory))
        return [hidden if projection is None else projection(hidden)[0], memory]

    return cell


@dataclass(frozen=True)
class RecurrentLayer:
    name: str
    projection: Linear  # of the input
    gates: int
    cell: Cell
    reverses: Sequence[bool]  # whether each direction does

    def __call__(
        self, x: Expr, time_axis: int, initial: Sequence[Expr], *, lengths: Expr | None = None, has_output: bool = True
    ) -> tuple[Expr | None, list[Expr]]:
        """The output, of [time, direction, batch, width] in the dtype of `x`, and the last states.

        A sequence's output beyond its length is 0.
        """
        length, batch = dims_of(x)[time_axis], dims_of(x)[1 - time_axis]
        projected, outputs = self.projection.of_all_directions(x), dims_of(self.projection.weight)[1]

        def step(number: Dim, states: list[Expr]) -> Step:
            times = [length - 1 - number if reverses else number for reverses in self.reverses]
            rows = (
                slice_at(row_at(projected, time_axis, time), 1, at * outputs, outputs) for at, time in enumerate(times)
            )
            own = concatenate([reshaped(row, [1, batch, outputs]) for row in rows], 0)
            output = (new := self.cell(_gates(own, self.gates), states))[0]
            if lengths is not None:
                now = concatenate([reshaped(scalar(time, dtype_of(lengths)), [1, 1, 1]) for time in times], 0)
                is_within = emit(op.less(now, reshaped(lengths, [batch, 1])))
                output = emit(op.where(is_within, output, like(output, 0)))
                new = [emit(op.where(is_within, *pair)) for pair in zip(new, states, strict=True)]
            return Step(new, [as_dtype(output, dtype_of(x))] if has_output else [])

        last, stacks = repeat(Loop(self.name, step, length), list(map(widened, initial)))
        if not has_output or not any(self.reverses):
            return next(iter(stacks), None), last
        sides = [slice_at(stacks[0], 1, at, 1) for at in range(len(self.reverses))]
        pairs = zip(sides, self.reverses, strict=True)
        return concatenate([reversed_along(side, 0) if reverses else side for side, reverses in pairs], 1), last
