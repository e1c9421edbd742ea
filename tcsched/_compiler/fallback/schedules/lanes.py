"""What all schedules share: one element of a thread's work, and a look at where a kernel's inputs lie."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tcsched._compiler.fallback.cuda.memory import VECTOR_BYTES, Access, Buffer
from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.groups import Group, inlining, under
from tcsched._compiler.fallback.ir.indices import Index
from tcsched._compiler.fallback.ir.tensors import Indices, Permutation, Read, Tensor, flatten, placeholder, reindex
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of, itemsize


@dataclass(frozen=True)
class Grid:
    """What a schedule decides before it writes any code."""

    schedule: str
    blocks: Index
    threads: int
    write: Callable[[Writer, Index, Index], None]  # given the indices of the block and the thread


@dataclass(frozen=True)
class Work:
    group: Group
    buffers: Mapping[Tensor, Buffer]

    def streamed(self) -> list[Tensor]:
        """The tensors that make up most of the traffic, which broadcast operands do not."""
        tensors = [*self.group.inputs, *self.group.outputs]
        largest = min(max(each.size.high for each in tensors), self.group.space.size.high)
        return [each for each in tensors if 4 * each.size.high > largest]

    def vector_width(self) -> int:
        """16 bytes of the widest dtype. With more, a warp's access would use only a part of each sector."""
        return VECTOR_BYTES // max((itemsize(each.dtype) for each in self.streamed()), default=4)

    def offsets(self, compute: Callable[[Read], object], seen: list[Tensor] | None = None) -> dict[Tensor, Index]:
        """Where `compute` first reads each input. `seen` gets the tensors on the way."""
        found: dict[Tensor, Index] = {}

        def record(tensor: Tensor, at: Sequence[Index], guard: Value = TRUE) -> Value:
            if tensor in self.group.inputs:
                found.setdefault(tensor, flatten(at, tensor.shape))
            return placeholder(tensor.dtype)

        reduced = [each for each in self.group.members if len(each.domain) != len(each.shape)]
        compute(inlining({*self.group.inputs, *reduced}, record, None if seen is None else seen.append))  # type: ignore[arg-type]
        return found


class Lane:
    """The members' elements at one point of `extents`. The point may be out of bounds where `guard` is false."""

    def __init__(self, work: Work, point: Indices, extents: Indices, guard: Value, row: "Lane | None" = None) -> None:
        self.work, self.point, self.extents, self.guard, self.row = work, point, extents, guard, row
        self.values: dict[Tensor, Value] = {}  # the schedule puts here those of the members that are not elementwise
        self._destination = flatten(point, extents), TRUE  # the offset that it stores at, and whether it does
        self.read = under(guard, inlining({*work.group.inputs, *work.group.members}, self._read))  # type: ignore[arg-type]

    def _read(self, tensor: Tensor, at: Sequence[Index], guard: Value = TRUE) -> Value:
        if tensor in self.work.group.inputs:
            return self.work.buffers[tensor].load(flatten(at, tensor.shape), guard)
        return self.value(tensor)  # fusion has shown that `at` is this lane's element

    def indices(self, shape: Indices) -> Indices:
        return reindex(self.point, self.extents, shape)

    def value(self, member: Tensor) -> Value:
        if self.row and self.work.group.is_per_row(member):
            return self.row.value(member)
        if member not in self.values:
            (self.values[member],) = member.at(self.read, self.indices(member.shape))
        return self.values[member]

    def permute(self, anchor: Permutation, accumulator: Value) -> None:
        """The members share the anchor's loop, and so go to the same place."""
        at, members = self.indices(anchor.computed_shape), self.work.group.members
        self.values.update((each, self.read(each.source, at)) for each in members if isinstance(each, Permutation))
        target, is_kept = anchor.destination(at, accumulator)
        self._destination = flatten(target, anchor.shape), is_kept

    def stores(self, members: Sequence[Tensor], guard: Value | None = None) -> list[Access]:
        offset, is_kept = self._destination
        guard = all_of(guard or self.guard, is_kept)
        return [Access(self.work.buffers[each], offset, guard, self.value(each)) for each in members]


def power_of_two_above(number: int) -> int:
    """The least that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()


def widest_divisor(extent: Index, width: int) -> int:
    """The greatest power of two, up to `width`, that `extent` is a multiple of."""
    while not extent.is_multiple_of(width):
        width //= 2
    return width
