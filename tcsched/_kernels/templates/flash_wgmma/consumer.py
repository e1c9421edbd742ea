"""A consumer warpgroup: both matmuls of its 64 rows, and the softmax between them."""

import contextlib
from collections.abc import Iterator, Sequence

from tcsched._cuda.gpus import WARP
from tcsched._kernels.hardware import WARPGROUP, WARPGROUP_WARPS, WGMMA_M
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.masks import TileMask
from tcsched._kernels.templates.attention.rows import by_row
from tcsched._kernels.templates.attention.softmax import RowSoftmax
from tcsched._kernels.templates.attention.warp_specialized.block import FIRST_OWN_BARRIER, SpecializedBlock
from tcsched._kernels.templates.attention.warp_specialized.rows import ConsumerRows
from tcsched._kernels.templates.tirx.accumulator import Accumulator
from tcsched._kernels.templates.tirx.builder import select
from tcsched._kernels.templates.tirx.pipeline import PipelineState
from tcsched._kernels.templates.tirx.ptx import floats, mbarrier, threads, wgmma
from tcsched._tvm.aliases import PrimExpr

_A_WORDS = 4  # of one wgmma's probabilities, in each thread


class Consumer:
    """The softmax overlaps the MMAs in two ways.

    A consumer issues one tile's first matmul together with the second matmul of the tile before, and does the softmax
    while the latter runs. And consumers take turns to issue, so that one's MMAs run during the others' softmax.
    """

    def __init__(self, block: SpecializedBlock) -> None:
        self.kernel, self.block, self.plan = block.kernel, block, block.plan
        kernel, count = self.kernel, self.plan.consumers
        index = kernel.let("consumer", block.warp // WARPGROUP_WARPS)
        self._is_leader, self._is_first = kernel.thread % WARP == 0, index == 0
        self._queries, self._keys, self._values = (
            PipelineState(pipeline, is_producer=False) for pipeline in (block.queries, block.keys, block.values)
        )
        self._arriving_values = PipelineState(block.values, is_producer=False)  # a tile ahead of those being read
        self._q = block.q.descriptor(kernel, block.queries.data, index * WGMMA_M)
        self._turn = kernel.let("turn", index + FIRST_OWN_BARRIER)
        self._next_turn = kernel.let("next_turn", select(index == count - 1, 0, index + 1) + FIRST_OWN_BARRIER)
        if count > 1:
            with kernel.when(index == count - 1):
                threads.arrive_named(kernel, self._next_turn, 2 * WARPGROUP)

    def attend(self, info: BlockInfo) -> None:
        kernel = self.kernel
        self._rows = rows = ConsumerRows(info, self.plan, RowSoftmax)
        self._output = Accumulator(kernel, "float32", 1, self.plan.columns)
        self._probabilities = kernel.registers("probabilities", self.plan.block_n // 4, "uint32")
        with self.block.each_run(info, rows.maxima) as keys:
            self._queries.wait()
            self._take_first_tile(keys.first, at_edge=any(at_edge for _, _, at_edge in keys.spans))
            for first, end, at_edge in keys.spans:
                start = kernel.variable("start", select(first > keys.first, first, keys.first + 1))
                with kernel.loop("key_tile", kernel.let("trips", end - start)) as trip:
                    self._take_tile(start + trip, at_edge)
            self._release(self._queries)
            wgmma.fence(kernel, self._second_operands)
            self._start_adding_values()
            self._finish_adding_values()
        rows.write(self._output)

    def finish(self) -> None:
        """The last consumer has handed the turn on, and no barrier is left half full."""
        if self.plan.consumers > 1:
            with self.kernel.when(self._is_first):
                threads.sync_named(self.kernel, self._turn, 2 * WARPGROUP)

    def _take_first_tile(self, tile: PrimExpr, at_edge: bool) -> None:
        mask = self._rows.request_mask(tile, at_edge)
        self._keys.wait()
        wgmma.fence(self.kernel, ())
        scores = self._start_scores()
        wgmma.wait(self.kernel, 0, scores.registers)
        self._release(self._keys)
        decays = self._softmax(scores, mask)
        self._keep_probabilities(scores)
        if self.plan.has_padding_mask:  # otherwise there is no earlier run, and the output is still zero
            self._rescale(decays)

    def _take_tile(self, tile: PrimExpr, at_edge: bool) -> None:
        kernel, rows = self.kernel, self._rows
        mask = rows.request_mask(tile, at_edge)
        self._keys.wait()
        with self._in_turn():
            wgmma.fence(kernel, self._second_operands)
            scores = self._start_scores()
            self._start_adding_values()
        wgmma.wait(kernel, 1, scores.registers)
        self._release(self._keys)
        decays = self._softmax(scores, mask)
        self._finish_adding_values(after=scores.registers)
        self._keep_probabilities(scores)
        self._rescale(decays)

    def _rescale(self, decays: dict[int, PrimExpr]) -> None:
        for down, output in by_row(self._output).items():
            self._rows.softmax[down].rescale(output, decays[down])

    @property
    def _second_operands(self) -> list[PrimExpr]:
        return [*self._output.registers, *self._probabilities]

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        if self.plan.consumers > 1:
            threads.sync_named(self.kernel, self._turn, 2 * WARPGROUP)
        yield
        if self.plan.consumers > 1:
            threads.arrive_named(self.kernel, self._next_turn, 2 * WARPGROUP)

    def _start_scores(self) -> Accumulator:
        kernel, k = self.kernel, self.block.k.descriptor(self.kernel, self._keys.data)
        scores = Accumulator(kernel, "float32", 1, self.plan.block_n)
        for step in k.tile.k_steps:
            wgmma.multiply(kernel, "float32", scores.registers, self._q.at(step), k.at(step), adds=step > 0)
        wgmma.commit(kernel)
        return scores

    def _softmax(self, scores: Accumulator, mask: TileMask) -> dict[int, PrimExpr]:
        """It ends by waiting for the tile's values. That is a loop, across which ptxas moves no wait for an MMA."""
        decays = {down: self._rows.softmax[down].take(row) for down, row in self._rows.masked(scores, mask).items()}
        self._arriving_values.wait()
        self._arriving_values.advance()
        return decays

    def _keep_probabilities(self, scores: Accumulator) -> None:
        """Two tiles of an accumulator lie in a warp's registers just as one MMA's A does."""
        for register, word in zip(self._probabilities, floats.to_halves(self.kernel, scores.registers), strict=True):
            self.kernel.assign(register, word)

    def _start_adding_values(self) -> None:
        kernel, v = self.kernel, self.block.v.descriptor(self.kernel, self._values.data)
        for step in v.tile.k_steps:
            a = self._probabilities[step * _A_WORDS :][:_A_WORDS]
            wgmma.multiply(kernel, "float32", self._output.registers, a, v.at(step))
        wgmma.commit(kernel)

    def _finish_adding_values(self, after: Sequence[PrimExpr] = ()) -> None:
        """The compiler may not put off the work on the registers `after` until this wait."""
        wgmma.wait(self.kernel, 0, [*self._second_operands, *after])
        self._release(self._values)

    def _release(self, state: PipelineState) -> None:
        mbarrier.arrive(self.kernel, state.done, self._is_leader)
        state.advance()
