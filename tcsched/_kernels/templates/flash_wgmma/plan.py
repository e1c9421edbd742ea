"""What a config of `flash_wgmma` keeps in a consumer's registers."""

from dataclasses import dataclass

from tcsched._kernels.hardware import WGMMA_M
from tcsched._kernels.templates.attention.warp_specialized.plan import LINE, LOADING_WARPS, REGISTERS, SpecializedPlan

# Skipping the tiles that a real mask hides takes these for each further line of a head, to judge by ptxas's spills.
_REAL_MASK_REGISTERS = 5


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
    def register_shares(self) -> tuple[int, int]:
        """A producer that loads only by TMA can scan a mask in its usual share."""
        only_boxes = self.has_q_boxes and not self.workload.key_bounds
        return REGISTERS[2] if self.consumers == 2 and only_boxes else super().register_shares

    @property
    def least_registers(self) -> int:
        has_real_padding = self.has_padding_mask and self.workload.adds_mask
        return super().least_registers + has_real_padding * _REAL_MASK_REGISTERS * (self.columns // LINE - 1)

    @property
    def mma_wait_share(self) -> float:
        """A consumer waits for its own first matmul."""
        return self.depth / (self.depth + self.columns) / self.consumers
