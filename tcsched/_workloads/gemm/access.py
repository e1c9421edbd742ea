"""How the indices of an implicit GEMM reach one tensor.

Each GEMM index (batch, row, column, reduction) splits into sub-axes: a conv's row is image, height and width. A
tensor's offset is linear in those sub-axes, and so is each coordinate that can go out of bounds, as a padded conv's
height can.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import Size, Symbolic, bind, ceil_div, known_factor, product
from tcsched._workloads.records import TensorSpec

VECTOR_BYTES = 16  # the widest load or store; every tensor starts at a multiple of it


class Role(enum.IntEnum):
    BATCH = 0
    ROW = 1
    COLUMN = 2
    REDUCTION = 3


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop of an operator, such as a conv's output height. A tensor's `SubAxis` is one or several, with steps."""

    extent: Size


@dataclass(frozen=True)
class Index:
    """`start` plus a multiple of each of some axes."""

    terms: Mapping[Axis, int]
    start: int = 0

    def stays_below(self, limit: Size) -> bool:
        moving = [(axis.extent, step) for axis, step in self.terms.items() if axis.extent != 1]
        if any(isinstance(size, Symbolic) for size in (limit, *(extent for extent, _ in moving))):
            return self.start == 0 and moving in ([], [(limit, 1)])
        reaches = [step * (known_factor(axis.extent) - 1) for axis, step in self.terms.items()]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.start + low >= 0 and self.start + high < known_factor(limit)


@dataclass(frozen=True)
class SubAxis:
    extent: Size
    # What one step along this sub-axis adds to the offset, and then to each bounded coordinate.
    steps: tuple[Size, ...]


@dataclass(frozen=True)
class Bound:
    """A coordinate must lie in [0, limit). Elsewhere an operand reads as zero, and the output is not written."""

    limit: Size
    # A mask guards the value alone. The address is safe without it, so a vector may be loaded and then masked.
    is_mask: bool = False


