"""Storing some rows of a buffer, and nothing else. A thread takes a vector of a new row."""

from collections.abc import Sequence

from tcsched._compiler.fallback.ir.indices import ZERO, subscript
from tcsched._compiler.fallback.ir.tensors import Indices, Loop, Permutation, Read, Tensor, broadcast
from tcsched._compiler.fallback.ir.values import Value, apply
from tcsched._compiler.fallback.operators.call import Definer, OperatorCall, replaced
from tcsched._compiler.graph.state import SCATTER_ROWS


def _scatter_rows(call: OperatorCall) -> Tensor:
    rows, positions, axis = call.args[0], call.args[1], call.args[2].constant

    def position_of(read: Read, at: Indices) -> list[Value]:
        return [read(positions, broadcast((at[0] if axis else ZERO, at[axis]), positions.shape))]

    def unchanged(_read: Read, _at: Indices, _tap: Indices, position: Sequence[Value]) -> Sequence[Value]:
        return position

    def destination(at: Indices, position: Value) -> tuple[Indices, Value]:
        return replaced(at, axis, subscript(position, call.shape[axis])), apply("less_equal", 0, position)

    # Writes that share a loop may share a kernel, as those of a layer's keys and values do.
    key = (SCATTER_ROWS, positions, axis, rows.shape, call.shape)
    loop = call.shared.setdefault(key, Loop((), position_of, unchanged))
    return Permutation(call.shape, call.dtype, loop, source=rows, destination=destination)


DEFINITIONS: dict[str, Definer] = {SCATTER_ROWS: _scatter_rows}
