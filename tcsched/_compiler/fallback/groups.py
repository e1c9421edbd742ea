"""The tensors that one kernel computes together, and how one of its threads reads them."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from tcsched._compiler.fallback.ir.indices import Index
from tcsched._compiler.fallback.ir.tensors import IS_IN_BOUNDS, Indices, Read, Reduction, Tensor, size_of
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of


@dataclass(frozen=True)
class IterationSpace:
    """The axes that a kernel's threads cover. Neighbouring axes that are both reduced, or both kept, are merged."""

    extents: Indices
    reduced: tuple[bool, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "IterationSpace":
        if not isinstance(tensor, Reduction):
            return cls((size_of(tensor.computed_shape),), (False,))
        axes = [(axis in tensor.axes, extent) for axis, extent in enumerate(tensor.extents) if extent != 1]
        runs = [(key, size_of([each for _, each in run])) for key, run in itertools.groupby(axes, lambda axis: axis[0])]
        return cls(tuple(extent for _, extent in runs), tuple(key for key, _ in runs))

    def only(self, reduced: bool, items: Sequence[Index]) -> Indices:
        return tuple(item for item, flag in zip(items, self.reduced, strict=True) if flag == reduced)

    @property
    def size(self) -> Index:
        return size_of(self.extents)

    @property
    def rows(self) -> Index:
        return size_of(self.only(False, self.extents))

    @property
    def row_length(self) -> Index:
        return size_of(self.only(True, self.extents))


@dataclass(eq=False)
class Group:
    """Each member has an element for each point of the space, or for each row, and reads the others only there."""

    space: IterationSpace
    members: list[Tensor]
    inputs: dict[Tensor, None]  # in memory when the kernel starts
    anchor: Tensor | None  # the first member that is not elementwise, which decides the schedule
    outputs: list[Tensor] = field(default_factory=list)  # the members that are stored

    def is_per_row(self, member: Tensor) -> bool:
        return isinstance(self.anchor, Reduction) and member.size == self.space.rows


@dataclass(frozen=True)
class LastBlock:
    """A group that the last block of another group's launch computes, and the word in which those blocks count."""

    group: Group
    counter: Tensor


def inlining(boundary: Collection[Tensor], read_boundary: Read, visit: Callable[[Tensor], None] | None = None) -> Read:
    """Reads a tensor by computing it from those in `boundary`."""
    known: dict[tuple[Tensor, Indices, Value], Value] = {}

    def read(tensor: Tensor, indices: Sequence[Index], guard: Value = TRUE) -> Value:
        if tensor is IS_IN_BOUNDS:
            return guard
        if tensor in boundary:
            return read_boundary(tensor, indices, guard)
        key = (tensor, tuple(indices), guard)
        if key not in known:
            if visit:
                visit(tensor)
            (known[key],) = tensor.at(under(guard, read), key[1])
        return known[key]

    return read


def under(outer: Value, read: Read) -> Read:
    """`read`, for an element that exists only if `outer` holds."""
    if outer is TRUE:
        return read
    return lambda tensor, indices, guard=TRUE: read(tensor, indices, all_of(outer, guard))