@dataclass(frozen=True)
class Access:
    """An element is addressed by a tuple, as `origin` is: its offset, then one coordinate for each bound."""

    tensor: TensorSpec
    origin: tuple[int, ...]
    bounds: tuple[Bound, ...]
    sub_axes: tuple[tuple[SubAxis, ...], ...]  # by role, outermost first; neighbours that act as one are merged
    run_time_origin: tuple[Size, ...] = ()  # more terms of the offset, as padding above an image of run-time width is

    @property
    def itemsize(self) -> int:
        return itemsize(self.tensor.dtype)

    def stride(self, role: Role) -> Size | None:
        """The offset between neighbours along `role`, or None if that is not one unbounded step."""
        sub_axes = self.sub_axes[role]
        if not sub_axes:
            return 0
        return sub_axes[0].steps[0] if len(sub_axes) == 1 and not any(sub_axes[0].steps[1:]) else None

    def varies_with(self, role: Role) -> bool:
        return any(any(sub_axis.steps) for sub_axis in self.sub_axes[role])

    def is_contiguous_along(self, role: Role) -> bool:
        return bool(self.sub_axes[role]) and self.sub_axes[role][-1].steps[0] == 1

    def vector_length(self, role: Role, *, can_mask: bool = False, can_zero_fill: bool = False) -> int:
        """How many neighbours along `role` make an aligned vector that is all inside the bounds or all outside.

        A mask may cut through the vector anywhere if the copy `can_mask`, and near its end if it `can_zero_fill`.
        """
        if not self.is_contiguous_along(role):
            return 1
        inner = self.sub_axes[role][-1]
        others = [sub_axis for sub_axes in self.sub_axes for sub_axis in sub_axes if sub_axis is not inner]
        multiples = [inner.extent, self.origin[0], *self.run_time_origin, *(sub_axis.steps[0] for sub_axis in others)]
        for slot, bound in enumerate(self.bounds, start=1):
            if inner.steps[slot] == 0 or (bound.is_mask and can_mask):
                continue
            if inner.steps[slot] != 1:
                return 1
            multiples += [self.origin[slot], *(sub_axis.steps[slot] for sub_axis in others)]
            if not (bound.is_mask and can_zero_fill):
                multiples.append(bound.limit)
        return math.gcd(VECTOR_BYTES // self.itemsize, *map(known_factor, multiples))

    def with_batch_in_columns(self) -> "Access":
        """The same tensor in a GEMM without a batch, whose columns run through those of each batch in turn."""
        batch, rows, columns, reduction = self.sub_axes
        return replace(self, sub_axes=((), rows, _merged([*batch, *columns]), reduction))

    def with_halves_interleaved(self, run: int) -> "Access":
        """The same tensor in a GEMM whose columns come `run` at a time from its first half and its second in turn."""
        if not self.varies_with(Role.COLUMN):
            return self
        (column,) = self.sub_axes[Role.COLUMN]
        half = bind(column.extent, {}) // 2
        added = (Bound(half),) if half % run else ()  # on a column's place in its half

        def part(extent: int, columns: int, places: int) -> SubAxis:
            return SubAxis(extent, (*(step * columns for step in column.steps), *(places for _ in added)))

        parts = part(ceil_div(half, run), run, run), part(2, half, 0), part(run, 1, 1)
        sub_axes = [[replace(each, steps=each.steps + (0,) * len(added)) for each in own] for own in self.sub_axes]
        sub_axes[Role.COLUMN] = [each for each in parts if each.extent != 1]
        origin = self.origin + (0,) * len(added)
        return replace(self, origin=origin, bounds=self.bounds + added, sub_axes=tuple(map(tuple, sub_axes)))

    def split(self, role: Role, index: Any, extents: Mapping[str, Any]) -> list[Any]:
        """Each sub-axis's value at `index`: a number, an array or a TVM expression. The first does not wrap."""
        values = []
        for sub_axis in reversed(self.sub_axes[role][1:]):
            extent = bind(sub_axis.extent, extents)
            values.append(index % extent)
            index = index // extent
        return [index, *reversed(values)] if self.sub_axes[role] else []


def make_access(
    tensor: TensorSpec,
    indices: Sequence[Index],
    axes: Sequence[Sequence[Axis]],
    *,
    shape: Sequence[Size] | None = None,
    masks: Sequence[tuple[Index, int]] = (),
) -> Access:
    """The access `tensor[indices]`, where `axes` lists each role's sub-axes. `shape` may reshape the tensor."""
    shape = tensor.shape if shape is None else shape
    strides = [product(shape[dim + 1 :]) for dim in range(len(shape))]
    checked = [(index, Bound(size)) for index, size in zip(indices, shape, strict=True) if not index.stays_below(size)]
    checked += [(index, Bound(limit, is_mask=True)) for index, limit in masks]

    def sub_axis(axis: Axis) -> SubAxis:
        # An axis indexes at most one dimension of a tensor.
        steps = [
            index.terms[axis] * stride for index, stride in zip(indices, strides, strict=True) if axis in index.terms
        ]
        return SubAxis(axis.extent, (steps[0] if steps else 0, *(index.terms.get(axis, 0) for index, _ in checked)))

    starts = [stride * index.start for index, stride in zip(indices, strides, strict=True)]
    return Access(
        tensor=tensor,
        origin=(sum(start for start in starts if isinstance(start, int)), *(index.start for index, _ in checked)),
        run_time_origin=tuple(start for start in starts if isinstance(start, Symbolic)),
        bounds=tuple(bound for _, bound in checked),
        sub_axes=tuple(_merged([sub_axis(axis) for axis in group if axis.extent != 1]) for group in axes),
    )


def _merged(sub_axes: list[SubAxis]) -> tuple[SubAxis, ...]:
    merged: list[SubAxis] = []
    for sub_axis in sub_axes:
        if merged and merged[-1].steps == tuple(step * sub_axis.extent for step in sub_axis.steps):
            merged[-1] = SubAxis(merged[-1].extent * sub_axis.extent, sub_axis.steps)
        else:
            merged.append(sub_axis)
    return tuple(merged)
