"""From the accumulator to the output: the epilogue, or split-K's partial sums."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tcsched._base.dtypes import is_integer
from tcsched._base.sizes import ceil_div
from tcsched._kernels.hardware import PREFETCH_BYTES
from tcsched._kernels.templates.gemm.device_steps import unsaturated
from tcsched._kernels.templates.gemm.problem import Problem
from tcsched._kernels.templates.tirx.builder import KernelBuilder, all_of, divide, total
from tcsched._kernels.templates.tirx.iterators import GemmIndex, TensorIterator, is_before_edge
from tcsched._kernels.templates.tirx.ptx import memory
from tcsched._kernels.templates.tirx.ptx.packing import pack, unpack
from tcsched._runtime.kernel import Config
from tcsched._runtime.program import WORKSPACE
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import Access, Axis, Index, Role, make_access
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import TensorSpec


@dataclass(frozen=True)
class Destination:
    """Where a launch's accumulator goes, and what happens to it on the way."""

    out: Access
    extras: tuple[Access, ...]
    epilogue: Callable[[PrimExpr, Sequence[PrimExpr]], PrimExpr]
    gate: Callable[[PrimExpr, PrimExpr], PrimExpr] | None = None  # an output, from the epilogue's result in each half

    def finish(
        self, kernel: KernelBuilder, accumulators: Sequence[PrimExpr], extras: Sequence[Sequence[PrimExpr]]
    ) -> list[PrimExpr]:
        """What `pack` takes, from some accumulators and the values of each of `extras` beside them."""
        return [
            kernel.let("result", unsaturated(self.epilogue(value, [extra[index] for extra in extras])))
            for index, value in enumerate(accumulators)
        ]

    def combine(self, kernel: KernelBuilder, runs: Sequence[list[PrimExpr]]) -> list[PrimExpr]:
        """The outputs, from what `finish` gave for the one run of columns, or for the two that a gate takes."""
        if self.gate is None:
            (results,) = runs
            return results
        return [kernel.let("gated", self.gate(first, second)) for first, second in zip(*runs, strict=True)]

    def run_starts(self, view: GemmView) -> tuple[int, ...]:
        """Of the runs of columns that are combined. A gated GEMM's partial sums are stored as any others are."""
        return view.run_starts if self.gate else (0,)


def final_destination(problem: Problem) -> Destination:
    return Destination(problem.out, problem.extras, problem.epilogue, problem.gate)


def gemm_destination(problem: Problem, config: Config) -> Destination:
    """The destination of the launch that multiplies. Split-K leaves its partial sums in the workspace, a plane each."""
    if config["split_k"] == 1:
        return final_destination(problem)
    partial = partial_sums(problem.view, config["split_k"])
    return Destination(partial, (), lambda value, _: value.astype(partial.tensor.dtype))


def plane_of(kernel: KernelBuilder, view: GemmView, split: PrimExpr, batch: PrimExpr) -> PrimExpr:
    """The batch index in a GEMM's destination."""
    return total([split * kernel.size(view.extent(Role.BATCH)), batch])


def partial_sums(view: GemmView, split: int) -> Access:
    batch, rows, columns, _ = map(view.extent, Role)
    dtype = "int32" if is_integer(view.workload.accumulate) else "float32"
    tensor = TensorSpec(WORKSPACE, (split * batch, rows, columns), dtype)
    axes = [Axis(size) for size in tensor.shape]
    return make_access(tensor, [Index({axis: 1}) for axis in axes], [*([axis] for axis in axes), []])


