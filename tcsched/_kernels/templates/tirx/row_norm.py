"""A norm's arithmetic, and the blocks that do it ahead of a GEMM.

A warp sums a row in one order wherever the norm is done, so every config multiplies the same float16 operand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tcsched._base.dtypes import itemsize
from tcsched._base.sizes import bind, ceil_div
from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import WORD_BYTES
from tcsched._kernels.templates.gemm.norm import LOADS_IN_FLIGHT
from tcsched._kernels.templates.tirx.builder import KernelBuilder, cast, intrinsic, select, total
from tcsched._kernels.templates.tirx.ptx import floats, halves, memory, threads
from tcsched._kernels.templates.tirx.ptx.packing import unpack
from tcsched._runtime.program import WORKSPACE
from tcsched._tvm.aliases import PrimExpr
from tcsched._workloads.gemm.access import VECTOR_BYTES, Role
from tcsched._workloads.gemm.norm import LAYER
from tcsched._workloads.gemm.views import GemmView

Words: TypeAlias = Sequence[PrimExpr]
Vector: TypeAlias = tuple[PrimExpr, PrimExpr, Words]  # its first column, whether the row has it, and its words


@dataclass(frozen=True, eq=False)
class Statistics:
    factor: PrimExpr
    mean: PrimExpr | None  # of a layer norm


class RowNorm:
    """A thread works on vectors of `length` elements, which are 16 bytes of `x`."""

    def __init__(self, kernel: KernelBuilder, view: GemmView) -> None:
        assert view.workload.norm
        self.kernel, self.norm, self.tensors = kernel, view.workload.norm, view.workload.norm_tensors
        self.depth = bind(view.extent(Role.REDUCTION), {})
        self.length = VECTOR_BYTES // itemsize(self.norm.x_dtype)
        self.result_bytes = self.length * view.a.itemsize
        self.weight_itemsize = itemsize(self.norm.weight_dtype)

    def statistics(self, row: PrimExpr) -> Statistics:
        """A whole warp calls this, and each lane gets the same bits. Two passes keep a variance accurate."""
        mean = self._mean(row, floats.add) if self.norm.kind == LAYER else None

        def add_square(so_far: PrimExpr, value: PrimExpr) -> PrimExpr:
            value = value if mean is None else self.kernel.let("centred", floats.subtract(value, mean))
            return floats.fma(value, value, so_far)

        power = floats.add(self._mean(row, add_square), floats.constant(self.norm.epsilon))
        return Statistics(self.kernel.let("factor", intrinsic("float32", "rsqrtf", power)), mean)

    def normalized(self, x: Words, statistics: Statistics, weight: Words, bias: Words = ()) -> list[PrimExpr]:
        """The words of one vector's float16 values."""
        norm, values = self.norm, self._widened(x, self.norm.x_dtype)
        if statistics.mean is not None:
            values = [floats.subtract(value, statistics.mean) for value in values]
        values = [floats.multiply(value, statistics.factor) for value in values]
        if norm.rounded:
            words = floats.to_halves(self.kernel, values)
            if not (norm.offset or norm.float32_weight):  # one instruction gives two of the same products
                return [halves.multiply(self.kernel, *pair) for pair in zip(words, weight, strict=True)]
            values = self._widened(words, "float16")
        factors = self._widened(weight, norm.weight_dtype)
        if norm.offset:
            factors = [floats.add(factor, floats.constant(1)) for factor in factors]
        if bias:
            results = map(floats.fma, values, factors, self._widened(bias, norm.weight_dtype))
        else:
            results = map(floats.multiply, values, factors)
        return floats.to_halves(self.kernel, list(results))

    def load_weights(self, load: Callable[[PrimExpr, int], Words], address: PrimExpr) -> list[PrimExpr]:
        """A vector's weights or biases. `load` takes an address and a number of bytes."""
        nbytes = self.length * self.weight_itemsize
        each = min(nbytes, VECTOR_BYTES)
        return [word for start in range(0, nbytes, each) for word in load(address + start, each)]

    def each_batch(self, row: PrimExpr, use: Callable[[Sequence[Vector]], None]) -> None:
        """Load a lane's vectors of a row, several at once."""
        kernel, stride, size = self.kernel, WARP * self.length, itemsize(self.norm.x_dtype)
        trips = ceil_div(self.depth, stride * LOADS_IN_FLIGHT)
        count = ceil_div(self.depth, stride * trips)
        start = kernel.let("row_address", kernel.address_of("x") + cast(row, "int64") * (self.depth * size))
        with kernel.loop("trip", trips) as trip:
            first, vectors = kernel.let("column", trip * (stride * count) + kernel.thread % WARP * self.length), []
            for ahead in range(0, stride * count, stride):
                inside = (trips - 1) * stride * count + ahead + stride <= self.depth or first < self.depth - ahead
                address = total([start, cast(first, "int64") * size, ahead * size])
                vectors.append((first + ahead, inside, memory.load_global(kernel, address, VECTOR_BYTES, inside)))
            use(vectors)

    def _mean(self, row: PrimExpr, add_term: Callable[[PrimExpr, PrimExpr], PrimExpr]) -> PrimExpr:
        kernel = self.kernel
        own = kernel.variable("own_sum", 0.0, "float32")

        def add(vectors: Sequence[Vector]) -> None:
            for _, inside, words in vectors:
                # Each vector has a sum of its own, so that no long chain of additions keeps the warp waiting.
                part = floats.constant(0)
                for value in self._widened(words, self.norm.x_dtype):
                    part = kernel.let("part", add_term(part, value))
                kernel.assign(own, select(inside, floats.add(own, part), own, "float32"))

        self.each_batch(row, add)
        whole = kernel.let("sum", own)
        for bit in (1, 2, 4, 8, 16):
            whole = kernel.let("sum", floats.add(whole, threads.shuffle(kernel, whole, bit, "bfly")))
        return kernel.let("mean", intrinsic("float32", "__fdiv_rn", whole, floats.constant(self.depth)))

    def _widened(self, words: Words, dtype: str) -> list[PrimExpr]:
        assert len(words) * WORD_BYTES == self.length * itemsize(dtype)
        if dtype == "float16":
            return floats.from_halves(self.kernel, words, self.length)
        return unpack(words, dtype, self.length)


def write_normalized_rows(kernel: KernelBuilder, view: GemmView, offset_bytes: int) -> None:
    """A warp for each row, which it writes to the workspace from `offset_bytes` on."""
    norm, rows = RowNorm(kernel, view), view.extent(Role.ROW)
    row = kernel.let("row", kernel.block * (kernel.threads // WARP) + threads.uniform_warp_index(kernel))

    def write(vectors: Sequence[Vector]) -> None:
        tensors = [[load(tensor.name, column, inside) for tensor in norm.tensors] for column, inside, _ in vectors]
        for (column, inside, x), weights in zip(vectors, tensors, strict=True):
            element = cast(row, "int64") * norm.depth + cast(column, "int64")
            address = total([kernel.address_of(WORKSPACE), element * view.a.itemsize, offset_bytes])
            memory.store(kernel, "global", address, norm.normalized(x, statistics, *weights), norm.result_bytes, inside)

    def load(tensor: str, column: PrimExpr, inside: PrimExpr) -> Words:
        address = kernel.address_of(tensor) + cast(column, "int64") * norm.weight_itemsize
        return norm.load_weights(lambda at, nbytes: memory.load_global(kernel, at, nbytes, inside), address)

    with kernel.when(row < kernel.size(rows)):
        statistics = norm.statistics(row)
        norm.each_batch(row, write)
