"""From GEMM indices to addresses and bounds checks."""

from collections.abc import Sequence
from dataclasses import dataclass

from tcsched._base.sizes import bind, known_factor
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, cast, divide, total, typed, unsigned
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Role, SubAxis
from tcsched._workloads.gemm.views import GemmView


@dataclass(frozen=True, eq=False)
class GemmIndex:
    """An index, as a run-time base and a constant. Keeping them apart lets unrolled code share the base's work."""

    base: PrimExpr
    constant: int = 0

    def __add__(self, more: int) -> "GemmIndex":
        return GemmIndex(self.base, self.constant + more)

    @property
    def value(self) -> PrimExpr:
        return total([self.base, self.constant])

    @property
    def key(self) -> tuple[int, int]:
        return self.base if isinstance(self.base, int) else hash(self.base), self.constant


@dataclass(frozen=True, eq=False)
class Offset:
    """A byte offset and the bounded coordinates, each as terms that are still to be summed."""

    terms: tuple[tuple[PrimExpr, ...], ...]

    @staticmethod
    def of(values: Sequence[PrimExpr]) -> "Offset":
        return Offset(tuple((value,) for value in values))

    def __add__(self, other: "Offset") -> "Offset":
        return Offset(tuple(mine + theirs for mine, theirs in zip(self.terms, other.terms, strict=True)))

    @property
    def nbytes(self) -> PrimExpr:
        return total(self.terms[0])

    @property
    def coordinates(self) -> list[PrimExpr]:
        return [total(terms) for terms in self.terms[1:]]


class TensorIterator:
    """Offsets in one tensor. It names each part once, so use it within one scope of the kernel."""

    def __init__(self, kernel: KernelBuilder, access: Access, batch: PrimExpr) -> None:
        self.kernel, self.access = kernel, access
        self._parts: dict[tuple[Role, int, int], Offset] = {}
        offset, *coordinates = access.origin
        origin = Offset.of([kernel.address_of(access.tensor.name), *coordinates])
        more = [bind(term * access.itemsize, kernel.wide_extents) for term in access.run_time_origin]
        shift = Offset.of([total([offset * access.itemsize, *more])] + [0] * len(coordinates))
        self.start = self.named(origin + shift + self.part(Role.BATCH, GemmIndex(batch)))

    def part(self, role: Role, index: GemmIndex) -> Offset:
        """What one index adds to an offset."""
        sub_axes = self.access.sub_axes[role]
        if len(sub_axes) == 1 and index.constant:
            return self.part(role, GemmIndex(index.base)) + self.moved(sub_axes[0], index.constant)
        key = (role, *index.key)
        if key not in self._parts:
            self._parts[key] = self.named(self.of_sub_axes(role, self.split(role, index.value)))
        return self._parts[key]

    def split(self, role: Role, index: PrimExpr) -> list[PrimExpr]:
        """An index's sub-axes, outermost first."""
        values = []
        for sub_axis in reversed(self.access.sub_axes[role][1:]):
            index, value = divide(self.kernel.let("index", index), self.kernel.size(sub_axis.extent))
            values.append(value)
        return [index, *reversed(values)] if self.access.sub_axes[role] else []

    def of_sub_axes(self, role: Role, values: Sequence[PrimExpr]) -> Offset:
        moves = (
            self.moved(sub_axis, value) for sub_axis, value in zip(self.access.sub_axes[role], values, strict=True)
        )
        return sum(moves, start=Offset.of([0] * len(self.access.origin)))

    def moved(self, sub_axis: SubAxis, count: PrimExpr) -> Offset:
        stride, *steps = sub_axis.steps
        stride_bytes = bind(stride * self.access.itemsize, self.kernel.wide_extents)
        offset = _times(cast(count, "int64"), stride_bytes, "int64")
        return Offset.of([offset, *(_times(count, known_factor(step), "int32") for step in steps)])

    def named(self, offset: Offset) -> Offset:
        name = self.access.tensor.name
        coordinates = [self.kernel.let(f"{name}_coordinate", value) for value in offset.coordinates]
        return Offset.of([self.kernel.let(f"{name}_offset", offset.nbytes), *coordinates])

    def inside(self, offset: Offset, *, ignoring_masks: bool = False) -> PrimExpr:
        pairs = zip(offset.coordinates, self.access.bounds, strict=True)
        checked = [(at, bound.limit) for at, bound in pairs if not (ignoring_masks and bound.is_mask)]
        return all_of(*(is_within(at, self.kernel.size(limit)) for at, limit in checked))


def is_within(coordinate: PrimExpr, limit: PrimExpr) -> PrimExpr:
    """0 <= coordinate < limit. As an unsigned number a negative one is huge, so one comparison does."""
    if isinstance(coordinate, int):
        return coordinate >= 0 and coordinate < limit
    return unsigned(coordinate) < unsigned(limit)


def is_before_edge(kernel: KernelBuilder, view: GemmView, role: Role, index: GemmIndex, tile: int) -> PrimExpr:
    """Whether an index in a tile of this size lies within the GEMM. Only ragged tiles pay for a test."""
    extent = view.extent(role)
    if known_factor(extent) % tile == 0:
        return True
    if isinstance(extent, int) and index.constant >= extent:
        return False
    return index.base < kernel.size(extent) - index.constant


def _times(a: PrimExpr, b: PrimExpr, dtype: str) -> PrimExpr:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return 0 if any(isinstance(factor, int) and factor == 0 for factor in (a, b)) else typed(a, dtype) * typed(b, dtype)
