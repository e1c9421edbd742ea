"""The pass that puts one `rotary_embedding` after a projection, of which its queries, keys and values are then views.

It does so only where attention or a cache's write reads those views in place. Any other reader needs a fallback kernel,
which rotates as it reads at no further cost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from tcsched._compiler.epilogue.chains import chain_after
from tcsched._compiler.graph.attention import ATTENTION
from tcsched._compiler.graph.exprs import as_constant, cast, dims_of, dtype_of, is_static, op_name, shape_of, size_of
from tcsched._compiler.graph.layouts import inverse
from tcsched._compiler.graph.rewrite import Graph, rewrite, variables_in, with_blocks
from tcsched._compiler.graph.rotary import rotary_embedding
from tcsched._compiler.graph.state import WRITE_ROWS
from tcsched._compiler.graph.views import VIEWS
from tcsched._compiler.transform.constants import fold_constants
from tcsched._compiler.transform.rotary.formulas import NONE, Formulas, Interpreter, Operand
from tcsched._compiler.transform.rotary.pattern import Pattern, is_finished, read_pattern, with_own_column_first
from tcsched._tvm.aliases import Dim, Expr


@dataclass(frozen=True)
class _Slice:
    """A run of columns, split into the axes that are not rows, and then transposed."""

    start: int
    end: int
    order: tuple[int, ...]  # of the tensor's axes in memory


@dataclass(eq=False)
class _Rotation:
    projection: Expr
    pattern: Pattern
    operands: list[Operand]
    slices: dict[Expr, _Slice]  # of each variable that becomes a view
    result: Expr | None = None


def recognise_rotary_embeddings(mod: tvm.IRModule) -> tvm.IRModule:
    rotations: dict[Expr, _Rotation] = {}

    def find(block: relax.DataflowBlock) -> relax.DataflowBlock:
        graph, bindings = Graph(block).as_given(), list(block.bindings)
        for projection in _projections(graph):
            if (rotation := _rotation_after(graph, projection)) is None:
                continue
            if (reordered := _hoisted(bindings, _needs(graph, rotation), before=projection)) is not None:
                bindings = reordered
                rotations.update(dict.fromkeys(rotation.slices, rotation))
        return relax.DataflowBlock(bindings) if rotations else block

    def as_view(graph: Graph, var: Expr, _: Expr) -> Expr | None:
        if (rotation := rotations.get(var)) is None:
            return None
        if rotation.result is None:
            tensors = _tensors(graph, rotation)
            rotation.result = graph.emit(rotary_embedding(rotation.projection, rotation.pattern.rotary, tensors))
        part, dims = rotation.slices[var], dims_of(var)
        columns = relax.op.strided_slice(rotation.result, [rotation.result.ty.ndim - 1], [part.start], [part.end])
        in_memory = graph.emit(relax.op.reshape(graph.emit(columns), [dims[axis] for axis in part.order]))
        return relax.op.permute_dims(in_memory, inverse(part.order))

    reordered = with_blocks(mod, find)
    return fold_constants(rewrite(reordered, as_view)) if rotations else mod


def _projections(graph: Graph) -> Iterator[Expr]:
    """The float16 results of matmuls by a matrix, each after as much as might be its epilogue."""
    for binding in graph.bindings:
        var, call = binding.var, binding.value
        if op_name(call) != "matmul" or call.args[1].ty.ndim != 2 or dtype_of(call.args[0]) not in ("float16", "int8"):
            continue
        if shape_of(var) and is_static([width := dims_of(var)[-1]]):
            chain = [var, *(link.result for link in chain_after(graph, var, width, ()))]
            ends = [each for each in chain if dtype_of(each) == "float16" and is_static(dims_of(each)[-1:])]
            yield from [each for each in ends if dims_of(each)[-1:] == [width]][-1:]


def _rotation_after(graph: Graph, projection: Expr) -> _Rotation | None:
    interpreter = Interpreter(graph, projection)
    # From the last variable back: one that the rest of the model reads either becomes a view, or stays as it is.
    stays: set[Expr] = set()
    slices, needed = {}, []
    for var, known in reversed(interpreter.known.items()):
        readers = [each for each in interpreter.readers(var) if each in stays or each not in interpreter.known]
        if not readers and isinstance(var, relax.DataflowVar):
            continue
        if isinstance(known, Formulas) and dtype_of(var) == "float16" and is_finished(known.array):
            array = with_own_column_first(known.array)
            if part := _as_slice(array["first"]["column"], known.row_axes):
                if not readers or not all(_reads_in_place(graph, reader) for reader in readers):
                    return None
                slices[var] = part
                needed.append(array.reshape(-1))
                continue
        stays.add(var)
    if not needed or projection in stays or projection in slices:
        return None
    pattern = read_pattern(np.concatenate(needed), dims_of(projection)[-1])
    return None if pattern is None else _Rotation(projection, pattern, interpreter.operands, slices)


def _reads_in_place(graph: Graph, reader: Expr) -> bool:
    return op_name(graph.given(reader)) in (ATTENTION, WRITE_ROWS, *VIEWS)


def _as_slice(columns: np.ndarray, row_axes: Sequence[int]) -> _Slice | None:
    start, others = int(columns.flat[0]), [axis for axis in range(columns.ndim) if axis not in row_axes]
    strides = {axis: np.diff(columns, axis=axis).flat[0] if columns.shape[axis] > 1 else np.inf for axis in others}
    order = (*row_axes, *sorted(others, key=lambda axis: -strides[axis]))
    is_run = np.array_equal(columns.transpose(order).reshape(-1), start + np.arange(columns.size))
    return _Slice(start, start + columns.size, order) if is_run else None


def _needs(graph: Graph, rotation: _Rotation) -> list[Expr]:
    """What the projection's kernel may read besides its operands: the factors, the caches and the positions."""
    pattern = rotation.pattern
    numbers = np.concatenate([pattern.cos["factor"], pattern.sin["factor"], pattern.norm_weights.reshape(-1)])
    writes = [graph.call(user, WRITE_ROWS) for var in rotation.slices for user in graph.users(var)]
    of_writes = [write.args[index] for write in writes if write is not None for index in (0, 2)]
    return [*(operand.tensor for operand in _holding(rotation.operands, numbers)), *of_writes]


