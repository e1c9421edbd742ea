"""The warp that issues both matmuls for every consumer."""

from contextlib import AbstractContextManager

from tcsched._kernels.hardware import MMA_K_BYTES, TCGEN05_M, WORD_BYTES
from tcsched._kernels.templates.attention.block import BlockInfo
from tcsched._kernels.templates.attention.warp_specialized.block import SpecializedBlock
from tcsched._kernels.templates.flash_tcgen05.plan import Plan
from tcsched._kernels.templates.flash_tcgen05.tensor_memory import ConsumerMemory
from tcsched._kernels.templates.tirx.builder import typed
from tcsched._kernels.templates.tirx.pipeline import PipelineState
from tcsched._kernels.templates.tirx.ptx import tcgen05, threads
from tcsched._tvm.aliases import PrimExpr


class MmaIssuer:
    """It never waits for an MMA: the MMAs signal the barriers.

    They run in the order of their issue, so scores may overwrite the probabilities that an MMA before them reads.
    CUTLASS's attention and FlashAttention-4 rely on that too.
    """

    def __init__(self, block: SpecializedBlock[Plan], allocation: PrimExpr) -> None:
        self.kernel, self.block = block.kernel, block
        self._queries, self._keys, self._values = (
            PipelineState(pipeline, is_producer=False) for pipeline in (block.queries, block.keys, block.values)
        )
        self._memories = [ConsumerMemory.of(block, allocation, index) for index in range(block.plan.consumers)]
        # Where each consumer's next scores go, and where its next probabilities will be.
        self._scores, self._probabilities = (
            [PipelineState(memory.scores, is_producer=True) for memory in self._memories] for _ in range(2)
        )
        for state in self._probabilities:
            state.advance(block.plan.score_stages)  # it waits for a stage to come back, which is a lap later

    def attend(self, info: BlockInfo) -> None:
        earlier = self.kernel.variable("earlier_tiles", 0)
        with self.block.each_run(info) as keys:
            count = self.kernel.variable("key_tiles", keys.end - keys.first)
            self._multiply(count, earlier)
            self.kernel.assign(earlier, earlier + count)

    def _multiply(self, key_tiles: PrimExpr, earlier: PrimExpr) -> None:
        """A softmax always has the MMAs of the other tile of scores to run beside it."""
        kernel, consumers = self.kernel, range(len(self._memories))
        self._queries.wait()
        for consumer in consumers:
            self._compute_scores(consumer)
        with kernel.loop("key_tile", key_tiles - 1) as trip:
            if len(consumers) == 1:
                self._compute_scores(0)
                self._add_values(0, is_begun=earlier + trip > 0, signals=True)
            else:
                for consumer in consumers:
                    self._add_values(consumer, is_begun=earlier + trip > 0, signals=False)
                    self._compute_scores(consumer)
        with self._as_leader():
            tcgen05.arrive_when_done(kernel, self._queries.done)
        self._queries.advance()
        for consumer in consumers:
            self._add_values(consumer, is_begun=earlier + key_tiles > 1, signals=True)

    def _compute_scores(self, consumer: int) -> None:
        kernel, block, scores = self.kernel, self.block, self._scores[consumer]
        if consumer == 0:
            self._keys.wait()
        q, k = block.q.descriptor(kernel, block.queries.data), block.k.descriptor(kernel, self._keys.data)
        with self._as_leader():
            for step in k.tile.k_steps:
                adds = typed(int(step > 0), "bool")
                tcgen05.multiply(kernel, "float32", scores.data, q.at(step, consumer * TCGEN05_M), k.at(step), adds)
            tcgen05.arrive_when_done(kernel, scores.done)
            if is_last := consumer == len(self._memories) - 1:
                tcgen05.arrive_when_done(kernel, self._keys.done)
        scores.advance()
        if is_last:
            self._keys.advance()

    def _add_values(self, consumer: int, *, is_begun: PrimExpr, signals: bool) -> None:
        """The first MMA of a tile of queries overwrites the output, so nothing has to clear it."""
        kernel, memory, probabilities = self.kernel, self._memories[consumer], self._probabilities[consumer]
        if consumer == 0:
            self._values.wait()
        v = self.block.v.descriptor(kernel, self._values.data)
        probabilities.wait()
        tcgen05.fence_after_waiting(kernel)
        with self._as_leader():
            for step in v.tile.k_steps:
                a, adds = probabilities.data + step * MMA_K_BYTES // WORD_BYTES, typed(1, "bool") if step else is_begun
                tcgen05.multiply(kernel, "float32", memory.output, a, v.at(step), adds)
            if signals:
                tcgen05.arrive_when_done(kernel, memory.output_done)
            if is_last := consumer == len(self._memories) - 1:
                tcgen05.arrive_when_done(kernel, self._values.done)
        probabilities.advance()
        if is_last:
            self._values.advance()

    def _as_leader(self) -> AbstractContextManager[None]:
        """The same lane is elected each time. All else is the whole warp's work, so it stays in uniform registers."""
        return self.kernel.when(threads.elect_one(self.kernel))
