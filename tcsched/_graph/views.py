"""Following reshapes, transposes, slices and broadcasts as strides into one tensor."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tcsched._graph.exprs import RESHAPES, dims_of, is_static, op_name, shape_of, simplified
from tcsched._graph.rewrite import Graph
from tcsched._tvm.aliases import Dim, Expr

VIEWS = (*RESHAPES, "permute_dims", "strided_slice", "broadcast_to", "repeat")

SubAxes: TypeAlias = tuple[tuple[int, int], ...]  # (extent, stride) pairs, outermost first
Sizes: TypeAlias = Callable[[Dim], int]  # a number for each extent, dynamic ones too


@dataclass(frozen=True)
class View:
    """Equal views reach the same elements: sub-axes of extent 1 are dropped, and those that act as one are merged."""

    axes: tuple[SubAxes, ...]
    offset: int = 0

    @staticmethod
    def of(axes: Iterable[Iterable[tuple[int, int]]], offset: int = 0) -> "View":
        return View(tuple(map(_merged, axes)), offset)

    @staticmethod
    def dense(shape: Sequence[int]) -> "View":
        return View.of([(extent, math.prod(shape[axis + 1 :]))] for axis, extent in enumerate(shape))

    @property
    def shape(self) -> list[int]:
        return [math.prod(extent for extent, _ in axis) for axis in self.axes]

    @property
    def is_dense(self) -> bool:
        return self == View.dense(self.shape)

    def permuted(self, order: Sequence[int]) -> "View":
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def broadcast(self, shape: Sequence[int]) -> "View":
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return View.of((axis or [(extent, 0)] for axis, extent in zip(axes, shape, strict=True)), self.offset)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if that takes a copy."""
        if math.prod(shape) != math.prod(self.shape) or 0 in shape:
            return None
        left, axes = list(_merged(pair for axis in self.axes for pair in axis)), []
        for wanted in shape:
            axis = []
            while wanted > 1:
                extent, stride = left.pop(0)
                if extent % wanted == 0 and extent > wanted:
                    left.insert(0, (extent // wanted, stride))
                    extent, stride = wanted, stride * (extent // wanted)
                elif wanted % extent:
                    return None
                axis.append((extent, stride))
                wanted //= extent
            axes.append(axis)
        return View.of(axes, self.offset)

    def after(self, call: Expr, sizes: Sizes) -> "View | None":
        """The view that one of VIEWS makes of this one, if strides can say it."""
        name, shape = op_name(call), [*map(sizes, dims_of(call))]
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
            axes[axis] = (*axes[axis], (int(call.attrs.repeats), 0))
            return View.of(axes, self.offset)
        return self._sliced(call, shape)

    def _sliced(self, call: Expr, shape: Sequence[int]) -> "View | None":
        axes, offset = list(self.axes), self.offset
        for axis, *bounds in zip(*(map(simplified, arg.fields) for arg in call.args[1:]), strict=True):
            extent = dims_of(call.args[0])[axis]
            if not is_static([extent, *bounds]) or len(axes[axis]) > 1:
                return None
            taken = range(extent)[slice(*bounds)]
            stride = axes[axis][0][1] if axes[axis] else 0
            axes[axis], offset = ((shape[axis], stride * taken.step),), offset + stride * taken.start
        return View.of(axes, offset)


def views_into(graph: Graph, expr: Expr, sizes: Sizes) -> Iterator[tuple[Expr, View | None]]:
    """Each tensor that `expr` comes from by VIEWS alone, the earliest first and itself last, with its view of it."""
    tensors = [expr]
    calls: list[Expr] = []
    while (call := graph.call(tensors[0], *VIEWS)) is not None and shape_of(call.args[0]) is not None:
        tensors.insert(0, call.args[0])
        calls.insert(0, call)
    for index, tensor in enumerate(tensors):
        view: View | None = View.dense([*map(sizes, dims_of(tensor))])
        for call in calls[index:]:
            view = view and view.after(call, sizes)
        yield tensor, view


def _merged(sub_axes: Iterable[tuple[int, int]]) -> SubAxes:
    merged: list[tuple[int, int]] = []
    for extent, stride in sub_axes:
        if merged and merged[-1][1] == extent * stride:
            merged[-1] = (merged[-1][0] * extent, stride)
        elif extent != 1:
            merged.append((extent, stride))
    return tuple(merged)
