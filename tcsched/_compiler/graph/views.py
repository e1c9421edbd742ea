"""Following reshapes, transposes, slices and broadcasts as strides into one tensor, at every size of its axes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tcsched._compiler.graph.exprs import RESHAPES, dims_of, is_static, op_name, shape_of, simplified
from tcsched._compiler.graph.products import ONE, ZERO, Product, product
from tcsched._compiler.graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

VIEWS = (*RESHAPES, "permute_dims", "strided_slice", "broadcast_to", "repeat")

SubAxes: TypeAlias = tuple[tuple[Product, Product], ...]  # (extent, stride) pairs, outermost first


@dataclass(frozen=True)
class View:
    """Equal views reach the same elements: sub-axes of extent 1 are dropped, and those that act as one are merged.

    A method gives None where strides cannot say its result, or cannot be proved to.
    """

    axes: tuple[SubAxes, ...]
    offset: int = 0

    @staticmethod
    def of(axes: Iterable[Iterable[tuple[Product, Product]]], offset: int = 0) -> "View":
        return View(tuple(map(_merged, axes)), offset)

    @staticmethod
    def dense(shape: Sequence[Product]) -> "View":
        return View.of([(extent, product(shape[axis + 1 :]))] for axis, extent in enumerate(shape))

    @property
    def shape(self) -> list[Product]:
        return [product(extent for extent, _ in axis) for axis in self.axes]

    @property
    def is_dense(self) -> bool:
        return self == View.dense(self.shape)

    def permuted(self, order: Sequence[int]) -> "View":
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Sequence[Product]) -> "View | None":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        view = View.of((axis or [(extent, ZERO)] for axis, extent in zip(axes, shape, strict=True)), self.offset)
        return view if view.shape == list(shape) else None

    def reshaped(self, shape: Sequence[Product]) -> "View | None":
        if product(shape) != product(self.shape) or ZERO in shape:
            return None
        left, axes = list(_merged(pair for axis in self.axes for pair in axis)), []
        for wanted in shape:
            axis = []
            while wanted != ONE:
                extent, stride = left.pop(0)
                if (rest := wanted.divided_by(extent)) is None:
                    if (inner := extent.divided_by(wanted)) is None:
                        return None
                    left.insert(0, (inner, stride))
                    extent, stride, rest = wanted, stride * inner, ONE
                axis.append((extent, stride))
                wanted = rest
            axes.append(axis)
        return View.of(axes, self.offset)

    def after(self, call: Expr) -> "View | None":
        """The view that one of VIEWS makes of this one."""
        name, shape = op_name(call), extents(dims_of(call))
        if name in RESHAPES:
            return self.reshaped(shape)
        if name == "permute_dims":
            return self.permuted([*map(int, call.attrs.axes or reversed(range(len(shape))))])
        if name == "broadcast_to":
            return self.broadcast(shape)
        if name == "repeat":
            if call.attrs.axis is None:
                return None
            axes, axis = list(self.axes), int(call.attrs.axis)
            axes[axis] = (*axes[axis], (Product(int(call.attrs.repeats)), ZERO))
            return View.of(axes, self.offset)
        return self._sliced(call, shape)

    def _sliced(self, call: Expr, shape: Sequence[Product]) -> "View | None":
        axes, offset = list(self.axes), self.offset
        if (slices := static_slices(call)) is None:
            return None
        for axis, taken in slices.items():
            stride = axes[axis][0][1] if axes[axis] else ZERO
            skipped = (stride * Product(taken.start)).static
            if len(axes[axis]) > 1 or skipped is None:
                return None
            axes[axis], offset = ((shape[axis], stride * Product(taken.step)),), offset + skipped
        return View.of(axes, offset)


def extents(dims: Iterable[Dim]) -> list[Product]:
    return [Product.of(dim) for dim in dims]


def static_slices(call: Expr) -> dict[int, range] | None:
    """The indices that a `strided_slice` takes of each axis that it names, if all of those are static."""
    shape, slices = dims_of(call.args[0]), {}
    for axis, *bounds in zip(*(map(simplified, arg.fields) for arg in call.args[1:]), strict=True):
        if not is_static([shape[axis], *bounds]):
            return None
        slices[axis % len(shape)] = range(shape[axis])[slice(*bounds)]
    return slices


def views_into(graph: Graph, expr: Expr) -> Iterator[tuple[Expr, View | None]]:
    """Each tensor that `expr` comes from by VIEWS alone, the earliest first and itself last, with its view of it."""
    tensors = [expr]
    calls: list[Expr] = []
    while (call := graph.call(tensors[0], *VIEWS)) is not None and shape_of(call.args[0]) is not None:
        tensors.insert(0, call.args[0])
        calls.insert(0, call)
    for index, tensor in enumerate(tensors):
        view: View | None = View.dense(extents(dims_of(tensor)))
        for call in calls[index:]:
            view = view and view.after(call)
        yield tensor, view


def _merged(sub_axes: Iterable[tuple[Product, Product]]) -> SubAxes:
    merged: list[tuple[Product, Product]] = []
    for extent, stride in sub_axes:
        if merged and merged[-1][1] == extent * stride:
            merged[-1] = (merged[-1][0] * extent, stride)
        elif extent != ONE:
            merged.append((extent, stride))
    return tuple(merged)