class OutputIterator:
    """Reads and writes vectors along the rows of a tensor that is shaped like the output, or broadcast to it."""

    def __init__(
        self, kernel: KernelBuilder, view: GemmView, access: Access, batch: PrimExpr, tile: tuple[int, int]
    ) -> None:
        self.kernel, self.view, self.access = kernel, view, access
        self._tile = dict(zip((Role.ROW, Role.COLUMN), tile, strict=True))
        self._iterator = TensorIterator(kernel, access, batch)
        self._read: dict[tuple[PrimExpr, ...], list[PrimExpr]] = {}

    def read(self, row: GemmIndex, column: GemmIndex, count: int) -> list[PrimExpr]:
        """A value that several vectors share, as rows share a bias, is loaded once."""
        roles = [role for role in self._tile if self.access.varies_with(role)]
        length = self._vector(count) if Role.COLUMN in roles else 1
        load = memory.load_from_l2 if self.access.tensor.name == WORKSPACE else memory.load_global
        values = []
        for start in range(0, count, length) if Role.COLUMN in roles else [0] * count:
            indices = {role: row if role == Role.ROW else column + start for role in roles}
            key = tuple(index.key for index in indices.values())
            if key not in self._read:
                address, inside = self._locate(indices)
                words = load(self.kernel, address, length * self.access.itemsize, inside)
                self._read[key] = unpack(words, self.access.tensor.dtype, length)
            values += self._read[key]
        return values

    def load_words(self, column: GemmIndex, count: int, wanted: PrimExpr) -> list[PrimExpr]:
        """One aligned vector of a tensor that has a value for each column, still packed."""
        address, inside = self._locate({Role.COLUMN: column})
        return memory.load_global(self.kernel, address, count * self.access.itemsize, all_of(wanted, inside))

    def prefetch(self, top: PrimExpr, left: PrimExpr, shape: tuple[int, int], thread: PrimExpr, threads: int) -> None:
        """Have L2 fetch the part of a tile that has this corner and shape. The threads share the requests."""
        step = PREFETCH_BYTES // self.access.itemsize
        rows = shape[0] if self.access.varies_with(Role.ROW) else 1
        in_row = ceil_div(shape[1], step) if self.access.varies_with(Role.COLUMN) else 1
        across = min(threads, 1 << (in_row - 1).bit_length())
        down, along = divide(thread, across)
        row, column = (GemmIndex(self.kernel.let("prefetched", at)) for at in (top + down, left + along * step))
        for lower, further in itertools.product(range(0, rows, threads // across), range(0, in_row, across)):
            address, inside = self._locate({Role.ROW: row + lower, Role.COLUMN: column + further * step})
            in_rows = lower + threads // across <= rows or down < rows - lower
            in_columns = further + across <= in_row or along < in_row - further
            memory.prefetch(self.kernel, address, all_of(in_rows, in_columns, inside))

    def write(self, row: GemmIndex, column: GemmIndex, values: Sequence[PrimExpr]) -> None:
        length = self._vector(len(values))
        for start in range(0, len(values), length):
            address, inside = self._locate({Role.ROW: row, Role.COLUMN: column + start})
            words = pack(self.kernel, values[start : start + length], self.access.tensor.dtype)
            memory.store(self.kernel, "global", address, words, length * self.access.itemsize, inside)

    def _vector(self, count: int) -> int:
        return min(count, self.access.vector_length(Role.COLUMN))

    def _locate(self, indices: dict[Role, GemmIndex]) -> tuple[PrimExpr, PrimExpr]:
        offset = sum((self._iterator.part(role, at) for role, at in indices.items()), start=self._iterator.start)
        edges = (is_before_edge(self.kernel, self.view, role, at, self._tile[role]) for role, at in indices.items())
        return offset.nbytes, all_of(*edges, self._iterator.inside(offset))


class Epilogue:
    """Turns the accumulators of neighbouring columns into output values."""

    def __init__(
        self,
        kernel: KernelBuilder,
        view: GemmView,
        destination: Destination,
        batch: PrimExpr,
        tile: tuple[int, int],
        held: Mapping[Access, OutputIterator] | None = None,
    ) -> None:
        """`held` has the iterators of the extras that were read ahead."""
        self.kernel, self.destination = kernel, destination
        self.run_starts = destination.run_starts(view)
        self._extras = [
            (held or {}).get(access) or OutputIterator(kernel, view, access, batch, tile)
            for access in destination.extras
        ]

    def fetch(self, row: GemmIndex, column: GemmIndex, count: int) -> list[list[list[PrimExpr]]]:
        """Load what a vector will need. Fetching several before the first is finished overlaps their latencies."""
        return [[extra.read(row, column + start, count) for extra in self._extras] for start in self.run_starts]

    def finish(self, row: GemmIndex, column: GemmIndex, *runs: Sequence[PrimExpr]) -> list[PrimExpr]:
        """A vector of outputs, from the accumulators that lie at each of `run_starts` from `column`."""
        extras = self.fetch(row, column, len(runs[0]))
        results = [self.destination.finish(self.kernel, *run) for run in zip(runs, extras, strict=True)]
        return self.destination.combine(self.kernel, results)
