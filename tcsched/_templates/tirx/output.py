"""From sums in registers to the output: the epilogue, and the two halves of a split reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tcsched._runtime.kernel import WORKSPACE, Config, Launch
from tcsched._templates.problem import Problem, Program
from tcsched._templates.tirx import ptx
from tcsched._templates.tirx.builder import KernelBuilder, all_of, divide, total
from tcsched._templates.tirx.places import Locator, Place, is_before_edge
from tcsched._toolchain.codegen import cuda_source
from tcsched._workloads.dtypes import is_integer
from tcsched._workloads.gemm.access import Access, Axis, Index, Role, make_access
from tcsched._workloads.gemm.views import GemmView
from tcsched._workloads.records import TensorSpec

_REDUCE_THREADS = 128


@dataclass(frozen=True)
class Sink:
    """Where a launch's sums go, and what happens to them on the way."""

    out: Access
    extras: tuple[Access, ...]
    epilogue: Callable[[Any, Sequence[Any]], Any]


def final_sink(problem: Problem) -> Sink:
    return Sink(problem.out, problem.extras, problem.epilogue)


def product_sink(problem: Problem, config: Config) -> Sink:
    """The sink of the launch that multiplies. A split reduction leaves its parts in the workspace, a plane each."""
    if config["split_k"] == 1:
        return final_sink(problem)
    partial = _workspace(problem.view, config["split_k"])
    return Sink(partial, (), lambda value, _: value.astype(partial.tensor.dtype))


def plane_of(view: GemmView, split: Any, batch: Any) -> Any:
    """The batch index in a product's sink."""
    return total([split * view.shape[Role.BATCH], batch])


def _workspace(view: GemmView, split: int) -> Access:
    batch, rows, columns, _ = view.shape
    dtype = "int32" if is_integer(view.workload.accumulate) else "float32"
    tensor = TensorSpec(WORKSPACE, (split * batch, rows, columns), dtype)
    axes = [Axis(size) for size in tensor.shape]
    return make_access(tensor, [Index({axis: 1}) for axis in axes], [*([axis] for axis in axes), []])


class Runs:
    """Reads and writes runs of neighbouring columns of a tensor that is shaped like the output, or broadcast to it."""

    def __init__(
        self, kernel: KernelBuilder, view: GemmView, access: Access, batch: Any, tile: tuple[int, int]
    ) -> None:
        self.kernel, self.view, self.access = kernel, view, access
        self._tile = dict(zip((Role.ROW, Role.COLUMN), tile, strict=True))
        self._locator = Locator(kernel, access, batch)
        self._read: dict[tuple[Any, ...], list[Any]] = {}

    def read(self, row: Place, column: Place, count: int) -> list[Any]:
        """A value that several runs share, as rows share a bias, is loaded once."""
        roles = [role for role in self._tile if self.access.varies_with(role)]
        length = self._vector(count) if Role.COLUMN in roles else 1
        values = []
        for start in range(0, count, length) if Role.COLUMN in roles else [0] * count:
            places = {role: row if role == Role.ROW else column + start for role in roles}
            key = tuple(place.key for place in places.values())
            if key not in self._read:
                address, inside = self._locate(places)
                words = ptx.load_global(self.kernel, address, length * self.access.itemsize, inside)
                self._read[key] = ptx.unpack(words, self.access.tensor.dtype, length)
            values += self._read[key]
        return values

    def write(self, row: Place, column: Place, values: Sequence[Any]) -> None:
        length = self._vector(len(values))
        for start in range(0, len(values), length):
            address, inside = self._locate({Role.ROW: row, Role.COLUMN: column + start})
            words = ptx.pack(self.kernel, values[start : start + length], self.access.tensor.dtype)
            ptx.store(self.kernel, "global", address, words, length * self.access.itemsize, inside)

    def _vector(self, count: int) -> int:
        return min(count, self.access.vector_length(Role.COLUMN))

    def _locate(self, places: dict[Role, Place]) -> tuple[Any, Any]:
        position = sum((self._locator.part(role, place) for role, place in places.items()), start=self._locator.start)
        edges = (is_before_edge(self.kernel, self.view, role, at, self._tile[role]) for role, at in places.items())
        return position.offset, all_of(*edges, self._locator.inside(position))


class Epilogue:
    """Turns the sums of a run of columns into output values."""

    def __init__(self, kernel: KernelBuilder, view: GemmView, sink: Sink, batch: Any, tile: tuple[int, int]) -> None:
        self.kernel, self.sink = kernel, sink
        self._extras = [Runs(kernel, view, access, batch, tile) for access in sink.extras]

    def fetch(self, row: Place, column: Place, count: int) -> list[list[Any]]:
        """Load what a run will need. Fetching several runs before the first is finished overlaps their latencies."""
        return [extra.read(row, column, count) for extra in self._extras]

    def finish(self, row: Place, column: Place, sums: Sequence[Any]) -> list[Any]:
        extras = self.fetch(row, column, len(sums))
        return [
            self.kernel.let("result", self.sink.epilogue(value, [extra[index] for extra in extras]))
            for index, value in enumerate(sums)
        ]


def assemble(problem: Problem, config: Config, arch: str, product: tuple[Any, Launch]) -> Program:
    """The program of a product's launch, with the one that adds up its parts if the reduction is split."""
    stages = [product]
    if config["split_k"] > 1:
        stages.append(_reduction(problem, config["split_k"], f"{product[1].name}_reduce"))
    functions, launches = zip(*stages, strict=True)
    return Program(cuda_source(functions, arch), launches)


def _reduction(problem: Problem, split: int, name: str) -> tuple[Any, Launch]:
    """Each thread adds the parts of one run in a fixed order, so results repeat bit for bit."""
    view, partial, sink = problem.view, _workspace(problem.view, split), final_sink(problem)
    batches, rows, columns, _ = view.shape
    run = partial.vector_length(Role.COLUMN)
    runs = batches * rows * (columns // run)
    kernel = KernelBuilder(name, _REDUCE_THREADS)
    index = kernel.let("run", kernel.block * _REDUCE_THREADS + kernel.thread)
    with kernel.when(index < runs):
        line, run_in_row = divide(index, columns // run)
        batch, row_in_batch = (kernel.let("index", value) for value in divide(kernel.let("line", line), rows))
        row, column = Place(row_in_batch), Place(kernel.let("column", run_in_row * run))
        planes = (Runs(kernel, view, partial, plane_of(view, part, batch), (1, 1)) for part in range(split))
        parts = [plane.read(row, column, run) for plane in planes]
        sums = [
            kernel.let("sum", total(values).astype(view.workload.accumulate)) for values in zip(*parts, strict=True)
        ]
        results = Epilogue(kernel, view, sink, batch, (1, 1)).finish(row, column, sums)
        Runs(kernel, view, sink.out, batch, (1, 1)).write(row, column, results)
    return kernel.finish([(runs, _REDUCE_THREADS)], {}, shared_bytes=0)
