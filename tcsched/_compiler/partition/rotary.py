"""Adding the rotary embedding after a projection to its workload, with the writes of its keys and values to caches."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from tvm import relax

from tcsched._base.errors import Refused
from tcsched._compiler.graph.exprs import dims_of, dtype_of, is_one, is_static, op_name
from tcsched._compiler.graph.products import ONE, ZERO, Product
from tcsched._compiler.graph.rewrite import Graph
from tcsched._compiler.graph.rotary import ROTARY, rotary_of
from tcsched._compiler.graph.state import WRITE_ROWS, axis_written
from tcsched._compiler.graph.views import VIEWS, View, extents
from tcsched._compiler.partition.gemms import GemmMatch
from tcsched._tvm.aliases import Dim, Expr
from tcsched._workloads.gemm.matmul import Matmul
from tcsched._workloads.gemm.rotary import HEADS_FIRST, POSITIONS_FIRST, SEQUENCES, Rotary


@dataclass(frozen=True, eq=False)
class _Write:
    """A `write_rows` of all the keys, or of all the values, whose sequences are the projection's rows in order."""

    var: Expr
    buffer: Expr
    positions: Expr
    sequences: Dim
    new_rows: Dim  # of each sequence
    rotary: Rotary  # with the buffer as its cache, where a dynamic number of sequences counts as 1


def with_rotary(graph: Graph, match: GemmMatch, taken: Container[Expr]) -> GemmMatch:
    """The match is unchanged if no rotary embedding follows it."""
    var = graph.sole_user(match.result)
    if var is None or var in taken or op_name(graph.given(var)) != ROTARY or not isinstance(match.workload, Matmul):
        return match
    rotary, tensors = rotary_of(graph.given(var))
    updates: tuple[Expr, ...] = ()
    sizes = dict(match.extents)
    if writes := _writes_of_keys_and_values(graph, var, rotary):
        rotary, updates = writes[0].rotary, tuple(write.var for write in writes)
        tensors += [_slots(writes[0]), *(write.buffer for write in writes)]
        sizes |= {} if is_static([writes[0].sequences]) else {SEQUENCES: writes[0].sequences}
    try:
        workload = replace(match.workload, rotary=rotary, dynamic=tuple(sizes))
    except Refused:
        return match
    return replace(
        match, workload=workload, inputs=(*match.inputs, *tensors), extents=sizes, result=var, updates=updates
    )


def _writes_of_keys_and_values(graph: Graph, var: Expr, rotary: Rotary) -> tuple[_Write, _Write] | None:
    found = {}
    for write, view in _writes_of_views(graph, var, View.dense(extents(dims_of(var)))):
        if (described := _as_cache_write(graph, write, view, rotary)) is not None:
            found[view.offset] = described
    keys, values = (found.get(heads * rotary.head_dim) for heads in (rotary.heads, rotary.rotated_heads))
    if not keys or not values or keys.rotary != values.rotary or not keys.positions.same_as(values.positions):
        return None
    is_ready = all(
        graph.places.get(each, -1) < graph.places[var] for each in (keys.buffer, values.buffer, keys.positions)
    )
    has_every_row = Product.of(keys.sequences, keys.new_rows) == Product.of(*dims_of(var)[:-1])
    is_alike = Product.of(keys.new_rows) == Product.of(values.new_rows)
    return (
        (keys, values) if is_ready and has_every_row and is_alike and not keys.buffer.same_as(values.buffer) else None
    )


def _writes_of_views(graph: Graph, var: Expr, view: View) -> Iterator[tuple[Expr, View]]:
    """Each `write_rows` whose rows are a view of `var`, with that view."""
    for user in graph.users(var):
        call: Expr = graph.given(user)
        if op_name(call) == WRITE_ROWS and call.args[1].same_as(var):
            yield user, view
        elif op_name(call) in VIEWS and (after := view.after(call)):
            yield from _writes_of_views(graph, user, after)


def _as_cache_write(graph: Graph, var: Expr, view: View, rotary: Rotary) -> _Write | None:
    call: Expr = graph.given(var)
    (buffer, rows, positions, _), axis = call.args, axis_written(call)
    shape = dims_of(buffer)
    if dtype_of(buffer) != "float16" or not is_static(shape[1:]) or Product.of(*shape) == ZERO or axis not in (1, 2):
        return None
    new_rows = dims_of(rows)[axis]
    sequences, heads, new, width = extents([shape[0], rotary.heads_kv, new_rows, rotary.head_dim])
    pitch = Product(rotary.all_heads * rotary.head_dim)
    along = {"B": (sequences, new * pitch), "H": (heads, width), "S": (new, pitch), "D": (width, ONE)}
    layout = HEADS_FIRST if axis == 2 else POSITIONS_FIRST
    wanted = View.of([[along[letter]] for letter in layout], view.offset)
    if view.reshaped(wanted.shape) != wanted or view.shape[: axis + 1] != wanted.shape[: axis + 1]:
        return None
    cache = shape[0] if is_static(shape) else 1, shape[axis]
    return _Write(var, buffer, positions, shape[0], new_rows, replace(rotary, cache=cache, cache_layout=layout))


def _slots(write: _Write) -> Expr:
    """A position of -1 stays so."""
    if is_one(write.sequences):
        return write.positions
    sequence = relax.op.reshape(relax.op.arange(0, write.sequences, 1, "int64"), (write.sequences, 1))
    starts = sequence * relax.const(write.rotary.cache[1], "int64")
    return relax.op.where(write.positions < relax.const(0, "int64"), write.positions, write.positions + starts)
