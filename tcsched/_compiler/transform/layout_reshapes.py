"""Moving a transpose past a reshape, and merging reshapes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax

from tcsched._compiler.graph.exprs import (
    RESHAPES,
    as_constant,
    is_one,
    is_static,
    op_name,
    same_shape,
    shape_of,
    size_of,
)
from tcsched._compiler.graph.layouts import channels_first, inverse, permuted, transposed_from, without_reshapes
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr


class _Run(NamedTuple):
    """Neighbouring axes that a reshape turns into others with as many elements. Axes of length 1 are in none."""

    before: list[int]
    after: list[int]


def past_reshape(
    graph: Graph, var: Expr, source: Expr, axes: list[int], *, on_image: bool, goes_on: bool
) -> Expr | None:
    """`var` is a reshape of `permute_dims(source, axes)`. `goes_on` says that a convolution is still to come."""
    stored, shape = shape_of(source), shape_of(var)
    if stored is None or shape is None or not (on_image or goes_on):
        return None
    runs = _runs([stored[axis] for axis in axes], shape)
    long_axes = [axis for axis, size in enumerate(stored) if not is_one(size)]
    as_stored = sorted(runs, key=lambda run: axes[run.before[0]])
    if [axes[axis] for run in as_stored for axis in run.before] == long_axes:
        order = _with_unit_axes([axis for run in as_stored for axis in run.after], len(shape))
        if not on_image and order != inverse(channels_first(len(shape))):
            return None
    elif on_image and goes_on and len(shape) > 2 and all(run.after == [1] for run in runs if 1 in run.after):
        # A channel shuffle or a pixel shuffle has to move data, but it can move it straight into channels last.
        moved = [axes[axis] for run in sorted(runs, key=lambda run: run.after == [1]) for axis in run.before]
        source = permuted(graph, source, _with_unit_axes(moved, len(stored)))
        order = inverse(channels_first(len(shape)))
    else:
        return None
    return permuted(graph, relax.op.reshape(source, [shape[axis] for axis in order]), inverse(order))


def _runs(before: Sequence[Dim], after: Sequence[Dim]) -> list[_Run]:
    old, new = ([axis for axis, size in enumerate(shape) if not is_one(size)] for shape in (before, after))

    def agree(old_axes: list[int], new_axes: list[int]) -> bool:
        return same_shape([size_of([before[axis] for axis in old_axes])], [size_of([after[axis] for axis in new_axes])])

    cuts = [(0, 0)]
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        # With dynamic extents, TVM may be able to prove either side alone.
        if i > cuts[-1][0] and j > cuts[-1][1] and (agree(old[:i], new[:j]) or agree(old[i:], new[j:])):
            cuts.append((i, j))
    cuts.append((len(old), len(new)))
    return [_Run(old[i:end_i], new[j:end_j]) for (i, j), (end_i, end_j) in itertools.pairwise(cuts) if i < end_i]


def _with_unit_axes(order: list[int], rank: int) -> list[int]:
    """Axes of length 1 may stand anywhere. They go where channels last has them, or else first."""
    channels_last = inverse(channels_first(rank))
    if [axis for axis in channels_last if axis in order] == order:
        return channels_last
    return [axis for axis in range(rank) if axis not in order] + order


def into_weight(graph: Graph, matmul: Expr) -> Expr | None:
    """A dense layer on a flattened image: reordering its weight's rows undoes the transpose."""
    unflattened, weight = graph.operand(matmul.args[0], *RESHAPES), graph.weight(matmul.args[1])
    if (origin := transposed_from(graph, unflattened)) is None or weight is None or weight.ndim != 2:
        return None
    (source, axes), image, rows = origin, shape_of(unflattened), shape_of(matmul.args[0])
    if image is None or rows is None or len(image) < 3 or axes != channels_first(len(axes)):
        return None
    if not is_static(image[1:]) or size_of(image[1:]) != len(weight):
        return None
    by_pixel = weight.reshape(*image[1:], -1).transpose(*range(1, len(image) - 1), 0, -1)
    arguments = [relax.op.reshape(source, rows), as_constant(by_pixel.reshape(weight.shape))]
    return relax.Call(matmul.op, arguments, matmul.attrs)


def merge_reshapes(graph: Graph, var: Expr, call: Expr) -> Expr | None:
    """TVM runs a lone reshape as a view, but two in a row, or a transpose that moves no data, as a kernel."""
    shape, origin = shape_of(var), transposed_from(graph, call)
    if shape is None or not (origin or op_name(call) in RESHAPES) or shape_of(call.args[0]) is None:
        return None
    if origin:
        moved = [axis for axis, size in zip(origin[1], shape, strict=True) if not is_one(size)]
        if moved != sorted(moved):
            return None
    source = without_reshapes(graph, call.args[0])
    cast, is_a_vector = graph.call(source, "astype"), sum(not is_one(size) for size in shape) == 1
    if is_a_vector and cast is not None and graph.call(cast.args[0], *RESHAPES) is not None:
        # The cast stays last, where an epilogue reads past it.
        return relax.op.astype(relax.op.reshape(without_reshapes(graph, cast.args[0]), var.ty.shape), cast.attrs.dtype)
    return source if same_shape(shape_of(source), shape) else relax.op.reshape(source, var.ty.shape)
