"""Seeing through transposes and reshapes, and changing a convolution's layouts."""

from collections.abc import Sequence

from tvm import relax

from tcsched._compiler.graph.exprs import RESHAPES, as_constant, is_large, rebuilt, shape_of
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Expr


def transposed_from(graph: Graph, expr: Expr) -> tuple[Expr, list[int]] | None:
    """The tensor that `expr` is a transpose of, with the axes."""
    call = graph.call(expr, "permute_dims")
    if call is None or (rank := call.ty.ndim) < 0:
        return None
    axes = reversed(range(rank)) if call.attrs.axes is None else call.attrs.axes
    return call.args[0], [int(axis) % rank for axis in axes]


def inverse(axes: Sequence[int]) -> list[int]:
    """The transpose that undoes this one."""
    return sorted(range(len(axes)), key=axes.__getitem__)


def channels_first(rank: int) -> list[int]:
    """The transpose from channels last to channels first."""
    return [0, rank - 1, *range(1, rank - 1)] if rank > 2 else list(range(rank))


def permuted(graph: Graph, expr: Expr, axes: Sequence[int]) -> Expr:
    """`expr` transposed, in as few steps as can be: none, if it is constant or this undoes a transpose."""
    if origin := transposed_from(graph, expr):
        return permuted(graph, origin[0], [origin[1][axis] for axis in axes])
    if list(axes) == sorted(axes):
        return expr
    array = graph.weight(expr)
    return relax.op.permute_dims(expr, list(axes)) if array is None else as_constant(array.transpose(axes))


def permuted_weight(graph: Graph, expr: Expr, axes: Sequence[int]) -> Expr:
    """As `permuted`, but a large constant is left for `fold_weights`, which lets go of each as it is done."""
    if origin := transposed_from(graph, expr):
        return permuted_weight(graph, origin[0], [origin[1][axis] for axis in axes])
    if is_large(graph.value(expr)) and list(axes) != sorted(axes):
        return relax.op.permute_dims(expr, list(axes))
    return permuted(graph, expr, axes)


def in_layout(graph: Graph, conv: Expr, layout: str, kernel_layout: str) -> Expr:
    """A convolution that works in these layouts, between the transposes that keep its meaning."""
    attrs = conv.attrs
    x = permuted(graph, conv.args[0], axes_between(attrs.data_layout, layout))
    weight = permuted_weight(graph, conv.args[1], axes_between(attrs.kernel_layout, kernel_layout))
    result = rebuilt(conv, [x, weight], data_layout=layout, kernel_layout=kernel_layout, out_layout=layout)
    return permuted(graph, graph.emit(result), axes_between(layout, attrs.out_layout))  # so it keeps its layer


def spatial_letters(conv: Expr) -> str | None:
    """`HW` for a conv2d; None if its layouts split an axis into blocks."""
    layouts = (conv.attrs.data_layout, conv.attrs.kernel_layout, conv.attrs.out_layout)
    return "DHW"[5 - len(layouts[0]) :] if all(layout.isalpha() and layout.isupper() for layout in layouts) else None


def axes_between(source: str, destination: str) -> list[int]:
    return [source.index(letter) for letter in destination]


def without_reshapes(graph: Graph, expr: Expr) -> Expr:
    """The tensor that holds the same elements in the same order."""
    while (call := graph.call(expr, *RESHAPES)) is not None and shape_of(call.args[0]) is not None:
        expr = call.args[0]
    return expr
