"""A consumer's part of tensor memory, and the barriers by which it and the MMAs hand that to each other."""

from dataclasses import dataclass

from tcsched._kernels.hardware import WARPGROUP, WORD_BYTES
from tcsched._kernels.templates.attention.warp_specialized.block import SpecializedBlock
from tcsched._kernels.templates.flash_tcgen05.plan import SCORE_TILES, Plan
from tcsched._kernels.templates.tirx.pipeline import Pipeline
from tcsched._kernels.templates.tirx.ptx import mbarrier, memory
from tcsched._tvm.aliases import PrimExpr


@dataclass(frozen=True, eq=False)
class ConsumerMemory:
    # A stage is full when it holds scores. The consumer hands it back with the probabilities in its first half.
    scores: Pipeline
    output: PrimExpr
    output_done: PrimExpr  # the barrier at which a second matmul signals its end

    @classmethod
    def of(cls, block: SpecializedBlock[Plan], allocation: PrimExpr, consumer: PrimExpr) -> "ConsumerMemory":
        plan, stages = block.plan, block.plan.score_stages
        barriers = mbarrier.nth(block.own_words, consumer * 2 * stages)
        scores = Pipeline(block.kernel, allocation + consumer * stages * plan.block_n, barriers, stages, plan.block_n)
        output = allocation + (consumer * plan.columns + SCORE_TILES * plan.block_n)
        return cls(scores, output, mbarrier.nth(block.own_words, consumer + 2 * SCORE_TILES))

    def initialize(self) -> None:
        self.scores.initialize(writers=1, readers=WARPGROUP)
        mbarrier.initialize(self.scores.kernel, self.output_done, 1)


def allocation_word(block: SpecializedBlock[Plan]) -> PrimExpr:
    return mbarrier.nth(block.own_words, block.plan.own_words - 1)


def read_allocation(block: SpecializedBlock[Plan]) -> PrimExpr:
    (word,) = memory.load_shared(block.kernel, allocation_word(block), WORD_BYTES)
    return block.kernel.let("allocation", word.astype("int32"))
