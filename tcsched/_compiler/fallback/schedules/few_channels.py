"""Transposes of a few channels, such as an image's colours.

A thread takes all the channels of some pixels. Where channels are last that is a run of several vectors, and if each
thread accessed its own run, a warp would use only a part of each sector. So a block's runs pass through shared memory.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tcsched._compiler.fallback.cuda.memory import VECTOR_BYTES, Access, Buffer
from tcsched._compiler.fallback.cuda.writer import Writer
from tcsched._compiler.fallback.ir.indices import Index, ceil_div, less
from tcsched._compiler.fallback.ir.tensors import Indices, Read, Tensor, reindex
from tcsched._compiler.fallback.ir.values import TRUE, Value, all_of, itemsize
from tcsched._compiler.fallback.schedules.lanes import Grid, Lane, Work

_STATIC_SHARED_BYTES = 48 * 1024


@dataclass(frozen=True)
class _Runs:
    """Each thread's `length` neighbouring elements of a tensor, and their place in shared memory."""

    whole: Buffer
    shared: Buffer
    length: int
    block: Index
    thread: Index

    @property
    def own_start(self) -> Index:
        return self.block * self.shared.size + self.thread * self.length

    def load(self, offset: Index, guard: Value = TRUE) -> Value:
        step = offset - self.own_start
        is_own = step.static in range(self.length)
        return self.shared.load(self.thread * self.length + step) if is_own else self.whole.load(offset, guard)

    def fetches(self) -> list[Access]:
        return [
            Access(self.shared, at, in_block, self.whole.load(to, inside)) for at, in_block, to, inside in self._share()
        ]

    def flushes(self) -> list[Access]:
        return [Access(self.whole, to, inside, self.shared.load(at, inside)) for at, _, to, inside in self._share()]

    def _share(self) -> Iterator[tuple[Index, Value, Index, Value]]:
        """For each element that this thread copies: its offsets in shared memory and in the tensor, with bounds."""
        width, threads = VECTOR_BYTES // itemsize(self.whole.dtype), self.thread.high + 1
        for trip, lane in itertools.product(range(-(-self.length // width)), range(width)):
            at = (trip * threads + self.thread) * width + lane
            to, in_block = self.block * self.shared.size + at, less(at, self.shared.size)
            yield at, in_block, to, all_of(in_block, less(to, self.whole.size))


def few_channels(work: Work, extents: Indices, tile: tuple[int, int], threads: int) -> Grid:
    """The output is a matrix of `extents`, and a thread's `tile` is a run either of the output or of an input."""
    blocks = ceil_div(ceil_div(extents[0], tile[0]) * ceil_div(extents[1], tile[1]), threads)
    return Grid("transpose", blocks, threads, functools.partial(_write, work, extents, tile))


def _write(work: Work, extents: Indices, tile: tuple[int, int], writer: Writer, block: Index, thread: Index) -> None:
    threads, length, outputs = thread.high + 1, tile[0] * tile[1], work.group.outputs
    row, column = divmod(block * threads + thread, ceil_div(extents[1], tile[1]))
    points = [(row * tile[0] + i, column * tile[1] + j) for i, j in itertools.product(*map(range, tile))]

    def staged(tensors: Sequence[Tensor]) -> dict[Tensor, _Runs]:
        runs = {}
        for each in tensors:
            size = length * itemsize(each.dtype)
            if VECTOR_BYTES % size and writer.shared_bytes + threads * size <= _STATIC_SHARED_BYTES:
                shared = writer.shared(each.dtype, threads * length)
                runs[each] = _Runs(work.buffers[each], shared, length, block, thread)
        return runs

    def at_first_point(read: Read) -> list[Value]:
        return [read(each, reindex(points[0], extents, each.shape)) for each in outputs]

    start = (block * threads + thread) * length
    if inputs := staged([each for each, offset in work.offsets(at_first_point).items() if offset == start]):
        writer.store([access for runs in inputs.values() for access in runs.fetches()])
        writer.barrier()
    reading = dataclasses.replace(work, buffers={**work.buffers, **inputs})  # type: ignore[dict-item]
    lanes = [Lane(reading, point, extents, all_of(*map(less, point, extents))) for point in points]
    results = staged(outputs if extents[1] == tile[1] else ())
    stores = [access for lane in lanes for access in lane.stores([each for each in outputs if each not in results])]
    for each, runs in results.items():
        stores += [Access(runs.shared, thread * length + at, TRUE, lane.value(each)) for at, lane in enumerate(lanes)]
    writer.store(stores)
    if results:
        writer.barrier()
        writer.store([access for runs in results.values() for access in runs.flushes()])
