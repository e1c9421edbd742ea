"""What a config of `flash_wgmma` keeps in a consumer's registers."""

from dataclasses import dataclass

from tcsched._kernels.hardware import WGMMA_M
from tcsched._kernels.templates.attention.warp_specialized.plan import LOADING_WARPS, SpecializedPlan


@dataclass(frozen=True)
class Plan(SpecializedPlan):
    consumer_rows = WGMMA_M
    producer_warps = LOADING_WARPS
    own_words = 0

    @property
    def accumulator_registers(self) -> int:
        """A tile's probabilities are still being multiplied while the next tile's scores arrive."""
        return self.columns // 2 + self.block_n // 2 + self.block_n // 4

    @property
    def mma_wait_share(self) -> float:
        """A consumer waits for its own first matmul."""
        return self.depth / (self.depth + self.columns) / self.consumers
