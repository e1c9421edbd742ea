"""A warp-specialised block of attention: its tiles in shared memory, their pipelines, and the work that it takes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from tvm import tirx

from tcsched._cuda.gpus import WARP
from tcsched._kernels.templates.attention.block import BlockInfo, KeyTiles
from tcsched._kernels.templates.attention.output import merge_if_last
from tcsched._kernels.templates.attention.padding import HiddenKeys
from tcsched._kernels.templates.attention.warp_specialized.plan import SpecializedPlan
from tcsched._kernels.templates.tirx.builder import KernelBuilder, divide
from tcsched._kernels.templates.tirx.last_block import ThreadGroup
from tcsched._kernels.templates.tirx.pipeline import Pipeline
from tcsched._kernels.templates.tirx.ptx import mbarrier, threads
from tcsched._kernels.templates.tirx.shared_tiles import OperandTile, aligned_shared_memory
from tcsched._runtime.program import Launch
from tcsched._tvm.aliases import PrimExpr, PrimFunc

_CONSUMERS_BARRIER, _PADDING_BARRIER, FIRST_OWN_BARRIER = 1, 2, 3  # named barriers, of which 0 is the whole block's

_Plan = TypeVar("_Plan", bound=SpecializedPlan, covariant=True)


class SpecializedBlock(Generic[_Plan]):
    """K and V have a pipeline each, so that a tile of K is refilled while its scores are still being worked on."""

    def __init__(self, plan: _Plan, name: str) -> None:
        self.plan, self.kernel = plan, (kernel := KernelBuilder(name, plan.threads, plan.workload.dynamic))
        shared, self.warp = aligned_shared_memory(kernel), threads.uniform_warp_index(kernel)
        self.q = OperandTile("float16", plan.block_m, k_major=True, k_bytes=2 * plan.depth)
        self.k = OperandTile("float16", plan.block_n, k_major=True, k_bytes=2 * plan.depth)
        self.v = OperandTile("float16", plan.columns, k_major=False, k_bytes=2 * plan.block_n)
        barriers, stages = shared + plan.barriers_start, plan.stages
        self.queries = Pipeline(kernel, shared, mbarrier.nth(barriers, 4 * stages), 1, self.q.nbytes)
        self.keys = Pipeline(kernel, shared + plan.k_start, barriers, stages, self.k.nbytes)
        self.values = Pipeline(kernel, shared + plan.v_start, mbarrier.nth(barriers, 2 * stages), stages, self.v.nbytes)
        self.own_words, self._scratch = shared + plan.own_start, shared + plan.scratch_start

    @contextlib.contextmanager
    def as_producer(self) -> Iterator[None]:
        with self.kernel.when(self.warp >= self.plan.consumer_warps):
            if self.plan.consumers > 1:
                threads.set_max_registers(self.kernel, "dec", self.plan.register_shares[0])
            yield

    @contextlib.contextmanager
    def as_consumer(self) -> Iterator[None]:
        """This follows `as_producer`."""
        with self.kernel.otherwise():
            if self.plan.consumers > 1:
                threads.set_max_registers(self.kernel, "inc", self.plan.register_shares[1])
            yield

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[BlockInfo]:
        """A block takes every n-th tile of queries, for a grid of n blocks, so it is right on a grid of any size."""
        kernel, blocks = self.kernel, threads.special_register(self.kernel, "nctaid.x")
        tiles = kernel.size(self.plan.query_tiles * self.plan.split_k)
        rounds, _ = divide(tiles - 1 - kernel.block + blocks, blocks)
        with kernel.loop("round", kernel.let("rounds", rounds)) as round_index:
            yield BlockInfo(kernel, self.plan, kernel.variable("tile_index", kernel.block + round_index * blocks))

    @contextlib.contextmanager
    def each_run(self, info: BlockInfo, row_maxima: Sequence[PrimExpr] = ()) -> Iterator[KeyTiles]:
        """Of neighbouring tiles of keys. No run is empty, and each loads Q anew. Only padding makes more than one.

        Every warp that has a part in the pipelines calls this, and the consumers give their `row_maxima`.
        """
        kernel, plan = self.kernel, self.plan
        if not plan.has_padding_mask:
            with kernel.when(info.keys.first < info.keys.end):
                yield info.keys
            return
        hidden, consumers = HiddenKeys(info), WARP * plan.consumer_warps
        with kernel.loop("visible_then_hidden", 2):
            with hidden.runs(hidden.to_take) as (first, end):
                yield info.key_tiles(first, end)
            kernel.assign(hidden.to_take, 0)
            with kernel.when(hidden.are_left):
                sync = functools.partial(threads.sync_named, kernel, _CONSUMERS_BARRIER, consumers)
                matter = tirx.Not(hidden.vanish(row_maxima, self._scratch, consumers, sync)) if row_maxima else False
                voters = consumers + WARP * plan.producer_warps
                matter = threads.in_any_thread(kernel, matter, _PADDING_BARRIER, voters)
                # The vote shows ptxas that the lanes agree, which keeps the descriptors in uniform registers.
                hidden.reveal(unless=tirx.Not(threads.in_any_lane(kernel, matter)))

    def merge_split_keys(self, info: BlockInfo) -> None:
        """The consumers call this once they have written a tile's rows."""
        merge_if_last(info, ThreadGroup(self.kernel.thread, WARP * self.plan.consumer_warps, _CONSUMERS_BARRIER))

    def finish(self) -> tuple[PrimFunc, Launch]:
        function, launch = self.kernel.finish(self.plan.tiling, self.plan.shared_bytes)
        return function, launch.persistent() if self.plan.is_persistent else launch