def _hoisted(bindings: list[relax.Binding], needs: Sequence[Expr], before: Expr) -> list[relax.Binding] | None:
    """With all that gives `needs` ahead of the variable `before`. None if that depends on it, or would pass a cast."""
    place = next(place for place, binding in enumerate(bindings) if binding.var.same_as(before))
    wanted, moved, left = set(needs), list[relax.Binding](), list[relax.Binding]()
    for binding in reversed(bindings[place:]):
        is_wanted = binding.var in wanted
        if (is_wanted and binding.var.same_as(before)) or (
            isinstance(binding, relax.MatchCast) and (is_wanted or moved)
        ):
            return None
        if is_wanted:
            wanted.update(variables_in(binding.value))
        (moved if is_wanted else left).append(binding)
    return [*bindings[:place], *reversed(moved), *reversed(left)]


def _tensors(graph: Graph, rotation: _Rotation) -> list[Expr]:
    """Layers that rotate alike get equal expressions, which a later pass shares."""
    pattern, rows = rotation.pattern, size_of(dims_of(rotation.projection)[:-1])
    tensors = []
    for terms, signs in ((pattern.cos, 1), (pattern.sin, pattern.rotary.signs)):
        table, signs = _gathered(graph, rotation.operands, terms["factor"], rows), terms["sign"] * signs
        tensors.append(table if (signs == 1).all() else graph.emit(table * as_constant(signs, "float32")))
    if pattern.rotary.head_norm is not None:
        ones = as_constant(np.ones((1, pattern.rotary.head_dim), "float32"))
        parts = [
            ones if (each == NONE).all() else _gathered(graph, rotation.operands, each) for each in pattern.norm_weights
        ]
        tensors.append(graph.emit(relax.op.concat(parts, axis=0)))
    return tensors


def _gathered(graph: Graph, operands: Sequence[Operand], numbers: np.ndarray, rows: Dim | None = None) -> Expr:
    """These elements of the operands in float32, for each of the projection's rows, or once if they are the same."""
    parts, held = [], _holding(operands, numbers)
    for operand in held:
        order = [*operand.rows, *(axis for axis in range(len(operand.dims)) if axis not in operand.rows)]
        x = relax.op.permute_dims(relax.op.reshape(cast(operand.tensor, "float32"), operand.dims), order)
        if rows is not None:
            x = relax.op.broadcast_to(x, [operand.rows.get(axis, operand.dims[axis]) for axis in order])
        parts.append(graph.emit(relax.op.reshape(x, (1 if rows is None else rows, operand.numbers.size))))
    table = parts[0] if len(parts) == 1 else graph.emit(relax.op.concat(parts, axis=1))
    in_table = np.concatenate([operand.numbers.reshape(-1) for operand in held])
    if np.array_equal(in_table, numbers):
        return table
    return graph.emit(relax.op.take(table, as_constant(np.searchsorted(in_table, numbers), "int64"), axis=1))


def _holding(operands: Sequence[Operand], numbers: np.ndarray) -> list[Operand]:
    return [operand for operand in operands if np.isin(operand.numbers, numbers).any()]
