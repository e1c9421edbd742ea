"""Writing only the new rows of a growing cache.

`--state` is imported as reading the buffer's first rows, and writing the whole of the model's output back. Where that
output is those rows and then new ones, only the new ones are written, and the concatenation is the buffer's first rows.
"""

import tvm
from tvm import relax
from tvm.relax import op

from tcsched._compiler.graph.checks import check_nonzero
from tcsched._compiler.graph.exprs import dims_of, op_name, simplified
from tcsched._compiler.graph.rewrite import Graph, rewrite
from tcsched._compiler.graph.state import WRITE_ROWS, Changes, axis_written, beyond_the_end, write_rows
from tcsched._tvm.aliases import Expr


def append_rows(mod: tvm.IRModule) -> tvm.IRModule:
    changes = Changes.of(mod)
    written: dict[tuple[Expr, Expr], Expr] = {}  # by the buffer and the concatenation
    buffers = {param for param in mod["main"].params if changes.state.get(param.name) in changes.growing_axes}

    def rule(graph: Graph, var: Expr, call: Expr) -> Expr | None:
        if op_name(call) == WRITE_ROWS:
            return written.get((call.args[0], call.args[1]))
        if op_name(call) != "concat" or (past := graph.call(graph.arguments(call)[0], "strided_slice")) is None:
            return None
        buffer, axis = past.args[0], int(call.attrs.axis) % var.ty.ndim
        writes = [
            each for each in map(graph.given, graph.users(var)) if each is not None and op_name(each) == WRITE_ROWS
        ]
        is_new_value = any(each.args[0].same_as(buffer) and axis_written(each) == axis for each in writes)
        if buffer not in buffers or not is_new_value or not _takes_first_rows(past, axis):
            return None
        written[buffer, var] = graph.emit(_appended(graph, buffer, graph.arguments(call), axis))
        return op.strided_slice(written[buffer, var], [axis], [0], [dims_of(var)[axis]], [1], assume_inbound=True)

    return rewrite(mod, rule) if buffers else mod


def _takes_first_rows(call: Expr, axis: int) -> bool:
    axes, starts, _, *steps = (list(map(simplified, each.fields)) for each in call.args[1:])
    return all(isinstance(each, int) for each in starts) and (axes, starts) == ([axis], [0]) and steps in ([], [[1]])


def _appended(graph: Graph, buffer: Expr, parts: list[Expr], axis: int) -> Expr:
    """A loaded model refuses a call that would overflow. The check here is for those who call it with plain TVM."""
    rows = parts[1] if len(parts) == 2 else graph.emit(op.concat(parts[1:], axis))
    first, count, capacity = (dims_of(each)[axis] for each in (parts[0], rows, buffer))
    places = graph.emit(op.reshape(op.arange(first, simplified(first + count), 1, "int64"), [1, count]))
    is_inside = op.logical_and(places >= relax.const(0, "int64"), places < relax.const(capacity, "int64"))
    is_inside = check_nonzero(graph.emit(is_inside), beyond_the_end(capacity))
    return write_rows(buffer, rows, graph.emit(op.where(is_inside, places, relax.const(-1, "int64"))), axis)
