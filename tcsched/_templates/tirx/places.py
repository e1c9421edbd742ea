"""From GEMM indices to addresses and bounds checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tcsched._templates.tirx.builder import KernelBuilder, all_of, cast, divide, total, typed, unsigned
from tcsched._workloads.gemm.access import Access, Role, SubAxis
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.sizes import bind, known_factor


@dataclass(frozen=True, eq=False)
class Place:
    """An index, as a run-time base and a constant. Keeping them apart lets unrolled code share the base's work."""

    base: Any
    constant: int = 0

    def __add__(self, more: int) -> "Place":
        return Place(self.base, self.constant + more)

    @property
    def value(self) -> Any:
        return total([self.base, self.constant])

    @property
    def key(self) -> tuple[int, int]:
        return self.base if isinstance(self.base, int) else hash(self.base), self.constant


@dataclass(frozen=True, eq=False)
class Position:
    """A byte offset and the bounded coordinates, each as terms that are still to be summed."""

    terms: tuple[tuple[Any, ...], ...]

    @staticmethod
    def of(values: Sequence[Any]) -> "Position":
        return Position(tuple((value,) for value in values))

    def __add__(self, other: "Position") -> "Position":
        return Position(tuple(mine + theirs for mine, theirs in zip(self.terms, other.terms, strict=True)))

    @property
    def offset(self) -> Any:
        return total(self.terms[0])

    @property
    def coordinates(self) -> list[Any]:
        return [total(terms) for terms in self.terms[1:]]


class Locator:
    """Positions in one tensor. It names each part once, so use it within one scope of the kernel."""

    def __init__(self, kernel: KernelBuilder, access: Access, batch: Any) -> None:
        self.kernel, self.access = kernel, access
        self._parts: dict[tuple[Role, int, int], Position] = {}
        offset, *coordinates = access.origin
        origin = Position.of([kernel.address_of(access.tensor.name), *coordinates])
        shift = Position.of([offset * access.itemsize] + [0] * len(coordinates))
        self.start = self.named(origin + shift + self.part(Role.BATCH, Place(batch)))

    def part(self, role: Role, place: Place) -> Position:
        """What one index adds to a position."""
        sub_axes = self.access.sub_axes[role]
        if len(sub_axes) == 1 and place.constant:
            return self.part(role, Place(place.base)) + self.moved(sub_axes[0], place.constant)
        key = (role, *place.key)
        if key not in self._parts:
            self._parts[key] = self.named(self.of_sub_axes(role, self.split(role, place.value)))
        return self._parts[key]

    def split(self, role: Role, index: Any) -> list[Any]:
        """An index's sub-axes, outermost first."""
        values = []
        for sub_axis in reversed(self.access.sub_axes[role][1:]):
            index, value = divide(self.kernel.let("index", index), self.kernel.size(sub_axis.extent))
            values.append(value)
        return [index, *reversed(values)] if self.access.sub_axes[role] else []

    def of_sub_axes(self, role: Role, values: Sequence[Any]) -> Position:
        moves = (
            self.moved(sub_axis, value) for sub_axis, value in zip(self.access.sub_axes[role], values, strict=True)
        )
        return sum(moves, start=Position.of([0] * len(self.access.origin)))

    def moved(self, sub_axis: SubAxis, count: Any) -> Position:
        stride, *steps = sub_axis.steps
        stride_bytes = bind(stride * self.access.itemsize, self.kernel.wide_extents)
        offset = _times(cast(count, "int64"), stride_bytes, "int64")
        return Position.of([offset, *(_times(count, known_factor(step), "int32") for step in steps)])

    def named(self, position: Position) -> Position:
        name = self.access.tensor.name
        coordinates = [self.kernel.let(f"{name}_coordinate", value) for value in position.coordinates]
        return Position.of([self.kernel.let(f"{name}_offset", position.offset), *coordinates])

    def inside(self, position: Position, *, ignoring_masks: bool = False) -> Any:
        pairs = zip(position.coordinates, self.access.bounds, strict=True)
        return all_of(*(is_within(at, bound.limit) for at, bound in pairs if not (ignoring_masks and bound.is_mask)))


def is_within(coordinate: Any, limit: int) -> Any:
    """0 <= coordinate < limit. As an unsigned number a negative one is huge, so one comparison does."""
    if isinstance(coordinate, int):
        return 0 <= coordinate < limit
    return unsigned(coordinate) < unsigned(limit)


def is_before_edge(kernel: KernelBuilder, view: GemmView, role: Role, place: Place, tile: int) -> Any:
    """Whether an index in a tile of this size lies within the GEMM. Only ragged tiles pay for a test."""
    extent = view.extent(role)
    if known_factor(extent) % tile == 0:
        return True
    if isinstance(extent, int) and place.constant >= extent:
        return False
    return place.base < kernel.size(extent) - place.constant


def _times(a: Any, b: Any, dtype: str) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return 0 if any(isinstance(factor, int) and factor == 0 for factor in (a, b)) else typed(a, dtype) * typed(b, dtype)
