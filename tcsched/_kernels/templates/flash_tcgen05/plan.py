"""How a config of `flash_tcgen05` shares out tensor memory: two tiles of scores, and then each consumer's output."""

from dataclasses import dataclass

from tcsched._kernels.hardware import TCGEN05_M
from tcsched._kernels.templates.attention.warp_specialized.plan import LOADING_WARPS, SpecializedPlan

SCORE_TILES = 2  # the MMAs work on one while a softmax has the other: one for each of two consumers, or both for one
OUTPUT_COLUMNS_AT_ONCE = 32  # that a consumer holds while it rescales


@dataclass(frozen=True)
class Plan(SpecializedPlan):
    consumer_rows = TCGEN05_M
    producer_warps = LOADING_WARPS + 1  # which issues the MMAs
    # Two barriers for each tile of scores and one for each output, and the word that tcgen05.alloc writes.
    own_words = 3 * SCORE_TILES + 1

    @property
    def score_stages(self) -> int:
        """Of each consumer."""
        return SCORE_TILES // self.consumers

    @property
    def used_columns(self) -> int:
        return SCORE_TILES * self.block_n + self.consumers * self.columns

    @property
    def allocated_columns(self) -> int:
        """Tensor memory is allocated in powers of two."""
        return 1 << (self.used_columns - 1).bit_length()

    @property
    def accumulator_registers(self) -> int:
        """The probabilities leave as they are made, half at a time."""
        return self.block_n + self.block_n // 4

    @property
    def mma_wait_share(self) -> float:
        """One of two consumers waits for both its matmuls. A lone one has its next scores already."""
        return 1 / 2 if self.consumers == 2 else 0
