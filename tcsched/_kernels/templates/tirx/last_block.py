"""Finding which of the blocks that share a tile is the last to have stored its part. No block waits for another."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tcsched._kernels.templates.tirx.builder import KernelBuilder, cast
from tcsched._kernels.templates.tirx.ptx import memory, threads
from tcsched._runtime.program import COUNTER_BYTES, COUNTERS
from tcsched._tvm.aliases import PrimExpr


@dataclass(frozen=True, eq=False)
class ThreadGroup:
    """The whole warps that store a block's part of a tile, and a named barrier that is theirs."""

    thread: PrimExpr  # from 0
    count: int
    barrier: PrimExpr

    @staticmethod
    def of_block(kernel: KernelBuilder) -> "ThreadGroup":
        return ThreadGroup(kernel.thread, kernel.threads, 0)


@contextlib.contextmanager
def when_last(kernel: KernelBuilder, group: ThreadGroup, tile_index: PrimExpr, blocks: PrimExpr) -> Iterator[None]:
    """The group enters once its stores are made. Only the last block's runs the body, which sees every block's stores.

    The first barrier brings the group's stores under one thread's release, and the second passes its acquire on. The
    last arrival takes the tile's counter back to zero.
    """
    counter = kernel.address_of(COUNTERS) + cast(tile_index, "int64") * COUNTER_BYTES
    threads.sync_named(kernel, group.barrier, group.count)
    earlier = memory.increment(kernel, counter, wraps_at=blocks, inside=group.thread == 0)
    is_last = threads.in_any_thread(kernel, earlier == blocks - 1, group.barrier, group.count)
    if kernel.extents:
        # The body then loops a run-time number of times. Unless a shuffle shows ptxas that the lanes enter it together,
        # it takes a persistent block's whole loop to be divergent, and keeps the descriptors out of uniform registers.
        is_last = threads.shuffle(kernel, cast(is_last, "int32"), 0) != 0
    with kernel.when(is_last):
        yield
